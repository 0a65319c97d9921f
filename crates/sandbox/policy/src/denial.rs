//! What was denied, to whom, and which flag would allow it.

use std::fmt;
use std::net::SocketAddr;
use std::sync::OnceLock;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::broker;
use crate::fault::Fault;
use crate::say::escaped;
use crate::view::View;

/// The actions for which a folder need only be visible.
pub(crate) const EXAMINING: &str = "examining";
pub(crate) const SEEING_THE_HOSTS: &str = "seeing the host's";

/// The most bytes of a process's name that are kept.
const MAX_NAME: usize = 255;

/// Gives the arguments of a view's process, each ended by NUL.
type Arguments = fn(&View) -> Option<Vec<u8>>;

static ARGUMENTS: OnceLock<Arguments> = OnceLock::new();

/// Says how this process, and those that it forks, find out who was denied.
pub fn name_processes_by(arguments: Arguments) {
    ARGUMENTS.get_or_init(|| arguments);
}

/// One of the program's processes, as it knows itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    pub name: String,
}

impl Process {
    /// Only the log has the name, which takes a request to the keeper.
    pub(crate) fn of(view: &View) -> Self {
        let find = ARGUMENTS.get().filter(|_| broker::is_logged());
        let arguments = find.and_then(|find| find(view)).unwrap_or_default();
        Self::new(view.own_pid(), &arguments)
    }

    /// Names it after the first of its arguments, which are each ended by NUL.
    pub fn new(pid: i32, arguments: &[u8]) -> Self {
        let first = arguments
            .split(|&byte| byte == 0)
            .next()
            .unwrap_or_default();
        let name = first
            .rsplit(|&byte| byte == b'/')
            .next()
            .unwrap_or_default();
        Self {
            pid,
            name: String::from_utf8_lossy(&name[..name.len().min(MAX_NAME)]).into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Subject {
    /// A file, or an abstract socket as `@name`.
    Path(Vec<u8>),
    Address(SocketAddr),
    /// An address that was reached for under this name.
    Host(String, SocketAddr),
    /// A name that was looked up.
    Name(String),
}

/// What the user can do about a denial. The texts are escaped already.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remedy {
    /// Programs try this as a matter of routine and do without, so only the log has it.
    Needless,
    /// A flag with its value, ready for a shell.
    Flag(String),
    /// Why no flag can be pasted, and what to do instead.
    Advice(String),
}

impl Remedy {
    pub fn flag(&self) -> Option<&str> {
        match self {
            Self::Flag(flag) => Some(flag),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    pub process: Process,
    /// Such as "reading" or "connecting to".
    pub action: String,
    pub subject: Subject,
    pub remedy: Remedy,
}

impl Denial {
    /// Whether the flag for `other` would do for this too, as a grant shows the folders above it.
    pub fn is_on_the_way_to(&self, other: &Self) -> bool {
        let (Subject::Path(folder), Subject::Path(path)) = (&self.subject, &other.subject) else {
            return false;
        };
        [EXAMINING, SEEING_THE_HOSTS].contains(&&*self.action)
            && other.remedy.flag().is_some()
            && (path.strip_prefix(&folder[..])).is_some_and(|rest| rest.starts_with(b"/"))
    }

    /// Has it recorded, and gives `EACCES`.
    pub fn record(self) -> Fault {
        broker::record(self);
        Errno::ACCESS.into()
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "denied {} ", self.action)?;
        match &self.subject {
            Subject::Path(path) => write!(f, "'{}'", escaped(path)),
            Subject::Address(address) => write!(f, "{address}"),
            Subject::Host(name, address) => write!(f, "{} at {address}", escaped(name.as_bytes())),
            Subject::Name(name) => f.write_str(&escaped(name.as_bytes())),
        }?;
        match (&self.remedy, &self.subject) {
            (Remedy::Needless, _) => Ok(()),
            // A query does not say which port the program is after.
            (Remedy::Flag(flag), Subject::Name(_)) => {
                write!(f, "; if its port is that of HTTPS, allow it with {flag}")
            }
            (Remedy::Flag(flag), _) => write!(f, "; allow it with {flag}"),
            (Remedy::Advice(advice), _) => write!(f, "; {advice}"),
        }
    }
}
