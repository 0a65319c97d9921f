//! Every request that the library OS can make of its delegate, declared once for both.
//!
//! An entry of `requests!` gives a request's fields, the type of its reply, its largest
//! result and the errors that it can have. Encoding, decoding and the checks on the reply
//! follow from that. The delegate's handlers are in `limen-host`, under `calls/`.
//!
//! Each request is about one handle, which travels beside the fields. Any more are
//! fields of the types [`OtherHandle`] and [`NewHandle`].
//!
//! A request marked `(path)` resolves a path from the directory that its handle names, or
//! from [`CWD`](crate::call::CWD). The path starts the slot's buffer. Without a path it acts
//! on the handle itself, as with `AT_EMPTY_PATH`. A field called `at` holds `AT_*` flags.

use crate::call::{ADDRESS, PATH_MAX, PID_LIMIT, RawReply, RawRequest, XATTR_VALUE};
use crate::contract::{BROKEN_PIPE, FILE, IPC, LOCK, NET, NEW, PATH, PROCESS, XATTR, check_result};
use crate::interfaces::MAX_ANSWER;
use crate::layout::BUFFER;
use crate::reply::{Description, Ids, Opened, Received, Reply};
use crate::{Corrupt, size, split};

/// A request's fields, and what its reply may be.
pub trait Request: Copy {
    /// Its number on the wire.
    const OP: Op;
    /// The errors that it can have, as a set from [`contract`](crate::contract).
    const ERRNOS: u128;
    /// What it gives.
    type Reply: Reply;

    /// Its fields as words. A path request leaves the first for the path's length.
    fn encode(self) -> [u64; 6];
    /// The inverse. Any words give some request, so a handler must check each field.
    fn decode(args: [u64; 6]) -> Self;
    /// The largest result that it can have.
    fn max_result(self) -> u64;
    /// Checks what else of a reply depends on the request.
    fn check_reply(self, reply: &Self::Reply) -> Result<(), Corrupt>;

    /// Checks a reply against the library OS's own copy of the request, and decodes it.
    #[inline]
    fn accept(self, cancelled: bool, raw: &RawReply) -> Result<Result<Self::Reply, u16>, Corrupt> {
        match check_result(raw.result, self.max_result(), Self::ERRNOS, cancelled)? {
            Ok(value) => {
                let reply = Self::Reply::decode(value, raw.extra)?;
                self.check_reply(&reply).map(|()| Ok(reply))
            }
            Err(errno) => Ok(Err(errno)),
        }
    }
}

/// A request that may come with a path.
pub trait PathRequest: Request {}

/// What a request's field can be. It takes one word, and a signed one is sign-extended.
pub trait Field {
    /// Whether it is an [`OtherHandle`].
    const IS_HANDLE: bool = false;
    /// Whether it is a [`NewHandle`].
    const IS_NEW_HANDLE: bool = false;
    /// For the wire.
    fn to_word(self) -> u64;
    /// From the wire, where any word may be.
    fn from_word(word: u64) -> Self;
}

macro_rules! fields {
    ($($type:ty: |$word:ident| $decode:expr,)+) => {$(
        impl Field for $type {
            #[inline]
            #[allow(clippy::cast_sign_loss, reason = "`from_word` undoes it")]
            fn to_word(self) -> u64 {
                self as u64
            }
            #[inline]
            fn from_word($word: u64) -> Self {
                $decode
            }
        }
    )+};
}

fields! {
    u64: |word| word,
    i64: |word| word as i64,
    usize: |word| size(word),
    u32: |word| split(word).0,
    i32: |word| split(word).0 as i32,
    bool: |word| word != 0,
    ProcessQuery: |word| {
        if word == 0 { ProcessQuery::Group } else { ProcessQuery::Session }
    },
}

/// A handle in use that a request names beside its own. It may be [`CWD`](crate::call::CWD).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OtherHandle(pub u32);

/// An unused handle, for the delegate to install.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NewHandle(pub u32);

impl Field for OtherHandle {
    const IS_HANDLE: bool = true;
    #[inline]
    fn to_word(self) -> u64 {
        self.0.into()
    }
    #[inline]
    fn from_word(word: u64) -> Self {
        Self(split(word).0)
    }
}

impl Field for NewHandle {
    const IS_NEW_HANDLE: bool = true;
    #[inline]
    fn to_word(self) -> u64 {
        self.0.into()
    }
    /// A word that is too large stays so, for the delegate to refuse.
    #[inline]
    fn from_word(word: u64) -> Self {
        Self(u32::try_from(word).unwrap_or(u32::MAX))
    }
}

/// A bit for each of the fields that is `true`, from bit `first` on.
const fn mask(first: usize, fields: &[bool]) -> u8 {
    match fields {
        [] => 0,
        [field, rest @ ..] => ((*field as u8) << first) | mask(first + 1, rest),
    }
}

/// What [`QueryProcess`] asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessQuery {
    /// `getpgid`.
    Group,
    /// `getsid`.
    Session,
}

macro_rules! requests {
    (@first) => { 0 };
    (@first path) => { 1 };
    (@mark $name:ident) => {};
    (@mark $name:ident path) => { impl PathRequest for $name {} };
    (@reply) => { () };
    (@reply $reply:ty) => { $reply };
    ($(
        $(#[$doc:meta])+
        $name:ident $(($path:ident))? { $($field:ident: $type:ty),* $(,)? }
        $(-> $reply:ty)? $(, max: $max:expr)? $(, errnos: $errnos:expr)? $(, check: $check:path)?;
    )+) => {
        /// Which request a message is.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Op { $(#[doc = concat!("[`", stringify!($name), "`].")] $name,)+ }

        impl Op {
            /// Each of them, at its number.
            pub const ALL: &[Op] = &[$(Op::$name,)+];

            /// A bit for each word that is an [`OtherHandle`], and for each that is a [`NewHandle`].
            pub(crate) fn handle_words(self) -> [u8; 2] {
                const MASKS: &[[u8; 2]] = &[$([
                    mask(requests!(@first $($path)?), &[$(<$type>::IS_HANDLE),*]),
                    mask(requests!(@first $($path)?), &[$(<$type>::IS_NEW_HANDLE),*]),
                ],)+];
                MASKS[self as usize]
            }
        }

        /// [`Request::accept`] for a request whose type is not known, as a fuzzer has it.
        pub fn accept_raw(
            request: &RawRequest,
            cancelled: bool,
            reply: &RawReply,
        ) -> Result<Result<u64, u16>, Corrupt> {
            Ok(match request.op {$(
                Op::$name => $name::decode(request.args).accept(cancelled, reply)?.map(drop),
            )+}.map(|()| reply.result.unsigned_abs()))
        }

        $(
            $(#[$doc])+
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[allow(missing_docs, reason = "the request's text covers its fields")]
            pub struct $name { $(pub $field: $type,)* }

            requests!(@mark $name $($path)?);

            #[allow(unused, reason = "some have no fields, and `max` names only some")]
            impl Request for $name {
                const OP: Op = Op::$name;
                const ERRNOS: u128 = 0 $(| $errnos)?;
                type Reply = requests!(@reply $($reply)?);

                #[inline]
                fn encode(self) -> [u64; 6] {
                    const FIRST: usize = requests!(@first $($path)?);
                    const COUNT: usize = <[&str]>::len(&[$(stringify!($field)),*]);
                    const { assert!(FIRST + COUNT <= 6, "a request has six words") };
                    let mut args = [0; 6];
                    args[FIRST..][..COUNT].copy_from_slice(&[$(self.$field.to_word()),*]);
                    args
                }

                #[inline]
                fn decode(args: [u64; 6]) -> Self {
                    let mut words = args.into_iter().skip(requests!(@first $($path)?));
                    Self { $($field: Field::from_word(words.next().unwrap_or(0)),)* }
                }

                #[inline]
                fn max_result(self) -> u64 {
                    let Self { $($field),* } = self;
                    0 $(| Field::to_word($max))?
                }

                #[inline]
                fn check_reply(self, reply: &Self::Reply) -> Result<(), Corrupt> {
                    $($check(self, reply)?;)?
                    Ok(())
                }
            }
        )+
    };
}

/// The errors of a request that walks a path, which takes descriptors.
const WALK: u128 = FILE | PATH | NEW;

requests! {
    /// Replies once the log is drained, every event that the host has by then is raised,
    /// and the sockets among them have been read ahead.
    Sync {};
    /// If the request in this slot still waits, it ends with `EINTR`. This goes to the same
    /// delegate, before any new request in that slot, and gets no reply.
    Cancel {};
    /// Sends the sandbox a signal that stops it.
    Stop { signal: i32 };
    /// The process is about to end. Closes all handles, so that its parent finds them closed.
    Exit {};
    /// Fills the buffer with a `struct sysinfo`.
    Sysinfo {};
    /// Gives the old mask.
    Umask { mask: u32 } -> usize, max: 0o777u32;
    /// Gives the length of the working directory's path, which is in the buffer.
    Getcwd {} -> usize, max: PATH_MAX - 1, errnos: FILE | PATH;

    /// Without a path, opens the handle's file anew as `/proc/self/fd/N` does, with no more
    /// access than the handle has.
    Open(path) { new: NewHandle, flags: u32, mode: u32 } -> Description, errnos: WALK;
    /// Fills the buffer with a `struct stat`.
    Stat(path) { at: u32 }, errnos: WALK;
    /// Fills the buffer with a `struct statx`.
    Statx(path) { at: u32, mask: u32 }, errnos: WALK;
    /// Fills the buffer with a `struct statfs`.
    Statfs(path) {}, errnos: WALK;
    /// `faccessat2`.
    Access(path) { at: u32, mode: u32 }, errnos: WALK;
    /// Gives the length of the link's text, which is in the buffer.
    Readlink(path) { room: usize } -> usize, max: room, errnos: WALK;
    /// Gives the length of what `/proc/self/fd/N` would point to, which is in the buffer.
    PathOf { room: usize } -> usize, max: room, errnos: FILE | PATH;
    /// `mkdirat`.
    Mkdir(path) { mode: u32 }, errnos: WALK;
    /// `mknodat`, for FIFOs and regular files only.
    Mknod(path) { mode: u32 }, errnos: WALK;
    /// `unlinkat`.
    Unlink(path) { at: u32 }, errnos: WALK;
    /// `renameat2`. The new path follows the old one in the buffer, and starts from `to_dir`.
    Rename(path) { to_len: usize, to_dir: OtherHandle, flags: u32 }, errnos: WALK;
    /// `linkat`, with a new path as for [`Rename`].
    Link(path) { to_len: usize, to_dir: OtherHandle, at: u32 }, errnos: WALK;
    /// `symlinkat`. The link's text follows its path in the buffer.
    Symlink(path) { text_len: usize }, errnos: WALK;
    /// `fchmodat2`.
    Chmod(path) { at: u32, mode: u32 }, errnos: WALK;
    /// `fchownat`.
    Chown(path) { at: u32, uid: u32, gid: u32 }, errnos: WALK;
    /// `utimensat`.
    Utimens(path) { at: u32, atime: i64, atime_nsec: i64, mtime: i64, mtime_nsec: i64 },
        errnos: WALK;
    /// `truncate`, or without a path `ftruncate`.
    Truncate(path) { len: u64 }, errnos: WALK;
    /// `chdir`.
    Chdir(path) {}, errnos: WALK;
    /// The name follows the path. Gives the size of the value, which is in the buffer.
    GetXattr(path) { at: u32, name_len: usize } -> usize, max: XATTR_VALUE, errnos: WALK | XATTR;
    /// Gives the size of the names, which are in the buffer.
    ListXattrs(path) { at: u32 } -> usize, max: XATTR_VALUE, errnos: WALK | XATTR;
    /// The name follows the path, and the value follows that.
    SetXattr(path) { at: u32, name_len: usize, len: usize, flags: u32 }, errnos: WALK | XATTR;
    /// The name follows the path.
    RemoveXattr(path) { at: u32, name_len: usize }, errnos: WALK | XATTR;

    /// Describes an inherited or received handle, or fails with `EBADF`.
    Describe {} -> Description;
    /// Frees the handle whatever the result. A socket's backlog is still sent, and unread input
    /// still resets it.
    Close {}, errnos: FILE;
    /// Reads into the buffer, and gives a count. The offset may be [`HERE`](crate::call::HERE).
    Read { len: usize, offset: u64 } -> usize, max: len, errnos: FILE | BROKEN_PIPE;
    /// Writes from the buffer, and gives a count or a socket's deferred error.
    Write { len: usize, offset: u64 } -> usize, max: len, errnos: FILE | BROKEN_PIPE;
    /// Gives the new offset.
    Seek { offset: i64, whence: u32 } -> usize, max: i64::MAX, errnos: FILE;
    /// Fills the buffer with `struct linux_dirent64` records, and gives their size.
    Dirents { room: usize } -> usize, max: room, errnos: FILE;
    /// `fsync` or `fdatasync`.
    Fsync { data_only: bool }, errnos: FILE;
    /// `syncfs`.
    Syncfs {}, errnos: FILE;
    /// `sync_file_range`.
    SyncRange { offset: u64, len: u64, flags: u32 }, errnos: FILE;
    /// `fallocate`.
    Fallocate { mode: u32, offset: u64, len: u64 }, errnos: FILE;
    /// `flock`.
    Flock { operation: u32 }, errnos: FILE | LOCK;
    /// A lock command of `fcntl`, which takes and leaves a `struct flock` in the buffer.
    Lock { command: u32 }, errnos: FILE | LOCK;
    /// `F_SETFL`, which leaves the host's `O_NONBLOCK` alone, or a command for a pipe's size
    /// or for seals.
    Fcntl { command: u32, value: u32 } -> usize, max: i32::MAX, errnos: FILE;
    /// One that [`ioctl_sizes`](crate::call::ioctl_sizes) knows. It takes `number`, or the buffer.
    Ioctl { command: u64, number: u64 }, errnos: FILE;
    /// Sends a copy of the descriptor on the [`channel`](crate::channel): of a regular file, to be
    /// mapped, or of a terminal, for job control.
    PassFd {}, errnos: FILE;
    /// Describes the reading end.
    Pipe { new_reader: NewHandle, new_writer: NewHandle, flags: u32 } -> Description, errnos: NEW;
    /// `epoll_create1`, for a sandbox that makes direct calls.
    Epoll { new: NewHandle } -> Description, errnos: NEW;
    /// `eventfd2`.
    Eventfd { new: NewHandle, count: u32, flags: u32 } -> Description, errnos: NEW;
    /// `memfd_create`. The name starts the buffer.
    Memfd { name_len: usize, new: NewHandle, flags: u32 } -> Description, errnos: NEW;

    /// `socket`.
    Socket { new: NewHandle, family: i32, kind: i32, protocol: i32 }
        -> Description, errnos: NET | NEW;
    /// `socketpair`. The description is true of both.
    SocketPair { new: NewHandle, new_peer: NewHandle, family: i32, kind: i32, protocol: i32 }
        -> Description, errnos: NET | NEW;
    /// The address starts the buffer.
    Bind { address_len: usize }, errnos: FILE | PATH | NET;
    /// The address starts the buffer. It may fail with `EINPROGRESS`, and a repeat gives the
    /// outcome, as on a non-blocking socket.
    Connect { address_len: usize }, errnos: FILE | PATH | NET;
    /// `listen`.
    Listen { backlog: i32 }, errnos: FILE | PATH | NET;
    /// Puts the peer's address in the buffer.
    Accept { new: NewHandle } -> Opened, max: ADDRESS, errnos: FILE | NET | NEW;
    /// Takes effect after the socket's backlog, and ends its buffering.
    Shutdown { how: i32 }, errnos: FILE | PATH | NET;
    /// Gives the length of the socket's address, or its peer's, which is in the buffer.
    Name { of_peer: bool } -> usize, max: ADDRESS, errnos: FILE | NET | NEW;
    /// Gives the size of the value, which is in the buffer. `SO_ERROR` sees a deferred error.
    GetOption { level: i32, name: i32, room: usize } -> usize, max: room, errnos: FILE | PATH | NET;
    /// The value starts the buffer.
    SetOption { level: i32, name: i32, len: usize }, errnos: FILE | PATH | NET;
    /// The address starts the buffer, the bytes start at [`ADDRESS`], and
    /// [control messages](crate::control) end it. Gives a count, a deferred error, or
    /// `EAGAIN` behind a backlog.
    Send { len: usize, flags: u32, address_len: usize, control_len: usize }
        -> usize, max: len, errnos: FILE | PATH | NET;
    /// The buffer is as for [`Send`]. But in place of control messages it takes `new_handles`
    /// unused handles, which the descriptors that come get in turn. It may give a deferred error.
    Receive { len: usize, flags: u32, control_room: usize, new_handles: usize }
        -> Received, max: len, errnos: FILE | PATH | NET, check: check_control;
    /// Takes `NETLINK_ROUTE` messages from the socket with that port, which may be the first that
    /// it sends. Gives the size of the answer, which is in the buffer.
    QueryRoutes { len: usize, port: u32, is_first: bool } -> usize, max: MAX_ANSWER, errnos: NET | NEW;
    /// An `ioctl` that takes and leaves a `struct ifreq` in the buffer, or for `SIOCGIFCONF` fills
    /// it with them. Gives their size.
    QueryInterface { command: u32 } -> usize, max: MAX_ANSWER, errnos: FILE | NET | NEW;

    /// The buffer has a call of `limen-ipc` and its data, and gets its result as a word and its
    /// data. Gives their size. The handle and `socket`, if they are open, go with the call. It
    /// waits no longer than until the monotonic clock reaches `deadline`.
    Ipc { len: usize, socket: OtherHandle, deadline: u64 } -> usize, max: BUFFER, errnos: WALK | IPC;
    /// As [`Ipc`], for a call that gives a descriptor and never waits.
    IpcOpen { len: usize, new: NewHandle } -> Opened, max: 8u32, errnos: WALK | IPC;

    /// Reads the [`Part`](crate::procfs::Part) with that number from the card of one of the run's
    /// processes, less its first `skip` bytes. Gives their size.
    ReadCard { pid: i32, part: usize, skip: usize } -> usize, max: BUFFER, errnos: FILE | NEW;
    /// Gives the size of the path of a descriptor that a process holds on the host, or of its `fdinfo`.
    HeldFile { pid: i32, fd: u32, wants_info: bool } -> usize, max: PATH_MAX, errnos: FILE | NEW;
    /// Gives the size of the path of the file that a process has mapped at an address.
    MappedPath { pid: i32, address: usize } -> usize, max: PATH_MAX, errnos: FILE | NEW;

    /// From now on, raises the handle's line at each edge, as `EPOLLET` sees them.
    Watch {}, errnos: FILE;
    /// The buffer has `count` words, each a handle and `POLL*` events. Puts what `poll` finds
    /// now in place of the events. A deferred error counts as `POLLERR`, and a backlog clears
    /// `POLLOUT`.
    Poll { count: usize };
    /// Starts reading ahead on a [`File`](crate::reply::Kind::File), from its offset, or on a
    /// connected [`Tcp`](crate::reply::Kind::Tcp) socket, which may from then on be written
    /// behind too.
    ///
    /// The delegate clears `INPUT_ENDED`, and sets it at the input's end or an error.
    /// On a socket it sets both flags at anything but plain data (a hang-up, an error,
    /// urgent data, `Shutdown`, `Connect`, `SO_RCVLOWAT`), and behaves as after `Watch`
    /// from then on. Until then it raises the line for new bytes, for a new flag, and
    /// when `retired` passes a quarter of the window. What the kernel does not take at
    /// once is the socket's *backlog*; its end raises the line too.
    Stream { capacity: usize }, errnos: FILE;
    /// Gives 1 if nothing that can be foreseen would fail [`CREDIT`](crate::stream::CREDIT) more
    /// bytes for this regular file, and else 0.
    Credit {} -> usize, max: 1u32, errnos: FILE;
    /// Stops reading ahead on a file, and moves its offset back over the unread bytes.
    Unstream {}, errnos: FILE;
    /// Ends a TCP socket's buffering, because another process is to have it too. What was read
    /// ahead goes to whoever reads first. [`Stream`] may start it again.
    Share {}, errnos: FILE | NEW;
    /// Gives what of `F_GETFL` can change. If it `sets`, it first keeps `is_nonblocking` with
    /// the open file description, for other processes to see. Not for inherited handles.
    Flags { sets: bool, is_nonblocking: bool } -> usize, max: u32::MAX;

    /// Sends the [`channel`](crate::channel) for a child that is to have copies of handles.
    PrepareFork {}, errnos: FILE | NEW;
    /// For delegate 0: forks, to serve the other end of that channel. The buffer is a bitmap of
    /// the handles that the copy gets.
    Fork { bitmap_len: usize }, errnos: PROCESS;
    /// `kill`, among the run's processes, with `si_code` and `si_value`.
    Kill { pid: i32, signal: i32, code: i32, value: u64 }, errnos: PROCESS;
    /// Asks about one of the run's processes, or for 0 about this one.
    QueryProcess { what: ProcessQuery, pid: i32 } -> usize, max: PID_LIMIT - 1, errnos: PROCESS;
    /// Fails with `EPERM` unless that process group is the job's, or has one of the run's processes.
    CheckGroup { group: i32 }, errnos: PROCESS;
    /// Hands the caller's terminal to that group, and gives 1. Gives 0 if the process has another terminal.
    SetForeground { group: i32 } -> usize, max: 1u32, errnos: PROCESS | FILE;
    /// Gives 1 if another process may have what this one has opened, and else 0.
    SharesFiles {} -> usize, max: 1u32, errnos: PROCESS;
    /// The system call of that number, from `setuid` to `setresgid`, with its arguments.
    SetIds { call: u32, real: u32, effective: u32, saved: u32 } -> Ids, errnos: PROCESS;
    /// `setgroups`. The groups start the buffer.
    SetGroups { count: usize }, errnos: PROCESS;

    /// Fills the buffer with the [`Scheduling`](crate::scheduling::Scheduling) of one of the
    /// run's processes, or for 0 of this one.
    GetScheduling { pid: i32 }, errnos: PROCESS;
    /// Gives all threads of that process the one in the buffer, if that takes no privilege.
    SetScheduling { pid: i32 }, errnos: PROCESS;
    /// Fills the buffer with the pids of the run's processes in a group, or of a user, and gives
    /// their size. An `id` of 0 is this process's own.
    Members { is_user: bool, id: i32 } -> usize, max: crate::layout::BUFFER, errnos: PROCESS;
    /// `prlimit`, for a limit that [the host enforces](crate::scheduling::is_hosts_limit). No hard
    /// limit rises. It leaves the old `struct rlimit` in the buffer.
    Limit { pid: i32, resource: u32, sets: bool, soft: u64, hard: u64 }, errnos: PROCESS;
    /// Fills the buffer with the sandbox's `struct rusage`. Its times are in whole clock ticks.
    Usage {}, errnos: FILE | NEW;
    /// Gives the nanoseconds of CPU that one of the run's processes has used.
    CpuTime { pid: i32 } -> usize, max: i64::MAX, errnos: PROCESS;
    /// `pidfd_open`, for one of the run's processes, or for 0 the parent of `limen run`.
    OpenProcess { new: NewHandle, pid: i32 } -> Description, errnos: FILE | NEW;
    /// Gives a pidfd's pid, or `ESRCH` once the process has been waited for.
    ProcessOf {} -> usize, max: PID_LIMIT - 1, errnos: FILE | NEW;
    /// Fills the buffer with the lines of `fdinfo` that tell of a pidfd's process or of inotify's
    /// watches, and gives their size.
    Particulars {} -> usize, max: crate::layout::BUFFER, errnos: FILE | NEW;
    /// Fills the buffer with the first version of a pidfd's `struct pidfd_info`.
    ProcessInfo { mask: u64 }, errnos: FILE | NEW;
    /// Copies bytes between the buffer and the memory of one of the run's processes, as
    /// `process_vm_readv` or its opposite would. Gives a count, which is short at a fault.
    CopyMemory { pid: i32, address: usize, len: usize, writes: bool }
        -> usize, max: len, errnos: FILE | NEW;
    /// For 0, notes that this process has left a core file. Otherwise gives 1 if that one has, and
    /// forgets it if it `is_gone`.
    CoreFile { pid: i32, is_gone: bool } -> usize, max: 1u32, errnos: PROCESS;
    /// `membarrier` with `MEMBARRIER_CMD_GLOBAL`.
    Membarrier {};
    /// `sync`.
    SyncAll {};
    /// `F_SETSIG`, on a regular file or a folder whose signals go to the sandbox or to nobody.
    SetSignal { signal: i32 }, errnos: FILE;
    /// Fills the buffer with a `struct cachestat`.
    Cachestat { offset: u64, len: u64 }, errnos: FILE;
    /// `name_to_handle_at`. Gives the size of what the buffer has: a mount's id, and then a
    /// `struct file_handle`.
    NameToHandle(path) { at: u32 } -> usize, max: 140u32, errnos: WALK;

    /// `timerfd_create`.
    Timerfd { new: NewHandle, clock: i32 } -> Description, errnos: FILE | NEW;
    /// Leaves a timerfd's old `struct itimerspec` in the buffer. If it `sets`, it takes a new one.
    Timer { sets: bool, flags: u32 }, errnos: FILE | NEW;
    /// `inotify_init`.
    Inotify { new: NewHandle } -> Description, errnos: FILE | NEW;
    /// `inotify_add_watch` for the handle `inotify`. Gives the watch.
    AddWatch(path) { inotify: OtherHandle, mask: u32 } -> usize, max: i32::MAX, errnos: WALK;
    /// `inotify_rm_watch`.
    RemoveWatch { watch: i32 }, errnos: FILE | NEW;
    /// `splice` or `tee` to the handle `to`. Gives a count. Offsets may be
    /// [`HERE`](crate::call::HERE).
    Splice { to: OtherHandle, offset: u64, to_offset: u64, len: usize, flags: u32, is_tee: bool }
        -> usize, max: len, errnos: FILE | NET;
    /// Opens the other end of a pseudo-terminal that the program made.
    OpenPeer { new: NewHandle, flags: u32 } -> Description, errnos: FILE | NEW;
}

fn check_control(request: Receive, reply: &Received) -> Result<(), Corrupt> {
    for (value, most) in [
        (reply.control_len, request.control_room),
        (reply.installed, request.new_handles),
    ] {
        if value > most {
            let (what, value) = ("the size of control messages", value as u64);
            return Err(Corrupt { what, value });
        }
    }
    Ok(())
}
