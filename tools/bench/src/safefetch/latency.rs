//! The paper's Table 1: the operations of LMbench's latency tests.

use std::fs::File;
use std::io::{Read, Write};
use std::mem;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

use anyhow::{Result, ensure};
use rustix::fs::{Mode, OFlags};

use super::meter::Meter;
use super::streams::{self, Connect, LOOPBACK};
use super::{checked, processes};

pub fn run(meter: &mut Meter) -> Result<()> {
    simple(meter)?;
    paths(meter)?;
    let (file, [tcp, _peer]) = (File::create("selected")?, streams::tcp()?);
    for (kind, file) in [("file", &file), ("tcp", &tcp.output)] {
        for count in [10, 100, 250, 500] {
            select(meter, &format!("select-{kind}-{count}"), file, count)?;
        }
    }
    signals(meter)?;
    protection_fault(meter)?;
    let kinds: [(_, Connect); 4] = [
        ("pipe", streams::pipes),
        ("unix", streams::unix),
        ("tcp", streams::tcp),
        ("udp", streams::udp),
    ];
    for (case, connect) in kinds {
        streams::with_peer(connect()?, 1, true, |end| {
            meter.measure(case, 200, &mut || {
                end.output.write_all(&[1])?;
                Ok(end.input.read_exact(&mut [0])?)
            })
        })?;
    }
    let listener = TcpListener::bind(LOOPBACK)?;
    let address = listener.local_addr()?;
    meter.measure("tcp-connect", 50, &mut || {
        let _client = TcpStream::connect(address)?;
        Ok(listener.accept().map(drop)?)
    })?;
    processes::latency(meter)
}

fn simple(meter: &mut Meter) -> Result<()> {
    let (mut zero, mut null) = (File::open("/dev/zero")?, File::create("/dev/null")?);
    meter.measure("getppid", 2000, &mut || {
        std::hint::black_box(rustix::process::getppid());
        Ok(())
    })?;
    meter.measure("read", 2000, &mut || Ok(zero.read_exact(&mut [0])?))?;
    meter.measure("write", 2000, &mut || Ok(null.write_all(&[0])?))?;
    let file = tempfile::NamedTempFile::new_in("/dev/shm")?;
    meter.measure("fstat", 2000, &mut || {
        Ok(rustix::fs::fstat(&file).map(drop)?)
    })
}

pub fn paths(meter: &mut Meter) -> Result<()> {
    // As deep as LMbench's /var/tmp/lmbench.
    let named = tempfile::NamedTempFile::new_in("/dev/shm")?;
    let path = std::ffi::CString::new(named.path().as_os_str().as_encoded_bytes())?;
    meter.measure(
        "stat",
        1000,
        &mut || Ok(rustix::fs::stat(&*path).map(drop)?),
    )?;
    meter.measure("open-close", 1000, &mut || {
        Ok(rustix::fs::open(&*path, OFlags::RDONLY, Mode::empty()).map(drop)?)
    })
}

pub fn select(meter: &mut Meter, case: &str, file: &File, count: i32) -> Result<()> {
    let copies = (0..count).map(|_| file.try_clone().map(OwnedFd::from));
    let fds = copies.collect::<Result<Vec<_>, _>>()?;
    let end = fds.iter().map(AsRawFd::as_raw_fd).max().unwrap_or(0) + 1;
    ensure!(end <= 1024, "too many descriptors are open for select()");
    // SAFETY: zero bits are an empty set, and each descriptor is below FD_SETSIZE.
    let all = unsafe {
        let mut all: libc::fd_set = mem::zeroed();
        fds.iter()
            .for_each(|fd| libc::FD_SET(fd.as_raw_fd(), &mut all));
        all
    };
    meter.measure(case, 100, &mut || {
        let (mut set, none) = (all, ptr::null_mut());
        let mut timeout = libc::timeval {
            tv_sec: 0,
            tv_usec: 0,
        };
        // SAFETY: the set and the timeout are ours to write.
        let ready = checked(unsafe { libc::select(end, none, &mut set, none, &mut timeout) })?;
        ensure!(ready == count, "only {ready} descriptors are writable");
        Ok(())
    })
}

type Handler = extern "C" fn(libc::c_int, *mut libc::siginfo_t, *mut libc::c_void);

extern "C" fn ignore(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}

extern "C" fn step_over(_: libc::c_int, _: *mut libc::siginfo_t, context: *mut libc::c_void) {
    // SAFETY: with SA_SIGINFO, the kernel passes the interrupted context.
    let context = unsafe { &mut *context.cast::<libc::ucontext_t>() };
    // The length of the store in `protection_fault`.
    context.uc_mcontext.gregs[libc::REG_RIP as usize] += 2;
}

fn action(handler: Handler) -> libc::sigaction {
    // SAFETY: zero bits are the default action with an empty mask.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    action.sa_sigaction = handler as libc::sighandler_t;
    action.sa_flags = libc::SA_SIGINFO;
    action
}

/// Puts `action` in place, and the old one in `action`.
fn swap(signal: libc::c_int, action: &mut libc::sigaction) -> Result<()> {
    let action = ptr::from_mut(action);
    // SAFETY: our handlers touch only their context, and libc reads the new action before it
    // writes the old one.
    checked(unsafe { libc::sigaction(signal, action, action) })?;
    Ok(())
}

pub fn signals(meter: &mut Meter) -> Result<()> {
    let (mut old, pid) = (action(ignore), rustix::process::getpid());
    swap(libc::SIGUSR1, &mut old)?;
    let mut same = action(ignore);
    meter.measure("signal-install", 2000, &mut || {
        swap(libc::SIGUSR1, &mut same)
    })?;
    meter.measure("signal-catch", 500, &mut || {
        Ok(rustix::process::kill_process(
            pid,
            rustix::process::Signal::USR1,
        )?)
    })?;
    swap(libc::SIGUSR1, &mut old)
}

fn protection_fault(meter: &mut Meter) -> Result<()> {
    static READ_ONLY: u8 = 1;
    let mut old = action(step_over);
    swap(libc::SIGSEGV, &mut old)?;
    let result = meter.measure("protection-fault", 500, &mut || {
        // SAFETY: the store faults, so it changes nothing, and the handler steps over it.
        unsafe { std::arch::asm!("mov [rdi], al", in("rdi") &READ_ONLY) };
        Ok(())
    });
    swap(libc::SIGSEGV, &mut old)?;
    result
}
