//! What was denied: all of it in the log, and after a failure the latest on stderr.
//!
//! Programs try many things that they can do without. Whether a denial mattered shows only in
//! how the run ends, so nothing is printed before that.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use limen_policy::denial::{Denial, Remedy, Subject};
use limen_policy::say::{cause, quoted, say};
use limen_policy::{Size, lock};
use rustix::fs::OFlags;
use serde_json::json;

/// The most denials that are printed.
const MAX_HINTS: usize = 20;
/// The program decides how much is denied, and must not fill a disk that way.
const MAX_LOG: u64 = 256 << 20;

#[derive(Default)]
struct Hints {
    latest: VecDeque<Denial>,
    has_dropped: bool,
}

pub struct Denials {
    log: Option<File>,
    /// The bytes that this run has had for it.
    logged: AtomicU64,
    has_log_failed: AtomicBool,
    hints: Mutex<Hints>,
}

impl Denials {
    pub fn new(log: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            let mut options = File::options();
            options.append(true).create(true).mode(0o600);
            // An earlier run may have left a link there. /dev/stderr and /dev/fd/N are links too.
            if !path.starts_with("/dev") {
                options.custom_flags(OFlags::NOFOLLOW.bits() as i32);
            }
            options.open(path).map_err(|error| {
                let why = match path.is_symlink() {
                    true => "it is a symbolic link".into(),
                    false => cause(error),
                };
                anyhow!("cannot write the log {}: {why}", quoted(path))
            })
        };
        Ok(Self {
            log: log.map(open).transpose()?,
            logged: AtomicU64::new(0),
            has_log_failed: AtomicBool::new(false),
            hints: Mutex::default(),
        })
    }

    fn write(&self, mut log: &File, denial: &Denial) {
        let line = line(denial);
        let written = match self.logged.fetch_add(line.len() as u64, Relaxed) {
            // One write, so that the lines of several threads or runs do not mix.
            ..MAX_LOG => log.write_all(line.as_bytes()).map_err(cause),
            _ => Err(format!("a run adds at most {}", Size(MAX_LOG))),
        };
        if let Err(why) = written {
            if !self.has_log_failed.swap(true, Relaxed) {
                say(format_args!("cannot write the log: {why}"));
            }
        }
    }

    pub fn add(&self, denial: &Denial) {
        if let Some(log) = &self.log {
            self.write(log, denial);
        }
        if denial.remedy == Remedy::Needless {
            return;
        }
        let mut hints = lock(&self.hints);
        let is_same = |it: &Denial| match denial.remedy {
            // One line is enough for all that a flag would allow.
            Remedy::Flag(_) => it.remedy == denial.remedy,
            _ => (&it.subject, &it.remedy) == (&denial.subject, &denial.remedy),
        };
        if !hints.latest.iter().any(is_same) {
            hints.latest.push_back(denial.clone());
        }
        if hints.latest.len() > MAX_HINTS {
            hints.latest.pop_front();
            hints.has_dropped = true;
        }
    }

    pub fn is_log_whole(&self) -> bool {
        !self.has_log_failed.load(Relaxed)
    }

    /// Forgets the denials so far, and prints them first if the run has failed.
    pub fn report(&self, has_failed: bool) {
        let hints = std::mem::take(&mut *lock(&self.hints));
        if !has_failed {
            return;
        }
        if hints.has_dropped {
            say(format_args!(
                "these are the last {MAX_HINTS} denials; --log FILE records all"
            ));
        }
        let mut flags = Vec::new();
        let all = &hints.latest;
        let is_needed = |denial: &&Denial| !all.iter().any(|it| denial.is_on_the_way_to(it));
        let needed: Vec<_> = all.iter().filter(is_needed).collect();
        for denial in &needed {
            say(denial);
            flags.extend(denial.remedy.flag());
        }
        if needed.len() > 1 && !flags.is_empty() {
            say(format_args!("the flags for these: {}", flags.join(" ")));
        }
    }
}

fn line(denial: &Denial) -> String {
    let mut record = json!({
        "time": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        "pid": denial.process.pid,
        "process": denial.process.name,
        "action": denial.action,
    });
    match &denial.subject {
        Subject::Path(path) => record["path"] = String::from_utf8_lossy(path).into(),
        Subject::Address(address) => record["address"] = address.to_string().into(),
        Subject::Host(host, address) => {
            record["host"] = host.as_str().into();
            record["address"] = address.to_string().into();
        }
        Subject::Name(host) => record["host"] = host.as_str().into(),
    }
    if let Some(flag) = denial.remedy.flag() {
        record["flag"] = flag.into();
    }
    format!("{record}\n")
}
