//! CPython's own tests of the modules that lie closest to the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, io, mem, thread};

use limen_test::place::Place;
use limen_test::running::{Running, eventually};
use rustix::fs::{Mode, OFlags, open};
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::process::{getegid, geteuid};

use crate::site::{Site, has_ended};

const MODULES: [&str; 7] = [
    "os",
    "socket",
    "threading",
    "select",
    "signal",
    "mmap",
    "subprocess",
];
const KNOWN: &str = include_str!("cpython-failures.txt");

/// By test. That of a test that crashed or hung is empty.
type Outcomes = BTreeMap<String, String>;

/// Leaves the command no privilege, and no network but a loopback of its own. Some of the tests
/// look names up, bind to every address, or under root rename the machine.
fn isolate(command: &mut Command) -> &mut Command {
    let files = [
        (c"/proc/self/setgroups", "deny".into()),
        (
            c"/proc/self/uid_map",
            format!("1000 {} 1", geteuid().as_raw()),
        ),
        (
            c"/proc/self/gid_map",
            format!("1000 {} 1", getegid().as_raw()),
        ),
    ];
    let check = |result| match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    // SAFETY: the closure makes system calls and allocates nothing. Zeroes are a valid `ifreq`,
    // which is what the ioctl reads.
    unsafe {
        command.pre_exec(move || {
            check(libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET))?;
            for (file, text) in &files {
                let file = open(*file, OFlags::WRONLY, Mode::empty())?;
                rustix::io::write(file, text.as_bytes())?;
            }
            let mut request: libc::ifreq = mem::zeroed();
            request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as libc::c_char));
            request.ifr_ifru.ifru_flags = libc::IFF_UP.try_into().unwrap();
            let any = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
            check(libc::ioctl(any.as_raw_fd(), libc::SIOCSIFFLAGS, &request))
        })
    }
}

/// Runs the module's tests, except those in `done`. Tracebacks go to `target/tmp/cpython`.
fn run_module(place: &Place, module: &str, done: &Outcomes, label: &str) -> Outcomes {
    let site = Site::new();
    site.write("outcomes.py", include_str!("programs/outcomes.py"));
    let lines = done
        .iter()
        .map(|(test, outcome)| format!("\n{test} {outcome}"));
    site.write("outcomes", lines.collect::<String>());
    let logs = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cpython");
    fs::create_dir_all(&logs).unwrap();
    let log = logs.join(format!("{module}-{label}.log"));
    let output = File::create(&log).unwrap();
    let progress = || site.path("outcomes").metadata().unwrap().len();
    loop {
        let args = ["outcomes.py", &format!("test_{module}"), "outcomes"];
        let mut command = place.command(site.dir(), "python3", &args);
        command.env("LC_ALL", "C.UTF-8").env("HOME", site.dir());
        command.stdout(output.try_clone().unwrap());
        command.stderr(output.try_clone().unwrap());
        let (start, mut python) = (progress(), Running::start(isolate(&mut command)));
        let mut seen = start;
        while eventually(|| (has_ended(&python) || progress() > seen).then_some(())).is_some()
            && !has_ended(&python)
        {
            seen = progress();
        }
        let is_complete = has_ended(&python) && python.finish().status == Some(0);
        if is_complete && !site.read("outcomes").ends_with(' ') {
            break;
        }
        assert!(progress() > start, "no test ran: see {}", log.display());
    }
    let text = site.read("outcomes");
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    pairs
        .map(|(test, outcome)| (test.into(), outcome.into()))
        .collect()
}

fn passed(outcomes: &Outcomes) -> BTreeSet<&str> {
    let passes = outcomes.iter().filter(|(_, outcome)| *outcome == "passed");
    passes.map(|(test, _)| test.as_str()).collect()
}

/// Gives how many tests pass natively, how many of those inside, and what `KNOWN` has wrong.
fn compare(module: &str, known: &BTreeSet<&str>) -> (usize, usize, Vec<String>) {
    let native = run_module(&Place::Linux, module, &Outcomes::new(), "linux");
    let expected = passed(&native);
    assert!(!expected.is_empty(), "no test of {module} passes natively");
    let place = Place::Inside(vec!["--net".into()]);
    let mut done = native.clone();
    done.retain(|test, _| !expected.contains(test.as_str()));
    let first = run_module(&place, module, &done, "inside");
    let passes = passed(&first);
    eprintln!("{module}: {} of {}", passes.len(), expected.len());

    // Some tests assert times. One that passes on a second try still counts as failed.
    let mut done = first.clone();
    done.retain(|test, outcome| {
        let is_surprise =
            expected.contains(&**test) && outcome != "passed" && !known.contains(&**test);
        if is_surprise {
            eprintln!("trying again: {test} {outcome}");
        }
        !is_surprise
    });
    let second = run_module(&place, module, &done, "again");
    let wrong = expected.iter().filter_map(|&test| {
        match (
            second.get(test).map_or("did not start", String::as_str),
            known.contains(test),
        ) {
            ("passed", true) => Some(format!("{test} is listed, but passes")),
            ("passed", false) | (_, true) => None,
            ("", false) => Some(format!("{test} crashed or hung")),
            (outcome, false) => Some(format!("{test} {outcome}")),
        }
    });
    (expected.len(), passes.len(), wrong.collect())
}

/// Each paragraph of the file is a reason, as a comment, and the tests that it stands for.
fn known_failures() -> BTreeSet<&'static str> {
    for paragraph in KNOWN.split("\n\n") {
        assert!(paragraph.starts_with("# "), "no reason for {paragraph}");
    }
    KNOWN
        .lines()
        .filter(|line| line.starts_with("test."))
        .collect()
}

#[test]
#[ignore = "takes three minutes, and needs CPython's tests"]
fn full_nearly_all_pass_and_the_rest_have_reasons() {
    if let Err(error) = isolate(&mut Command::new("true")).status() {
        limen_test::skip!("there is no user namespace to keep the tests in: {error}");
    }
    let (known, filter) = (
        &known_failures(),
        env::var("LIMEN_TEST_CASE").unwrap_or_default(),
    );
    let modules = MODULES.iter().filter(|module| module.contains(&filter));
    // They sleep most of the time.
    let results: Vec<_> = thread::scope(|scope| {
        let runs: Vec<_> = modules
            .map(|module| scope.spawn(move || compare(module, known)))
            .collect();
        runs.into_iter().map(|run| run.join().unwrap()).collect()
    });
    let native: usize = results.iter().map(|result| result.0).sum();
    let inside: usize = results.iter().map(|result| result.1).sum();
    eprintln!("{inside} of the {native} tests that pass natively pass inside");
    let wrong: Vec<_> = results.into_iter().flat_map(|result| result.2).collect();
    assert!(
        wrong.is_empty(),
        "against cpython-failures.txt:\n{}",
        wrong.join("\n")
    );
    assert!(inside * 100 >= native * 95);
}
