//! Which of the host's processes are the run's. The keeper is their subreaper, so each of them
//! descends from it.

use std::collections::HashMap;
use std::{fs, iter};

use super::View;
use crate::registry::next_process;

impl View {
    /// The pid that the program knows this process by.
    pub fn own_pid(&self) -> i32 {
        self.ids
            .shown(rustix::process::getpid().as_raw_nonzero().get())
    }

    /// The host's process that runs the program's process `pid`, if that is one of the run's.
    pub fn sandbox_of(&self, pid: i32) -> Option<i32> {
        if pid == self.own_pid() {
            return Some(self.sandbox_pid);
        }
        let real = Some(self.ids.real(pid)).filter(|&real| self.ids.shown(real) == pid)?;
        next_process(real).and_then(|[found, sandbox]| (found == real).then_some(sandbox))
    }

    /// The run's processes, as the program knows them.
    pub(super) fn processes(&self) -> Vec<i32> {
        let all = iter::successors(next_process(1), |[pid, _]| next_process(pid + 1));
        all.map(|[pid, _]| self.ids.shown(pid)).collect()
    }
}

/// A process's parent, as the host has it.
fn parent_of(pid: i32) -> Option<i32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    std::str::from_utf8(after_name)
        .ok()?
        .split(' ')
        .nth(2)?
        .parse()
        .ok()
}

/// All processes below `root`, in order.
pub fn descendants(root: i32) -> Vec<i32> {
    let mut children: HashMap<i32, Vec<i32>> = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry
            .file_name()
            .to_str()
            .and_then(|name| name.parse().ok());
        if let Some((pid, parent)) = pid.and_then(|pid| Some((pid, parent_of(pid)?))) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let (mut found, mut next) = (children.remove(&root).unwrap_or_default(), 0);
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found.sort_unstable();
    found
}
