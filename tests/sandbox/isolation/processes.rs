//! The supervisor, the delegate and the sandbox: how they start, stop and die.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;

use limen_protocol::call::CWD;
use limen_protocol::request::Op;
use limen_test::place::ios;
use limen_test::running::{Running, eventually, run, timeout};
use rustix::process::{Pid, Signal, geteuid, kill_process, kill_process_group};

use crate::forger::{self, Forger};
use crate::guest::{each_guest, word};
use crate::site::{LIMEN, Site, children, family, program, status};

fn idle(site: &Site) -> Command {
    let mut command = forger::command(site, &["--rw", "rw", "--"]);
    command.arg(program("idle"));
    command
}

/// A run with bytes for `rw/file` that the delegate has not been told of.
fn with_pending_write(site: &Site) -> (Running, Forger) {
    let running = Running::start(&mut idle(site));
    let mut forger = Forger::new(running.pid());
    forger.region.slot(0).write(0, b"rw/file");
    assert_eq!(forger.call(Op::Open, CWD, &[7, 3, word(libc::O_WRONLY)]), 0);
    eventually(|| (forger.region.delegate_wakeup(0).0.load(Relaxed) != 0).then_some(())).unwrap();
    forger.append(3, b"pending");
    (running, forger)
}

#[track_caller]
fn reaches(pid: Pid, state: char) {
    eventually(|| status(pid, "State")?.starts_with(state).then_some(())).expect("the state stays");
}

#[test]
fn a_killed_sandbox_loses_nothing() {
    let site = Site::new();
    let (mut running, forger) = with_pending_write(&site);
    forger.kill();
    running
        .finish()
        .exits(137)
        .complains(&["limen run: the program was killed by signal 9"]);
    assert_eq!(fs::read(site.path("rw/file")).unwrap(), b"pending");
    assert!(site.is_cleaned_up());
}

#[test]
fn a_killed_supervisor_takes_the_sandbox_along_and_loses_nothing() {
    let site = Site::new();
    let (mut running, forger) = with_pending_write(&site);
    running.signal(Signal::KILL);
    running
        .finish()
        .exits(137)
        .complains(&["limen run: the supervisor was killed"]);
    assert!(forger.has_ended());
    assert_eq!(fs::read(site.path("rw/file")).unwrap(), b"pending");
    assert!(site.is_cleaned_up());
}

#[test]
fn a_killed_delegate_takes_the_sandbox_along() {
    let site = Site::new();
    let (mut running, forger) = with_pending_write(&site);
    kill_process(family(running.pid()).0, Signal::KILL).unwrap();
    running
        .finish()
        .exits(125)
        .complains(&["was killed, so that process has been ended"]);
    eventually(|| forger.has_ended().then_some(())).unwrap();
    assert!(site.is_cleaned_up());
}

/// The keeper tells Limen's own processes by their names, and may look before `execve` has ended.
#[test]
fn the_sandbox_drops_the_zygotes_name_before_it_executes() {
    let site = Site::new();
    let mut strace = site.command("strace");
    strace.args(["-f", "--decode-pids=comm", "--trace=execveat", LIMEN]);
    run(strace.args(["run", "--delegate-all", "--", "true"]))
        .exits(0)
        .complains(&["<limen-sandbox>] execveat("]);
}

#[test]
fn the_sandbox_starts_with_nothing() {
    let site = Site::new();
    let running = Running::start(&mut idle(&site));
    let (_, sandbox) = family(running.pid());
    reaches(sandbox, 'S');
    // Root keeps what it takes to become another user.
    let kept = if geteuid().is_root() { 0xc0 } else { 0 };
    for field in ["CapPrm", "CapEff"] {
        assert_eq!(status(sandbox, field).unwrap(), format!("{kept:016x}"));
    }
    for field in ["CapInh", "CapAmb", "SigBlk", "SigIgn"] {
        assert_eq!(
            status(sandbox, field).unwrap(),
            "0000000000000000",
            "{field}"
        );
    }
    assert_eq!(status(sandbox, "NoNewPrivs").unwrap(), "1");
    let descriptors = fs::read_dir(format!("/proc/{}/fd", sandbox.as_raw_nonzero()));
    assert_eq!(descriptors.unwrap().count(), 4);
}

#[test]
fn landlock_holds_an_image_that_has_no_filter() {
    let site = Site::new();
    let mut command = forger::command(&site, &["--rw", "rw", "--"]);
    command
        .env("LIMEN_TEST_IMAGE", program("toucher"))
        .arg(program("idle"));
    run(command.arg("rw/new")).exits(libc::EACCES);
    run(site.command(program("toucher")).arg("rw/new")).exits(0);
}

#[test]
fn a_signal_reaches_the_program_once_whether_it_is_for_the_supervisor_or_the_job() {
    let site = Site::new();
    let script = "trap 'echo usr1' USR1; trap 'echo usr2' USR2; echo up; while :; do read a; done";
    let mut command = site.run(&["--delegate-all", "--", "sh", "-c", script]);
    let mut running = Running::start(command.stdin(std::process::Stdio::piped()));
    running.says("up");
    kill_process(family(running.pid()).0, Signal::USR2).unwrap();
    for _ in 0..5 {
        kill_process_group(running.pid(), Signal::USR1).unwrap();
        running.says("usr1");
        running.signal(Signal::USR2);
        running.says("usr2");
    }
    running.signal(Signal::TERM);
    assert_eq!(running.finish().exits(143).text(), "");
}

#[test]
fn a_stop_stops_the_job_until_it_is_continued() {
    let site = Site::new();
    let running = Running::start(&mut idle(&site));
    let mut forger = Forger::new(running.pid());
    let (_, sandbox) = family(running.pid());
    for signal in [libc::SIGTSTP, libc::SIGSTOP] {
        forger.ask(0, Op::Stop, 0, &[word(signal)]);
        reaches(running.pid(), 'T');
        reaches(sandbox, 'T');
        running.signal(Signal::CONT);
        assert_eq!(forger.reply().unwrap().result, 0);
        reaches(sandbox, 'S');
    }
    assert_eq!(
        forger.call(Op::Stop, 0, &[word(libc::SIGKILL)]),
        -i64::from(libc::EINVAL)
    );
}

#[test]
fn a_stop_that_the_keeper_hears_of_late_does_not_outlast_the_next_continue() {
    let site = Site::new();
    let mut command = site.run(&["--", "sh", "-c", "echo ready; read word; echo $word"]);
    let mut running = Running::start(command.stdin(Stdio::piped()));
    running.says("ready");
    let (supervisor, keeper) = (running.pid(), children(running.pid())[0]);
    let has_told = || {
        let is_taken = || u64::from_str_radix(&status(supervisor, "ShdPnd")?, 16).ok();
        eventually(|| is_taken().filter(|&pending| pending == 0)).unwrap();
        reaches(supervisor, 'S');
    };
    kill_process(keeper, Signal::STOP).unwrap();
    reaches(keeper, 'T');
    running.signal(Signal::TSTP);
    has_told();
    kill_process_group(supervisor, Signal::CONT).unwrap();
    has_told();
    kill_process(keeper, Signal::CONT).unwrap();
    reaches(keeper, 'S');
    running.tell("on\n");
    assert_eq!(running.finish().exits(0).text(), "on\n");
}

#[test]
fn the_program_starts_as_the_caller_left_things() {
    let site = Site::new();
    // Rust's runtime hides both of these from `main`.
    let after = |prelude: &str, words: &[&str]| {
        let mut shell = site.command("sh");
        let script = format!("{prelude}; exec \"$0\" run -- \"$@\"");
        run(shell.args(["-c", &script, LIMEN]).args(words))
    };
    let raise = ["sh", "-c", "kill -PIPE $$"];
    after(":", &raise).exits(128 + libc::SIGPIPE);
    after("trap '' PIPE", &raise).exits(0);
    after(":", &["cat"]).exits(0);
    after("exec <&-", &["cat"])
        .exits(1)
        .complains(&["Bad file descriptor"]);
}

#[test]
fn closing_stdout_ends_it_for_the_reader() {
    let site = Site::new();
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    ours.set_read_timeout(Some(timeout())).unwrap();
    let running = Running::start(idle(&site).stdout(std::os::fd::OwnedFd::from(theirs)));
    let mut forger = Forger::new(running.pid());
    assert_eq!(forger.call(Op::Close, 1, &[]), 0);
    assert_eq!(ours.read(&mut [0]).unwrap(), 0);
    assert!(!forger.has_ended());
}

#[test]
fn bad_requests_get_a_status_and_a_reason() {
    let site = Site::new();
    for (words, status, reason) in [
        (&["--", "sh", "-c", "exit 42"][..], 42, ""),
        (
            &["--", "no-such\x1bprogram"],
            127,
            "'no-such\\u{1b}program': command not found",
        ),
        (
            &["--", "./missing"],
            127,
            "cannot run './missing': No such file or directory",
        ),
        (
            &["--", "ro/file"],
            126,
            "cannot run 'ro/file': Permission denied",
        ),
        (&["--", "./ro"], 126, "cannot run './ro': Is a directory"),
        (
            &["--ro", "missing", "--", "true"],
            125,
            "cannot grant 'missing': No such file",
        ),
        (
            &["--unix", "rw", "--", "true"],
            125,
            "cannot grant the socket 'rw': Is a directory",
        ),
        (
            &["--listen", "6379", "--", "true"],
            2,
            "such as 127.0.0.1:6379",
        ),
        (&["--listen", ":6379", "--", "true"], 2, "before the port"),
        (&["--rw", "new.db", "--", "true"], 125, "grant its folder"),
        (
            &["--env", "=x", "--", "true"],
            2,
            "expected a variable's name",
        ),
        (&["--vprocs", "0", "--", "true"], 2, "1..=256"),
    ] {
        run(&mut site.run(words)).exits(status).complains(&[reason]);
    }
    run(site.run(&["--", "true"]).env("TMPDIR", "missing"))
        .exits(125)
        .complains(&["set TMPDIR"]);
    assert!(site.is_cleaned_up());
}

#[test]
fn the_environment_is_minimal() {
    let site = Site::new();
    let mut command = site.run(&[
        "--env", "KEPT", "--env", "SET=a=b", "--env", "UNSET", "--", "env",
    ]);
    let outcome = run(command.envs([("KEPT", "1"), ("TOKEN", "2"), ("HOME", "/home")])).exits(0);
    assert_eq!(
        outcome.text(),
        "HOME=/home\nKEPT=1\nLC_ALL=C\nPATH=/usr/bin:/bin\nSET=a=b\n"
    );
    assert_eq!(outcome.stderr, "");
}

#[test]
fn the_private_folders_go_whatever_is_in_them() {
    each_guest(|site, start| {
        let mut guest = start(&[]);
        guest
            .two(Op::Symlink, CWD, "/tmp/out", &site.absolute("secret"), 0)
            .unwrap();
        guest.write("/dev/shm/file", "text").unwrap();
        guest.at(Op::Chdir, CWD, "/tmp", &[]).unwrap();
        // Deeper than any path can name.
        let name = "n".repeat(200);
        for _ in 0..30 {
            guest.at(Op::Mkdir, CWD, &name, &[0o700]).unwrap();
            guest.at(Op::Chdir, CWD, &name, &[]).unwrap();
        }
        let before = site.fingerprint();
        guest.finish();
        assert!(site.is_cleaned_up());
        assert_eq!(site.fingerprint(), before);
    });
}

#[test]
fn it_needs_no_privilege() {
    let site = Site::under("/tmp".as_ref());
    fs::copy(LIMEN, site.path("limen")).unwrap();
    for folder in ["", "temp", "rw"] {
        fs::set_permissions(site.path(folder), Permissions::from_mode(0o777)).unwrap();
    }
    let as_user = |words: &[&str]| {
        let mut command = site.command(site.path("limen"));
        if geteuid().is_root() {
            command.uid(65534).gid(65534);
        }
        run(command.arg("run").args(words))
    };
    as_user(&["--ro", "ro", "--rw", "rw", "--", "cp", "ro/file", "rw/copy"]).exits(0);
    assert_eq!(fs::read(site.path("rw/copy")).unwrap(), b"ro");
    as_user(&["--", "cat", "secret/file"])
        .exits(1)
        .complains(&["allow it with --ro"]);
    assert!(
        as_user(&["--", "cat", "/proc/self/maps"])
            .exits(0)
            .text()
            .contains("limen-libos")
    );
    // These folders are left full and locked.
    as_user(&[
        "--",
        "install",
        "-d",
        "-m",
        "0",
        "/tmp/a/b/c",
        "/tmp/a/b",
        "/tmp/a",
    ])
    .exits(0);
    assert!(site.is_cleaned_up());
}

/// Starts the command under a filter that answers one call with `action`.
fn filtered(mut command: Command, call: libc::c_long, action: u32) -> Command {
    let step = |code: u32, jf, k| libc::sock_filter {
        code: code.try_into().unwrap(),
        jt: 0,
        jf,
        k,
    };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, call.try_into().unwrap()),
        step(libc::BPF_RET, 0, action),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let install = move || {
        let program = libc::sock_fprog {
            len: 4,
            filter: filter.as_mut_ptr(),
        };
        // SAFETY: the program is whole, and outlives the call.
        let failed = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0
                || libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) != 0
        };
        if failed {
            Err(std::io::Error::last_os_error())
        } else {
            Ok(())
        }
    };
    // SAFETY: it makes two system calls.
    unsafe { command.pre_exec(install) };
    command
}

#[test]
fn an_inherited_filter_is_not_bypassed() {
    let site = Site::new();
    let delegate = |mut command: Command| {
        let stderr = run(&mut command).exits(0).stderr;
        serde_json::from_str::<serde_json::Value>(&stderr).unwrap()["delegate"].clone()
    };
    let strictly = |words| {
        filtered(
            site.run(words),
            libc::SYS_io_uring_setup,
            libc::SECCOMP_RET_KILL_PROCESS,
        )
    };
    assert_eq!(
        delegate(site.run(&["--buffered", "--stats", "--", "true"])),
        ios()[0]
    );
    assert_eq!(
        delegate(strictly(&["--buffered", "--stats", "--", "true"])),
        "epoll"
    );
    run(&mut strictly(&["--io", "uring", "--", "true"]))
        .exits(125)
        .complains(&["seccomp"]);
}

#[test]
fn it_refuses_to_start_without_landlock() {
    let site = Site::new();
    let missing = libc::SECCOMP_RET_ERRNO | libc::ENOSYS.unsigned_abs();
    let command = site.run(&["--rw", "rw", "--", "touch", "rw/new"]);
    let outcome = run(&mut filtered(
        command,
        libc::SYS_landlock_create_ruleset,
        missing,
    ));
    outcome
        .exits(125)
        .complains(&["Landlock is not available", "Linux 6.1"]);
    assert!(!site.path("rw/new").exists() && site.is_cleaned_up());
}
