//! The experiments of "SafeFetch: Practical Double-Fetch Protection with Kernel-Fetch Caching"
//! by Duta, Aloserij and Giuffrida.
//!
//! The mode is fixed at boot, so one guest measures each, and the host compares them.

mod applications;
mod bandwidth;
mod compare;
mod fetching;
mod latency;
mod meter;
mod processes;
mod scaling;
mod streams;

use std::path::Path;
use std::{env, io};

use anyhow::{Context, Result};

use crate::clock::Clock;
use crate::{Report, guest};
use meter::Meter;

/// The groups of cases. Each case's name starts with its group's.
type Group = (&'static str, fn(&mut Meter) -> Result<()>);
const GROUPS: [Group; 6] = [
    ("latency", latency::run),
    ("fetching", fetching::run),
    ("bandwidth", bandwidth::run),
    ("osbench", processes::osbench),
    ("application", applications::run),
    ("scaling", scaling::run),
];

/// Boots the Limen kernel with SafeFetch off and on, and compares the cases whose names
/// contain `filter`. `limen` is the program that has `vm` and `bench`.
pub fn run(limen: &Path, filter: &str) -> Result<Report> {
    let boot = |mode: &str| {
        eprintln!("bench: booting with safefetch={mode}, to count guest instructions");
        let parameters = format!("safefetch={mode} test_safefetch.enable=1");
        let mut command = guest::command(limen, &parameters, "safefetch");
        command.arg("--here").arg(format!("--case={filter}"));
        guest::results(&mut command, &[])
    };
    compare::compare(&boot("off")?, &boot("on")?).context("cannot read the guests' results")
}

/// Measures this kernel, in the mode that it was booted in. This takes root, and changes
/// SafeFetch's settings for a while.
pub fn run_here(filter: &str) -> Result<Report> {
    limen_safefetch::remove_abandoned_tracers();
    let mut meter = Meter::new(Clock::here()?, limen_safefetch::mode()?, filter);
    let dir = tempfile::tempdir_in("/dev/shm").context("cannot make a folder in /dev/shm")?;
    let home = env::current_dir()?;
    env::set_current_dir(&dir)?;
    let pass = |meter: &mut Meter| {
        let mut groups = GROUPS.iter();
        groups.try_for_each(|&(name, cases)| meter.group(name, cases))
    };
    let result = pass(&mut meter).and_then(|()| {
        if meter.start_tracing()? {
            pass(&mut meter)?;
        }
        Ok(())
    });
    env::set_current_dir(home)?;
    result.and_then(|()| meter.finish())
}

/// The result of a libc function that fails with -1.
fn checked<T: PartialOrd + Default>(result: T) -> io::Result<T> {
    if result < T::default() {
        return Err(io::Error::last_os_error());
    }
    Ok(result)
}
