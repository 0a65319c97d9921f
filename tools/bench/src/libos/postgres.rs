//! PostgreSQL under pgbench, with both on the same two CPUs.

use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, geteuid};

use super::job::Job;
use super::options::Variant;
use super::programs::unpacked;
use super::setup::{Cpus, Setup, leave_out};
use super::table::Unit;
use crate::Report;
use crate::server::free_address;

const CLIENTS: &str = "8";
/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;
/// pgbench's scripts: TPC-B with its commits, and single lookups.
const TESTS: [&str; 2] = ["tpcb-like", "select-only"];

/// The folder with the newest PostgreSQL's programs below a root.
fn newest(root: &Path) -> Option<PathBuf> {
    let versions = fs::read_dir(root.join("usr/lib/postgresql")).ok()?;
    let folders = versions.flatten().map(|it| it.path().join("bin"));
    folders.filter(|it| it.join("postgres").exists()).max()
}

/// The folder with PostgreSQL's programs. If it is only unpacked, it is copied into `dir`, where
/// another user can reach it.
pub fn postgres_programs(dir: &Path) -> Result<PathBuf> {
    let unpacked = unpacked().with_file_name("postgresql");
    let copy = || {
        Job::output(
            Command::new("cp")
                .arg("-R")
                .arg(unpacked.join("usr"))
                .arg(dir),
        )
        .ok()?;
        newest(dir)
    };
    (newest("/".as_ref()).or_else(copy)).context("PostgreSQL is missing: run scripts/setup.sh full")
}

struct Cluster<'a> {
    setup: &'a Setup<'a>,
    programs: PathBuf,
    port: String,
}

impl Cluster<'_> {
    fn command(&self, variant: Variant, program: &str) -> Command {
        let mut command = self
            .setup
            .command(variant, Cpus::Both, self.programs.join(program));
        if geteuid().is_root() {
            // Root's folder for temporary files may be closed to nobody.
            command.uid(NOBODY).gid(NOBODY).env_remove("TMPDIR");
        }
        command.env("LC_ALL", "C").env("HOME", self.setup.dir());
        command
    }

    fn client(&self, program: &str) -> Command {
        let mut command = self.command(Variant::Native, program);
        command.args(["-h", "127.0.0.1", "-p", &self.port, "-U", "bench"]);
        command
    }

    fn start(&self, variant: Variant) -> Result<Job> {
        let mut command = self.command(variant, "postgres");
        command.args([
            "-D",
            "cluster",
            "-h",
            "127.0.0.1",
            "-p",
            &self.port,
            "-k",
            "",
        ]);
        let mut server = Job::start(command.args(["-c", "log_min_messages=fatal"]))?;
        for _ in 0..600 {
            if Job::output(&mut self.client("pg_isready")).is_ok() {
                return Ok(server);
            }
            server.check()?;
            thread::sleep(Duration::from_millis(50));
        }
        bail!("PostgreSQL does not start")
    }

    /// Gives transactions a second, without the time to connect.
    fn load(&self, test: &str) -> Result<f64> {
        let seconds = (50 * self.setup.plan.slice()).as_secs().max(1).to_string();
        let mut pgbench = self.client("pgbench");
        pgbench.args(["-n", "-b", test, "-c", CLIENTS, "-T", &seconds, "postgres"]);
        let output = Job::output(&mut pgbench)?;
        let rate = output
            .lines()
            .find_map(|it| it.strip_prefix("tps = ")?.split(' ').next());
        rate.and_then(|it| it.parse().ok())
            .with_context(|| format!("no rate in pgbench's output: {output}"))
    }

    /// Each round gets new tables, since the updates of earlier ones would slow it down.
    fn measure(&self, variant: Variant) -> Result<Vec<f64>> {
        let server = self.start(variant)?;
        Job::output(
            self.client("pgbench")
                .args(["-i", "-q", "-s", CLIENTS, "postgres"]),
        )?;
        let rates = TESTS.iter().map(|test| self.load(test)).collect();
        server.stop(Signal::INT).and(rates)
    }
}

pub fn throughput(setup: &Setup, report: &mut Report) -> Result<()> {
    let programs = match postgres_programs(setup.dir()) {
        Ok(programs) => programs,
        Err(error) => {
            leave_out(report, "PostgreSQL", &error);
            return Ok(());
        }
    };
    let port = free_address()?.port().to_string();
    let cluster = Cluster {
        setup,
        programs,
        port,
    };
    if geteuid().is_root() {
        chown(setup.dir(), Some(NOBODY), Some(NOBODY))?;
        let mut trial = setup.own_command(Cpus::Both);
        if let Err(error) = Job::output(trial.arg("--version").uid(NOBODY).gid(NOBODY)) {
            let why = "it runs as nobody, who cannot reach limen or the temporary folder";
            leave_out(report, "PostgreSQL", &error.context(why));
            return Ok(chown(setup.dir(), Some(0), Some(0))?);
        }
    }
    let mut initdb = cluster.command(Variant::Native, "initdb");
    Job::output(initdb.args(["-D", "cluster", "-A", "trust", "-U", "bench", "--no-sync"]))?;
    let table = setup.rounds(report, "PostgreSQL", |variant| cluster.measure(variant));
    fs::remove_dir_all(setup.dir().join("cluster"))?;
    if geteuid().is_root() {
        chown(setup.dir(), Some(0), Some(0))?;
    }
    let table = table?;
    for (index, test) in TESTS.iter().enumerate() {
        let column = table.column(|round| round[index]);
        column.add(
            report,
            &format!("postgres-{test}"),
            Unit::Rate("transactions/s"),
        );
    }
    Ok(())
}
