//! What stands for an IPC object in the host's kernel: a memory file for a segment, and a pipe
//! for a POSIX queue. Neither has a name, so both go with the run however it ends.
//!
//! Each caller gets an open file description of its own, with a shared `flock` on it. The kernel
//! drops that with the last descriptor or mapping, through any `fork`, `execve` or kill. So an
//! object is in use for exactly as long as an exclusive lock is refused.

use std::collections::HashMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::SystemTime;
use std::{fs, ptr};

use limen_ipc::{COOKIE, Caller, Errno, Host, Level, Notification, Result};
use limen_policy::fs::file::proc_fd_path;
use limen_policy::ids::Ids;
use limen_protocol::{join, split};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{FlockOperation, Mode, OFlags, fcntl_getfl, flock, fstat};
use rustix::mm::{MapFlags, ProtFlags, mlock, mmap, munmap};
use rustix::net::{SendFlags, send};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::spawn::sized_memory_file;
use crate::sys::{self, int};

const PAGE: usize = 4096;

pub struct Segment {
    file: OwnedFd,
    len: usize,
    pin: Option<Pin>,
}

/// A locked mapping, which keeps a file's pages in memory.
struct Pin {
    start: *mut c_void,
    len: usize,
}

impl Pin {
    fn new(file: &OwnedFd, len: usize) -> rustix::io::Result<Self> {
        // SAFETY: the mapping is new, and nothing reads or writes it.
        unsafe {
            let start = mmap(
                ptr::null_mut(),
                len,
                ProtFlags::READ,
                MapFlags::SHARED,
                file,
                0,
            )?;
            let pin = Self { start, len };
            mlock(start, len).map(|()| pin)
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours alone.
        _ = unsafe { munmap(self.start, self.len) };
    }
}

/// A signal with `SI_MESGQ`, for the keeper to send.
pub struct Notice {
    /// The host's pid of the process that gets it.
    pub pid: i32,
    pub signal: u32,
    /// The pid and the user of the message's sender, as a `siginfo_t` has them.
    pub sender: u64,
    pub value: u64,
}

pub struct Resources {
    pub notices: Vec<Notice>,
    ids: Ids,
    /// An epoll set of the watched processes' pidfds.
    pub exits: OwnedFd,
    /// By the pid that the program knows.
    watched: HashMap<u32, OwnedFd>,
    /// Those that had ended before they could be watched.
    gone: Vec<u32>,
}

fn errno(error: rustix::io::Errno) -> Errno {
    Errno::new(error.raw_os_error())
}

fn reopen(file: &OwnedFd, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(proc_fd_path(file), flags | OFlags::CLOEXEC, Mode::empty())
}

fn open_locked(file: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
    let opened = reopen(file, flags).map_err(errno)?;
    flock(&opened, FlockOperation::NonBlockingLockShared).map_err(errno)?;
    Ok(opened)
}

fn is_locked(file: &OwnedFd) -> bool {
    let attempt = flock(file, FlockOperation::NonBlockingLockExclusive);
    attempt
        .and_then(|()| flock(file, FlockOperation::Unlock))
        .is_err()
}

impl Resources {
    pub fn new(ids: Ids) -> rustix::io::Result<Self> {
        Ok(Self {
            ids,
            notices: Vec::new(),
            exits: epoll::create(CreateFlags::CLOEXEC)?,
            watched: HashMap::new(),
            gone: Vec::new(),
        })
    }

    /// A watched process that has ended.
    pub fn next_exit(&mut self) -> Option<u32> {
        if !self.gone.is_empty() || self.watched.is_empty() {
            return self.gone.pop();
        }
        let mut room = [MaybeUninit::uninit()];
        let (events, _) = epoll::wait(&self.exits, &mut room, Some(&Timespec::default())).ok()?;
        let pid = split({ events.first()?.data }.u64()).0;
        _ = epoll::delete(&self.exits, self.watched.remove(&pid)?);
        Some(pid)
    }
}

impl Host for Resources {
    type Memory = Segment;
    /// A pipe of two pages, open at both ends.
    type Pollable = OwnedFd;
    type Descriptor = OwnedFd;

    fn now(&self) -> u64 {
        SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |time| time.as_secs())
    }

    fn watch(&mut self, pid: u32) {
        let Some(real) = Pid::from_raw(self.ids.real(int(pid.into())).max(0)) else {
            return;
        };
        if self.watched.contains_key(&pid) {
            return;
        }
        match pidfd_open(real, PidfdFlags::empty()) {
            Ok(pidfd) => {
                _ = epoll::add(
                    &self.exits,
                    &pidfd,
                    EventData::new_u64(pid.into()),
                    EventFlags::IN,
                );
                self.watched.insert(pid, pidfd);
            }
            Err(rustix::io::Errno::SRCH) => self.gone.push(pid),
            // Its next call tries again.
            Err(_) => {}
        }
    }

    fn allocate(&mut self, key: u32, size: u64) -> Result<Segment> {
        let file = sized_memory_file(&format!("SYSV{key:08x}"), size).map_err(|_| Errno::ENOMEM)?;
        let (len, pin) = (limen_protocol::size(size), None);
        Ok(Segment { file, len, pin })
    }

    fn attach(&mut self, memory: &Segment, writable: bool) -> Result<OwnedFd> {
        let flags = if writable {
            OFlags::RDWR
        } else {
            OFlags::RDONLY
        };
        open_locked(&memory.file, flags)
    }

    fn is_attached(&self, memory: &Segment) -> bool {
        is_locked(&memory.file)
    }

    /// A `fork` adds a mapping without a word to us, so the kernel's own lists are counted.
    fn attachments(&self, memory: &Segment) -> u64 {
        let (true, Ok(status)) = (is_locked(&memory.file), fstat(&memory.file)) else {
            return 0;
        };
        let [major, minor] = [rustix::fs::major, rustix::fs::minor].map(|part| part(status.st_dev));
        let file = format!(" {major:02x}:{minor:02x} {} ", status.st_ino);
        let mappings = self.ids.members().into_iter().map(|(pid, _)| {
            let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
            String::from_utf8_lossy(&maps).matches(&file).count() as u64
        });
        mappings.sum::<u64>().max(1)
    }

    fn set_locked(&mut self, memory: &mut Segment, is_locked: bool) -> Result<()> {
        if is_locked != memory.pin.is_some() {
            let pin = is_locked.then(|| Pin::new(&memory.file, memory.len));
            memory.pin = pin.transpose().map_err(errno)?;
        }
        Ok(())
    }

    fn resident_pages(&self, memory: &Segment) -> u64 {
        fstat(&memory.file).map_or(0, |status| status.st_blocks.unsigned_abs() / 8)
    }

    fn create_pollable(&mut self) -> Result<(u64, OwnedFd)> {
        let create = || {
            let (reader, _writer) = pipe_with(PipeFlags::CLOEXEC)?;
            fcntl_setpipe_size(&reader, 2 * PAGE)?;
            let pipe = reopen(&reader, OFlags::RDWR | OFlags::NONBLOCK)?;
            Ok((fstat(&pipe)?.st_ino, pipe))
        };
        create().map_err(errno)
    }

    fn open(&mut self, queue: &OwnedFd, flags: u32) -> Result<OwnedFd> {
        open_locked(
            queue,
            OFlags::from_bits_retain(flags) & (OFlags::ACCMODE | OFlags::NONBLOCK),
        )
    }

    fn is_open(&self, queue: &OwnedFd) -> bool {
        is_locked(queue)
    }

    fn identify(&self, descriptor: &OwnedFd) -> Option<(u64, u32)> {
        let (status, flags) = (fstat(descriptor).ok()?, fcntl_getfl(descriptor).ok()?);
        // A named FIFO could have the same inode number on its own file system.
        let is_pipe = rustix::fs::fstatfs(descriptor).ok()?.f_type == sys::PIPEFS_MAGIC;
        (is_pipe && !flags.contains(OFlags::PATH)).then_some((status.st_ino, flags.bits()))
    }

    fn set_level(&mut self, queue: &OwnedFd, level: Level) {
        let wanted = match level {
            Level::Empty => 0,
            Level::Partial => PAGE,
            Level::Full => 2 * PAGE,
        };
        let held = rustix::io::ioctl_fionread(queue).map_or(0, limen_protocol::size);
        let mut zeroes = [0; 2 * PAGE];
        let difference = &mut zeroes[..held.abs_diff(wanted).min(2 * PAGE)];
        _ = match held < wanted {
            true => rustix::io::write(queue, difference),
            false => rustix::io::read(queue, difference),
        };
    }

    fn notify(&mut self, pid: u32, how: Notification<OwnedFd>, sender: Option<&Caller>) {
        match (how, sender) {
            (Notification::Cookie(socket, mut cookie), _) => {
                cookie[COOKIE - 1] = limen_ipc::cookie_status(sender);
                _ = send(socket, &cookie, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
            (Notification::Signal(signal @ 1.., value), Some(sender)) => {
                self.notices.push(Notice {
                    pid: self.ids.real(int(pid.into())),
                    signal,
                    sender: join(sender.pid, sender.uid),
                    value,
                });
            }
            _ => {}
        }
    }
}
