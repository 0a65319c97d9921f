//! SQLite in a signed enclave under the emulator: an encrypted folder against a granted one.
//!
//! Both run on the same back end, and SQLite times itself, so building the enclave is left out.
//! The cipher and the disk are real. Exits are emulated, and enclave memory costs nothing extra.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::job::Job;
use super::setup::{Cpus, Setup};
use crate::Report;
use crate::report::turns;

const SQLITE: &str = "/usr/bin/sqlite3";
const FOLDERS: [&str; 2] = ["plain", "encrypted"];
const MANIFEST: &str = "version = 1
paths.rw = ['plain']
[enclave]
program = '/usr/bin/sqlite3'
encrypted = ['encrypted']
insecure = ['arguments']
pin = ['jobs']
";
const NOW: &str = "select cast((julianday('now') - 2440587.5) * 86400000 as integer);\n";
const TABLE: &str = "create table t (n integer primary key, v);\n";

/// Each job's name, its statements, and what they print.
fn jobs(setup: &Setup) -> [(&'static str, String, usize); 4] {
    let [commits, rows, lookups] = [1000, 300_000, 200_000].map(|it| setup.plan.scaled(it));
    let count = "select count(*) from t;\n";
    let one_by_one = "insert into t (v) values (randomblob(100));\n".repeat(commits);
    let fill = |rows: usize| {
        format!("insert into t (v) select randomblob(100) from generate_series(1, {rows});\n")
    };
    let look_up = |rows: usize| {
        let query = format!(
            "select count(v) from generate_series(1, {lookups}) cross join t where n = value * 7919 % {rows} + 1;\n"
        );
        format!("{TABLE}{}{NOW}{query}{NOW}", fill(rows))
    };
    let bulk = format!("{}create index i on t (v);\n", fill(rows));
    [
        (
            "commits",
            format!("{TABLE}{NOW}{one_by_one}{count}{NOW}"),
            commits,
        ),
        ("bulk", format!("{TABLE}{NOW}{bulk}{count}{NOW}"), rows),
        ("lookups", look_up(rows), lookups),
        // This table is twice the size of the folder's cache.
        ("uncached-lookups", look_up(4 * rows), lookups),
    ]
}

/// The milliseconds that a job takes in a new database.
fn time(setup: &Setup, folder: &str, job: &str, expected: usize) -> Result<f64> {
    let here = setup.dir().join("sqlite");
    fs::remove_dir_all(here.join(folder))?;
    fs::create_dir(here.join(folder))?;
    let mut command = setup.own_command(Cpus::Both);
    command.args([
        "run",
        "--backend",
        "sgx-emu",
        "--manifest",
        "sqlite/app.toml",
    ]);
    command.args(setup.options.run_options.split_whitespace());
    command.args([
        "--",
        SQLITE,
        &format!("{folder}/db"),
        &format!(".read jobs/{job}"),
    ]);
    let output = Job::output(&mut command)?;
    let numbers: Vec<f64> = output.lines().flat_map(str::parse).collect();
    let [start, result, end] = numbers[..]
        .try_into()
        .context("SQLite has not printed three numbers")?;
    ensure!(
        result == expected as f64,
        "SQLite has counted {result} rows of {expected}"
    );
    // Its clock has whole milliseconds.
    Ok((end - start).max(1.0))
}

pub fn run(setup: &Setup, report: &mut Report) -> Result<()> {
    let (here, jobs) = (setup.dir().join("sqlite"), jobs(setup));
    for folder in FOLDERS.iter().chain(&["jobs"]) {
        fs::create_dir_all(here.join(folder))?;
    }
    for (name, statements, _) in &jobs {
        fs::write(here.join("jobs").join(name), statements)?;
    }
    fs::write(here.join("app.toml"), MANIFEST)?;
    let mut openssl = Command::new("openssl");
    Job::output(
        openssl
            .args(["genrsa", "-3", "-out", "key.pem", "3072"])
            .current_dir(&here),
    )?;
    let sign = [
        "sign",
        "--manifest",
        "sqlite/app.toml",
        "--key",
        "sqlite/key.pem",
    ];
    Job::output(setup.own_command(Cpus::Both).args(sign))?;

    for (job, _, expected) in jobs {
        eprintln!("bench: SQLite's {job} in an encrypted folder");
        let (name, mut times) = (format!("encrypted-sqlite-{job}"), [Vec::new(), Vec::new()]);
        for index in turns(setup.plan.rounds, FOLDERS.len()) {
            let took = time(setup, FOLDERS[index], job, expected);
            times[index].push(took.with_context(|| format!("{name}, {}", FOLDERS[index]))?);
        }
        let [plain, encrypted] = [0, 1].map(|index| (FOLDERS[index], &times[index][..]));
        for (folder, samples) in [plain, encrypted] {
            report.add(&name, folder, "emulated ms", samples);
        }
        report.add_ratio(&name, encrypted, plain, "emulated ms");
    }
    Ok(())
}
