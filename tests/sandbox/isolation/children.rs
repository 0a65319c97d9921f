//! A run's further processes: what they can reach, how many there are, and that they end.

use std::fs;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Stdio;

use libc::{CLONE_CHILD_SETTID, CLONE_UNTRACED, EAGAIN, EINVAL, EPERM, ESRCH, SIGCHLD, SIGKILL};
use limen_protocol::request::Op;
use limen_protocol::request::ProcessQuery;
use limen_test::running::{Running, eventually, run};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, geteuid, kill_process, kill_process_group,
    pidfd_getfd, pidfd_open,
};

use crate::forger::{self, Forger};
use crate::gate::gate;
use crate::guest::Arg::Value;
use crate::guest::{Remote, word};
use crate::site::{LIMEN, Site, children, family, first_sandbox, is_sandbox, program, status};

fn number(pid: Pid) -> i32 {
    pid.as_raw_nonzero().get()
}

#[track_caller]
fn ends(pid: Pid) {
    let has_ended = || status(pid, "State").is_none_or(|state| state.starts_with('Z'));
    eventually(|| has_ended().then_some(())).expect("a process has outlived the run");
}

fn descendants(pid: Pid) -> Vec<Pid> {
    let with_own = |child| [vec![child], descendants(child)].concat();
    children(pid).into_iter().flat_map(with_own).collect()
}

#[test]
fn no_request_names_a_process_outside() {
    let site = Site::new();
    let running = Running::start(forger::command(&site, &["--"]).arg(program("idle")));
    let mut forger = Forger::new(running.pid());
    let cat = || Running::start(site.command("cat").stdin(Stdio::piped()));
    let mut in_the_job = site.command("cat");
    in_the_job
        .stdin(Stdio::piped())
        .process_group(number(running.pid()));
    let mut bystanders = [cat(), Running::start(&mut in_the_job)];
    let stranger = number(bystanders[0].pid());
    let (keeper, delegate) = (children(running.pid())[0], family(running.pid()).0);
    let mut errno = |op, args: &[u64]| i32::try_from(-forger.call(op, 0, args)).unwrap();

    let (zygote, others) = (children(keeper)[0], bystanders.each_ref().map(Running::pid));
    for pid in [others[0], others[1], keeper, zygote, delegate].map(number) {
        for target in [pid, -pid] {
            assert_eq!(errno(Op::Kill, &[target, SIGKILL].map(word)), ESRCH);
        }
        assert_eq!(
            errno(Op::QueryProcess, &[ProcessQuery::Group as u64, word(pid)]),
            ESRCH
        );
    }
    assert_eq!(errno(Op::CheckGroup, &[word(stranger)]), EPERM);
    assert_eq!(errno(Op::Kill, &[0, 65]), EINVAL);
    assert_eq!(errno(Op::Kill, &[0, word(libc::SIGWINCH)]), 0);
    bystanders
        .iter_mut()
        .for_each(|it| _ = it.finish().exits(0));
}

#[test]
fn a_process_outside_the_run_gets_no_delegate() {
    let site = Site::new();
    let (running, mut remote) = Remote::start(site.run(&["--"]));
    remote.syscall(libc::SYS_getpid, &[]).unwrap();
    let (delegate, sandbox) = family(running.pid());
    let zygote = children(children(running.pid())[0])[0];
    // The sandbox's end of the zygote's socket is the one that has channels waiting.
    let (process, flags) = (
        pidfd_open(sandbox, PidfdFlags::empty()).unwrap(),
        PidfdGetfdFlags::empty(),
    );
    let sockets = (0..512).filter_map(|fd| pidfd_getfd(&process, fd, flags).ok());
    let channel = sockets.filter_map(take_descriptor).next().unwrap();
    // The kernel names the test as the sender, and that is none of the run's processes.
    rustix::io::write(&channel, &[0; 4]).unwrap();
    assert_eq!(rustix::io::read(&channel, &mut [0; 8]), Ok(0));
    let is_alive = |it: &Pid| status(*it, "State").is_some_and(|state| !state.starts_with('Z'));
    eventually(|| {
        children(zygote)
            .into_iter()
            .filter(is_alive)
            .eq([delegate])
            .then_some(())
    })
    .unwrap();
}

fn take_descriptor(socket: OwnedFd) -> Option<OwnedFd> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut [0; 8])],
        &mut control,
        flags,
    )
    .ok()?;
    control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
        _ => None,
    })
}

#[test]
fn children_are_under_the_policy_and_share_the_private_folders() {
    let site = Site::new();
    let script = "(echo a >/tmp/a); sh -c 'cat /tmp/a secret/file'; (cat secret/file)";
    let outcome = run(&mut site.run(&["--", "sh", "-c", script])).exits(1);
    assert_eq!(outcome.text(), "a\n");
    assert_eq!(outcome.stderr.matches("allow it with --ro").count(), 1);
    assert!(site.is_cleaned_up());
}

#[test]
fn a_daemon_is_waited_for_and_gets_the_signals() {
    let site = Site::new();
    let daemon = "trap 'echo hup' HUP; trap 'printf bye >rw/file; exit' TERM; echo $$; while :; do sleep 0.05; done";
    let mut running =
        Running::start(&mut site.run(&["--rw", "rw", "--", "setsid", "-f", "sh", "-c", daemon]));
    let pid = Pid::from_raw(running.line().parse().unwrap()).unwrap();
    let keeper = children(running.pid())[0];
    eventually(|| children(keeper).contains(&pid).then_some(())).unwrap();
    running.signal(Signal::HUP);
    running.says("hup");
    // As by a pid file.
    kill_process(pid, Signal::TERM).unwrap();
    running.finish().exits(0);
    assert_eq!(fs::read(site.path("rw/file")).unwrap(), b"bye");
}

#[test]
fn nothing_outlives_the_supervisor_or_the_keeper() {
    for kills_keeper in [false, true] {
        let site = Site::new();
        let script = "setsid sh -c 'trap \"\" HUP TERM; echo up; exec sleep 600' & wait";
        let mut running = Running::start(&mut site.run(&["--", "sh", "-c", script]));
        running.says("up");
        let all = descendants(running.pid());
        assert_eq!(all.iter().filter(|&&it| is_sandbox(it)).count(), 2);
        kill_process(
            if kills_keeper { all[0] } else { running.pid() },
            Signal::KILL,
        )
        .unwrap();
        running.finish().exits(if kills_keeper { 125 } else { 137 });
        all.into_iter().for_each(ends);
        assert!(site.is_cleaned_up());
    }
}

#[test]
fn copies_made_at_the_gate_are_counted_and_end_with_the_run() {
    let site = Site::new();
    let (mut running, mut remote) = Remote::start(forger::limited(&site, "processes=1"));
    remote.syscall(libc::SYS_getpid, &[]).unwrap();
    remote.site = gate(first_sandbox(running.pid()));
    let flags = Value(word(CLONE_CHILD_SETTID | SIGCHLD));
    assert_eq!(
        remote.syscall(libc::SYS_clone, &[flags]),
        Some(-i64::from(EAGAIN))
    );
    let other = Value(word(CLONE_CHILD_SETTID | CLONE_UNTRACED | SIGCHLD));
    assert_eq!(remote.syscall(libc::SYS_clone, &[other]), None);
    running
        .finish()
        .exits(125)
        .complains(&["the filter refused system call 56"]);

    let mut command = site.run(&["--"]);
    let mut running = Running::start(command.arg(program("copier")).stdin(Stdio::piped()));
    running.says("ready");
    running.tell(&format!("{}\n", gate(first_sandbox(running.pid()))));
    running.says("copied");
    let copies: Vec<_> = descendants(running.pid())
        .into_iter()
        .filter(|&it| is_sandbox(it))
        .collect();
    assert_eq!(copies.len(), 2);
    running.signal(Signal::KILL);
    running.finish().exits(137);
    copies.into_iter().for_each(ends);
}

#[test]
fn a_limit_gives_an_errno_and_names_its_setting() {
    let site = Site::new();
    for (name, value, expected) in [
        ("processes", 4, "3 EAGAIN\n"),
        ("descriptors", 20, "17 EMFILE\n"),
    ] {
        let mut command = forger::limited(&site, &format!("{name}={value}"));
        let outcome = run(command.arg(program("greedy")).arg(name)).exits(0);
        assert_eq!(outcome.text(), expected);
        assert_eq!(
            outcome.stderr.matches(&format!("--max-{name}")).count(),
            1,
            "{outcome}"
        );
    }
    // Those that have been waited for no longer count.
    let script = "for i in 1 2 3 4 5 6; do /bin/true || exit; done";
    run(forger::limited(&site, "processes=2").args(["sh", "-c", script])).exits(0);
}

#[test]
fn a_descriptor_gains_nothing_by_being_passed() {
    let site = Site::new();
    let before = site.fingerprint();
    let mut command = site.run(&["--ro", "ro", "--connect", "127.0.0.1:1", "--"]);
    run(command.arg(program("launderer"))).exits(0);
    assert_eq!(site.fingerprint(), before);
}

#[test]
fn only_the_programs_own_terminals_can_be_opened() {
    use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    unlockpt(&master).unwrap();
    let name = ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
    let script = format!("exec 3<>/dev/ptmx && ! (: <{name}) && ! ls /dev/pts");
    run(&mut Site::new().run(&["--", "sh", "-c", &script]))
        .exits(0)
        .complains(&["Permission denied"]);
}

#[test]
fn dropped_credentials_are_the_delegates() {
    if !geteuid().is_root() {
        limen_test::skip!("only root can change its user");
    }
    let site = Site::new();
    let (running, mut remote) = Remote::start(site.run(&["--delegates", "2", "--"]));
    assert_eq!(remote.syscall(libc::SYS_setuid, &[Value(65534)]), Some(0));
    let threads = fs::read_dir(format!("/proc/{}/task", number(family(running.pid()).0)));
    for thread in threads.unwrap().flatten() {
        let thread = Pid::from_raw(thread.file_name().to_str().unwrap().parse().unwrap()).unwrap();
        assert_eq!(status(thread, "Uid").unwrap(), "65534\t65534\t65534\t65534");
        assert_eq!(status(thread, "CapPrm").unwrap(), "0000000000000000");
    }
    assert_eq!(
        remote.syscall(libc::SYS_setuid, &[Value(0)]),
        Some(-i64::from(EPERM))
    );
}

#[test]
fn an_interrupt_ends_a_calling_script() {
    let site = Site::new();
    let script = r#""$0" run -- sh -c 'echo up; exec sleep 600'; echo went on"#;
    let mut running = Running::start(site.command("bash").args(["-c", script, LIMEN]));
    running.says("up");
    kill_process_group(running.pid(), Signal::INT).unwrap();
    assert_eq!(running.finish().exits(130).text(), "");
    // Nobody has interrupted this one's caller.
    let ended = site
        .run(&["--", "sh", "-c", "kill -INT $$"])
        .status()
        .unwrap();
    assert_eq!((ended.code(), ended.signal()), (Some(130), None));
}

#[test]
fn without_writable_code_every_call_traps() {
    const PR_SET_MDWE: i32 = 65;
    // SAFETY: the call takes no pointer.
    let forbid = || match unsafe { libc::prctl(PR_SET_MDWE, 1u64, 0u64, 0u64, 0u64) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    };
    let site = Site::new();
    let mut command = site.run(&["--stats", "--", "sh", "-c", "seq 3 | cat"]);
    // SAFETY: it makes one system call.
    let Ok(output) = unsafe { command.pre_exec(forbid) }.output() else {
        limen_test::skip!("this kernel has no PR_SET_MDWE");
    };
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.stdout, b"1\n2\n3\n", "{stderr}");
    assert_eq!(stderr.matches("writable code is forbidden").count(), 1);
    assert!(stderr.contains(r#""rewritten":0"#));
}

#[test]
fn a_service_tells_of_its_readiness() {
    let site = Site::new();
    let manager = std::os::unix::net::UnixDatagram::bind(site.path("notify")).unwrap();
    manager
        .set_read_timeout(Some(limen_test::running::timeout()))
        .unwrap();
    let mut command = site.run(&["--env", "NOTIFY_SOCKET=notify", "--unix", "notify", "--"]);
    run(command.arg(program("notifier"))).exits(0);
    let mut text = [0; 7];
    assert_eq!(manager.recv(&mut text).unwrap(), 7);
    assert_eq!(&text, b"READY=1");
}

#[test]
fn a_delegate_keeps_nothing_of_the_process_that_it_served_before() {
    let site = Site::new();
    // Each `mkfifo` needs a delegate, and may get the one before's.
    let script = "for i in 1 2 3 4; do (cd rw/sub; umask 77; mkfifo a$i); mkfifo rw/b$i; done; stat -c %a rw/b* rw/sub/a*";
    let outcome = run(&mut site.run(&[
        "--rw",
        "rw",
        "--",
        "sh",
        "-c",
        &format!("umask 22; {script}"),
    ]))
    .exits(0);
    assert_eq!(outcome.text(), "644\n".repeat(4) + &"600\n".repeat(4));
}
