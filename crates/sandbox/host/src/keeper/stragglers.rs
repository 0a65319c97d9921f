//! Telling the user why a run goes on when its first process has ended.

use std::time::Duration;

use limen_policy::denial::Process;
use limen_policy::ids::Ids;
use limen_protocol::size;

use super::inspection::{Inspected, inspect};
use crate::calls::arguments_in;
use crate::say::{escaped, say};

/// Processes that end as soon after the first as this are not worth a message.
pub const GRACE: Duration = Duration::from_secs(2);

/// The most processes that are named.
const MAX_NAMED: usize = 3;

fn describe(pid: i32) -> String {
    let arguments = || {
        let mut found = inspect(pid, Inspected::Memory as u64, 0).ok()?;
        arguments_in(found.fds.pop()?, size(found.words[1]))
    };
    match arguments().map(|it| Process::new(pid, &it)) {
        Some(Process { name, .. }) => format!("{pid} ({})", escaped(name.as_bytes())),
        None => pid.to_string(),
    }
}

/// Names the processes that are left, if there are any.
pub fn report(ids: &Ids) {
    let mut left = ids.members();
    left.retain(|(_, status)| status.state != b'Z');
    let named = left.iter().take(MAX_NAMED).map(|it| describe(it.0));
    let named = named.collect::<Vec<_>>().join(", ");
    let whom = match left.len() {
        0 => return,
        1 => format!("process {named}"),
        2..=MAX_NAMED => format!("processes {named}"),
        count => format!("processes {named} and {} more", count - MAX_NAMED),
    };
    say(format_args!(
        "the first process has ended; waiting for {whom}. `kill {}` asks the rest to end",
        ids.pid
    ));
}
