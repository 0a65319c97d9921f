//! The paper's sections 5.1 and 5.2: getpid, and vector open and close.

use std::hint::black_box;
use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use limen_anycall::{Batch, Engine, Routine, Target, routine};
use rustix::fs::{Mode, OFlags};

use super::{add_load, call};
use crate::Report;
use crate::clock::{Clock, time};
use crate::report::{interleave, paired};

/// As in the paper: each routine is invoked this often, with up to [`MAX_CALLS`] calls.
const INVOCATIONS: u16 = 150;
const MAX_CALLS: u16 = 300;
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

pub fn getpid(report: &mut Report, clock: Clock) -> Result<()> {
    let pid = i64::from(std::process::id());
    let unit = format!("{} a call", clock.unit());
    for calls in CALLS {
        let [plain, anycall] = interleave(
            clock.rounds(),
            &[Engine::Native, Engine::Kernel],
            |&engine| {
                each(calls, || {
                    if engine == Engine::Native {
                        // rustix has the instruction inline, so this is as cheap as a plain call gets.
                        (0..calls).for_each(|_| _ = black_box(rustix::process::getpid()));
                    } else {
                        // SAFETY: the routine takes a count, and touches nothing.
                        let result = unsafe { call(getpid_routine(), engine, [calls.into()]) }?;
                        ensure!(result == pid, "getpid() is wrong");
                    }
                    Ok(())
                })
            },
        )?;
        let name = format!("getpid-{calls}");
        report.add(&name, "plain", &unit, &plain);
        report.add(&name, "anycall", &unit, &anycall);
        report.add_ratio(
            &name,
            ("anycall", &anycall),
            ("plain", &plain),
            clock.unit(),
        );
        if calls == MAX_CALLS {
            add_load(
                report,
                clock,
                "getpid",
                &[getpid_routine()],
                &paired(&plain, &anycall, |plain, anycall| plain - anycall),
            )?;
        }
    }
    Ok(())
}

/// Within one page, as that is cheapest to map.
#[repr(align(4096))]
struct Descriptors([i32; MAX_CALLS as usize]);

pub fn open_and_close(report: &mut Report, clock: Clock) -> Result<()> {
    let routines = [routine!(bench_open), routine!(bench_close)];
    routines
        .iter()
        .try_for_each(|routine| routine.load(None).map(drop))?;
    let unit = format!("{} a file", clock.unit());
    let mut uring = Batch::new(Engine::Uring)?;
    let mut descriptors = Descriptors([-1; MAX_CALLS as usize]);
    let mut owned: Vec<OwnedFd> = Vec::with_capacity(MAX_CALLS.into());

    for files in CALLS {
        let (count, targets) = (i64::from(files), vec![Target::new(c"."); files.into()]);
        let engines = [Engine::Native, Engine::Kernel, Engine::Uring];
        let [plain, anycall, linked] = interleave(clock.rounds(), &engines, |&engine| {
            each(files, || {
                match engine {
                    Engine::Kernel => {
                        let fds = descriptors.0.as_mut_ptr() as i64;
                        // SAFETY: the first fills the array, and the second closes what it opened.
                        let done = unsafe {
                            [
                                call(routines[0], engine, [c".".as_ptr() as i64, fds, count])?,
                                call(routines[1], engine, [fds, count])?,
                            ]
                        };
                        ensure!(
                            done == [count; 2],
                            "cannot open and close {count} temporary files"
                        );
                    }
                    Engine::Uring => {
                        let fds = uring.open(&targets, libc::O_TMPFILE | libc::O_RDWR, 0o600);
                        let fds = fds.into_iter().collect::<Result<_, _>>()?;
                        uring.close(fds).into_iter().collect::<Result<(), _>>()?;
                    }
                    _ => {
                        for _ in 0..files {
                            owned.push(rustix::fs::openat(
                                rustix::fs::CWD,
                                c".",
                                OFlags::TMPFILE | OFlags::RDWR,
                                Mode::RUSR | Mode::WUSR,
                            )?);
                        }
                        owned.clear();
                    }
                }
                Ok(())
            })
        })?;
        let name = format!("open-close-{files}");
        report.add(&name, "plain", &unit, &plain);
        report.add(&name, "anycall", &unit, &anycall);
        report.add(&name, "io_uring", &unit, &linked);
        report.add_ratio(
            &name,
            ("anycall", &anycall),
            ("plain", &plain),
            clock.unit(),
        );
        if files == MAX_CALLS {
            add_load(
                report,
                clock,
                "open-close",
                &routines,
                &paired(&plain, &anycall, |plain, anycall| (plain - anycall) / 2.0),
            )?;
        }
    }
    Ok(())
}
