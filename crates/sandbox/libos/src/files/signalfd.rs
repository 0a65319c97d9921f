//! Reading signals from a descriptor. They never leave the trusted half.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;

use limen_protocol::{join, split};
use linux_raw_sys::general::{SI_TIMER, SIGCHLD};

use super::file::{File, Way};
use super::input::gather;
use crate::kernel::Locked;
use crate::task::signal::{self, Info};
use crate::user::Buffers;
use crate::{Errno, Result};

/// The size of a `struct signalfd_siginfo`.
const RECORD: usize = 128;

static ALL: Locked<Vec<Weak<File>>> = Locked::new(Vec::new());

/// Makes an idle file a signalfd, or changes its signals.
pub fn set(file: &Rc<File>, signals: u64) {
    if file.signals.replace(Some(signals)).is_none() {
        let mut all = ALL.borrow_mut();
        all.retain(|file| file.strong_count() > 0);
        all.push(Rc::downgrade(file));
    }
    file.is_watched.set(true);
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

impl File {
    pub(super) fn read_signals(&self, to: &Buffers) -> Result {
        if to.len() < RECORD {
            return Err(Errno::EINVAL);
        }
        gather(to.len() / RECORD * RECORD, |done| {
            let take = || signal::take(self.signals.get().unwrap_or(0)).ok_or(Errno::EAGAIN);
            let record = record(self.persist(Way::In, done == 0, take)?).map(u64::to_ne_bytes);
            to.store(record.as_flattened(), done)
                .map(|()| (RECORD, true))
        })
    }
}
