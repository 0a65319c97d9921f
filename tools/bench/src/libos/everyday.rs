//! Everyday jobs on two CPUs, timed from outside, so that a sandbox's start is included.

use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{WaitOptions, getpid, set_child_subreaper, wait};
use rustix::thread::sched_setaffinity;

use super::job::Job;
use super::options::{Everyday, Variant, name_of};
use super::project::{self, DeepTree, NEEDLE_EVERY};
use super::setup::{Cpus, Setup};
use super::table::{Table, Unit, geometric_mean};
use crate::Report;
use crate::clock::{childrens_cpu_time, time};

const SCRIPT: &str = include_str!("../../workloads/everyday.sh");
const TREE_FILES: usize = 8000;
const DEPTH: usize = 3000;
/// The load ends after this long, even if its job does not.
const LONGEST_LOAD: Duration = Duration::from_secs(300);
/// How long to wait for the processes that a job's command leaves behind.
const LONGEST_END: Duration = Duration::from_secs(1);

/// The arguments of `everyday.sh`.
struct Task {
    name: String,
    count: usize,
    expected: String,
}

impl Task {
    /// Makes what the job needs. The counts give each job 0.3 to 1 s natively.
    fn prepare(setup: &Setup, job: Everyday) -> Result<Self> {
        let scaled = |count| setup.plan.scaled(count);
        let files = scaled(TREE_FILES);
        let needles = files / NEEDLE_EVERY;
        let sum_to = |count: usize| (count, (count * (count + 1) / 2).to_string());
        let (count, expected) = match job {
            Everyday::Build => sum_to(scaled(30)),
            Everyday::Git => (scaled(6), needles.to_string()),
            Everyday::Unpack => (1, files.to_string()),
            Everyday::Search => (scaled(5), format!("{files} {needles}")),
            Everyday::Python => (scaled(10), "[1]".into()),
            Everyday::Shell => (scaled(200), "JOB".into()),
            Everyday::Pipeline => (scaled(10_000_000), scaled(1_000_000).to_string()),
            Everyday::Sqlite => sum_to(scaled(10_000)),
        };
        match job {
            Everyday::Build => project::create_program(setup.dir(), count)?,
            Everyday::Git | Everyday::Unpack | Everyday::Search => {
                project::create_tree(setup.dir(), files)?;
            }
            _ => {}
        }
        Self::new(setup, name_of(job), count, expected)
    }

    /// Runs it once, so that no variant is the one to fill the caches.
    fn new(setup: &Setup, name: String, count: usize, expected: String) -> Result<Self> {
        fs::write(setup.dir().join("everyday.sh"), SCRIPT)?;
        fs::create_dir_all(setup.dir().join("out"))?;
        let task = Self {
            name,
            count,
            expected,
        };
        task.run(setup, Variant::Native).map(|_| task)
    }

    /// Gives the milliseconds on the clock, and those of CPU in all its processes.
    fn run(&self, setup: &Setup, variant: Variant) -> Result<[f64; 2]> {
        let mut command = setup.offline_command(variant, Cpus::Both, "/bin/bash");
        let count = self.count.to_string();
        command.args(["everyday.sh", &self.name, &count, &self.expected]);
        // A process's CPU time counts only once it is reaped, so orphans must come here.
        set_child_subreaper(Some(getpid()))?;
        let before = childrens_cpu_time();
        let wall = time(|| Job::output(&mut command).map(drop));
        reap_orphans();
        set_child_subreaper(None)?;
        Ok([wall? / 1e6, childrens_cpu_time() - before])
    }

    fn measure(&self, setup: &Setup, report: &mut Report) -> Result<Table> {
        let measure = |variant| Ok(self.run(setup, variant)?.into());
        let table = setup.rounds_of(setup.variants(), report, &self.name, measure)?;
        add_times(&table, report, &self.name);
        Ok(table)
    }
}

/// bubblewrap exits before the first process of its pid namespace, which has the job's CPU time.
fn reap_orphans() {
    let start = Instant::now();
    while start.elapsed() < LONGEST_END {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => thread::sleep(Duration::from_millis(1)),
            Err(_) => return,
        }
    }
}

/// For rounds that have a wall time and a CPU time for each job. Several jobs give their mean.
fn add_times(table: &Table, report: &mut Report, name: &str) {
    for (offset, (suffix, unit)) in [("", "ms"), ("-cpu", "CPU ms")].into_iter().enumerate() {
        let column = table.column(|round| geometric_mean(round[offset..].iter().step_by(2)));
        column.add(report, &format!("{name}{suffix}"), Unit::Time(unit));
    }
}

pub fn jobs(setup: &Setup, report: &mut Report) -> Result<()> {
    let measure = |job| Task::prepare(setup, job)?.measure(setup, report);
    let tables: Result<Vec<_>> = setup.options.jobs().into_iter().map(measure).collect();
    add_times(&Table::join(&tables?), report, "everyday-geomean");
    Ok(())
}

/// Runs `work` while a thread spins on each of the two CPUs.
fn under_load<T>(setup: &Setup, work: impl FnOnce() -> T) -> T {
    let (is_done, start) = (&AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        for cpu in [Cpus::First, Cpus::Second] {
            scope.spawn(move || {
                sched_setaffinity(None, &setup.cpu_set(cpu)).expect("the CPU is one of ours");
                while !is_done.load(Relaxed) && start.elapsed() < LONGEST_LOAD {}
            });
        }
        let result = work();
        is_done.store(true, Relaxed);
        result
    })
}

/// Each round has a job on idle CPUs and then on busy ones. Its growth is the second time over
/// the first, so the ratio of two growths says by how much load changes the job's ratio.
pub fn busy(setup: &Setup, report: &mut Report) -> Result<()> {
    let mut variants = setup.variants().to_vec();
    variants.retain(|variant| !variant.is_peer());
    for job in setup.options.jobs() {
        let task = Task::prepare(setup, job)?;
        let name = format!("busy-{}", task.name);
        let table = setup.rounds_of(&variants, report, &name, |variant| {
            let [idle, _] = task.run(setup, variant)?;
            let [busy, _] = under_load(setup, || task.run(setup, variant))?;
            Ok(vec![idle, busy])
        })?;
        let times = table.column(|round| round[1]);
        times.add(report, &name, Unit::Time("ms"));
        let growth = table.column(|round| round[1] / round[0]);
        growth.add(report, &format!("{name}-growth"), Unit::Time("busy/idle"));
    }
    Ok(())
}

pub fn deep(setup: &Setup, report: &mut Report) -> Result<()> {
    let (depth, count) = (setup.plan.scaled(DEPTH), setup.plan.scaled(10));
    let _tree = DeepTree::create(setup.dir(), depth)?;
    let task = Task::new(setup, "deep".into(), count, depth.to_string())?;
    task.measure(setup, report).map(drop)
}
