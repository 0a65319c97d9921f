//! What the delegate owes the library OS, seen from the library OS's place.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::Command;

use limen_protocol::call::{CWD, HERE};
use limen_protocol::request::Op;
use limen_protocol::stream::Drainer;
use limen_test::place::ios;
use limen_test::running::{Running, eventually, timeout};
use rustix::fs::{FlockOperation, Mode, OFlags, fcntl_getfl, flock, mkfifoat};
use rustix::net::sockopt::set_socket_recv_buffer_size;
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use crate::forger::{self, Forger};
use crate::guest::{ip, word};
use crate::site::{Site, family, program, status};

fn start(command: &mut Command) -> (Running, Forger) {
    let running = Running::start(command.arg(program("idle")));
    let forger = Forger::new(running.pid());
    (running, forger)
}

fn open(forger: &mut Forger, handle: u64, path: &str, flags: i32) {
    forger.region.slot(0).write(0, path.as_bytes());
    assert_eq!(
        forger.call(Op::Open, CWD, &[path.len() as u64, handle, word(flags)]),
        0
    );
}

/// Makes a buffered connection with little room in the kernel, and gives its other end.
fn connect(forger: &mut Forger, handle: u32) -> TcpStream {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    set_socket_recv_buffer_size(&listener, 4096).unwrap();
    let buffer = forger.region.slot(0);
    assert_eq!(forger.call(Op::Socket, 0, &[handle.into(), 2, 1]), 0);
    buffer.write(0, &4096u32.to_ne_bytes());
    assert_eq!(
        forger.call(Op::SetOption, handle, &[1, word(libc::SO_SNDBUF), 4]),
        0
    );
    buffer.write(0, &ip(listener.local_addr().unwrap()));
    eventually(|| (forger.call(Op::Connect, handle, &[16]) == 0).then_some(())).unwrap();
    assert_eq!(forger.call(Op::Stream, handle, &[4096]), 0);
    let (peer, _) = listener.accept().unwrap();
    peer.set_read_timeout(Some(timeout())).unwrap();
    peer
}

#[test]
fn a_backlog_outlives_shutdown_close_and_the_sandbox() {
    let mut sent = vec![0; 100_000];
    fastrand::Rng::with_seed(1).fill(&mut sent);
    for io in ios() {
        let site = Site::new();
        let (mut running, mut forger) =
            start(&mut forger::command(&site, &["--io", io, "--net", "--"]));
        let mut peers = [3, 4, 5].map(|handle| connect(&mut forger, handle));
        let (small, large) = sent.split_at(20_000);
        for handle in 3..6 {
            small
                .chunks(100)
                .for_each(|piece| forger.append(handle, piece));
        }
        for piece in large.chunks(5000) {
            (3..6).for_each(|handle| forger.append(handle, piece));
        }
        assert_eq!(forger.call(Op::Send, 3, &[1]), -i64::from(libc::EAGAIN));
        assert_eq!(forger.call(Op::Shutdown, 3, &[word(libc::SHUT_WR)]), 0);
        assert_eq!(forger.call(Op::Close, 4, &[]), 0);
        for (index, peer) in peers.iter_mut().enumerate() {
            if index == 2 {
                forger.kill();
            }
            let mut received = Vec::new();
            peer.read_to_end(&mut received).unwrap();
            assert!(received == sent, "connection {index} differs");
        }
        running.finish().exits(137);
    }
}

#[test]
fn a_signal_ends_the_wait_for_a_peer_that_never_reads() {
    let site = Site::new();
    let (mut running, mut forger) = start(&mut forger::command(&site, &["--net", "--"]));
    let mut peer = connect(&mut forger, 3);
    forger.append(3, &[0; 100_000]);
    let (_, sandbox) = family(running.pid());
    forger.kill();
    eventually(|| status(sandbox, "State").is_none().then_some(())).unwrap();
    running.signal(Signal::TERM);
    running
        .finish()
        .exits(125)
        .complains(&["reset 1 connection"]);
    assert_eq!(
        peer.read_to_end(&mut Vec::new()).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[test]
fn a_backlog_is_bounded() {
    let site = Site::new();
    let (mut running, mut forger) = start(&mut forger::command(&site, &["--net", "--"]));
    let peer = connect(&mut forger, 3);
    (0..3).for_each(|_| forger.append(3, &[0; 100_000]));
    forger.wake();
    assert_eq!(forger.reply(), None);
    drop(peer);
    running
        .finish()
        .exits(125)
        .complains(&["cannot be the size of a socket's backlog"]);
}

#[test]
fn input_is_read_ahead_and_resets_when_left_unread() {
    for io in ios() {
        let site = Site::new();
        let (_running, mut forger) =
            start(&mut forger::command(&site, &["--io", io, "--net", "--"]));
        let mut peers = [3, 4].map(|handle| connect(&mut forger, handle));
        peers
            .iter_mut()
            .for_each(|peer| peer.write_all(b"hello").unwrap());
        for handle in [3, 4] {
            let ring = Drainer::new(forger.region.stream(handle), 4096);
            eventually(|| (ring.unread().unwrap()[0] == (0..5)).then_some(())).unwrap();
        }
        assert_eq!(forger.call(Op::Close, 3, &[]), 0);
        assert_eq!(
            peers[0].read(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    }
}

#[test]
fn inherited_input_is_given_back_and_stays_blocking() {
    let site = Site::new();
    let mut input = File::open(site.path("secret/file")).unwrap();
    let (reader, writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC).unwrap();
    let mut command = forger::command(&site, &["--"]);
    command
        .stdin(input.try_clone().unwrap())
        .stdout(reader.try_clone().unwrap());
    let (mut running, mut forger) = start(&mut command);
    let mut ring = Drainer::new(forger.region.stream(0), 4096);
    assert_eq!(forger.call(Op::Stream, 0, &[4096]), 0);
    assert_eq!(input.stream_position().unwrap(), 6);
    _ = ring.consume(2);

    assert_eq!(
        forger.call(Op::Fcntl, 1, &[word(libc::F_SETFL), word(libc::O_NONBLOCK)]),
        0
    );
    assert_eq!(
        forger.call(Op::Read, 1, &[8, HERE]),
        -i64::from(libc::EAGAIN)
    );
    rustix::io::write(&writer, b"abc").unwrap();
    assert_eq!(forger.call(Op::Read, 1, &[8, HERE]), 3);
    assert!(!fcntl_getfl(&reader).unwrap().contains(OFlags::NONBLOCK));
    forger.kill();
    running.finish().exits(137);
    assert_eq!(input.stream_position().unwrap(), 2);
}

/// The library OS writes behind only what the delegate has said will fit.
#[test]
fn a_write_that_fails_behind_the_programs_back_ends_the_run_before_any_later_effect() {
    let site = Site::new();
    let mut command = forger::command(&site, &["--rw", "rw", "--"]);
    let maximum = rustix::process::getrlimit(Resource::Fsize).maximum;
    let limit = Rlimit {
        current: Some(4),
        maximum,
    };
    // SAFETY: it makes one system call.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Fsize, limit)?)) };
    let (mut running, mut forger) = start(&mut command);
    open(&mut forger, 3, "rw/file", libc::O_WRONLY);
    forger.append(3, b"too long");
    forger.region.slot(0).write(0, b"rw/later");
    forger.ask(0, Op::Mkdir, CWD, &[8, 0o755]);
    assert_eq!(forger.reply(), None);
    let message = format!(
        "cannot write '{}': File too large",
        site.absolute("rw/file")
    );
    running.finish().exits(125).complains(&[&message]);
    assert_eq!(fs::read(site.path("rw/file")).unwrap(), b"too ");
    assert!(!site.path("rw/later").exists());
}

#[test]
fn calls_that_wait_hold_up_no_other_and_can_be_cancelled() {
    let site = Site::new();
    mkfifoat(rustix::fs::CWD, site.path("rw/fifo"), Mode::RWXU).unwrap();
    let holder = File::open(site.path("rw/file")).unwrap();
    flock(&holder, FlockOperation::LockExclusive).unwrap();
    let (_running, mut forger) = start(&mut forger::command(&site, &["--rw", "rw", "--"]));
    open(&mut forger, 3, "rw/file", libc::O_RDONLY);
    forger.region.slot(1).write(0, b"rw/fifo");
    for _ in 0..20 {
        forger.ask(1, Op::Open, CWD, &[7, 4, 0]);
        forger.ask(2, Op::Flock, 3, &[word(libc::LOCK_EX)]);
        assert_eq!(forger.call(Op::Stat, 3, &[]), 0);
        for slot in [1, 2] {
            forger.ask(slot, Op::Cancel, 0, &[]);
            let reply = forger.reply().unwrap();
            assert_eq!((reply.slot, reply.result), (slot, -i64::from(libc::EINTR)));
        }
    }
    // The worker keeps its handle, whatever the number comes to mean.
    forger.ask(2, Op::Flock, 3, &[word(libc::LOCK_EX)]);
    assert_eq!(forger.call(Op::Close, 3, &[]), 0);
    flock(&holder, FlockOperation::Unlock).unwrap();
    assert_eq!(forger.reply().unwrap().result, 0);
}
