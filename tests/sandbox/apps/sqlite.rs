//! Two SQLite processes that write one database in WAL mode, and are killed at random.

use std::collections::HashSet;
use std::fs::File;
use std::thread;
use std::time::Duration;

use limen_test::place::Place;
use limen_test::running::{Running, run};
use rustix::process::{Signal, kill_process_group};

use crate::site::{Site, places};

/// How often each writer is killed.
const LIVES: usize = 8;
const OPTIONS: [&str; 5] = ["-init", "/dev/null", "-batch", "-bail", "db"];

/// It prints a row's token only after committing it.
const TRANSACTION: &str = "begin immediate; \
    insert into rows values (hex(randomblob(8)), randomblob(3000)); \
    update total set n = n + 1; commit; \
    select token from rows where rowid = last_insert_rowid();\n";

fn natively(site: &Site, sql: &str) -> String {
    let mut command = Place::Linux.command(site.dir(), "sqlite3", &OPTIONS);
    run(command.arg(sql)).exits(0).text()
}

fn database() -> Site {
    let site = Site::new();
    let schema = "pragma journal_mode = wal; create table rows(token unique, filling);
                  create table total(n); insert into total values (0);";
    assert_eq!(natively(&site, schema), "wal\n");
    // With frequent checkpoints, so that some are cut short too.
    let settings = ".timeout 60000\n.output /dev/null\npragma wal_autocheckpoint = 20;\n.output\n";
    site.write(
        "writer.sql",
        [settings, &TRANSACTION.repeat(20_000)].concat(),
    );
    site
}

/// `printed` is what each writer printed in each life.
fn check(site: &Site, printed: &[String]) {
    let query = "pragma integrity_check; select n = (select count(*) from rows) from total;";
    assert_eq!(natively(site, query), "ok\n1\n");
    let rows = natively(site, "select token from rows");
    let rows: HashSet<_> = rows.lines().collect();
    assert_eq!(printed.len(), 2 * LIVES);
    for text in printed {
        let (whole_lines, _) = text.rsplit_once('\n').expect("nothing was committed");
        for token in whole_lines.lines() {
            assert!(rows.contains(token), "the committed row {token} is lost");
        }
    }
}

#[test]
fn writers_in_two_runs() {
    for place in places() {
        let site = database();
        let life = |rng: &mut fastrand::Rng| {
            let mut command = place.command(site.dir(), "sqlite3", &OPTIONS);
            command.stdin(File::open(site.path("writer.sql")).unwrap());
            let mut writer = Running::start(&mut command);
            let first = writer.line();
            thread::sleep(Duration::from_micros(rng.u64(..40_000)));
            // The group has the delegate too.
            match rng.bool() {
                true => kill_process_group(writer.pid(), Signal::KILL).unwrap(),
                false => writer.signal(Signal::KILL),
            }
            format!("{first}\n{}", writer.finish().exits(128 + 9).text())
        };
        let writer = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            (0..LIVES).map(|_| life(&mut rng)).collect::<Vec<_>>()
        };
        let printed = thread::scope(|scope| {
            let other = scope.spawn(|| writer(1));
            [writer(2), other.join().unwrap()].concat()
        });
        check(&site, &printed);
    }
}

#[test]
fn writers_in_one_run() {
    let script = include_str!("programs/writers.sh");
    for place in places() {
        let site = database();
        let mut command = place.command(site.dir(), "bash", &["-c", script, "writers"]);
        let statuses = run(command.arg(LIVES.to_string()).args(OPTIONS)).exits(0);
        assert_eq!(statuses.text(), "137\n".repeat(2 * LIVES), "{statuses}");
        let printed = (0..2 * LIVES).map(|n| site.read(&format!("{}-{}.out", n % 2, n / 2)));
        check(&site, &printed.collect::<Vec<_>>());
    }
}
