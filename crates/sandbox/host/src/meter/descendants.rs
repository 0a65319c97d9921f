//! Finding the processes below a subreaper, and their CPU time.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::DirEntryExt;
use std::time::Duration;

use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::Pid;

/// A process: its pid, and the inode of its folder in /proc, which a new one does not inherit.
type Key = (i32, u64);

/// What /proc/PID/stat says. Times are in clock ticks.
#[derive(Clone, Copy, Default)]
pub struct Stat {
    pub pid: i32,
    pub parent: i32,
    start: u64,
    own_time: u64,
    /// That of the children that it has waited for.
    childrens_time: u64,
    /// Bytes, with those of files and those that others share.
    pub resident: u64,
}

impl Stat {
    fn of(pid: i32) -> Option<Self> {
        let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name before the bracket is the program's to choose.
        let rest = bytes.rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<_> = std::str::from_utf8(rest).ok()?.split_whitespace().collect();
        // By its number in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid,
            parent: field(4)?.try_into().ok()?,
            own_time: field(14)? + field(15)?,
            childrens_time: field(16)? + field(17)?,
            start: field(22)?,
            resident: field(24)? * page_size() as u64,
        })
    }
}

/// Not every kernel lists a process's children. So this goes through /proc, and remembers which
/// processes are not the run's.
pub struct Descendants {
    root: i32,
    /// Parents come before their children.
    members: Vec<Stat>,
    strangers: HashSet<Key>,
    /// The time that members which have ended were last seen with.
    ended_time: u64,
}

fn all_processes() -> HashSet<Key> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let key = |entry: fs::DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry.ino()));
    entries.filter_map(key).collect()
}

impl Descendants {
    pub fn new(root: Pid) -> Self {
        Self {
            root: root.as_raw_nonzero().get(),
            members: Vec::new(),
            strangers: HashSet::new(),
            ended_time: 0,
        }
    }

    pub fn members(&self) -> &[Stat] {
        &self.members
    }

    pub fn refresh(&mut self) {
        // In this order a child that is reaped meanwhile is missed once, and never counted twice.
        self.members.retain_mut(|member| {
            let now = Stat::of(member.pid).filter(|now| now.start == member.start);
            match now {
                Some(now) => *member = now,
                None => self.ended_time += member.own_time,
            }
            now.is_some()
        });
        let all = all_processes();
        self.strangers.retain(|key| all.contains(key));

        let ours = self
            .members
            .iter()
            .map(|member| member.pid)
            .chain([self.root]);
        let others = self.strangers.iter().map(|&(pid, _)| pid).chain([0]);
        let mut is_ours: HashMap<_, _> = (others
            .map(|pid| (pid, false))
            .chain(ours.map(|pid| (pid, true))))
        .collect();
        let unknown = all
            .into_iter()
            .filter(|(pid, _)| !is_ours.contains_key(pid));
        let mut new: Vec<_> = unknown
            .filter_map(|key| Some((key, Stat::of(key.0)?)))
            .collect();
        new.sort_by_key(|(_, stat)| (stat.start, stat.pid));
        for (key, stat) in new {
            // If its parent has just ended, it has another by the next time.
            let Some(&is_member) = is_ours.get(&stat.parent) else {
                continue;
            };
            is_ours.insert(stat.pid, is_member);
            match is_member {
                true => self.members.push(stat),
                false => _ = self.strangers.insert(key),
            }
        }
    }

    /// As of the last refresh.
    pub fn cpu_time(&self) -> Duration {
        let sum = |time: fn(&Stat) -> u64| self.members.iter().map(time).sum::<u64>();
        let orphans = Stat::of(self.root).unwrap_or_default().childrens_time;
        let reaped = orphans + sum(|member| member.childrens_time);
        // The kernel keeps no account of a child whose parent ignores SIGCHLD, but we saw it run.
        let ticks = sum(|member| member.own_time) + reaped.max(self.ended_time);
        Duration::from_millis(ticks * 1000 / clock_ticks_per_second())
    }
}
