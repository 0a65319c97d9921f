//! A pipe inside the enclave.

use alloc::collections::VecDeque;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{PIPE_BUF, POLLERR, POLLHUP};

use crate::files::file::{Direction, File};
use crate::files::input::gather;
use crate::files::output::raise_on_broken_pipe;
use crate::files::ready::{READABLE, WRITABLE};
use crate::user::Buffers;
use crate::{Errno, Result};

/// A write of this many bytes is never split.
const ATOMIC: usize = PIPE_BUF as usize;
/// Linux's defaults.
const CAPACITY: usize = 64 << 10;
const MAX_CAPACITY: usize = 1 << 20;

struct Pipe {
    bytes: RefCell<VecDeque<u8>>,
    capacity: Cell<usize>,
    files: RefCell<Vec<Weak<File>>>,
}

/// One open file's hold on a pipe.
pub struct End(Rc<Pipe>);

impl End {
    pub fn new(file: &Rc<File>) -> Self {
        Self(Rc::new(Pipe {
            bytes: RefCell::default(),
            capacity: Cell::new(CAPACITY),
            files: RefCell::new([Rc::downgrade(file)].into()),
        }))
    }

    pub fn another(&self, file: &Rc<File>) -> Self {
        let mut files = self.0.files.borrow_mut();
        files.retain(|file| file.strong_count() > 0);
        files.push(Rc::downgrade(file));
        Self(self.0.clone())
    }

    /// The open files through which data can go this way.
    fn users(&self, way: Direction) -> Vec<Rc<File>> {
        let files = self.0.files.borrow();
        let open = files.iter().filter_map(Weak::upgrade);
        open.filter(|file| file.check(way).is_ok()).collect()
    }

    fn tell(&self, way: Direction) {
        self.users(way).iter().for_each(|file| file.notify());
    }

    pub fn unread(&self) -> usize {
        self.0.bytes.borrow().len()
    }

    fn room(&self) -> usize {
        self.0.capacity.get() - self.unread()
    }

    /// One attempt.
    pub fn read(&self, to: &Buffers) -> Result {
        let (count, was_full) = (self.unread().min(to.len()), self.room() < ATOMIC);
        if count == 0 {
            let is_done = to.len() == 0 || self.users(Direction::Out).is_empty();
            return if is_done { Ok(0) } else { Err(Errno::EAGAIN) };
        }
        {
            let mut bytes = self.0.bytes.borrow_mut();
            let (front, back) = bytes.as_slices();
            let first = front.len().min(count);
            to.store(&front[..first], 0)?;
            to.store(&back[..count - first], first)?;
            bytes.drain(..count);
        }
        if was_full {
            self.tell(Direction::Out);
        }
        Ok(count)
    }

    pub fn write(&self, file: &File, from: &Buffers) -> Result {
        if from.len() == 0 {
            return Ok(0);
        }
        let attempt = |done: usize| {
            if self.users(Direction::In).is_empty() {
                return raise_on_broken_pipe(Err(Errno::EPIPE));
            }
            if self.room() < (from.len() - done).min(ATOMIC) {
                return Err(Errno::EAGAIN);
            }
            let mut piece = alloc::vec![0; self.room().min(from.len() - done)];
            from.load(done, &mut piece)?;
            self.0.bytes.borrow_mut().extend(&piece);
            self.tell(Direction::In);
            Ok(piece.len())
        };
        gather(from.len(), |done| {
            Ok((file.block_on(Direction::Out, true, || attempt(done))?, true))
        })
    }

    pub fn events(&self, file: &File) -> u32 {
        let [reads, writes] = [Direction::In, Direction::Out].map(|way| file.check(way).is_ok());
        let all = [
            (READABLE, reads && self.unread() > 0),
            (POLLHUP, reads && self.users(Direction::Out).is_empty()),
            (WRITABLE, writes && self.room() >= ATOMIC),
            (POLLERR, writes && self.users(Direction::In).is_empty()),
        ];
        all.iter().filter(|it| it.1).map(|it| it.0).sum()
    }

    pub fn resize(&self, wanted: Option<u32>) -> Result {
        if let Some(size) = wanted.map(|it| (it as usize).max(ATOMIC).next_power_of_two()) {
            if size > MAX_CAPACITY {
                return Err(Errno::EPERM);
            } else if size < self.unread() {
                return Err(Errno::EBUSY);
            }
            self.0.capacity.set(size);
            self.tell(Direction::Out);
        }
        Ok(self.0.capacity.get())
    }
}

impl Drop for End {
    fn drop(&mut self) {
        for (gone, others) in [
            (Direction::In, Direction::Out),
            (Direction::Out, Direction::In),
        ] {
            if self.users(gone).is_empty() {
                self.tell(others);
            }
        }
    }
}
