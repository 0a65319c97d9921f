//! Starts, kills and judges the workers.

use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::kernel::{self, Resources};
use crate::parts::{self, PARTS};

/// The exit status of a worker that saw a wrong result.
pub const WRONG: i32 = 99;
/// Where `tools/scripts/soak.sh` puts the programs.
const SOAK: &str = "/limen-soak";
const LIMEN: &str = "/limen";
const TICK: Duration = Duration::from_millis(50);
/// An attempt that finishes no round for this long hangs. An emulator with KASAN takes seconds for one.
const HANG_TIMEOUT: Duration = Duration::from_secs(300);

struct Attempt {
    child: Child,
    has_failures: bool,
    /// It is killed at a random moment once the part has done this many rounds.
    due: u64,
    progress: (u64, Instant),
}

struct Worker {
    part: &'static str,
    /// Gets a byte for each round that was right.
    tally: File,
    attempt: Option<Attempt>,
    attempts: u64,
    kills: u64,
    errors: u64,
}

impl Worker {
    fn new(part: &'static str) -> Result<Self> {
        let mut options = File::options();
        Ok(Self {
            part,
            tally: options
                .create(true)
                .append(true)
                .open(format!("{part}.tally"))?,
            attempt: None,
            attempts: 0,
            kills: 0,
            errors: 0,
        })
    }

    fn rounds(&self) -> Result<u64> {
        Ok(self.tally.metadata()?.len())
    }

    fn start(&mut self, random: &mut Rng) -> Result<()> {
        let has_failures = self.attempts % 2 == 1;
        let mut command = Command::new(SOAK);
        let mut mode = if has_failures { "failing" } else { "normal" };
        if self.part == "libos" {
            command = Command::new(LIMEN);
            let io = ["anycall", "uring", "epoll"][usize::try_from(self.attempts % 3)?];
            command.args(["run", "--net", "--env", "LIMEN_VM", "--io", io, "--"]);
            // It remarks on each kill, so its messages are shown only after a failure.
            command.arg(SOAK).stderr(File::create("libos.log")?);
            if has_failures {
                // The delegate enters the kernel, and the program cannot turn failures on for it.
                mode = "normal";
                // SAFETY: this process has one thread, so its child may allocate.
                unsafe { command.pre_exec(kernel::inject_failures) };
            }
        }
        let seed = random.u64(..).to_string();
        command.args(["work", self.part, &seed, mode]);
        self.attempts += 1;
        match command
            .stdin(Stdio::null())
            .stdout(self.tally.try_clone()?)
            .spawn()
        {
            Ok(child) => {
                let rounds = self.rounds()?;
                self.attempt = Some(Attempt {
                    child,
                    has_failures,
                    // Some die as they start. The first two are short, for short runs.
                    due: rounds
                        + if self.attempts > 2 {
                            random.u64(..8)
                        } else {
                            1
                        },
                    progress: (rounds, Instant::now()),
                });
            }
            Err(_) if has_failures => self.errors += 1,
            Err(error) => return Err(error).context("cannot start a worker"),
        }
        Ok(())
    }

    fn check_exit(
        &mut self,
        attempt: &Attempt,
        status: ExitStatus,
        was_killed: bool,
    ) -> Result<()> {
        let part = self.part;
        let told = || fs::read_to_string(format!("{part}.log")).unwrap_or_default();
        ensure!(
            status.code() != Some(WRONG),
            "{part} saw a wrong result\n{}",
            told()
        );
        if was_killed && status.signal() == Some(libc::SIGKILL) {
            self.kills += 1;
        } else {
            ensure!(
                attempt.has_failures,
                "{part} ended with no failure injected ({status})\n{}",
                told()
            );
            self.errors += 1;
        }
        Ok(())
    }

    /// Looks after the present attempt, and with `must_end` ends it.
    fn watch(&mut self, random: &mut Rng, must_end: bool) -> Result<()> {
        let Some(mut attempt) = self.attempt.take() else {
            return Ok(());
        };
        let rounds = self.rounds()?;
        if let Some(status) = attempt.child.try_wait()? {
            return self.check_exit(&attempt, status, false);
        }
        if must_end || rounds >= attempt.due && random.u8(..20) == 0 {
            attempt.child.kill()?;
            let status = attempt.child.wait()?;
            return self.check_exit(&attempt, status, true);
        }
        if rounds > attempt.progress.0 {
            attempt.progress = (rounds, Instant::now());
        }
        ensure!(
            attempt.progress.1.elapsed() < HANG_TIMEOUT,
            "{} hangs",
            self.part
        );
        self.attempt = Some(attempt);
        Ok(())
    }
}

/// The kernel frees much after a grace period.
fn wait_for_release(before: &Resources) -> Result<()> {
    let start = Instant::now();
    loop {
        let after = Resources::now()?;
        if after == *before {
            return Ok(());
        }
        ensure!(
            start.elapsed() < HANG_TIMEOUT,
            "a leak: {after:?}, and at the start {before:?}"
        );
        thread::sleep(4 * TICK);
    }
}

pub fn run(duration: Duration, seed: u64) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    parts::create_tree()?;
    kernel::set("/proc/sys/kernel/bpf_spec_force", "1")?;
    kernel::arm_injectors()?;
    let before = Resources::now()?;
    let workers = PARTS.iter().map(|&(part, _)| Worker::new(part));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;

    let start = Instant::now();
    // However slow the machine, each part has been right, and has lived in both ways.
    let is_tried = |it: &Worker| it.attempts > 2 && it.rounds().is_ok_and(|rounds| rounds > 0);
    while start.elapsed() < duration || !workers.iter().all(is_tried) {
        for worker in &mut workers {
            // Once the time is up, those that are done leave the CPUs to the slow ones.
            let is_done = start.elapsed() >= duration && is_tried(worker);
            worker.watch(&mut random, is_done)?;
            if worker.attempt.is_none() && !is_done {
                worker.start(&mut random)?;
            }
        }
        thread::sleep(TICK);
    }
    println!("part        right rounds   kills   errors when failing");
    for worker in &mut workers {
        worker.watch(&mut random, true)?;
        let Worker {
            part,
            kills,
            errors,
            ..
        } = *worker;
        println!(
            "{part:<10} {:>13} {kills:>7} {errors:>21}",
            worker.rounds()?
        );
    }
    println!("{} seconds, seed {seed}", start.elapsed().as_secs());
    let injected = kernel::injected()?;
    println!("{injected} allocations were made to fail");
    ensure!(injected > 0, "the injectors did nothing");
    wait_for_release(&before)
}
