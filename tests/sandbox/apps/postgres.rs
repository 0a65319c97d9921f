//! PostgreSQL: a process for each client, shared memory, and semaphores in it.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use limen_bench::libos::postgres_programs;
use limen_test::running::run;

use crate::LIMEN;
use crate::site::Site;

const NOBODY: u32 = 65534;

fn survives_load_and_kills(transactions: usize) {
    let site = Site::new();
    let programs = postgres_programs(site.dir()).unwrap();
    site.write("postgres.sh", include_str!("programs/postgres.sh"));
    // It refuses to run as root, and another user may not be let into the checkout.
    fs::copy(LIMEN, site.path("limen")).unwrap();
    let mut command = Command::new(site.path("limen"));
    command.args(["run", "--rw", ".", "--", "bash", "postgres.sh"]);
    command.arg(programs).arg(transactions.to_string());
    command
        .current_dir(site.dir())
        .env_clear()
        .env("PATH", "/usr/bin:/bin");
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    if rustix::process::geteuid().is_root() {
        chown(site.dir(), Some(NOBODY), Some(NOBODY)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    let outcome = run(command.process_group(0));
    eprintln!("{}", site.read("log"));
    let (outcome, all) = (outcome.exits(0), 8 * transactions);
    let processed = format!("number of transactions actually processed: {all}/{all}");
    assert_eq!(
        outcome.text(),
        format!("{processed}\n{all}|t\n{all}|t\n{}|t\n2\n", 2 * all)
    );
    assert!(!outcome.stderr.contains("limen run:"), "{}", outcome.stderr);
}

#[test]
#[ignore = "takes half a minute, and needs PostgreSQL"]
fn full_postgres_passes_pgbench_and_recovers_from_kills() {
    survives_load_and_kills(250);
}
