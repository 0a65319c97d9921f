//! Redis on one CPU, with all that its sandbox needs, and redis-benchmark on the other.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread::sleep;

use anyhow::{Context, Result};

use super::job::Job;
use super::options::Variant;
use super::programs::server_program;
use super::setup::{Cpus, Setup};
use crate::Report;
use crate::clock::time;

const HOST: &str = "127.0.0.1";
const WARM_UP: u32 = 1000;

/// The paper's tests. The last reads what the one before it has pushed.
const TESTS: [(&str, &[&str]); 8] = [
    ("ping-inline", &["-t", "ping_inline"]),
    ("ping-bulk", &["-t", "ping_mbulk"]),
    ("set", &["-t", "set"]),
    ("get", &["-t", "get"]),
    ("sadd", &["-t", "sadd"]),
    ("spop", &["-t", "spop"]),
    ("lpush", &["-t", "lpush"]),
    // `-t lrange_100` would push again, and that would count as its CPU time.
    ("lrange", &["LRANGE", "mylist", "0", "99"]),
];

pub struct Server<'a> {
    setup: &'a Setup<'a>,
    pub job: Job,
    port: u16,
}

impl<'a> Server<'a> {
    pub fn start(setup: &'a Setup, variant: Variant, cpus: Cpus) -> Result<Self> {
        let port = TcpListener::bind((HOST, 0))?.local_addr()?.port();
        let mut command = setup.command(variant, cpus, server_program(setup.dir())?);
        command.args(["--bind", HOST, "--save", "", "--port", &port.to_string()]);
        let mut job = Job::start(&mut command)?;
        job.wait_for("Ready to accept connections")?;
        Ok(Self { setup, job, port })
    }

    /// Gives requests a second.
    pub fn load(&self, test: &[&str], requests: u32) -> Result<f64> {
        let mut client = self
            .setup
            .command(Variant::Native, Cpus::Second, "redis-benchmark");
        client.args([
            "-h",
            HOST,
            "-p",
            &self.port.to_string(),
            "-c",
            "50",
            "-d",
            "512",
        ]);
        let csv = Job::output(
            client
                .args(["--csv", "-n", &requests.to_string()])
                .args(test),
        )?;
        let rate = csv.lines().last().and_then(|line| line.split(',').nth(1));
        let rate = rate.and_then(|text| text.trim_matches('"').parse::<f64>().ok());
        rate.filter(|rate| rate.is_finite())
            .with_context(|| format!("no rate in redis-benchmark's output: {csv}"))
    }

    /// redis-benchmark stops by count, so the warm-up tells how many requests fill the time.
    pub fn warm_up(&self, test: &[&str]) -> Result<u32> {
        let wanted = self.load(test, WARM_UP)? * self.setup.plan.slice().as_secs_f64() * 10.0;
        #[allow(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "an estimate"
        )]
        Ok((wanted as u32).max(WARM_UP))
    }

    /// Gives requests a second, and requests a CPU-second of the server.
    fn measure(&self, test: &[&str]) -> Result<[f64; 2]> {
        let requests = self.warm_up(test)?;
        let (rate, cpu) = self.job.cpu_during(|| self.load(test, requests))?;
        Ok([rate, f64::from(requests) / cpu])
    }

    pub fn stop(self) -> Result<()> {
        let mut connection = TcpStream::connect((HOST, self.port))?;
        connection.write_all(b"SHUTDOWN NOSAVE\r\n")?;
        self.job.finish().map(drop)
    }
}

pub fn throughput(setup: &Setup, report: &mut Report) -> Result<()> {
    let table = setup.rounds(report, "Redis", |variant| {
        let server = Server::start(setup, variant, Cpus::First)?;
        let figures = TESTS.iter().map(|(_, test)| server.measure(test));
        let figures = figures.collect::<Result<Vec<_>>>()?.concat();
        server.stop().map(|()| figures)
    })?;
    table.add_throughputs(report, "redis", &TESTS.map(|(name, _)| name));
    Ok(())
}

/// With a spare core, where a sandbox is most tempted to spin, and after some load.
pub fn idle(setup: &Setup, report: &mut Report) -> Result<()> {
    let slice = setup.plan.slice();
    let table = setup.rounds(report, "idle Redis", |variant| {
        let server = Server::start(setup, variant, Cpus::Both)?;
        server.load(TESTS[0].1, WARM_UP)?;
        sleep(slice);
        let rest = || {
            sleep(25 * slice);
            Ok(())
        };
        let (wall, cpu) = server.job.cpu_during(|| time(rest))?;
        server.stop().map(|()| vec![cpu * 1e9 / wall * 100.0])
    })?;
    table
        .column(|round| round[0])
        .add_values(report, "redis-idle", "% of a CPU");
    Ok(())
}
