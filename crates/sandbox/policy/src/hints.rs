//! Telling the user which flag would allow what was denied.

use std::hash::{DefaultHasher, Hash, Hasher};

use rustix::io::Errno;

use crate::fault::Fault;
use crate::registry::Table;
use crate::say::say;

/// The most hints in a run.
const MAX_HINTS: usize = 20;

/// Gives `EACCES`, and one hint for each subject. All three texts are escaped already.
pub fn deny(action: &str, subject: &str, flag: &str) -> Fault {
    let mut key = DefaultHasher::new();
    subject.hash(&mut key);
    match Table::Hints.put(&key.finish().to_ne_bytes(), &[], None) {
        Ok(Some(..MAX_HINTS)) => say(format_args!(
            "denied {action} {subject}; allow it with {flag}"
        )),
        Ok(Some(MAX_HINTS)) => say("more was denied; no further hints follow"),
        _ => {}
    }
    Errno::ACCESS.into()
}
