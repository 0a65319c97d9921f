//! The experiments that `workloads/libos.c` makes, and the start of a program.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::job::Job;
use super::options::Variant;
use super::setup::{Cpus, Setup};
use super::table::{Table, Unit};
use crate::Report;
use crate::clock::time;

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/workloads"));
const INPUT_SIZE: usize = 32 << 20;
const THREADS: [u32; 4] = [1, 2, 4, 8];
const SIZES: [u32; 6] = [64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10];

/// Puts the program and its input into the folder.
pub fn install(setup: &Setup) -> Result<PathBuf> {
    let program = setup.dir().join("workloads");
    if !program.exists() {
        fs::write(&program, PROGRAM)?;
        fs::set_permissions(&program, Permissions::from_mode(0o700))?;
        let mut input = File::create(setup.dir().join("input"))?;
        input.write_all(&vec![b'x'; INPUT_SIZE])?;
        // Or the kernel would write it back in the middle of a measurement.
        input.sync_all()?;
    }
    Ok(program)
}

/// Gives the nanoseconds of an operation for each `WORKLOAD:NUMBER`.
pub fn time_points(
    setup: &Setup,
    variant: Variant,
    cpus: Cpus,
    points: &[String],
    on_start: impl FnOnce(&Job),
) -> Result<Vec<f64>> {
    let program = install(setup).context("cannot write the workloads")?;
    let mut command = setup.command(variant, cpus, &program);
    command
        .arg(setup.plan.slice().as_millis().to_string())
        .args(points);
    let mut output = String::new();
    let outside = time(|| {
        let job = Job::start(&mut command)?;
        on_start(&job);
        job.finish().map(|text| output = text)
    })?;
    let values = output.split_whitespace().map(str::parse);
    let values: Vec<f64> = values.collect::<Result<_, _>>()?;
    ensure!(values.len() == 2 * points.len(), "results are missing");
    let inside: f64 = values.chunks(2).map(|pair| pair[1]).sum();
    ensure!(inside <= outside, "the program's clock runs fast");
    Ok(values.chunks(2).map(|pair| pair[1] / pair[0]).collect())
}

/// Gives the nanoseconds of an operation for each number, with all threads' operations counted.
fn measure(
    setup: &Setup,
    report: &mut Report,
    cpus: Cpus,
    workloads: &[&str],
    numbers: &[u32],
) -> Result<Table> {
    let points = workloads
        .iter()
        .flat_map(|name| numbers.iter().map(move |n| format!("{name}:{n}")));
    let points: Vec<_> = points.collect();
    setup.rounds(report, &workloads.join(", "), |variant| {
        time_points(setup, variant, cpus, &points, |_| ())
    })
}

fn by_threads(setup: &Setup, report: &mut Report, workloads: &[&str]) -> Result<()> {
    let table = measure(setup, report, Cpus::OneSpare, workloads, &THREADS)?;
    let points = workloads
        .iter()
        .flat_map(|&name| THREADS.map(|threads| (name, threads)));
    for (index, (name, threads)) in points.enumerate() {
        let column = table.column(|round| round[index]);
        column.add(report, &format!("{name}-{threads}t"), Unit::Cost("ns"));
        if (name, threads) == ("fstat", 1) {
            column.add_excess(report, "fstat-added", "ns more than native");
        }
    }
    Ok(())
}

fn by_size(setup: &Setup, report: &mut Report, name: &str) -> Result<()> {
    let table = measure(setup, report, Cpus::OneSpare, &[name], &SIZES)?;
    for (index, size) in SIZES.into_iter().enumerate() {
        let column = table.column(|round| f64::from(size) / round[index] * 1e3);
        column.add(report, &format!("{name}-{size}"), Unit::Rate("MB/s"));
    }
    Ok(())
}

pub fn mutex(setup: &Setup, report: &mut Report) -> Result<()> {
    by_threads(setup, report, &["mutex"])
}

pub fn calls(setup: &Setup, report: &mut Report) -> Result<()> {
    by_threads(setup, report, &["getppid", "fstat", "open-close"])
}

pub fn write(setup: &Setup, report: &mut Report) -> Result<()> {
    by_size(setup, report, "write")
}

pub fn read(setup: &Setup, report: &mut Report) -> Result<()> {
    by_size(setup, report, "read")
}

/// Linux switches faster on one CPU, where it need not wake another, so both are given.
pub fn switch(setup: &Setup, report: &mut Report) -> Result<()> {
    for (name, cpus) in [("switch", Cpus::OneSpare), ("switch-one-cpu", Cpus::First)] {
        let table = measure(setup, report, cpus, &["switch"], &[2])?;
        table
            .column(|round| round[0])
            .add(report, name, Unit::Cost("ns"));
    }
    Ok(())
}

/// Made by a small program inside, from its fork until it has reaped the child.
pub fn fork(setup: &Setup, report: &mut Report) -> Result<()> {
    let names = ["fork", "fork-exec"];
    let table = measure(setup, report, Cpus::Both, &names, &[1])?;
    for (index, name) in names.into_iter().enumerate() {
        let column = table.column(|round| round[index] / 1e3);
        column.add(report, name, Unit::Cost("µs"));
    }
    Ok(())
}

/// From the first byte, of one for each thread, until all have ended.
pub fn wake(setup: &Setup, report: &mut Report) -> Result<()> {
    let threads = u32::try_from(setup.plan.scaled(4000))?;
    let table = measure(setup, report, Cpus::Both, &["wake"], &[threads])?;
    let column = table.column(|round| round[0] * f64::from(threads) / 1e6);
    column.add(report, "wake", Unit::Time("ms"));
    Ok(())
}

/// From the fork until the command has been reaped. A round has the median of several.
pub fn start(setup: &Setup, report: &mut Report) -> Result<()> {
    let table = setup.rounds_of(setup.variants(), report, "/bin/true", |variant| {
        let once = |_| {
            let mut command = setup.offline_command(variant, Cpus::Both, "/bin/true");
            time(|| Job::output(&mut command).map(drop))
        };
        let runs = 0..setup.plan.scaled(9);
        let mut times = runs.map(once).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        Ok(vec![times[times.len() / 2]])
    })?;
    let column = table.column(|round| round[0] / 1e6);
    column.add_against(Variant::Bubblewrap, report, "start", Unit::Time("ms"));
    Ok(())
}
