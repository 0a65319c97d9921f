//! The program can jump to the one `syscall` instruction that the filter lets through.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use libc::*;
use limen_test::running::Running;
use rustix::process::Pid;

use crate::guest::Arg::{At, Value};
use crate::guest::{Remote, word};
use crate::site::{Site, family, status};

/// The address of `syscall; ret` in a sandbox's trusted image.
pub fn gate(sandbox: Pid) -> u64 {
    let folder = format!("/proc/{}", sandbox.as_raw_nonzero());
    let maps = fs::read_to_string(format!("{folder}/maps")).unwrap();
    let memory = File::open(format!("{folder}/mem")).unwrap();
    let mut code = maps
        .lines()
        .filter(|line| line.contains("r-xp") && line.contains("limen-libos"));
    let found = code.find_map(|line| {
        let mut bounds = line
            .split(['-', ' '])
            .map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let (start, end) = (bounds.next()?, bounds.next()?);
        let mut bytes = vec![0; limen_protocol::size(end - start)];
        memory.read_exact_at(&mut bytes, start).unwrap();
        // The gate follows `mov eax, SYS_rt_sigreturn`.
        let offset = bytes
            .windows(8)
            .position(|code| code == [0xb8, 15, 0, 0, 0, 0x0f, 0x05, 0xc3])?;
        Some(start + offset as u64 + 5)
    });
    found.expect("the image has no gate")
}

fn start(site: &Site) -> (Running, Remote, u64) {
    let (running, mut remote) = Remote::start(site.run(&["--ro", "ro", "--"]));
    assert_eq!(
        remote.syscall(SYS_getpid, &[]),
        Some(running.pid().as_raw_nonzero().get().into())
    );
    let gate = gate(family(running.pid()).1);
    (running, remote, gate)
}

#[test]
fn forbidden_calls_have_no_effect() {
    let site = Site::new();
    let before = site.fingerprint();
    let mut bystander = Running::start(site.command("cat").stdin(std::process::Stdio::piped()));
    let pid = Value(word(bystander.pid().as_raw_nonzero().get()));
    let (path, zero) = (At(0), Value(0));
    const X32: c_long = 0x4000_0000;
    for (number, name, args) in [
        (SYS_open, "secret/file", &[path, zero][..]),
        (SYS_stat, "secret/file", &[path, At(1024)]),
        (SYS_chmod, "ro/file", &[path, Value(0o777)]),
        (SYS_chmod | X32, "ro/file", &[path, Value(0o777)]),
        (SYS_mkdir, "secret/new", &[path, Value(0o777)]),
        (SYS_execve, "secret/file", &[path, zero, zero]),
        (SYS_kill, "", &[pid, Value(word(SIGKILL))]),
        (SYS_ptrace, "", &[Value(PTRACE_ATTACH.into()), pid]),
        (SYS_pidfd_open, "", &[pid, zero]),
        (
            SYS_prlimit64,
            "",
            &[pid, Value(RLIMIT_NOFILE.into()), At(1024), zero],
        ),
        (SYS_io_uring_setup, "", &[Value(1), At(1024)]),
        (
            SYS_socket,
            "",
            &[Value(word(AF_NETLINK)), Value(word(SOCK_RAW)), zero],
        ),
    ] {
        let (mut running, mut remote, gate) = start(&site);
        remote.site = gate;
        remote.put([site.absolute(name).as_bytes(), b""]);
        let result = remote.syscall(number, args);
        assert!(
            result.is_none_or(|result| result < 0),
            "call {number} gave {result:?}"
        );
        drop(remote);
        assert!(running.finish().status.is_some());
    }
    assert_eq!(status(bystander.pid(), "TracerPid").unwrap(), "0");
    bystander.finish().exits(0);
    assert_eq!(site.fingerprint(), before);
}

#[test]
fn allowed_calls_cannot_write_a_read_only_file() {
    let site = Site::new();
    let (_running, mut remote, gate) = start(&site);
    remote.put([b"ro/file", b""]);
    let file = remote.syscall(SYS_open, &[At(0), Value(0)]).unwrap();
    let [read, shared] = [PROT_READ, MAP_SHARED].map(|flag| Value(word(flag)));
    let args = [
        Value(0),
        Value(4096),
        read,
        shared,
        Value(file.try_into().unwrap()),
        Value(0),
    ];
    let page = Value(remote.syscall(SYS_mmap, &args).unwrap().try_into().unwrap());

    remote.site = gate;
    assert_eq!(
        remote.syscall(SYS_mprotect, &[page, Value(4096), read]),
        Some(0)
    );
    let denied = Some(-i64::from(EACCES));
    assert_eq!(
        remote.syscall(SYS_mprotect, &[page, Value(4096), Value(word(PROT_WRITE))]),
        denied
    );
    assert_eq!(
        remote.syscall(SYS_madvise, &[page, Value(4096), Value(word(MADV_REMOVE))]),
        denied
    );
    assert_eq!(fs::read(site.path("ro/file")).unwrap(), b"ro");
}
