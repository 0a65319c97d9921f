//! What was denied, to whom, and which flag would allow it.

use std::fmt;
use std::net::SocketAddr;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::broker;
use crate::fault::Fault;
use crate::say::escaped;

/// One of the program's processes, as it knows itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    pub name: String,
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
