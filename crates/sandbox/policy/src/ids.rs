//! Process ids as the program sees them.

/// The supervisor's ids, which the program's first process has for its own.
#[derive(Clone, Copy)]
pub struct Ids {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// The pids of the keeper and of the first delegate, once they run.
    pub keeper: i32,
    pub first: i32,
}

impl Ids {
    pub fn is_first(&self) -> bool {
        std::process::id() == self.first.unsigned_abs()
    }

    /// The host's id of a process or a session, as the program knows it.
    pub fn shown(&self, real: i32) -> i32 {
        if real == self.first { self.pid } else { real }
    }

    pub fn real(&self, shown: i32) -> i32 {
        if shown == self.pid { self.first } else { shown }
    }

    /// Without a terminal, the first delegate is in the keeper's group in place of the job's.
    pub fn job_or(&self, group: i32) -> i32 {
        if group == self.keeper {
            self.group
        } else {
            group
        }
    }

    pub fn shown_group(&self, real: i32) -> i32 {
        self.shown(self.job_or(real))
    }

    pub fn real_group(&self, shown: i32) -> i32 {
        if shown == self.group {
            shown
        } else {
            self.real(shown)
        }
    }

    /// What this process takes for its pid, its parent's, its group and its session.
    pub fn own(&self) -> [i32; 4] {
        // SAFETY: these calls take no pointer, so they touch no memory.
        let (pid, parent) = unsafe { (libc::getpid(), libc::getppid()) };
        let parent = match parent {
            _ if pid == self.first => self.parent,
            _ if parent == self.keeper => 1,
            _ => self.shown(parent),
        };
        // SAFETY: as above. Unlike rustix's, these may give the 0 of another namespace.
        let (group, session) = unsafe { (libc::getpgrp(), libc::getsid(0)) };
        [
            self.shown(pid),
            parent,
            self.shown_group(group),
            self.shown(session),
        ]
    }
}
