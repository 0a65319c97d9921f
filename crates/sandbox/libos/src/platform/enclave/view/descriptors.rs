//! The system calls on an open file that is served here, beyond what a
//! [`VirtualFile`](crate::files::virtual_file::VirtualFile) does.

use limen_protocol::{join, split};
use limen_volume::MAX_SIZE;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FIOASYNC, FIOCLEX, FIONBIO, FIONCLEX, FIONREAD};
use syscalls::Sysno;

use super::calls::{Arguments, Usual};
use super::locks::{self, Holder, Lock};
use super::open::Open;
use super::table::Node;
use crate::files::file::{Direction, File};
use crate::files::table;
use crate::{Errno, Result, link, user};

/// `F_SETFL` changes these.
const SETTABLE: u32 = O_APPEND | O_DIRECT | O_NOATIME | O_NONBLOCK;

/// `fcntl`'s locks. Nobody can write what is not encrypted, so a lock on that is always given.
fn lock_range(file: &File, open: &Open, command: u32, address: usize) -> Result {
    let [head, start, len, pid] = user::read::<[u64; 4]>(address)?;
    let (kind, whence) = (head as u16, (head >> 16) as u16);
    let base = match whence.into() {
        SEEK_SET => 0,
        SEEK_CUR => open.offset.get(),
        SEEK_END => open.size()?,
        _ => return Err(Errno::EINVAL),
    };
    let holder = match command {
        F_GETLK | F_SETLK | F_SETLKW => Holder::Process,
        _ if split(pid).0 != 0 => return Err(Errno::EINVAL),
        _ => Holder::Description(open.id()),
    };
    let range = locks::range(base, start as i64, len as i64)?;
    let only_asks = matches!(command, F_GETLK | F_OFD_GETLK);
    match kind.into() {
        F_RDLCK | F_WRLCK if only_asks => {}
        F_RDLCK => file.check(Direction::In)?,
        F_WRLCK => file.check(Direction::Out)?,
        F_UNLCK if !only_asks => {}
        _ => return Err(Errno::EINVAL),
    }
    let mut conflict = None;
    if let Node::Encrypted(folder, inode) = open.place.node {
        let wanted = Lock {
            inode,
            holder,
            range,
            kind: kind.into(),
        };
        if only_asks {
            conflict = folder.locks.conflict(&wanted);
        } else {
            (folder.locks).set(wanted, matches!(command, F_SETLKW | F_OFD_SETLKW))?;
        }
    }
    match conflict {
        Some(Lock {
            holder,
            range,
            kind,
            ..
        }) => {
            let pid = if holder == Holder::Process {
                link::pid()
            } else {
                u32::MAX
            };
            let len = if range.end == u64::MAX {
                0
            } else {
                range.end - range.start
            };
            user::write(address, [kind.into(), range.start, len, join(pid, 0)])?;
        }
        None if only_asks => user::write(address, F_UNLCK as u16)?,
        None => {}
    }
    Ok(0)
}

fn lock_whole(open: &Open, operation: u32) -> Result<()> {
    let kind = match operation & !LOCK_NB {
        LOCK_SH => F_RDLCK,
        LOCK_EX => F_WRLCK,
        LOCK_UN => F_UNLCK,
        _ => return Err(Errno::EINVAL),
    };
    let Node::Encrypted(folder, inode) = open.place.node else {
        return Ok(());
    };
    let (holder, range) = (Holder::Flock(open.id()), 0..u64::MAX);
    // As on Linux, a change of kind gives the old lock up first.
    folder.locks.release(inode, holder);
    (folder.locks).set(
        Lock {
            inode,
            holder,
            range,
            kind,
        },
        operation & LOCK_NB == 0,
    )
}

/// Each write goes to a new place, so no space can be set aside for a range. Only the size changes.
fn allocate(file: &File, open: &Open, mode: u32, offset: i64, len: i64) -> Result<()> {
    file.check(Direction::Out)?;
    match open.place.node {
        _ if offset < 0 || len <= 0 => Err(Errno::EINVAL),
        Node::Encrypted(..) if mode != 0 => Err(Errno::EOPNOTSUPP),
        Node::Encrypted(folder, number) => folder.with(|it| {
            let size = it.catalog().attributes(number)?.size;
            folder.resize(
                it,
                number,
                size.max((offset as u64 + len as u64).min(MAX_SIZE + 1)),
            )
        }),
        _ => Err(Errno::ENODEV),
    }
}

/// Runs a call that closes a descriptor. What was written through it then survives a kill.
fn close(fd: usize, close: impl FnOnce() -> Result) -> Result {
    let closed =
        table::get(fd as i32)
            .ok()
            .and_then(|file| match file.downcast::<Open>()?.place.node {
                Node::Encrypted(folder, number) => Some((folder, number, file.flags.get())),
                _ => None,
            });
    let result = close()?;
    if let Some((folder, number, flags)) = closed.filter(|it| it.2 & O_PATH == 0) {
        folder.locks.release(number, Holder::Process);
        if flags & O_ACCMODE != O_RDONLY {
            folder.change(|_| Ok(()))?;
        }
    }
    Ok(result)
}

pub fn serve(call: Sysno, words: Arguments, usual: Usual) -> Result {
    let ([fd, b, c, d, ..], command) = (words, words[1] as u32);
    let file = match call {
        Sysno::close => return close(fd, || usual(words)),
        Sysno::dup2 | Sysno::dup3 if fd as i32 != b as i32 => return close(b, || usual(words)),
        Sysno::fsync | Sysno::fdatasync | Sysno::syncfs | Sysno::sync_file_range => {
            table::get(fd as i32)?
        }
        Sysno::ftruncate | Sysno::fallocate | Sysno::flock | Sysno::fcntl | Sysno::ioctl => {
            table::get(fd as i32)?
        }
        _ => return usual(words),
    };
    let is_usual = match call {
        Sysno::fcntl => matches!(
            command,
            F_DUPFD | F_DUPFD_CLOEXEC | F_GETFD | F_SETFD | F_GETFL
        ),
        Sysno::ioctl => matches!(command, FIOCLEX | FIONCLEX | FIONBIO | FIOASYNC | FIONREAD),
        _ => false,
    };
    let Some(open) = file.downcast::<Open>().filter(|_| !is_usual) else {
        drop(file);
        return usual(words);
    };
    let done = match (call, open.place.node) {
        _ if file.flags.get() & O_PATH != 0 => Err(Errno::EBADF),
        (Sysno::fcntl, _) => match command {
            F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW => {
                return lock_range(&file, open, command, c);
            }
            F_SETFL => {
                (file.flags).set(file.flags.get() & !SETTABLE | c as u32 & SETTABLE);
                Ok(())
            }
            _ => Err(Errno::EINVAL),
        },
        (Sysno::ioctl, _) => Err(Errno::ENOTTY),
        (Sysno::flock, _) => lock_whole(open, command),
        (Sysno::fallocate, _) => allocate(&file, open, command, c as i64, d as i64),
        (Sysno::ftruncate, Node::Encrypted(folder, number)) if b as i64 >= 0 => {
            file.check(Direction::Out).map_err(|_| Errno::EINVAL)?;
            folder.change(|it| folder.resize(it, number, b as u64))
        }
        (Sysno::ftruncate, _) | (_, Node::Device(_)) => Err(Errno::EINVAL),
        (Sysno::syncfs, Node::Encrypted(folder, _)) => folder.sync(None),
        (_, Node::Encrypted(folder, number)) => folder.sync(Some(number)),
        _ => Ok(()),
    };
    done.map(|()| 0)
}
