//! `limen fetches`, from the outside. strace is the oracle for the counts of calls.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

const INSTANCES: &str = "/sys/kernel/tracing/instances";

fn fetches(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_limen"));
    command.arg("fetches").args(args).env_clear();
    command.env("PATH", "/usr/bin:/bin");
    command
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

fn profile(command: &mut Command) -> Value {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn find<'a>(list: &'a Value, key: &str, name: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|v| v[key] == name);
    found.unwrap_or_else(|| panic!("no {name} in {list}"))
}

#[test]
fn a_command_is_required() {
    assert_eq!(fetches(&[]).output().unwrap().status.code(), Some(2));
}

#[test]
fn a_stock_kernel_is_told_what_it_lacks() {
    if limen_safefetch::mode().is_ok() {
        limen_test::skip!("this kernel has SafeFetch");
    }
    let output = fetches(&["--", "true"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(stderr(&output).contains("lacks CONFIG_SAFEFETCH. To use the Limen kernel: limen vm"));
}

/// Listing 1 of the paper. Run again with DEDUPE set, this test is its own workload.
#[test]
#[ignore = "needs the Limen kernel"]
fn guest_shows_the_double_fetch_of_dedupe() {
    const NAME: &str = "guest_shows_the_double_fetch_of_dedupe";
    const FIDEDUPERANGE: libc::Ioctl = 0xc018_9436;
    if std::env::var_os("DEDUPE").is_some() {
        let (file, mut range) = (File::open("/dev/null").unwrap(), [0_u64; 3]);
        for _ in 0..3 {
            // SAFETY: `range` is a file_dedupe_range with no destinations.
            unsafe { libc::ioctl(file.as_raw_fd(), FIDEDUPERANGE, range.as_mut_ptr()) };
        }
        return;
    }
    let this = std::env::current_exe().unwrap();
    let workload = [this.to_str().unwrap(), "--ignored", "--exact", NAME];
    let profile = profile(fetches(&["--json", "--"]).args(workload).env("DEDUPE", "1"));
    let site = find(&profile["sites"], "syscall", "ioctl");
    assert_eq!((&site["count"], &site["bytes"]), (&3.into(), &6.into()));
    for end in ["first", "second"] {
        // The compiler may have inlined ioctl_file_dedupe_range() into one of its callers.
        assert!(site[end].as_str().unwrap().contains("ioctl"), "{site}");
    }
    assert!(site["second_stack"].to_string().contains("memdup_user+"));
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_counts_agree_with_strace_and_with_the_bytes_written() {
    let script = "dd if=/dev/zero of=/tmp/fetched bs=100 count=7 status=none; echo text";
    let profile = profile(&mut fetches(&["--json", "--", "/bin/sh", "-c", script]));
    let write = find(&profile["syscalls"], "name", "write");
    assert_eq!(
        (&write["ranges"], &write["bytes"]),
        (&8.into(), &705.into())
    );

    let strace = Command::new("/usr/bin/strace")
        .args(["-fqq", "/bin/sh", "-c", script])
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .output()
        .unwrap();
    for name in ["write", "read", "openat", "execve", "mmap", "exit_group"] {
        let calls = stderr(&strace).matches(&format!("{name}(")).count();
        let ours = find(&profile["syscalls"], "name", name);
        assert_eq!(ours["calls"], calls, "{name}");
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_failures_are_named() {
    let output = fetches(&["--", "sh", "-c", "exit 3"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(stderr(&output).contains("sh failed (exit status: 3)"));
    assert!(String::from_utf8_lossy(&output.stdout).contains("copy_strings"));

    let output = fetches(&["--", "no\x1b[such"]).output().unwrap();
    assert!(stderr(&output).contains("cannot run no") && !output.stderr.contains(&0x1b));

    // The reader is stopped, so the smallest buffer must overflow.
    let script = "kill -STOP $PPID; dd if=/dev/zero of=/dev/null count=2000; kill -CONT $PPID";
    let mut overflow = fetches(&["--buffer", "4", "--", "sh", "-c", script]);
    assert!(stderr(&overflow.output().unwrap()).contains("events were lost"));
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_a_signal_ends_the_command_and_the_trace() {
    let mut limen = fetches(&["--", "sh", "-c", "echo ready; exec sleep 600"]);
    let limen = limen.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut limen = limen.spawn().unwrap();
    let mut messages = BufReader::new(limen.stderr.take().unwrap()).lines();
    assert_eq!(messages.next().unwrap().unwrap(), "ready");
    let instance = format!("{INSTANCES}/limen-fetches-{}", limen.id());
    assert!(fs::exists(&instance).unwrap());

    let pid = rustix::process::Pid::from_child(&limen);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    let output = limen.wait_with_output().unwrap();
    assert!(messages.next().unwrap().unwrap().contains("SIGTERM"));
    assert!(String::from_utf8_lossy(&output.stdout).contains("execve"));
    assert!(!fs::exists(&instance).unwrap());
}
