//! The experiments of "AnyCall: Fast and Flexible System-Call Aggregation" by Gerhorst,
//! Herzog, Reif, Schröder-Preikschat and Hönig, and Limen's own tools beside their peers.

mod jobs;
mod linked;
mod micro;
mod native;
mod search;
mod tree;
mod watched;

use std::io::Read;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use limen_anycall::{Engine, Routine};

use crate::clock::{Clock, time};
use crate::report::{Samples, paired};
use crate::{Report, guest};

/// What the searches look for, as the paper does.
const MAGIC: &str = "#!/bin/sh";

/// Where the files to search are.
#[derive(Debug)]
pub enum Files {
    /// In a tree.
    Tree(PathBuf),
    /// On stdin, as a host sends them to its guest.
    Stdin,
}

/// Which measurements to make.
#[derive(Debug)]
pub struct Options {
    /// What to search.
    pub files: Files,
    /// Those that need the Limen kernel. They boot a guest unless this kernel will do.
    pub kernel: bool,
    /// Those that compare io_uring with plain calls on this machine.
    pub native: bool,
}

/// The routines that Limen ships, and those of these benchmarks.
pub(crate) fn routines() -> Vec<&'static Routine> {
    let own = [micro::getpid_routine(), search::search_routine()];
    [
        limen_anycall::built_in_routines(),
        micro::vector_routines(),
        own,
    ]
    .concat()
}

/// Runs the benchmarks. `limen` is the program that has `vm`, `find` and `bench`.
pub fn run(limen: &Path, options: &Options) -> Result<Report> {
    let clock = Clock::here()?;
    let mut report = Report::default();
    report.note_machine();
    report.note("clock", clock.unit());

    if let (Files::Tree(tree), true, Clock::Hardware) = (&options.files, options.native, clock) {
        native::run(&mut report, limen, tree)?;
    }
    if options.kernel {
        let heads = match &options.files {
            Files::Tree(tree) => tree::pack(tree)?,
            Files::Stdin => {
                let mut heads = Vec::new();
                io::stdin().read_to_end(&mut heads)?;
                heads
            }
        };
        let here = micro::getpid_routine().load(None);
        if here.is_ok() || clock == Clock::Instructions {
            here?;
            in_this_kernel(&mut report, clock, &heads)?;
        } else {
            in_guest(&mut report, limen, &heads)?;
        }
    }
    Ok(report)
}

fn in_this_kernel(report: &mut Report, clock: Clock, heads: &[u8]) -> Result<()> {
    let dir = tempfile::tempdir_in("/dev/shm").context("cannot make a folder in /dev/shm")?;
    let home = env::current_dir()?;
    env::set_current_dir(&dir)?;
    let result = (|| {
        eprintln!("bench: copying the tree to tmpfs");
        let paths = tree::unpack(heads)?;
        report.note("files", paths.len());
        // Two parts change the machine, so they are left out unless it is the guest.
        let is_guest = clock == Clock::Instructions;
        if is_guest {
            eprintln!("bench: whole commands");
            jobs::run(report, paths.len())?;
        }
        eprintln!("bench: getpid");
        micro::getpid(report, clock)?;
        eprintln!("bench: vector open and close");
        micro::open_and_close(report, clock)?;
        eprintln!("bench: file search");
        search::run(report, clock, &paths)?;
        eprintln!("bench: find and du");
        search::walks(report, clock, paths.len())?;
        if is_guest {
            eprintln!("bench: under a seccomp filter, and with audit on");
            watched::run(report, &paths)?;
        }
        Ok(())
    })();
    env::set_current_dir(home)?;
    result
}

fn in_guest(report: &mut Report, limen: &Path, heads: &[u8]) -> Result<()> {
    eprintln!("bench: booting the Limen kernel, to count guest instructions");
    let mut command = guest::command(limen, "safefetch=on", "anycall");
    command.args(["--only", "kernel", "--tree", "-"]);
    report
        .add_guest(&guest::results(&mut command, heads)?)
        .context("cannot read the guest's results")
}

/// Runs a routine, which must not be cut short, and returns its result.
///
/// # Safety
///
/// As for [`Routine::call`].
unsafe fn call<const N: usize>(routine: &Routine, engine: Engine, args: [i64; N]) -> Result<i64> {
    // SAFETY: this function has the contract of `Routine::call`: the routine expects `args`.
    let run = unsafe { routine.call(engine, args) }?;
    ensure!(!run.stopped(), "a signal interrupted the measurement");
    Ok(run.value)
}

/// Adds what loading `routines` costs, and after how many system calls that has paid off
/// if each saves `saving`. Loading is all of it: reading the kernel's BTF, verifying, JIT.
fn add_load(
    report: &mut Report,
    clock: Clock,
    name: &str,
    routines: &[&'static Routine],
    saving: &[f64],
) -> Result<()> {
    let mut loads = Samples::new();
    for _ in saving {
        for routine in routines {
            // SAFETY: a routine notices that its descriptor is gone and loads again, and
            // nothing else has borrowed it.
            unsafe { rustix::io::close(routine.load(None)?.as_raw_fd()) };
        }
        loads.push(time(|| {
            routines
                .iter()
                .try_for_each(|routine| Ok(routine.load(None).map(drop)?))
        })?);
    }
    report.add(&format!("{name}-load"), "anycall", clock.unit(), &loads);
    // Where AnyCall saves nothing, it never pays off, and there is no such figure.
    if saving.iter().all(|&saving| saving > 0.0) {
        let calls = paired(&loads, saving, |load, saving| load / saving);
        report.add(
            &format!("{name}-break-even"),
            "anycall",
            &format!("system calls, by {}", clock.unit()),
            &calls,
        );
    }
    Ok(())
}

/// Adds how many barriers `routines` execute in `work`, as [`crate::barriers::executed`] counts.
/// On hardware the time has them already, and kernel breakpoints may be forbidden.
fn add_barriers(
    report: &mut Report,
    clock: Clock,
    name: &str,
    routines: &[&'static Routine],
    work: impl FnMut() -> Result<f64>,
) -> Result<()> {
    if clock == Clock::Instructions {
        let programs = routines.iter().map(|routine| routine.load(None));
        let count = crate::barriers::executed(&programs.collect::<Result<Vec<_>, _>>()?, work)?;
        report.add(
            &format!("{name}-barriers"),
            "anycall",
            "barriers executed a system call",
            &[count],
        );
    }
    Ok(())
}
