//! Telling the user which flag would allow what was denied.

use std::collections::HashSet;
use std::sync::Mutex;

use rustix::io::Errno;

use crate::fault::Fault;
use crate::say::say;
use crate::sys::lock;

/// The most hints in a run.
const MAX_HINTS: usize = 20;

/// The subjects of the hints so far.
#[derive(Default)]
pub struct Hints(Mutex<HashSet<String>>);

impl Hints {
    /// Gives `EACCES`, and one hint for each subject. All three texts are escaped already.
    pub fn deny(&self, action: &str, subject: &str, flag: &str) -> Fault {
        let mut given = lock(&self.0);
        if given.len() <= MAX_HINTS && given.insert(subject.into()) {
            if given.len() > MAX_HINTS {
                say("more was denied; no further hints follow");
            } else {
                say(format_args!(
                    "denied {action} {subject}; allow it with {flag}"
                ));
            }
        }
        Errno::ACCESS.into()
    }
}
