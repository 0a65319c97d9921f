//! Delegated calls.
//!
//! The trusted half owns the program's descriptor table. The delegate owns the
//! host's descriptors, and knows each by a *handle* that the trusted half chose,
//! so no reply can name one that is in use. Handles 0 to 2 are the inherited
//! descriptors, if they were open.
//!
//! A request names a slot, whose buffer carries its bytes in both directions.
//! Every request but [`Op::Cancel`] gets one reply, from the delegate that was
//! asked. Flags, structures and errors are those of x86-64 Linux.
//!
//! No call waits for readiness: where Linux would, the answer is `EAGAIN`, and
//! the trusted half waits for the handle's interrupt line. So `O_NONBLOCK` lives
//! in the trusted half. Calls that can wait for something else (a lock, a FIFO's
//! other end, a disk) are answered out of order, and can be cancelled.

use crate::queue::Message;
use crate::{Corrupt, join, split};

/// In place of a directory's handle: the working directory.
pub const CWD: u32 = u32::MAX;
/// In place of an offset: the handle's own, which the call moves.
pub const HERE: u64 = u64::MAX;
/// Room for a socket address.
pub const ADDRESS: usize = 128;
/// Linux's `PATH_MAX`. A path is shorter, and has no NUL.
pub const PATH_MAX: usize = 4096;
/// Above any process id.
pub const PID_LIMIT: u32 = 1 << 22;
/// The largest socket option.
pub const OPTION: usize = 4096;

macro_rules! ops {
    ($($(#[$doc:meta])+ $name:ident,)+) => {
        /// What a request asks for. `(a, b)` lists its arguments.
        ///
        /// A *path call* resolves a path from the directory `handle` or [`CWD`]. The
        /// path starts the buffer, and `len`, always the first argument, is its length.
        /// With `len` 0 the call acts on `handle` itself, as with `AT_EMPTY_PATH`.
        /// `at` holds `AT_*` flags. A call with the argument `new` installs that
        /// unused handle, and its reply's extra words are a [`Description`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Op { $($(#[$doc])+ $name,)+ }

        impl Op {
            /// Each of them, at its number.
            pub const ALL: &[Op] = &[$(Op::$name,)+];
        }
    };
}

ops! {
    /// `()`: replies once the log is drained, every event that the host has by
    /// then is raised, and the sockets among them have been read ahead.
    Sync,
    /// `()`: if the request in this slot still waits, it ends with `EINTR`. It
    /// goes to the same delegate, before any new request in that slot.
    Cancel,
    /// `(signal, from the host)`: stops both halves as that signal would, until `SIGCONT`.
    Stop,
    /// `()`: gives a `struct sysinfo`.
    Sysinfo,
    /// `(mask)`: gives the old mask.
    Umask,
    /// `()`: gives the working directory's path, and its length.
    Getcwd,

    /// Path call `(len, new, flags, mode, room)`. With `len` 0, opens the handle's file
    /// anew as `/proc/self/fd/N` does, with no more access than the handle has. If there is
    /// room, it may give a regular file's `struct stat`, and the size of that.
    Open,
    /// Path call `(len, at)`: gives a `struct stat`.
    Stat,
    /// Path call `(len, at, mask)`: gives a `struct statx`.
    Statx,
    /// Path call `(len)`: gives a `struct statfs`.
    Statfs,
    /// Path call `(len, at, mode)`.
    Access,
    /// Path call `(len, size)`: gives the link's text and its length.
    Readlink,
    /// `(size)`: gives what `/proc/self/fd/N` would point to, and its length.
    PathOf,
    /// Path call `(len, mode)`.
    Mkdir,
    /// Path call `(len, mode)`: FIFOs and regular files only.
    Mknod,
    /// Path call `(len, at)`.
    Unlink,
    /// Path call `(len, len2, handle2, flags)`. The new path follows the old one.
    Rename,
    /// Path call `(len, len2, handle2, at)`. The new path follows the old one.
    Link,
    /// Path call `(len, len2)`. The link's text follows its path.
    Symlink,
    /// Path call `(len, at, mode)`.
    Chmod,
    /// Path call `(len, at, uid, gid)`.
    Chown,
    /// Path call `(len, at, access seconds, nanoseconds, change seconds, nanoseconds)`.
    Utimens,
    /// Path call `(len, size)`. With `len` 0 it is `ftruncate`.
    Truncate,
    /// Path call `(len)`.
    Chdir,

    /// `()`: gives the [`Description`] of an inherited or received handle, or `EBADF`.
    Describe,
    /// `(unheard)`: frees the handle whatever the result, which may be a file's deferred
    /// error. If the program will not hear of that, it fails the run. A socket's
    /// backlog is still sent, and unread input still resets it.
    Close,
    /// `(size, offset)`: gives bytes and their count. The offset may be [`HERE`].
    Read,
    /// `(size, offset)`: takes bytes and gives a count, or a deferred error.
    Write,
    /// `(offset, whence)`: gives the offset.
    Seek,
    /// `(size)`: gives `struct linux_dirent64` records and their size.
    Dirents,
    /// `(data only)`: reports a deferred error too.
    Fsync,
    /// `()`: `syncfs`.
    Syncfs,
    /// `(offset, size, flags)`: `sync_file_range`.
    SyncRange,
    /// `(mode, offset, size)`.
    Fallocate,
    /// `(operation)`.
    Flock,
    /// `(command)`: an `fcntl` lock command, which takes and gives a `struct flock`.
    Lock,
    /// `(command, value)`: `F_SETFL`, which leaves the host's `O_NONBLOCK` alone,
    /// or the `fcntl` commands for a pipe's size and for seals.
    Fcntl,
    /// `(request, number)`: one that [`ioctl_sizes`] knows.
    Ioctl,
    /// `()`: before replying, sends a regular file's descriptor with one byte to
    /// [`LEND_FD`](crate::layout::LEND_FD), for the trusted half to map.
    Lend,
    /// `(new, second new, flags)`: describes the reading end.
    Pipe,
    /// `(new, count, flags)`.
    Eventfd,
    /// `(len, new, flags)`: the name starts the buffer.
    Memfd,

    /// `(new, family, type, protocol)`.
    Socket,
    /// `(new, second new, family, type, protocol)`.
    SocketPair,
    /// `(len)`: the address starts the buffer.
    Bind,
    /// `(len)`: the address starts the buffer. May give `EINPROGRESS`, and a repeat
    /// gives the outcome, as on a non-blocking socket.
    Connect,
    /// `(backlog)`.
    Listen,
    /// `(new)`: gives the peer's address and its length.
    Accept,
    /// `(how)`: takes effect after the socket's backlog, and ends its buffering.
    Shutdown,
    /// `(peer)`: gives the socket's address, or its peer's, and the length.
    Name,
    /// `(level, name, size)`: gives the value and its size. `SO_ERROR` sees a deferred error.
    GetOption,
    /// `(level, name, size)`: takes the value.
    SetOption,
    /// `(size, flags, address length, control length)`: the address starts the buffer, the bytes
    /// start at [`ADDRESS`], and [control messages](crate::control) end it.
    /// Gives a count, a deferred error, or `EAGAIN` behind a backlog.
    Send,
    /// `(size, flags, control room, count)`: the buffer is as for `Send`, but in place of control
    /// messages it takes that many new handles, which descriptors that come get in turn. Gives
    /// the count of bytes stored, or a deferred error. Extra words: the address's length,
    /// `msg_flags`, `recvmsg`'s result, and the control length with the handles installed.
    Receive,

    /// `()`: from now on, raises the handle's line at each edge, as `EPOLLET` sees them.
    Watch,
    /// `(count)`: takes as many words of (handle, `POLL*` events), and puts what
    /// `poll` finds now in place of the events. A deferred error counts as `POLLERR`,
    /// and a backlog clears `POLLOUT`. Gives 0.
    Poll,
    /// `(capacity)`: starts reading ahead on a [`Kind::File`], from its offset, or on a
    /// connected [`Kind::Tcp`], which may from then on be written behind too.
    ///
    /// The delegate clears `INPUT_ENDED`, and sets it at the input's end or an error.
    /// On a socket it sets both flags at anything but plain data (a hang-up, an error,
    /// urgent data, `Shutdown`, `Connect`, `SO_RCVLOWAT`), and behaves as after `Watch`
    /// from then on. Until then it raises the line for new bytes, for a new flag, and
    /// when `retired` passes a quarter of the window. What the kernel does not take at
    /// once is the socket's *backlog*; its end raises the line too.
    Stream,
    /// `()`: stops reading ahead on a file, and moves its offset back over the unread bytes.
    Unstream,
    /// `()`: ends a TCP socket's buffering, because another process is to have it too.
    /// What was read ahead goes to whoever reads first. `Stream` may start it again.
    Share,
    /// `(mode)`: with 1 or 2, keeps with the description that it blocks or does not, for
    /// other processes to see. Gives what of `F_GETFL` can change. Not for inherited handles.
    Flags,

    /// `()`: sends a child's three descriptors, in order, as `Lend` sends one.
    Prepare,
    /// `(sandbox, size)`, to delegate 0: makes a delegate for the sandbox that has been cloned
    /// since `Prepare`, and gives its pid. The buffer is a bitmap of the handles that it gets.
    Fork,
    /// `(len, len2)`: the handle is now the program. Takes its name, then its command line.
    Exec,
    /// `(type, id, options)`: `waitid`, without waiting. Gives a pid or 0. Extra words: code and
    /// status, user and KiB resident at most, nanoseconds of CPU.
    Wait,
    /// `(on)`: whether children leave no zombie.
    AutoReap,
    /// `(pid, signal, code, value)`: `kill`, among the run's processes.
    Kill,
    /// `(which, pid)`: gives a [`Relative`] of one of the run's processes, or for 0 of this one.
    Relative,
    /// `(pid, group)`: `setpgid`.
    SetGroup,
    /// `()`: `setsid`.
    SetSession,
    /// `(call, id, id, id)`: the system call of that number, from `setuid` to `setresgid`.
    /// Extra words: the real, effective and saved user, each with that group.
    SetIds,
    /// `(count)`: takes the supplementary groups.
    SetGroups,

    /// `(new, clock)`.
    Timerfd,
    /// `(sets, flags)`: may take a `struct itimerspec`, and gives the old one.
    Timer,
    /// `(new)`.
    Inotify,
    /// Path call `(len, inotify's handle, mask)`: gives the watch.
    AddWatch,
    /// `(watch)`.
    RemoveWatch,
    /// `(to, offset, offset in to, size, flags, is tee)`: gives a count. Offsets may be [`HERE`].
    Splice,
    /// `(new, flags)`: opens the other end of a pseudo-terminal that the program made.
    Peer,
}

/// What [`Op::Relative`] asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relative {
    /// `getpid`.
    Itself,
    /// `getppid`.
    Parent,
    /// `getpgid`.
    Group,
    /// `getsid`.
    Session,
    /// 0 if no other process can have what this one has opened, else 1.
    Heir,
}

/// How many bytes a permitted `ioctl` takes and gives. Nothing else is permitted.
/// One that does neither takes a number.
pub fn ioctl_sizes(request: u64) -> Option<(usize, usize)> {
    Some(match request {
        0x5401 => (0, 36),                    // TCGETS
        0x5402..=0x5404 => (36, 0),           // TCSETS, TCSETSW, TCSETSF
        0x5409..=0x540b => (0, 0),            // TCSBRK, TCXONC, TCFLSH
        0x540e | 0x5422 => (0, 0),            // TIOCSCTTY, TIOCNOTTY
        0x5410 | 0x5420 => (4, 0),            // TIOCSPGRP, TIOCPKT
        0x5414 => (8, 0),                     // TIOCSWINSZ
        0x5429 | 0x8004_5430 => (0, 4),       // TIOCGSID, TIOCGPTN
        0x4004_5431 => (4, 0),                // TIOCSPTLCK
        0x540f => (0, 4),                     // TIOCGPGRP
        0x5411 => (0, 4),                     // TIOCOUTQ
        0x5413 => (0, 8),                     // TIOCGWINSZ
        0x541b => (0, 4),                     // FIONREAD
        0x8905 => (0, 4),                     // SIOCATMARK
        0x802c_542a => (0, 44),               // TCGETS2
        0x402c_542b..=0x402c_542d => (44, 0), // TCSETS2, TCSETSW2, TCSETSF2
        _ => return None,
    })
}

/// A request. The delegate must check every field but `op` and `slot`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// What to do.
    pub op: Op,
    /// Its id and its buffer.
    pub slot: u32,
    /// What to do it to.
    pub handle: u32,
    /// As [`Op`] lists them. Signed ones are sign-extended.
    pub args: [u64; 6],
}

impl Request {
    /// For a queue.
    #[inline]
    pub fn encode(&self) -> Message {
        let [a, b, c, d, e, f] = self.args;
        let head = join(self.op as u32 | (self.slot << 8), self.handle);
        [head, a, b, c, d, e, f]
    }

    /// From a queue.
    #[inline]
    pub fn decode([value, args @ ..]: Message) -> Result<Self, Corrupt> {
        let (low, handle) = split(value);
        let (op, slot) = (Op::ALL.get(low as usize & 0xff), low >> 8);
        match op {
            Some(&op) if slot < crate::layout::SLOTS => Ok(Self {
                op,
                slot,
                handle,
                args,
            }),
            _ => Err(Corrupt {
                what: "a request",
                value,
            }),
        }
    }
}

/// A reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    /// The request's slot.
    pub slot: u32,
    /// What [`Op`] says the call gives, else 0; or a negated errno.
    pub result: i64,
    /// What else it gives.
    pub extra: [u64; 4],
}

impl Reply {
    /// For a queue.
    #[inline]
    pub fn encode(&self) -> Message {
        let [a, b, c, d] = self.extra;
        let result = u64::from_ne_bytes(self.result.to_ne_bytes());
        [self.slot.into(), result, a, b, c, d, 0]
    }

    /// From a queue. [`check`](crate::contract::check) comes next.
    #[inline]
    pub fn decode([slot, result, extra @ .., _]: Message) -> Self {
        Self {
            slot: split(slot).0,
            result: result as i64,
            extra,
        }
    }
}

/// What can be done with a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file that stores what is written, and so can be buffered. When writing
    /// behind fails, the delegate keeps the error and sets `OUTPUT_ENDED`. `Write`
    /// reports the error, and `Fsync` and `Close` report and clear it.
    File,
    /// Anything else that epoll refuses or that is always ready: a directory, a file
    /// of /proc, /dev/null, an `O_PATH` handle.
    Plain,
    /// A pipe, a terminal, an eventfd.
    Pollable,
    /// A socket that keeps no message boundaries and is never buffered.
    ByteSocket,
    /// A socket that keeps them.
    MessageSocket,
    /// A TCP socket that was not inherited.
    Tcp,
}

/// What the delegate says of a new handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Description {
    /// What it is.
    pub kind: Kind,
    /// What `F_GETFL` gives. `O_NONBLOCK` counts for inherited handles only.
    pub flags: u32,
    /// Its device and inode number.
    pub inode: (u64, u64),
    /// Processes outside the run may have it too, so its `O_NONBLOCK` is the host's.
    pub is_inherited: bool,
}

impl Description {
    /// As a reply's extra words.
    pub fn encode(&self) -> [u64; 4] {
        let (device, inode) = self.inode;
        let flags = join(self.flags, self.is_inherited.into());
        [self.kind as u64, flags, device, inode]
    }

    /// From a reply's extra words.
    pub fn decode([value, flags, device, inode]: [u64; 4]) -> Result<Self, Corrupt> {
        use Kind::{ByteSocket, File, MessageSocket, Plain, Pollable, Tcp};
        let kinds = [File, Plain, Pollable, ByteSocket, MessageSocket, Tcp];
        let what = "a kind of handle";
        Ok(Self {
            kind: *kinds
                .get(crate::size(value))
                .ok_or(Corrupt { what, value })?,
            flags: split(flags).0,
            inode: (device, inode),
            is_inherited: split(flags).1 != 0,
        })
    }
}
