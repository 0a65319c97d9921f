//! What a run has of its own, and what it does not see of the host's.

use std::fs;

use limen_test::compile::scratch;
use limen_test::place::Place;
use limen_test::role::Role;
use limen_test::running::run;
use rustix::fs::{XattrFlags, getxattr, setxattr};

fn inside() -> Place {
    Place::Inside(Vec::new())
}

#[test]
fn ipc_objects_belong_to_their_run() {
    const KEY: &str = "1279872334";
    let mut first = Role::new(&inside(), "ipc", "holding_one_of_each");
    let mut first = first.start();
    first.says("made");
    for kind in ["shm", "sem", "msg"] {
        let list = fs::read_to_string(format!("/proc/sysvipc/{kind}")).unwrap_or_default();
        assert!(!list.contains(KEY), "{list}");
    }
    // The same keys are free in another run.
    let mut second = Role::new(&inside(), "ipc", "holding_one_of_each");
    second.start().finish().exits(0);
    first.finish().exits(0);
}

#[test]
fn without_the_network_only_loopback_is_seen() {
    let mut role = Role::new(&inside(), "interfaces", "only_loopback_is_seen");
    role.start().finish().exits(0);
}

#[test]
fn attributes_follow_the_grants() {
    let (work, outside) = (scratch(), scratch());
    let [readable, secret] = ["readable", "secret"].map(|name| outside.path().join(name));
    for file in [&readable, &secret] {
        fs::write(file, "").unwrap();
        if let Err(why) = setxattr(file, "user.colour", b"blue", XattrFlags::empty()) {
            limen_test::skip!("the file system has no user attributes: {why}");
        }
    }
    let [readable_name, secret_name] = [&readable, &secret].map(|it| it.to_str().unwrap());
    let place = inside().with(&["--ro", readable_name]);
    let tool = |name, args: &[&str]| run(&mut place.command(work.path(), name, args));
    let get = |file| tool("getfattr", &["--only-values", "-n", "user.colour", file]);
    assert_eq!(get(readable_name).exits(0).text(), "blue");
    assert_eq!(get(secret_name).exits(1).text(), "");
    for change in [
        &["-n", "user.colour", "-v", "red"][..],
        &["-x", "user.colour"],
    ] {
        let outcome = tool("setfattr", &[change, &[readable_name]].concat());
        outcome.exits(1).complains(&["--rw", "Permission denied"]);
    }
    let mut value = [0; 4];
    getxattr(&readable, "user.colour", &mut value).unwrap();
    assert_eq!(&value, b"blue");
}

fn script(text: &str) -> String {
    let dir = scratch();
    let outcome = run(&mut inside().command(dir.path(), "bash", &["-ec", text]));
    outcome.exits(0).text()
}

#[test]
fn ps_lists_the_run_and_no_other_process() {
    let tester = std::process::id();
    let listed = script(&format!(
        "sleep 100 & trap 'kill $!' EXIT
        until pgrep -x sleep >/dev/null; do :; done
        ps -e -o comm= | grep -vx 'grep\\|sort\\|bash' | sort
        test ! -e /proc/1; test ! -e /proc/{tester}/cmdline
        top -bn1 -p $! | grep -c 'sleep$'"
    ));
    assert_eq!(listed, "ps\nsleep\n1\n");
}

#[test]
fn the_hosts_mounts_and_interfaces_are_out_of_sight() {
    // The second way opens the same file anew.
    for read in [
        "cat /proc/self/mountinfo",
        "cat /dev/stdin </proc/self/mountinfo",
    ] {
        let text = script(read);
        let points: Vec<_> = text.lines().filter_map(|it| it.split(' ').nth(4)).collect();
        assert!(points.contains(&"/") && points.contains(&"/proc"), "{text}");
        let is_hidden = |point: &&str| {
            ["/sys/fs", "/run/", "/proc/"]
                .iter()
                .any(|it| point.starts_with(it))
        };
        assert!(!points.iter().any(is_hidden), "{text}");
        for line in text.lines() {
            let [mode, source, kind] = line.rsplit(' ').take(3).collect::<Vec<_>>()[..] else {
                panic!("{line}");
            };
            assert!(source == kind && mode.len() == 2, "{line}");
        }
    }
    assert_eq!(
        script("tail -n +3 /proc/net/dev | cut -d: -f1 | tr -d ' '"),
        "lo\n"
    );
}

#[test]
fn a_debugger_gets_one_message() {
    let dir = scratch();
    let text = "strace true; strace true";
    let stderr = run(&mut inside().command(dir.path(), "sh", &["-c", text]))
        .exits(1)
        .stderr;
    assert!(
        stderr.contains("debugging another process is not supported"),
        "{stderr}"
    );
}
