//! Write-behind and read-ahead, as another process sees them.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use limen_test::place::Place;
use limen_test::role::Role;
use limen_test::running::{Running, eventually, timeout};
use rustix::fs::{FlockOperation, OFlags, fcntl_getfl, flock};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Resource, Signal};

/// How many calls `put_run` and `get_run` make.
const RUN: usize = 64;

fn role(place: &Place, name: &str) -> Role {
    Role::new(place, "buffering", name)
}

fn unbuffered() -> Vec<Place> {
    Place::delegates(&["--write-through", "--delegate-all"])
}

fn has_whole_log(role: &Role, name: &str) -> bool {
    fs::read(role.path(name)).is_ok_and(|log| log == b"0123456789".repeat(1000))
}

#[test]
fn writes_arrive_though_no_call_follows() {
    for place in Place::all() {
        let mut role = role(&place, "write_then_spin");
        let _running = role.start();
        eventually(|| has_whole_log(&role, "log").then_some(())).unwrap();
    }
}

#[test]
fn writes_arrive_before_a_rename() {
    for place in Place::all() {
        let mut role = role(&place, "write_then_rename");
        let _running = role.start();
        let log = eventually(|| fs::metadata(role.path("renamed")).ok()).unwrap();
        assert_eq!(log.len(), 10_000);
    }
}

#[test]
fn writes_arrive_before_an_unlock() {
    for place in Place::all() {
        let mut role = role(&place, "write_then_unlock");
        let mut running = role.start();
        running.says("locked");
        let lock = File::open(role.path("lock")).unwrap();
        let try_lock = || flock(&lock, FlockOperation::NonBlockingLockExclusive).ok();
        assert!(try_lock().is_none());
        running.tell("\n");
        eventually(try_lock).unwrap();
        assert!(has_whole_log(&role, "log"));
    }
}

#[test]
fn writes_arrive_before_a_line_of_output() {
    for place in Place::all() {
        let mut role = role(&place, "write_then_say");
        let mut running = role.start();
        running.says("written");
        assert!(has_whole_log(&role, "log"));
    }
}

/// Has a role of `c/tcp.c` connect to this process.
fn connected(place: &Place, name: &str) -> (Role, Running, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let mut role = Role::new(&place.with(&["--net"]), "tcp", name);
    let mut running = role.start();
    running.tell(&format!("{}\n", listener.local_addr().unwrap().port()));
    let Some((mut stream, _)) = eventually(|| listener.accept().ok()) else {
        panic!("no connection: {}", running.finish());
    };
    stream.set_read_timeout(Some(timeout())).unwrap();
    (0..8).for_each(|_| ask(&mut stream));
    (role, running, stream)
}

fn ask(stream: &mut TcpStream) {
    stream.write_all(b"?").unwrap();
    stream.read_exact(&mut [0]).unwrap();
}

#[test]
fn writes_arrive_before_a_reply() {
    for place in Place::all() {
        let (role, mut running, mut stream) = connected(&place, "write_then_reply");
        for round in 1..=100 {
            ask(&mut stream);
            assert_eq!(fs::metadata(role.path("log")).unwrap().len(), round * 1000);
        }
        drop(stream);
        running.finish().exits(0);
    }
}

#[test]
fn a_full_socket_is_emptied_after_the_program_has_gone() {
    for place in Place::each() {
        let (_role, mut running, mut stream) = connected(&place, "stuff_then_exit");
        let sent: u64 = running.line().parse().unwrap();
        assert_eq!(io::copy(&mut stream, &mut io::sink()).unwrap(), sent);
        running.finish().exits(0);
    }
}

#[test]
fn writes_survive_the_end_of_the_program() {
    let endings = [
        ("write_then_exit", 0),
        ("write_then_crash", 128 + libc::SIGSEGV),
        ("write_then_kill", 128 + libc::SIGKILL),
    ];
    for place in Place::all() {
        for (name, status) in endings {
            let mut role = role(&place, name);
            role.start().finish().exits(status);
            assert!(has_whole_log(&role, "log"));
        }
    }
}

/// Runs a role until it has written the log and raised its flag.
fn flagged(place: &Place, name: &str) -> (Role, Running) {
    let mut role = role(place, name);
    fs::write(role.path("flag"), "0").unwrap();
    let running = role.start();
    eventually(|| (fs::read(role.path("flag")).unwrap() == b"1").then_some(())).unwrap();
    (role, running)
}

#[test]
fn writes_survive_sigterm() {
    for place in Place::each() {
        let (role, mut running) = flagged(&place, "write_then_flag");
        running.signal(Signal::TERM);
        running.finish().exits(128 + libc::SIGTERM);
        assert!(has_whole_log(&role, "log"));
    }
}

#[test]
fn nothing_is_behind_after_fsync_or_under_a_lock() {
    for place in Place::each() {
        for name in ["write_fsync_flag", "flock_write_flag", "lockf_write_flag"] {
            let (role, _running) = flagged(&place, name);
            assert!(has_whole_log(&role, "log"));
        }
    }
}

/// The role reads part of a file, and must then see what this process has changed.
fn sees_a_change(place: &Place, name: &str) {
    let mut role = role(place, name);
    let data = File::create(role.path("data")).unwrap();
    data.write_all_at(&[b'o'; 4 * RUN], 0).unwrap();
    let mut running = role.start();
    running.says("reading");
    data.write_all_at(&[b'n'; 4 * RUN], 0).unwrap();
    running.tell("\n");
    running.finish().exits(0);
}

#[test]
fn locked_files_are_not_read_ahead() {
    for place in Place::each() {
        sees_a_change(&place, "read_then_lock");
        sees_a_change(&place, "lock_then_read");
    }
}

#[test]
fn write_through_buffers_nothing() {
    for place in [Place::Linux].into_iter().chain(unbuffered()) {
        sees_a_change(&place, "read_around_a_change");
        let (role, _running) = flagged(&place, "write_then_flag");
        assert!(has_whole_log(&role, "log"));
    }
}

#[test]
fn inherited_input_is_left_for_the_next_reader() {
    let input = [b'o'; 1000];
    let endings = [
        ("read_some_input", 0),
        ("read_some_input_then_kill", 128 + libc::SIGKILL),
    ];
    for place in Place::each() {
        for (name, status) in endings {
            let mut role = role(&place, name);
            fs::write(role.path("input"), input).unwrap();
            let file = File::open(role.path("input")).unwrap();
            let (pipe, writer) = pipe_with(PipeFlags::CLOEXEC).unwrap();
            File::from(writer).write_all(&input).unwrap();
            let (socket, mut peer) = UnixStream::pair().unwrap();
            peer.write_all(&input).unwrap();
            drop(peer);
            for fd in [OwnedFd::from(file), pipe, socket.into()] {
                role.command.stdin(fd.try_clone().unwrap());
                role.start().finish().exits(status);
                let flags = fcntl_getfl(&fd).unwrap();
                assert!(!flags.contains(OFlags::NONBLOCK));
                let left = io::copy(&mut File::from(fd), &mut io::sink()).unwrap();
                assert_eq!(left, (input.len() - RUN) as u64);
            }
        }
    }
}

#[test]
fn redirected_output_goes_on_from_its_offset() {
    for place in Place::each() {
        for append in [false, true] {
            let mut role = role(&place, "write_both_outputs");
            let mut options = File::options();
            options.create(true).write(true).append(append);
            let mut file = options.open(role.path("output")).unwrap();
            file.write_all(b"before ").unwrap();
            if append {
                file.rewind().unwrap();
            }
            role.command.stdout(file.try_clone().unwrap());
            role.command.stderr(file.try_clone().unwrap());
            role.start().finish().exits(0);
            file.write_all(b" after").unwrap();
            let output = fs::read_to_string(role.path("output")).unwrap();
            assert_eq!(output, format!("before {} after", "12".repeat(RUN)));
        }
    }
}

#[test]
fn a_write_beyond_the_limit_fails_at_once() {
    for place in Place::each().chain(unbuffered()) {
        let mut role = role(&place, "overfill");
        role.soft_limit(Resource::Fsize, 5000)
            .start()
            .finish()
            .exits(0);
        assert_eq!(fs::metadata(role.path("log")).unwrap().len(), 5000);
    }
}
