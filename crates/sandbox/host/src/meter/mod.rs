//! The limits on a whole run: its time, its CPU time, its memory and its room on disk.
//!
//! The *meter* measures the keeper's descendants. It is a process of its own, outside the job's
//! group, so that it goes on while the supervisor is stopped, which the program can bring about.

mod cgroup;
mod descendants;
mod disk;
mod memory;

use std::os::fd::{AsFd, OwnedFd};
use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};
use std::{fmt, io};

use anyhow::{Context, Result, bail};
use limen_policy::fs::tmp::PrivateTmp;
use limen_policy::fs::usage::Usage;
use limen_policy::{Limits, Policy, Seconds, Size, budget};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{SendFlags, Shutdown, send, shutdown};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, kill_process, waitpid};

use crate::OWN_FAILURE;
use crate::say::say;
use cgroup::Cgroup;
use descendants::Descendants;
use disk::DiskGauge;
use memory::Gauge;

/// Tells the keeper why its link is about to end. No signal has this number.
pub const LIMIT_PASSED: u8 = u8::MAX - 1;

/// What `timeout` exits with.
const TIMED_OUT: u8 = 124;
/// How long the program has to tidy up between `SIGTERM` and `SIGKILL`, once its time is over.
const GRACE: Duration = Duration::from_secs(1);

/// The longest and the shortest time between two samples.
const SLOWEST: Duration = Duration::from_millis(50);
const FASTEST: Duration = Duration::from_millis(5);
/// About the most bytes that a program can fault in per second. Near its limit we look sooner.
const FILL_RATE: f64 = 4e9;
/// After a sample we rest at least this many times as long as it kept a CPU busy.
const REST: u32 = 4;

/// A limit that the run has passed.
#[derive(Clone, Copy)]
enum Excess {
    Time(Duration),
    Cpu(Duration),
    Memory(u64),
    Disk(u64),
    /// The folders that the limit on disk is for cannot be measured.
    Unmeasured,
}

impl Excess {
    /// The run's exit status: what `timeout`, `RLIMIT_CPU`, the OOM killer and
    /// `RLIMIT_FSIZE` would give.
    fn status(self) -> u8 {
        let by = |signal: i32| 128 + signal.to_le_bytes()[0];
        match self {
            Self::Time(_) => TIMED_OUT,
            Self::Cpu(_) => by(libc::SIGXCPU),
            Self::Memory(_) => by(libc::SIGKILL),
            Self::Disk(_) | Self::Unmeasured => by(libc::SIGXFSZ),
        }
    }
}

impl fmt::Display for Excess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, flag, key) = match *self {
            Self::Time(limit) => (
                format!("took more than {}", Seconds(limit)),
                "--timeout",
                "timeout",
            ),
            Self::Cpu(limit) => (
                format!("used more than {} of CPU time", Seconds(limit)),
                "--max-cpu",
                "cpu",
            ),
            Self::Memory(limit) => (
                format!("used more than {} of memory", Size(limit)),
                "--max-memory",
                "memory",
            ),
            Self::Disk(limit) => (
                format!(
                    "put more than {} in its private folders and overlays",
                    Size(limit)
                ),
                "--max-disk",
                "disk",
            ),
            Self::Unmeasured => {
                return f.write_str(
                    "the run was ended because its folders are too deep to measure for --max-disk",
                );
            }
        };
        write!(
            f,
            "the run was ended because it {what}; raise {flag} (limits.{key} in a manifest)"
        )
    }
}

fn is_sampled(limits: &Limits) -> bool {
    limits.cpu.is_some() || limits.memory.is_some()
}

/// The supervisor's side: what is set up before the keeper starts.
pub struct Limiter {
    limits: Limits,
    cgroup: Option<Cgroup>,
    /// The folders that count for the limit on disk.
    stored: Usage,
    /// The meter, and the pipe whose closing ends it.
    meter: Option<(Pid, OwnedFd)>,
}

impl Limiter {
    pub fn new(limits: Limits) -> Result<Self> {
        (limits.memory.map(budget::set).transpose()).context("cannot limit the run's memory")?;
        let cgroup = is_sampled(&limits).then(|| Cgroup::new(limits.memory));
        Ok(Self {
            limits,
            cgroup: cgroup.flatten(),
            stored: Usage::default(),
            meter: None,
        })
    }

    /// Names the folders in which the run stores things. Call it before [`Self::start`].
    pub fn add_folders(&mut self, policy: &Policy, tmp: Option<&PrivateTmp>) -> io::Result<()> {
        let stores = policy
            .tree
            .overlays
            .iter()
            .map(|it| it.layers.folder.as_fd());
        let folders = stores.chain(tmp.map(PrivateTmp::outer));
        for folder in folders.filter(|_| self.limits.disk.is_some()) {
            self.stored.add(folder)?;
        }
        Ok(())
    }

    /// For the keeper, before it starts anything.
    pub fn enter(&self) -> Result<()> {
        (self.cgroup.iter().try_for_each(Cgroup::enter)).context("cannot enter the run's cgroup")
    }

    /// Starts the meter, if anything is limited. `link` is the supervisor's to the keeper.
    ///
    /// # Safety
    /// The process must have one thread.
    pub unsafe fn start(
        &mut self,
        keeper: Pid,
        link: &OwnedFd,
        tmp: Option<&PrivateTmp>,
    ) -> io::Result<()> {
        let limits = &self.limits;
        if limits.timeout.is_none() && limits.disk.is_none() && !is_sampled(limits) {
            return Ok(());
        }
        let (lifeline, held) = pipe_with(PipeFlags::CLOEXEC)?;
        let mut folders = Usage::default();
        tmp.iter().try_for_each(|tmp| folders.add(tmp.outer()))?;
        let meter = Meter {
            limits: self.limits,
            cgroup: self.cgroup.as_ref(),
            descendants: Descendants::new(keeper),
            gauge: Gauge::new(keeper.as_raw_nonzero().get(), folders)?,
            disk: DiskGauge::new(std::mem::take(&mut self.stored)),
            supervisor: getpid(),
            lifeline,
        };
        // SAFETY: with one thread, the child is a whole copy of this process.
        let child = limen_policy::fault::checked(unsafe { libc::fork() })?;
        let Some(child) = Pid::from_raw(child) else {
            drop(held);
            // If it fails, the run must not go on without its limits.
            let status = std::panic::catch_unwind(AssertUnwindSafe(|| meter.run(link)));
            _ = status
                .as_ref()
                .inspect_err(|_| _ = shutdown(link, Shutdown::Write));
            // SAFETY: it ends without returning into the supervisor's callers.
            unsafe { libc::_exit(status.unwrap_or(OWN_FAILURE).into()) }
        };
        self.meter = Some((child, held));
        Ok(())
    }

    /// Call when the keeper has ended, before it is reaped. Gives the status, if a limit ended the run.
    pub fn finish(&mut self) -> Result<Option<u8>> {
        let Some((meter, held)) = self.meter.take() else {
            return Ok(None);
        };
        drop(held);
        let ended = retry_on_intr(|| waitpid(Some(meter), WaitOptions::empty()))?;
        match ended.and_then(|(_, status)| status.exit_status()) {
            Some(0) => Ok(None),
            Some(status) => Ok(status.try_into().ok()),
            None => bail!("the meter was killed, so the run's limits may not have held"),
        }
    }
}

impl Drop for Limiter {
    fn drop(&mut self) {
        self.cgroup.iter().for_each(Cgroup::remove);
    }
}

struct Meter<'a> {
    limits: Limits,
    cgroup: Option<&'a Cgroup>,
    descendants: Descendants,
    gauge: Gauge,
    disk: DiskGauge,
    supervisor: Pid,
    /// It closes when the run has ended, or the supervisor has.
    lifeline: OwnedFd,
}

impl Meter<'_> {
    /// The whole life of the meter. Gives the status for the limit that was passed, or 0.
    fn run(mut self, link: &OwnedFd) -> u8 {
        _ = rustix::thread::set_name(c"limen-meter");
        _ = rustix::process::setpgid(None, None);
        let timeout = self.limits.timeout.unwrap_or(Duration::MAX);
        let excess = match self.watch_for(timeout) {
            Ok(true) => Excess::Time(timeout),
            // The kernel may have been quicker than we.
            Ok(false) => match self.limits.memory {
                Some(limit) if self.cgroup.is_some_and(Cgroup::has_run_out) => {
                    Excess::Memory(limit)
                }
                // An overlay outlasts a run that ends between two samples.
                _ => match self.limits.disk {
                    Some(limit)
                        if self
                            .disk
                            .count(&mut self.descendants)
                            .is_ok_and(|it| it > limit) =>
                    {
                        Excess::Disk(limit)
                    }
                    _ => return 0,
                },
            },
            Err(excess) => excess,
        };
        // A stderr that nobody reads must not keep the run going.
        let stderr = rustix::stdio::stderr();
        let is_writable = is_ready(PollFd::new(&stderr, PollFlags::OUT), Duration::ZERO);
        if is_writable {
            say(excess);
        }
        if let Excess::Time(_) = excess {
            self.signal_supervisor(Signal::TERM);
            self.signal_supervisor(Signal::CONT);
            _ = self.watch_for(GRACE);
        }
        // The keeper kills the run when its link ends.
        _ = send(
            link,
            &[LIMIT_PASSED],
            SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
        );
        _ = shutdown(link, Shutdown::Write);
        while self.rest(SLOWEST) {
            self.signal_supervisor(Signal::CONT);
        }
        if !is_writable {
            say(excess);
        }
        excess.status()
    }

    fn signal_supervisor(&self, signal: Signal) {
        if getppid() == Some(self.supervisor) {
            _ = kill_process(self.supervisor, signal);
        }
    }

    /// Waits that long. False if the run has ended.
    fn rest(&self, time: Duration) -> bool {
        !is_ready(PollFd::new(&self.lifeline, PollFlags::IN), time)
    }

    /// Takes samples for that long. False if the run has ended before.
    fn watch_for(&mut self, time: Duration) -> Result<bool, Excess> {
        let start = Instant::now();
        while let Some(left) = time.checked_sub(start.elapsed()) {
            let pause = match is_sampled(&self.limits) || self.limits.disk.is_some() {
                true => {
                    let before = thread_time();
                    let pause = self.sample()?.min(self.sample_disk()?);
                    pause.max((thread_time() - before) * REST)
                }
                false => left,
            };
            if !self.rest(pause.min(left)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Gives the time until the next sample.
    fn sample_disk(&mut self) -> Result<Duration, Excess> {
        let Some(limit) = self.limits.disk else {
            return Ok(SLOWEST);
        };
        match self.disk.read(&mut self.descendants, limit) {
            Ok(used) if used <= limit => Ok(until_full(used, limit)),
            Ok(_) => Err(Excess::Disk(limit)),
            // The keeper removes the private folders when the run ends.
            Err(error) if error.kind() == io::ErrorKind::NotFound && !self.rest(GRACE) => {
                Ok(FASTEST)
            }
            Err(_) => Err(Excess::Unmeasured),
        }
    }

    /// The same, for CPU time and memory.
    fn sample(&mut self) -> Result<Duration, Excess> {
        if !is_sampled(&self.limits) {
            return Ok(SLOWEST);
        }
        let cpu = self.cgroup.map(Cgroup::cpu_time).unwrap_or_else(|| {
            self.descendants.refresh();
            self.descendants.cpu_time()
        });
        if let Some(limit) = self.limits.cpu.filter(|&limit| cpu > limit) {
            return Err(Excess::Cpu(limit));
        }
        let Some(limit) = self.limits.memory else {
            return Ok(SLOWEST);
        };
        let used = match self.cgroup {
            Some(cgroup) => cgroup.memory(),
            None => self.gauge.read(&self.descendants, limit),
        };
        if self.cgroup.map_or(used > limit, Cgroup::has_run_out) {
            return Err(Excess::Memory(limit));
        }
        budget::note_used(used);
        Ok(until_full(used, limit))
    }
}

fn until_full(used: u64, limit: u64) -> Duration {
    Duration::from_secs_f64(limit.saturating_sub(used) as f64 / FILL_RATE).clamp(FASTEST, SLOWEST)
}

fn is_ready(file: PollFd, within: Duration) -> bool {
    matches!(poll(&mut [file], within.try_into().ok().as_ref()), Ok(1..))
}

/// The CPU time that this thread has used.
fn thread_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    time.try_into().unwrap_or_default()
}
