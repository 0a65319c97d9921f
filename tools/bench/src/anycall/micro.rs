//! The paper's sections 5.1 and 5.2: getpid, and vector open and close.

use std::hint::black_box;
use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use limen_anycall::{Batch, Engine, Routine, Target, routine};
use rustix::fs::{CWD, Mode, OFlags};

use super::{add_barriers, add_load, call};
use crate::Report;
use crate::clock::{Clock, time};
use crate::report::{Samples, interleave, paired};

/// As in the paper: each routine is invoked this often, with up to [`MAX_CALLS`] calls.
const INVOCATIONS: u16 = 150;
pub const MAX_CALLS: u16 = 300;
/// The break-even point comes from the last.
const CALLS: [u16; 5] = [1, 4, 16, 150, MAX_CALLS];

pub fn getpid_routine() -> &'static Routine {
    routine!(bench_getpid)
}

/// The cost of one of the `calls` that each invocation of `work` makes.
fn each(calls: u16, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    Ok(time(|| (0..INVOCATIONS).try_for_each(|_| work()))?
        / f64::from(INVOCATIONS)
        / f64::from(calls))
}

fn getpid_on(engine: Engine, calls: u16) -> Result<()> {
    if engine == Engine::Native {
        // rustix has the instruction inline, so this is as cheap as a plain call gets.
        (0..calls).for_each(|_| _ = black_box(rustix::process::getpid()));
        return Ok(());
    }
    // SAFETY: the routine takes a count, and touches nothing.
    let pid = unsafe { call(getpid_routine(), engine, [calls.into()]) }?;
    ensure!(pid > 0, "getpid() failed");
    Ok(())
}

/// Adds what getpid costs with `calls` in a run, and returns what AnyCall saves on each.
pub fn compare_getpid(
    report: &mut Report,
    clock: Clock,
    name: &str,
    calls: u16,
) -> Result<Samples> {
    let unit = format!("{} a call", clock.unit());
    let engines = [Engine::Native, Engine::Kernel];
    let measure = |&engine: &Engine| each(calls, || getpid_on(engine, calls));
    let [plain, anycall] = interleave(clock.rounds(), &engines, measure)?;
    report.add(name, "plain", &unit, &plain);
    report.add(name, "anycall", &unit, &anycall);
    report.add_ratio(name, ("anycall", &anycall), ("plain", &plain), clock.unit());
    Ok(paired(&plain, &anycall, |plain, anycall| plain - anycall))
}

pub fn getpid(report: &mut Report, clock: Clock) -> Result<()> {
    let mut saving = Vec::new();
    for calls in CALLS {
        saving = compare_getpid(report, clock, &format!("getpid-{calls}"), calls)?;
    }
    add_load(report, clock, "getpid", &[getpid_routine()], &saving)?;
    add_barriers(report, clock, "getpid", &[getpid_routine()], || {
        getpid_on(Engine::Kernel, MAX_CALLS).map(|()| MAX_CALLS.into())
    })
}

/// Opens unnamed files in the working directory, and then closes them all.
#[repr(C, align(4096))]
struct Files {
    /// Within one page, as that is cheapest to map.
    raw: [i32; MAX_CALLS as usize],
    owned: Vec<OwnedFd>,
    targets: [Target<'static>; MAX_CALLS as usize],
    uring: Batch,
}

pub fn vector_routines() -> [&'static Routine; 2] {
    [routine!(bench_open), routine!(bench_close)]
}

impl Files {
    fn open_and_close(&mut self, engine: Engine, files: u16) -> Result<()> {
        match engine {
            Engine::Kernel => {
                let ([open, close], count) = (vector_routines(), files.into());
                let (folder, fds) = (c".".as_ptr() as i64, self.raw.as_mut_ptr() as i64);
                // SAFETY: it fills at most the array.
                let opened = unsafe { call(open, engine, [folder, fds, count]) }?;
                // SAFETY: it closes what has just been opened.
                let closed = unsafe { call(close, engine, [fds, opened]) }?;
                ensure!(closed == count, "cannot open and close {count} files");
            }
            Engine::Uring => {
                let targets = &self.targets[..files.into()];
                let fds = self
                    .uring
                    .open(targets, libc::O_TMPFILE | libc::O_RDWR, 0o600);
                let fds = fds.into_iter().collect::<Result<_, _>>()?;
                self.uring
                    .close(fds)
                    .into_iter()
                    .collect::<Result<(), _>>()?;
            }
            _ => {
                let (flags, mode) = (OFlags::TMPFILE | OFlags::RDWR, Mode::RUSR | Mode::WUSR);
                for _ in 0..files {
                    self.owned.push(rustix::fs::openat(CWD, c".", flags, mode)?);
                }
                self.owned.clear();
            }
        }
        Ok(())
    }
}

pub fn open_and_close(report: &mut Report, clock: Clock) -> Result<()> {
    for routine in vector_routines() {
        routine.load(None)?;
    }
    let mut files = Files {
        raw: [-1; MAX_CALLS as usize],
        owned: Vec::with_capacity(MAX_CALLS.into()),
        targets: [Target::new(c"."); MAX_CALLS as usize],
        uring: Batch::new(Engine::Uring)?,
    };
    let unit = format!("{} a file", clock.unit());
    let engines = [Engine::Native, Engine::Kernel, Engine::Uring];
    let mut saving = Vec::new();
    for count in CALLS {
        let measure = |&engine: &Engine| each(count, || files.open_and_close(engine, count));
        let [plain, anycall, uring] = interleave(clock.rounds(), &engines, measure)?;
        let name = format!("open-close-{count}");
        report.add(&name, "plain", &unit, &plain);
        report.add(&name, "anycall", &unit, &anycall);
        report.add(&name, "io_uring", &unit, &uring);
        report.add_ratio(
            &name,
            ("anycall", &anycall),
            ("plain", &plain),
            clock.unit(),
        );
        saving = paired(&plain, &anycall, |plain, anycall| (plain - anycall) / 2.0);
    }
    add_load(report, clock, "open-close", &vector_routines(), &saving)?;
    add_barriers(report, clock, "open-close", &vector_routines(), || {
        files.open_and_close(Engine::Kernel, MAX_CALLS)?;
        Ok(2.0 * f64::from(MAX_CALLS))
    })
}
