//! The commonest calls on local files, made without the lock and the heap.
//!
//! After a real system call the CPU predicts few of our branches and returns, so a call's way through
//! the library OS costs about as much as the kernel's own work. And threads that take the lock
//! pass its cache line, and the heap's, back and forth. So this module keeps a table that any
//! processor can read, of the files on which no call waits and which need no bookkeeping. It leaves
//! every other case to the usual way, whose results it must equal.
//!
//! A hazard pointer keeps the host's descriptor open while a call uses it.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, fence};

use limen_protocol::call::HERE;
use limen_protocol::layout::MAX_VPROCS;
use limen_protocol::reply::Kind;
use linux_raw_sys::general::*;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL};
use syscalls::Sysno;

use super::fd::{self, Fd};
use super::how::{self, Scope};
use super::{io, paths};
use crate::files::file::File;
use crate::task::thread;
use crate::{Errno, Result, link, platform, user};

/// Higher descriptors, of the program's or the host's, take the usual way.
const DESCRIPTORS: usize = 1 << 14;
/// No file. The host's descriptor 0 does without the shortcut.
const NONE: u16 = 0;
/// Where the working directory stands among the program's descriptors, which follow it.
const WORKING_DIRECTORY: usize = 0;

const REGULAR: u8 = 1;
/// A folder, or /dev/zero and its kin, whose reads and writes a tick could cut short.
const PLAIN: u8 = 2;
/// A TCP socket that does not block, and that no other process has.
const SOCKET: u8 = 4;

/// Two tables in one, so that a child writes to one page of it.
struct Entry {
    /// By the program's descriptor: the host's.
    host: AtomicU16,
    /// By the host's descriptor: [`REGULAR`], [`PLAIN`], [`SOCKET`] or 0.
    class: AtomicU8,
}

static TABLE: [Entry; DESCRIPTORS] = [const {
    Entry {
        host: AtomicU16::new(NONE),
        class: AtomicU8::new(0),
    }
}; DESCRIPTORS];

/// The host's descriptors that one processor is using.
#[repr(align(128))]
struct Hazards([AtomicU16; 2]);

static HAZARDS: [Hazards; MAX_VPROCS] =
    [const { Hazards([const { AtomicU16::new(NONE) }; 2]) }; MAX_VPROCS];

/// The program has lowered `RLIMIT_FSIZE`, which the library OS applies.
pub static LIMITS_WRITES: AtomicBool = AtomicBool::new(false);
/// It has changed its user, which a processor must follow before it looks a path up.
pub static HAS_CHANGED_USER: AtomicBool = AtomicBool::new(false);

/// Notes what a file allows, and gives its host's descriptor. Call after any change to that.
#[inline]
pub fn classify(file: &File) -> u16 {
    let Some(fd) = file
        .local()
        .map(|it| it.fd.raw())
        .filter(|&it| it < DESCRIPTORS)
    else {
        return NONE;
    };
    let class = match file.kind {
        _ if file.as_virtual().is_some() => 0,
        Kind::File => REGULAR,
        Kind::Plain => PLAIN,
        Kind::Tcp if file.never_waits() => SOCKET,
        _ => 0,
    };
    TABLE[fd].class.store(class, Relaxed);
    fd as u16
}

#[inline]
fn set(index: usize, file: Option<&File>) {
    if let Some(entry) = TABLE.get(index).filter(|_| link::is_direct()) {
        // Release: whoever finds the descriptor finds its class.
        entry.host.store(file.map_or(NONE, classify), Release);
    }
}

/// Says what one of the program's descriptors is now.
#[inline]
pub fn set_descriptor(fd: usize, file: Option<&File>) {
    set(fd + 1, file);
}

pub fn set_working_directory(folder: Option<&File>) {
    set(WORKING_DIRECTORY, folder);
}

/// Waits until no call uses a descriptor that has left the table. None waits for more than a disk.
#[inline]
pub fn await_unused(fd: &Fd) {
    if thread::count() == 1 || !(1..DESCRIPTORS).contains(&fd.raw()) {
        return;
    }
    // Pairs with the swap in `InUse::at`: it sees the descriptor gone, or we see its hazard.
    fence(SeqCst);
    for hazard in HAZARDS[..link::settings().vprocs]
        .iter()
        .flat_map(|it| &it.0)
    {
        // Acquire: the call is over before the descriptor closes.
        while usize::from(hazard.load(Acquire)) == fd.raw() {
            platform::yield_now();
        }
    }
}

/// Call before a socket may come to block, and [`classify`] afterwards. A `sendfile` that blocked
/// here would hold up whoever closes its files.
pub fn withdraw(file: &File) {
    let socket = file.local().filter(|_| file.kind == Kind::Tcp);
    if let Some((entry, local)) = socket.and_then(|it| Some((TABLE.get(it.fd.raw())?, it))) {
        entry.class.store(0, Relaxed);
        await_unused(&local.fd);
    }
}

/// In a child, whose other processors are gone.
pub fn after_fork() {
    let hazards = HAZARDS[..link::settings().vprocs]
        .iter()
        .flat_map(|it| &it.0);
    for hazard in hazards.filter(|it| it.load(Relaxed) != NONE) {
        hazard.store(NONE, Relaxed);
    }
}

/// A descriptor of the host's, which stays open until this is dropped.
struct InUse {
    fd: usize,
    class: u8,
    hazard: &'static AtomicU16,
}

impl InUse {
    /// `nth` is 0 for a call's first file, and 1 for its second.
    #[inline(always)]
    fn at(index: usize, nth: usize) -> Option<Self> {
        let entry = &TABLE.get(index)?.host;
        let fd = Some(entry.load(Relaxed)).filter(|&it| it != NONE)?;
        let hazard = &HAZARDS[platform::vproc_index()].0[nth];
        // SeqCst pairs with the fence in `await_unused`, and the loads with the release in `set`.
        hazard.swap(fd, SeqCst);
        let is_still_there = entry.load(SeqCst) == fd;
        let (fd, class) = (fd.into(), TABLE[usize::from(fd)].class.load(SeqCst));
        Some(Self { fd, class, hazard }).filter(|_| is_still_there && class != 0)
    }

    /// For a call's argument.
    #[inline(always)]
    fn of(fd: usize) -> Option<Self> {
        Self::at(fd as u32 as usize + 1, 0)
    }

    #[inline(always)]
    fn only(self, classes: u8) -> Option<Self> {
        (self.class & classes != 0).then_some(self)
    }

    /// Makes a call whose first argument is this descriptor.
    ///
    /// # Safety
    /// Whatever memory it reads or writes must be valid for that, or be the program's.
    #[inline(always)]
    unsafe fn call(&self, number: Sysno, [b, c, d, e]: [usize; 4]) -> Option<Result> {
        // SAFETY: the contract is the same.
        match unsafe { platform::host_call(number, [self.fd, b, c, d, e]) } {
            // Nothing was done, and the usual way repeats the call or sends the signal.
            Err(Errno::EINTR | Errno::EPIPE | Errno::EFBIG) => None,
            result => Some(result),
        }
    }

    /// Reads or writes `count` of the program's `struct iovec`s. Only a socket takes flags.
    #[inline(always)]
    fn transfer(
        &self,
        writes: bool,
        [parts, count]: [usize; 2],
        at: u64,
        flags: u32,
    ) -> Option<Result> {
        if self.class == PLAIN {
            return None;
        } else if self.class == REGULAR {
            if writes && LIMITS_WRITES.load(Relaxed) {
                return None;
            }
            let call = if writes {
                Sysno::pwritev2
            } else {
                Sysno::preadv2
            };
            // SAFETY: the parts name the program's memory.
            return unsafe { self.call(call, [parts, count, at as usize, 0]) };
        }
        let (call, flags) = match writes {
            true => (Sysno::sendmsg, flags | MSG_DONTWAIT | MSG_NOSIGNAL),
            false => (Sysno::recvmsg, flags | MSG_DONTWAIT),
        };
        let mut header = [0, 0, parts, count, 0, 0, 0];
        // SAFETY: the `struct msghdr` names the parts, and those the program's memory.
        unsafe { self.call(call, [header.as_mut_ptr() as usize, flags as usize, 0, 0]) }
    }

    /// The same for one buffer.
    #[inline(always)]
    fn transfer_one(&self, writes: bool, part: [usize; 2], at: u64, flags: u32) -> Option<Result> {
        // For other lengths the vector calls differ from the plain ones.
        (part[1] as isize > 0).then_some(())?;
        self.transfer(writes, [part.as_ptr() as usize, 1], at, flags)
    }
}

impl Drop for InUse {
    #[inline(always)]
    fn drop(&mut self) {
        // Release pairs with the acquire in `await_unused`.
        self.hazard.store(NONE, Release);
    }
}

/// `newfstatat` of an open file, or of a path below a folder.
#[inline(always)]
fn stat(dir: usize, path: Option<usize>, to: usize, flags: u32) -> Option<Result> {
    let start = match dir as i32 {
        AT_FDCWD if path.is_some() => InUse::at(WORKING_DIRECTORY, 0),
        _ => InUse::of(dir),
    }?;
    let found = match path {
        None => None,
        Some(_) if HAS_CHANGED_USER.load(Relaxed) => return None,
        Some(path) => {
            let last = if flags & AT_SYMLINK_NOFOLLOW == 0 {
                0
            } else {
                O_NOFOLLOW
            };
            let how = how::find(O_PATH | last, 0, Scope::Beneath)?;
            // SAFETY: the kernel reads the program's path, and an entry of the table.
            match unsafe { start.call(Sysno::openat2, [path, how, size_of::<open_how>(), 0]) }? {
                Ok(fd) => Some(Fd::own(fd)),
                Err(errno @ (Errno::ENOENT | Errno::ENOTDIR)) => return Some(Err(errno)),
                Err(_) => return None,
            }
        }
    };
    let file = found.as_ref().map_or(start.fd, Fd::raw);
    let status = fd::status_unlocked(file, 0, STATX_BASIC_STATS).ok()?;
    Some(user::write(to, paths::to_stat(status)).map(|()| 0))
}

/// As [`stat`], for a path that may be empty or lead out of its folder.
#[inline(always)]
fn stat_at(dir: usize, path: usize, to: usize, flags: u32) -> Option<Result> {
    (flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT) == 0).then_some(())?;
    let path = match user::read::<u8>(path).ok()? {
        0 if flags & AT_EMPTY_PATH != 0 => None,
        0 | b'/' => return None,
        b'.' if user::read::<u8>(path + 1).ok()? == b'.' => return None,
        _ => Some(path),
    };
    stat(dir, path, to, flags)
}

/// Gives a call's result, or `None` if it must take the usual way.
#[inline(always)]
#[allow(non_upper_case_globals, reason = "the kernel's names")]
pub fn serve(number: usize, [fd, b, c, d, e, _]: [usize; 6]) -> Option<Result> {
    let cwd = AT_FDCWD as usize;
    match number as u32 {
        _ if !link::is_direct() => None,
        call @ (__NR_read | __NR_write) => {
            InUse::of(fd)?.transfer_one(call == __NR_write, [b, c], HERE, 0)
        }
        call @ (__NR_pread64 | __NR_pwrite64) if d as i64 >= 0 => {
            let file = InUse::of(fd)?.only(REGULAR)?;
            file.transfer_one(call == __NR_pwrite64, [b, c], d as u64, 0)
        }
        __NR_writev if (1..=UIO_MAXIOV as usize).contains(&c) => {
            InUse::of(fd)?.transfer(true, [b, c], HERE, 0)
        }
        __NR_recvfrom if d as u32 & !MSG_DONTWAIT == 0 && e == 0 => {
            let socket = InUse::of(fd)?.only(SOCKET)?;
            socket.transfer_one(false, [b, c], HERE, 0)
        }
        __NR_sendto if d as u32 & !(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE) == 0 && e == 0 => {
            let socket = InUse::of(fd)?.only(SOCKET)?;
            socket.transfer_one(true, [b, c], HERE, d as u32)
        }
        __NR_setsockopt if io::is_allowed_option(b as u32, c as u32) => {
            let socket = InUse::of(fd)?.only(SOCKET)?;
            // SAFETY: it reads the program's memory.
            unsafe { socket.call(Sysno::setsockopt, [b, c, d, e]) }
        }
        __NR_sendfile => {
            let from = InUse::at(b as u32 as usize + 1, 1)?.only(REGULAR)?;
            let to = InUse::of(fd)?.only(SOCKET)?;
            // SAFETY: it reads and writes the program's offset.
            unsafe { to.call(Sysno::sendfile, [from.fd, c, d, 0]) }
        }
        call @ (__NR_lseek | __NR_getdents64) => {
            let call = if call == __NR_lseek {
                Sysno::lseek
            } else {
                Sysno::getdents64
            };
            // SAFETY: the one takes numbers, and the other writes to the program's memory.
            unsafe {
                InUse::of(fd)?
                    .only(REGULAR | PLAIN)?
                    .call(call, [b, c, 0, 0])
            }
        }
        __NR_fcntl if b as u32 == F_SETLK && io::has_locks() => {
            // SAFETY: it reads the program's structure.
            unsafe {
                InUse::of(fd)?
                    .only(REGULAR)?
                    .call(Sysno::fcntl, [b, c, 0, 0])
            }
        }
        __NR_fstat => stat(fd, None, b, 0),
        __NR_stat => stat_at(cwd, fd, b, 0),
        __NR_lstat => stat_at(cwd, fd, b, AT_SYMLINK_NOFOLLOW),
        __NR_newfstatat => stat_at(fd, b, c, d as u32),
        _ => None,
    }
}
