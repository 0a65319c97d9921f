//! Reading signals from a descriptor. They never leave the library OS.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use limen_protocol::call::HERE;
use limen_protocol::{join, split};
use linux_raw_sys::general::{POLLIN, SI_TIMER, SIGCHLD};

use super::file::{Direction, File};
use super::input::gather;
use super::ready;
use super::virtual_file::VirtualFile;
use crate::lock::Locked;
use crate::task::signal::{self, Info};
use crate::user::Buffers;
use crate::{Errno, Result};

/// The size of a `struct signalfd_siginfo`.
const RECORD: usize = 128;

static ALL: Locked<Vec<Weak<File>>> = Locked::new(Vec::new());

/// The signals that a signalfd gives.
pub struct Signalfd(Cell<u64>);

/// Makes an idle file a signalfd, or changes its signals.
pub fn set(file: &Rc<File>, signals: u64) {
    if let Some(Signalfd(old)) = file.downcast() {
        old.set(signals);
    } else {
        file.make_virtual(Signalfd(Cell::new(signals)));
        let mut all = ALL.borrow_mut();
        all.retain(|file| file.strong_count() > 0);
        all.push(Rc::downgrade(file));
    }
    file.notify();
}

/// Call when a signal has been queued.
pub fn notify() {
    ALL.borrow()
        .iter()
        .filter_map(Weak::upgrade)
        .for_each(|file| file.notify());
}

pub fn after_fork() {
    ALL.take();
}

fn record(info: Info) -> [u64; RECORD / 8] {
    let ([who, value, ..], mut words) = (info.fields, [0; RECORD / 8]);
    let ((first, second), number) = (split(who), split(value).0);
    words[..2].copy_from_slice(&[
        join(info.signal, info.errno as u32),
        (info.code as u32).into(),
    ]);
    if info.code == SI_TIMER {
        (words[3], words[4]) = (first.into(), second.into());
    } else {
        (words[1], words[2]) = (join(info.code as u32, first), second.into());
    }
    if info.signal == SIGCHLD && info.code > 0 {
        words[5] = number.into();
    } else {
        (words[5], words[6]) = (join(0, number), value);
    }
    words
}

impl VirtualFile for Signalfd {
    fn as_any(&self) -> &dyn core::any::Any {
        self
    }

    fn events(&self, _: &File) -> u32 {
        ready::only(POLLIN, signal::pending() & self.0.get() != 0)
    }

    fn copy_to(&self, copy: &Rc<File>) {
        set(copy, self.0.get());
    }

    fn read(&self, file: &File, to: &Buffers, offset: u64) -> Result {
        if offset != HERE {
            return Err(Errno::ESPIPE);
        }
        if to.len() < RECORD {
            return Err(Errno::EINVAL);
        }
        gather(to.len() / RECORD * RECORD, |done| {
            let take = || signal::take(self.0.get()).ok_or(Errno::EAGAIN);
            let record =
                record(file.block_on(Direction::In, done == 0, take)?).map(u64::to_ne_bytes);
            to.store(record.as_flattened(), done)
                .map(|()| (RECORD, true))
        })
    }
}
