//! The run's processes, and their ids as the program sees them.
//!
//! The keeper adopts all orphans, so they are its descendants, less Limen's own processes. Those go
//! by names that a sandbox has no call to take.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs;

pub const ZYGOTE: &CStr = c"limen-zygote";
pub const DELEGATE: &CStr = c"limen-delegate";

/// How often to start again when an ancestor ends during a walk.
const ATTEMPTS: usize = 4;

/// The supervisor's ids, which the program's first process has for its own.
#[derive(Clone, Copy)]
pub struct Ids {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// The pids of the keeper and of the first sandbox, once they run.
    pub keeper: i32,
    pub first: i32,
}

/// The start of a process's `/proc/PID/stat`, with the host's ids.
#[derive(Clone, Copy)]
pub struct Status {
    /// Such as `R`, `T` for stopped, or `Z`.
    pub state: u8,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// Its controlling terminal's device number or 0, and that terminal's foreground group.
    pub terminal: i32,
    pub foreground: i32,
    /// It is a zygote or a delegate.
    pub is_helper: bool,
}

impl Status {
    pub fn of(pid: i32) -> Option<Self> {
        let text = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let text = String::from_utf8_lossy(&text);
        let (name, rest) = text.split_once(" (")?.1.rsplit_once(") ")?;
        let mut fields = rest.split(' ');
        let state = *fields.next()?.as_bytes().first()?;
        let mut next = || fields.next()?.parse().ok();
        Some(Self {
            state,
            parent: next()?,
            group: next()?,
            session: next()?,
            terminal: next()?,
            foreground: next()?,
            is_helper: [ZYGOTE, DELEGATE]
                .map(CStr::to_bytes)
                .contains(&name.as_bytes()),
        })
    }
}

impl Ids {
    /// The host's id of a process, a group or a session, as the program knows it.
    pub fn shown(&self, real: i32) -> i32 {
        if real == self.first { self.pid } else { real }
    }

    pub fn real(&self, shown: i32) -> i32 {
        if shown == self.pid { self.first } else { shown }
    }

    pub fn real_group(&self, shown: i32) -> i32 {
        if shown == self.group {
            shown
        } else {
            self.real(shown)
        }
    }

    /// What a sandbox takes for its pid, its parent's, its group and its session.
    pub fn of(&self, sandbox: i32, status: &Status) -> [i32; 4] {
        let parent = match status.parent {
            _ if sandbox == self.first => self.parent,
            parent if parent == self.keeper => 1,
            parent => parent,
        };
        [sandbox, parent, status.group, status.session].map(|id| self.shown(id))
    }

    /// The status of one of the run's processes, zombies included, by the host's pid.
    pub fn member(&self, pid: i32) -> Option<Status> {
        for _ in 0..ATTEMPTS {
            let status = Status::of(pid).filter(|it| !it.is_helper)?;
            let parent = |it: &Status| (it.parent != self.keeper).then(|| Status::of(it.parent))?;
            match std::iter::successors(Some(status), parent).last()?.parent {
                0 => return None,
                top if top == self.keeper => return Some(status),
                _ => {}
            }
        }
        None
    }

    /// Whether a process group is the job's, or one of the run's own. It goes by the host's id.
    pub fn has_group(&self, group: i32) -> bool {
        let has_members = || self.members().iter().any(|it| it.1.group == group);
        group == self.group || self.member(group).is_some() || has_members()
    }

    /// All of the run's processes, parents before their children.
    pub fn members(&self) -> Vec<(i32, Status)> {
        let mut children = HashMap::<_, Vec<_>>::new();
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let pid = entry.file_name().to_str().and_then(|it| it.parse().ok());
            if let Some((pid, status)) = pid.and_then(|pid| Some((pid, Status::of(pid)?))) {
                children
                    .entry(status.parent)
                    .or_default()
                    .push((pid, status));
            }
        }
        let (mut members, mut next) = (children.remove(&self.keeper).unwrap_or_default(), 0);
        while let Some(&(pid, _)) = members.get(next) {
            members.extend(children.remove(&pid).unwrap_or_default());
            next += 1;
        }
        members.retain(|(_, status)| !status.is_helper);
        members
    }
}
