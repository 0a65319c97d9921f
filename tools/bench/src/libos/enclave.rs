//! The enclave under the emulator: its exits, and switchless against an exit for each call.
//!
//! Counts are what hardware would have, but that the host's interrupts are emulated. Times are not:
//! an emulated transition is two signals, and enclave memory costs nothing extra here.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use limen_protocol::layout::Counter;
use rustix::process::Pid;
use rustix::thread::sched_setaffinity;

use super::job::Job;
use super::micro;
use super::options::Variant;
use super::redis::Server;
use super::setup::{Cpus, Setup};
use super::table::{Table, Unit};
use crate::Report;

const VARIANTS: [Variant; 2] = [Variant::SgxEmu, Variant::ExitPerCall];
/// A name, a test, and whether the enclave has a core to itself.
const REDIS: [(&str, &str, bool); 3] = [
    ("redis-unpinned", "get", false),
    ("redis-set", "set", true),
    ("redis-get", "get", true),
];
/// More calls than a program's start makes.
const START_CALLS: f64 = 300.0;
const CALLS: f64 = 1e6;
/// The cycles of an empty OCall in the paper's Figure 1.
const PAPER_CYCLES: u32 = 7840;
const SAMPLE_TIME: Duration = Duration::from_millis(20);

/// The counters of a run that goes on, so that its start and its end can be left out.
struct Meter {
    /// The process with the enclave, which has one virtual processor.
    runner: i32,
    memory: File,
    region: u64,
}

impl Meter {
    /// Waits until the enclave has made that many delegated calls.
    fn after(calls: f64, job: &Job) -> Result<Self> {
        let start = Instant::now();
        loop {
            match Self::of(job) {
                Ok(meter) if meter.read()?[0] >= calls => return Ok(meter),
                found
                    if start.elapsed().as_secs() > 30
                        || job.processes().len() == 1 && start.elapsed().as_secs() > 1 =>
                {
                    return found;
                }
                _ => sleep(SAMPLE_TIME / 4),
            }
        }
    }

    fn of(job: &Job) -> Result<Self> {
        let open = |runner| {
            let maps = fs::read_to_string(format!("/proc/{runner}/maps")).ok()?;
            let find = |name| maps.lines().find(|line| line.contains(name));
            let (start, _) = find("limen-enclave")
                .and(find("limen-region"))?
                .split_once('-')?;
            Some(Self {
                runner,
                memory: File::open(format!("/proc/{runner}/mem")).ok()?,
                region: u64::from_str_radix(start, 16).ok()?,
            })
        };
        let meter = job.processes().into_iter().find_map(open);
        meter.context("cannot read the enclave's counters in /proc")
    }

    /// Delegated calls, and exits: by EEXIT, by a fault or the host's interrupt, and by our timer.
    fn read(&self) -> Result<[f64; 4]> {
        let get = |counter: Counter| {
            let (mut word, at) = ([0; 8], self.region + counter.offset() as u64);
            let read = self.memory.read_exact_at(&mut word, at);
            read.map(|()| u64::from_ne_bytes(word) as f64)
                .context("the enclave has ended")
        };
        Ok([
            get(Counter::Delegated)?,
            get(Counter::Exits)?,
            get(Counter::Traps)?,
            get(Counter::Ticks)?,
        ])
    }

    /// As the paper does, gives the enclave a core. All else has the other.
    fn pin(&self, setup: &Setup, job: &Job) -> Result<()> {
        for pid in job.processes() {
            let cpus = if pid == self.runner {
                Cpus::First
            } else {
                Cpus::Second
            };
            sched_setaffinity(Pid::from_raw(pid), &setup.cpu_set(cpus))?;
        }
        Ok(())
    }

    fn since(&self, before: [f64; 4]) -> Result<[f64; 4]> {
        let now = self.read()?;
        Ok(std::array::from_fn(|index| now[index] - before[index]))
    }
}

/// Exits of each kind for a million `fstat` calls in a row, and how many were made.
fn steady_calls(setup: &Setup, variant: Variant) -> Result<Vec<f64>> {
    let slice = setup.plan.slice();
    let mut command = setup.command(variant, Cpus::OneSpare, micro::install(setup)?);
    // Longer than it is left to run.
    let job = Job::start(command.args(["600000", "fstat:1"]))?;
    let meter = Meter::after(START_CALLS, &job)?;
    meter.pin(setup, &job)?;
    sleep(slice);
    let (before, start) = (meter.read()?, Instant::now());
    let enough = slice * if variant == Variant::SgxEmu { 100 } else { 1 };
    while meter.since(before)?[0] < CALLS && start.elapsed() < enough {
        sleep(5 * slice);
    }
    let [calls, exits, traps, ticks] = meter.since(before)?;
    job.terminate();
    let scale = CALLS / calls.max(1.0);
    Ok(vec![exits * scale, traps * scale, ticks * scale, calls])
}

/// Requests a second, and exits of all kinds for each request, for each of [`REDIS`].
fn redis(setup: &Setup, variant: Variant) -> Result<Vec<f64>> {
    let server = Server::start(setup, variant, Cpus::OneSpare)?;
    let (meter, mut figures) = (Meter::of(&server.job)?, Vec::new());
    for (_, test, is_pinned) in REDIS {
        if is_pinned {
            meter.pin(setup, &server.job)?;
        }
        let (requests, before) = (server.warm_up(&["-t", test])?, meter.read()?);
        let rate = server.load(&["-t", test], requests)?;
        let [_, exits, traps, ticks] = meter.since(before)?;
        figures.extend([rate, (exits + traps + ticks) / f64::from(requests)]);
    }
    server.stop().map(|()| figures)
}

/// Cycles of the time stamp counter in a nanosecond.
fn frequency() -> f64 {
    // SAFETY: every x86-64 CPU has the instruction.
    let cycles = || unsafe { std::arch::x86_64::_rdtsc() };
    let (start, before) = (Instant::now(), cycles());
    sleep(SAMPLE_TIME);
    (cycles() - before) as f64 / start.elapsed().as_nanos() as f64
}

fn compare(
    report: &mut Report,
    table: &Table,
    name: &str,
    unit: Unit,
    figure: impl Fn(&[f64]) -> f64,
) {
    let column = table.column(figure);
    column.add_against(
        Variant::ExitPerCall,
        report,
        &format!("enclave-{name}"),
        unit,
    );
}

pub fn run(setup: &Setup, report: &mut Report) -> Result<()> {
    report.note(
        "enclave",
        "emulated: its times are not those of SGX hardware",
    );
    report.note("cycles of the paper's transition", PAPER_CYCLES);
    let table = setup.rounds_of(&VARIANTS, report, "an enclave's exits", |it| {
        steady_calls(setup, it)
    })?;
    for (index, name, unit) in [
        (0, "enclave-exits", "in a million calls"),
        (1, "enclave-traps", "in a million calls"),
        (2, "enclave-ticks", "in a million calls"),
        (3, "enclave-counted", "calls"),
    ] {
        table
            .column(|round| round[index])
            .add_values(report, name, unit);
    }

    let points = ["fstat:1", "fstat:8", "write:64", "write:4096", "exit:1"].map(String::from);
    let table = setup.rounds_of(&VARIANTS, report, "an enclave's calls", |variant| {
        micro::time_points(setup, variant, Cpus::OneSpare, &points, |job| {
            // A very short run may be over by now.
            let _ = Meter::after(0.0, job).and_then(|meter| meter.pin(setup, job));
        })
    })?;
    for (index, name) in ["fstat-1t", "fstat-8t", "write-64", "write-4096"]
        .into_iter()
        .enumerate()
    {
        compare(report, &table, name, Unit::Cost("emulated ns"), |round| {
            round[index]
        });
    }
    let frequency = frequency();
    let transition = table.column(|round| round[4] * frequency);
    transition.add_values(report, "enclave-transition", "emulated cycles");

    let table = setup.rounds_of(&VARIANTS, report, "Redis in an enclave", |it| {
        redis(setup, it)
    })?;
    for (index, (name, ..)) in (0..).step_by(2).zip(REDIS) {
        compare(
            report,
            &table,
            name,
            Unit::Rate("emulated requests/s"),
            |round| round[index],
        );
        let exits = table.column(|round| round[index + 1]);
        exits.add_values(report, &format!("enclave-{name}-exits"), "for each request");
    }
    Ok(())
}
