//! Files whose contents stay in the enclave, where the host can neither read nor forge them.
//! Each has a file of the host's as its shell, which answers `fstat` and the like.

use alloc::rc::Rc;
use core::cell::Cell;

use limen_protocol::Corrupt;
use limen_protocol::call::HERE;
use limen_protocol::reply::Kind;
use linux_raw_sys::general::*;

use super::pipe::End;
use crate::files::file::{Direction, File};
use crate::files::input::gather;
use crate::files::ready::{READABLE, WRITABLE};
use crate::files::virtual_file::VirtualFile;
use crate::user::Buffers;
use crate::{Errno, Result, cpu, link};

/// The most random bytes for one read.
const MAX_RANDOM: usize = 32 << 20;

pub enum Inside {
    /// /dev/random or /dev/urandom.
    Random,
    /// An eventfd, and whether it is a semaphore.
    Counter(Cell<u64>, bool),
    Pipe(End),
}

/// Takes a new file over. Of `flags`, the access mode counts.
pub fn keep(file: &File, inside: Inside, flags: u32) {
    let is_fitting = match inside {
        Inside::Random => !file.is_socket(),
        Inside::Counter(..) | Inside::Pipe(_) => file.kind == Kind::Pollable,
    };
    if !is_fitting {
        let (what, value) = ("the kind of this file", file.kind as u64);
        link::checked(Err(Corrupt { what, value }))
    }
    let others = file.flags.get() & !(O_ACCMODE | O_PATH);
    file.flags.set(others | flags & O_ACCMODE);
    file.make_virtual(inside);
}

pub fn adopt_pipe([reader, writer]: &[Rc<File>; 2], flags: u32) -> Result<()> {
    if flags & O_DIRECT != 0 {
        return Err(Errno::EINVAL);
    }
    let end = End::new(reader);
    keep(writer, Inside::Pipe(end.another(writer)), O_WRONLY);
    keep(reader, Inside::Pipe(end), O_RDONLY);
    Ok(())
}

pub fn adopt_eventfd(file: &File, count: u32, flags: u32) {
    let counter = Inside::Counter(Cell::new(count.into()), flags & EFD_SEMAPHORE != 0);
    keep(file, counter, O_RDWR);
}

impl Inside {
    /// What a second open file of it has.
    pub fn again(&self, file: &Rc<File>) -> Result<Self> {
        match self {
            Self::Random => Ok(Self::Random),
            Self::Counter(..) => Err(Errno::ENXIO),
            Self::Pipe(end) => Ok(Self::Pipe(end.another(file))),
        }
    }
}

impl VirtualFile for Inside {
    fn as_any(&self) -> &dyn core::any::Any {
        self
    }

    fn unread(&self) -> Result<i32> {
        match self {
            Self::Pipe(end) => Ok(end.unread() as i32),
            _ => Err(Errno::ENOTTY),
        }
    }

    fn read(&self, file: &File, to: &Buffers, offset: u64) -> Result {
        match self {
            Self::Random => gather(to.len().min(MAX_RANDOM), |done| {
                let bytes = &cpu::random().to_ne_bytes()[..(to.len() - done).min(8)];
                to.store(bytes, done).map(|()| (bytes.len(), true))
            }),
            _ if offset != HERE => Err(Errno::ESPIPE),
            Self::Counter(..) if to.len() < 8 => Err(Errno::EINVAL),
            Self::Counter(count, is_semaphore) => file.block_on(Direction::In, true, || {
                let taken = match count.get() {
                    0 => return Err(Errno::EAGAIN),
                    _ if *is_semaphore => 1,
                    all => all,
                };
                count.set(count.get() - taken);
                file.notify();
                to.store(&taken.to_ne_bytes(), 0).map(|()| 8)
            }),
            Self::Pipe(end) => file.block_on(Direction::In, true, || end.read(to)),
        }
    }

    fn write(&self, file: &File, from: &Buffers, offset: u64) -> Result {
        match self {
            Self::Random => Ok(from.len()),
            _ if offset != HERE => Err(Errno::ESPIPE),
            Self::Counter(..) if from.len() < 8 => Err(Errno::EINVAL),
            Self::Counter(count, _) => {
                let mut bytes = [0; 8];
                from.load(0, &mut bytes)?;
                let more = Some(u64::from_ne_bytes(bytes)).filter(|&it| it != u64::MAX);
                let more = more.ok_or(Errno::EINVAL)?;
                file.block_on(Direction::Out, true, || {
                    let sum = count.get().checked_add(more).filter(|&it| it != u64::MAX);
                    count.set(sum.ok_or(Errno::EAGAIN)?);
                    file.notify();
                    Ok(8)
                })
            }
            Self::Pipe(end) => end.write(file, from),
        }
    }

    fn events(&self, file: &File) -> u32 {
        match self {
            Self::Random => READABLE | WRITABLE,
            Self::Counter(count, _) => match count.get() {
                0 => POLLOUT,
                count if count == u64::MAX - 1 => POLLIN,
                _ => POLLIN | POLLOUT,
            },
            Self::Pipe(end) => end.events(file),
        }
    }

    fn seek(&self, _offset: i64, _whence: u32) -> Result {
        match self {
            Self::Random | Self::Counter(..) => Ok(0),
            Self::Pipe(_) => Err(Errno::ESPIPE),
        }
    }

    fn pipe_size(&self, wanted: Option<u32>) -> Result {
        match self {
            Self::Pipe(end) => end.resize(wanted),
            _ => Err(Errno::EBADF),
        }
    }
}
