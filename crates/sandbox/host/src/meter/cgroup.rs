//! A cgroup (version 2) for the run, below the caller's own, so that the caller's limits still hold.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, process};

const MOUNT: &str = "/sys/fs/cgroup";

/// How systemd marks a cgroup that it has delegated. It tells root that the cgroup is its to change.
const MARKS: [&str; 2] = ["user.delegate", "trusted.delegate"];

pub struct Cgroup {
    path: PathBuf,
    /// Where the supervisor has gone. A cgroup cannot both hold processes and limit its children.
    refuge: Option<PathBuf>,
}

fn read(cgroup: &Path, file: &str) -> String {
    fs::read_to_string(cgroup.join(file)).unwrap_or_default()
}

fn has_memory(cgroup: &Path, file: &str) -> bool {
    read(cgroup, file)
        .split_whitespace()
        .any(|it| it == "memory")
}

fn move_to(cgroup: &Path) -> io::Result<()> {
    fs::write(cgroup.join("cgroup.procs"), "0")
}

/// Whether this process has the cgroup to itself, to do with as it likes.
fn is_delegated(cgroup: &Path) -> bool {
    let is_marked = |mark| rustix::fs::getxattr(cgroup, mark, &mut [0u8; 8]).is_ok();
    has_memory(cgroup, "cgroup.controllers")
        && read(cgroup, "cgroup.procs").trim() == process::id().to_string()
        && (!rustix::process::geteuid().is_root() || MARKS.into_iter().any(is_marked))
}

impl Cgroup {
    /// `None` if the user has none to delegate.
    pub fn new(memory: Option<u64>) -> Option<Self> {
        let own = fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = Path::new(MOUNT).join(own.lines().find_map(|line| line.strip_prefix("0::/"))?);
        let is_ready = has_memory(&own, "cgroup.subtree_control");
        if !is_ready && !is_delegated(&own) {
            return None;
        }
        let cgroup = Self {
            path: own.join(format!("limen-{}", process::id())),
            refuge: (!is_ready).then(|| own.join("limen-supervisor")),
        };
        fs::create_dir(&cgroup.path).ok()?;
        let made = cgroup.set_up(&own, memory);
        made.inspect_err(|_| cgroup.remove()).ok().map(|()| cgroup)
    }

    fn set_up(&self, own: &Path, memory: Option<u64>) -> io::Result<()> {
        if let Some(refuge) = &self.refuge {
            fs::create_dir(refuge)?;
            move_to(refuge)?;
            fs::write(own.join("cgroup.subtree_control"), "+memory")?;
        }
        let Some(bytes) = memory else { return Ok(()) };
        // Or the run could go on in swap. A kernel without swap lacks the file.
        let swap = self.path.join("memory.swap.max");
        if swap.exists() {
            fs::write(swap, "0")?;
        }
        fs::write(self.path.join("memory.max"), bytes.to_string())
    }

    /// Moves this process in.
    pub fn enter(&self) -> io::Result<()> {
        move_to(&self.path)
    }

    /// Undoes [`Self::new`], once all processes have left. Whoever owns the parent clears up the rest.
    pub fn remove(&self) {
        _ = fs::remove_dir(&self.path);
        if let (Some(refuge), Some(own)) = (&self.refuge, self.path.parent()) {
            _ = fs::write(own.join("cgroup.subtree_control"), "-memory");
            _ = move_to(own).and_then(|()| fs::remove_dir(refuge));
        }
    }

    fn counter(&self, file: &str, name: &str) -> u64 {
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
        read(&self.path, file).lines().find_map(value).unwrap_or(0)
    }

    pub fn cpu_time(&self) -> Duration {
        Duration::from_micros(self.counter("cpu.stat", "usage_usec"))
    }

    /// The bytes that the kernel cannot take back.
    pub fn memory(&self) -> u64 {
        self.counter("memory.stat", "anon") + self.counter("memory.stat", "shmem")
    }

    /// Whether the kernel has killed a process for this cgroup's limit, and not for the machine's.
    pub fn has_run_out(&self) -> bool {
        ["oom", "oom_kill"]
            .iter()
            .all(|name| self.counter("memory.events", name) > 0)
    }
}
