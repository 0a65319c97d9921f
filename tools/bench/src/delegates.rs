//! The library OS's three ways to hand the kernel a batch, under the Limen kernel with SafeFetch on.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::clock::{Clock, time};
use crate::libos::{Job, server_program};
use crate::report::Samples;
use crate::{Report, guest};

const HOST: &str = "127.0.0.1";
const VARIANTS: [&str; 4] = ["native", "epoll", "uring", "anycall"];
const CONNECTIONS: [u32; 3] = [1, 16, 128];
/// In each round.
const REQUESTS: u32 = 512;

/// Sends a request on every connection, and then reads every reply.
fn exchange(connections: &mut [TcpStream]) -> Result<()> {
    for connection in &mut *connections {
        connection.write_all(b"*1\r\n$4\r\nPING\r\n")?;
    }
    connections.iter_mut().try_for_each(|connection| {
        let mut reply = [0; 7];
        connection.read_exact(&mut reply)?;
        ensure!(reply == *b"+PONG\r\n", "Redis gave a wrong reply");
        Ok(())
    })
}

/// For each count of connections, what a request costs the whole machine in each round.
fn measure(limen: &Path, redis: &Path, variant: &str, clock: Clock) -> Result<Vec<Samples>> {
    let port = TcpListener::bind((HOST, 0))?.local_addr()?.port();
    let mut command = Command::new(redis);
    if variant != "native" {
        command = Command::new(limen);
        let address = format!("{HOST}:{port}");
        command
            .args([
                "run",
                "--listen",
                &address,
                "--buffered",
                "--io",
                variant,
                "--",
            ])
            .arg(redis);
    }
    command.args(["--bind", HOST, "--save", "", "--port", &port.to_string()]);
    let mut job = Job::start(&mut command)?;
    job.wait_for("Ready to accept connections")?;
    let rounds = |count: u32| -> Result<Samples> {
        let connect = |_| TcpStream::connect((HOST, port));
        let mut connections = (0..count).map(connect).collect::<Result<Vec<_>, _>>()?;
        let mut round =
            || time(|| (0..REQUESTS / count).try_for_each(|_| exchange(&mut connections)));
        // The first reads the programs and rewrites the call sites.
        round()?;
        (0..clock.rounds())
            .map(|_| Ok(round()? / f64::from(REQUESTS)))
            .collect()
    };
    let samples = CONNECTIONS.into_iter().map(rounds).collect::<Result<_>>()?;
    TcpStream::connect((HOST, port))?.write_all(b"SHUTDOWN NOSAVE\r\n")?;
    job.finish().map(|_| samples)
}

/// Runs the benchmark, in a guest unless this kernel will do. `limen` is the program that has
/// `run`, `vm` and `bench`.
pub fn run(limen: &Path) -> Result<Report> {
    let (clock, mut report) = (Clock::here()?, Report::default());
    report.note_machine();
    if clock == Clock::Hardware && limen_safefetch::mode().is_err() {
        eprintln!("bench: booting the Limen kernel, to count guest instructions");
        let json = guest::results(
            &mut guest::command(limen, "safefetch=on clearcpuid=smap", "delegates"),
            &[],
        )?;
        report
            .add_guest(&json)
            .context("cannot read the guest's results")?;
        return Ok(report);
    }
    report.note("safefetch", limen_safefetch::mode()?);
    let dir = tempfile::tempdir().context("cannot make a temporary folder")?;
    let redis = server_program(dir.path())?;
    let mut all = Vec::new();
    for variant in VARIANTS {
        eprintln!("bench: Redis, {variant}");
        all.push(measure(limen, &redis, variant, clock).context(variant)?);
    }
    for (index, count) in CONNECTIONS.into_iter().enumerate() {
        let name = format!("delegate-{count}");
        let variant = |at: usize| (VARIANTS[at], &all[at][index][..]);
        for (variant, samples) in (0..VARIANTS.len()).map(variant) {
            report.add(
                &name,
                variant,
                &format!("{} a request", clock.unit()),
                samples,
            );
        }
        for other in [1, 2] {
            report.add_ratio(&name, variant(3), variant(other), clock.unit());
        }
    }
    Ok(report)
}
