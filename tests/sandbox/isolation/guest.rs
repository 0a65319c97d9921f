//! One script for two kinds of program: raw system calls, and forged requests.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use libc::*;
use limen_protocol::call::{ADDRESS, CWD, HERE};
use limen_protocol::request::Op;
use limen_test::place::ios;
use limen_test::running::{Running, timeout};
use rustix::io::{Errno, Result};

use crate::forger::{self, Forger};
use crate::site::{Site, program};

/// Where the remote program's `data` has a call's two inputs and its output.
const FIRST: u64 = 0;
const SECOND: u64 = 512;
const OUT: u64 = 1024;
const DATA: usize = 2048;

/// The way to a running `c/remote.c`.
pub struct Remote {
    socket: UnixStream,
    /// The `syscall` instruction to use, or 0 for the program's own.
    pub site: u64,
    pub data: [u8; DATA],
}

/// An argument of a raw call.
#[derive(Clone, Copy, Debug)]
pub enum Arg {
    Value(u64),
    /// A pointer into [`Remote::data`].
    At(u64),
}
use Arg::{At, Value};

pub fn word(int: i32) -> u64 {
    u64::from_ne_bytes(i64::from(int).to_ne_bytes())
}

impl Remote {
    /// Completes a command whose last word is to be the program.
    pub fn start(mut command: Command) -> (Running, Self) {
        let (socket, theirs) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(timeout())).unwrap();
        let running = Running::start(command.arg(program("remote")).stdin(OwnedFd::from(theirs)));
        let (site, data) = (0, [0; DATA]);
        (running, Self { socket, site, data })
    }

    /// `None` if the program ends instead.
    pub fn syscall(&mut self, number: c_long, args: &[Arg]) -> Option<i64> {
        let mut words = [number.unsigned_abs(), self.site, 0, 0, 0, 0, 0, 0, 0];
        for (index, &arg) in args.iter().enumerate() {
            let (Value(value) | At(value)) = arg;
            words[3 + index] = value;
            words[2] |= u64::from(matches!(arg, At(_))) << index;
        }
        let mut message = [words.map(u64::to_ne_bytes).as_flattened(), &self.data].concat();
        self.socket.write_all(&message).ok()?;
        match self.socket.read_exact(&mut message) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                panic!("call {number} hangs")
            }
            result => result.ok()?,
        }
        self.data.copy_from_slice(&message[size_of_val(&words)..]);
        Some(i64::from_ne_bytes(*message.first_chunk().unwrap()))
    }

    pub fn put(&mut self, [first, second]: [&[u8]; 2]) {
        self.data.fill(0);
        self.data[..first.len()].copy_from_slice(first);
        self.data[limen_protocol::size(SECOND)..][..second.len()].copy_from_slice(second);
    }

    /// The system call that a request stands for.
    fn call(&mut self, op: Op, handle: u32, args: [u64; 6], inputs: [&[u8]; 2]) -> Option<i64> {
        let descriptor = |handle: u64| {
            Value(if handle == u64::from(CWD) {
                word(AT_FDCWD)
            } else {
                handle
            })
        };
        let ([a, b, c, d, ..], fd) = (args.map(Value), descriptor(handle.into()));
        let (first, second, out, zero) = (At(FIRST), At(SECOND), At(OUT), Value(0));
        let (by_handle, fd2) = (args[0] == 0, descriptor(args[2]));
        let empty = Value(word(AT_EMPTY_PATH));
        self.put(inputs);
        let (number, args) = match op {
            Op::Open if by_handle => {
                self.put([format!("/proc/self/fd/{handle}").as_bytes(), b""]);
                (SYS_open, vec![first, c, d])
            }
            Op::Open => (SYS_openat, vec![fd, first, c, d]),
            Op::Stat => (SYS_newfstatat, vec![fd, first, out, b]),
            Op::Readlink => (SYS_readlinkat, vec![fd, first, out, b]),
            Op::Getcwd => (SYS_getcwd, vec![out, Value(OUT)]),
            Op::Chdir => (SYS_chdir, vec![first]),
            Op::Mkdir => (SYS_mkdirat, vec![fd, first, b]),
            Op::Mknod => (SYS_mknodat, vec![fd, first, b, zero]),
            Op::Unlink => (SYS_unlinkat, vec![fd, first, b]),
            Op::Rename => (SYS_renameat2, vec![fd, first, fd2, second, d]),
            Op::Link => (
                SYS_linkat,
                vec![fd, first, fd2, second, if by_handle { empty } else { d }],
            ),
            Op::Symlink => (SYS_symlinkat, vec![second, fd, first]),
            Op::Chmod if by_handle => (SYS_fchmod, vec![fd, c]),
            Op::Chmod => (SYS_fchmodat, vec![fd, first, c]),
            Op::Chown => (SYS_fchownat, vec![fd, first, c, d, empty]),
            Op::Utimens => (
                SYS_utimensat,
                vec![fd, if by_handle { zero } else { first }, out, zero],
            ),
            Op::Truncate if by_handle => (SYS_ftruncate, vec![fd, b]),
            Op::Truncate => (SYS_truncate, vec![first, b]),
            Op::Close => (SYS_close, vec![fd]),
            Op::Read => (SYS_read, vec![fd, out, a]),
            Op::Write => (SYS_write, vec![fd, first, a]),
            Op::Ioctl => (SYS_ioctl, vec![fd, a, first]),
            Op::Socket => (SYS_socket, vec![b, c, d]),
            Op::Bind => (SYS_bind, vec![fd, first, a]),
            Op::Connect => (SYS_connect, vec![fd, first, a]),
            Op::Listen => (SYS_listen, vec![fd, a]),
            Op::Name => {
                self.put([&128u32.to_ne_bytes(), b""]);
                (SYS_getsockname, vec![fd, out, first])
            }
            Op::SetOption => (SYS_setsockopt, vec![fd, a, b, first, c]),
            Op::Send => (SYS_sendto, vec![fd, second, a, b, first, c]),
            Op::Receive => (SYS_recvfrom, vec![fd, out, a, b, zero, zero]),
            _ => unreachable!("{op:?}"),
        };
        self.syscall(number, &args)
    }
}

enum Driver {
    Raw(Box<Remote>),
    Forged(Forger),
}

pub struct Guest {
    driver: Driver,
    running: Running,
    last_handle: u32,
    /// The start of what the last call gave.
    pub out: Vec<u8>,
}

/// Runs a script with each kind of program and of delegate, in a new site each time.
pub fn each_guest(script: impl Fn(&Site, &dyn Fn(&[&str]) -> Guest)) {
    each_guest_with(Site::new, |_| (), script);
}

/// As [`each_guest`], with a say in the site and the command.
pub fn each_guest_with(
    site: impl Fn() -> Site,
    adjust: impl Fn(&mut Command),
    script: impl Fn(&Site, &dyn Fn(&[&str]) -> Guest),
) {
    let forged = ios().iter().map(|&io| (true, vec!["--io", io]));
    for (forged, mode) in forged.chain([(false, vec![]), (false, vec!["--delegate-all"])]) {
        println!("{mode:?}, forged requests: {forged}");
        let site = site();
        script(&site, &|flags| {
            let flags = [&mode, flags, &["--"]].concat();
            let mut command = if forged {
                forger::command(&site, &flags)
            } else {
                site.run(&flags)
            };
            adjust(&mut command);
            let (running, driver) = if forged {
                let running = Running::start(command.arg(program("remote")));
                let forger = Forger::new(running.pid());
                (running, Driver::Forged(forger))
            } else {
                let (running, remote) = Remote::start(command);
                (running, Driver::Raw(remote.into()))
            };
            Guest {
                driver,
                running,
                last_handle: 2,
                out: Vec::new(),
            }
        });
    }
}

pub fn ip(address: SocketAddr) -> Vec<u8> {
    let port = &address.port().to_be_bytes()[..];
    match address {
        SocketAddr::V4(v4) => [&[2, 0], port, &v4.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(v6) => [&[10, 0], port, &[0; 4], &v6.ip().octets(), &[0; 4]].concat(),
    }
}

/// `@NAME` is abstract.
pub fn unix(path: &str) -> Vec<u8> {
    [&[1, 0], path.replace('@', "\0").as_bytes()].concat()
}

impl Guest {
    /// Whether its requests reach the delegate with no library OS in between.
    pub fn is_forged(&self) -> bool {
        matches!(self.driver, Driver::Forged(_))
    }

    pub fn pid(&self) -> i32 {
        self.running.pid().as_raw_nonzero().get()
    }

    pub fn call(&mut self, op: Op, handle: u32, args: &[u64], inputs: [&[u8]; 2]) -> Result<u64> {
        let result = match &mut self.driver {
            Driver::Raw(remote) => {
                let args = std::array::from_fn(|index| args.get(index).copied().unwrap_or(0));
                let result = remote.call(op, handle, args, inputs);
                self.out = remote.data[limen_protocol::size(OUT)..].into();
                result.unwrap_or_else(|| panic!("ended at {op:?}: {}", self.running.finish()))
            }
            Driver::Forged(forger) => {
                let buffer = forger.region.slot(0);
                buffer.write(0, &[0; DATA]);
                buffer.write(0, inputs[0]);
                buffer.write(
                    if op == Op::Send {
                        ADDRESS
                    } else {
                        inputs[0].len()
                    },
                    inputs[1],
                );
                let result = forger.call(op, handle, args);
                self.out = vec![0; limen_protocol::size(OUT)];
                buffer.read(0, &mut self.out);
                result
            }
        };
        u64::try_from(result).map_err(|_| Errno::from_raw_os_error((-result).try_into().unwrap()))
    }

    /// A path call, with the arguments after the path's length.
    pub fn at(&mut self, op: Op, folder: u32, path: &str, args: &[u64]) -> Result<u64> {
        self.call(
            op,
            folder,
            &[&[path.len() as u64], args].concat(),
            [path.as_bytes(), b""],
        )
    }

    /// `Rename`, `Link` or `Symlink`, with the second path from the working directory.
    pub fn two(
        &mut self,
        op: Op,
        folder: u32,
        first: &str,
        second: &str,
        flags: u64,
    ) -> Result<u64> {
        let args = [first.len() as u64, second.len() as u64, CWD.into(), flags];
        self.call(op, folder, &args, [first.as_bytes(), second.as_bytes()])
    }

    fn make(&mut self, make: impl FnOnce(&mut Self, u64) -> Result<u64>) -> Result<u32> {
        let new = self.last_handle + 1;
        let descriptor = make(self, new.into())?;
        self.last_handle = new;
        Ok(match self.driver {
            Driver::Raw(_) => descriptor.try_into().unwrap(),
            Driver::Forged(_) => new,
        })
    }

    pub fn open_at(&mut self, folder: u32, path: &str, flags: i32) -> Result<u32> {
        self.make(|guest, new| guest.at(Op::Open, folder, path, &[new, word(flags), 0o644]))
    }

    pub fn open(&mut self, path: &str, flags: i32) -> Result<u32> {
        self.open_at(CWD, path, flags)
    }

    pub fn close(&mut self, handle: u32) {
        self.call(Op::Close, handle, &[], [b"", b""]).unwrap();
    }

    /// The last call's output as text, up to `len` bytes or a NUL.
    pub fn text(&self, len: u64) -> String {
        let text = self.out[..limen_protocol::size(len)]
            .split(|&byte| byte == 0)
            .next();
        String::from_utf8_lossy(text.unwrap()).into()
    }

    /// The start of a file. The delegate has two ways to open one, and the guests take one each.
    pub fn read_at(&mut self, folder: u32, path: &str) -> Result<String> {
        let flags = match self.driver {
            Driver::Raw(_) => O_RDONLY,
            Driver::Forged(_) => libc::O_NONBLOCK,
        };
        let file = self.open_at(folder, path, flags)?;
        let len = self.call(Op::Read, file, &[OUT, HERE], [b"", b""]);
        let text = len.map(|len| self.text(len));
        self.close(file);
        text
    }

    pub fn read(&mut self, path: &str) -> Result<String> {
        self.read_at(CWD, path)
    }

    pub fn write(&mut self, path: &str, text: &str) -> Result<()> {
        let file = self.open(path, O_WRONLY | O_CREAT | O_TRUNC)?;
        self.call(
            Op::Write,
            file,
            &[text.len() as u64, HERE],
            [text.as_bytes(), b""],
        )?;
        self.close(file);
        Ok(())
    }

    pub fn socket(&mut self, family: i32, kind: i32, protocol: i32) -> Result<u32> {
        let args = |new| [new, word(family), word(kind), word(protocol)];
        self.make(|guest, new| guest.call(Op::Socket, 0, &args(new), [b"", b""]))
    }

    /// Binds or connects a new socket of the address's family.
    pub fn attach(&mut self, op: Op, kind: i32, address: &[u8]) -> Result<u32> {
        let socket = self.socket(address[0].into(), kind, 0)?;
        match self.call(op, socket, &[address.len() as u64], [address, b""]) {
            Ok(_) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error),
        }
    }

    pub fn listen(&mut self, socket: u32) -> Result<u64> {
        self.call(Op::Listen, socket, &[4], [b"", b""])
    }

    /// Sends one byte.
    pub fn send(&mut self, socket: u32, flags: i32, to: &[u8]) -> Result<u64> {
        self.call(
            Op::Send,
            socket,
            &[1, word(flags), to.len() as u64],
            [to, b"!"],
        )
    }

    /// Ends a run that is still sound, and gives its hints.
    #[track_caller]
    pub fn finish(mut self) -> Vec<String> {
        let status = match self.driver {
            // Only a run that fails prints its hints.
            Driver::Raw(mut remote) => {
                remote.syscall(SYS_exit_group, &[Value(1)]);
                1
            }
            Driver::Forged(forger) => {
                forger.kill();
                137
            }
        };
        let stderr = self.running.finish().exits(status).stderr;
        let hints = stderr
            .lines()
            .filter(|line| !line.contains("killed by signal 9"));
        hints.map(String::from).collect()
    }
}
