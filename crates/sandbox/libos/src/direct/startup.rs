//! Taking up what the launcher has given a sandbox that makes direct calls.

use alloc::vec::Vec;

use limen_protocol::layout::{BUFFER, Setting};
use limen_protocol::reply::Description;
use limen_protocol::startup::Record;

use super::fd::{Fd, Local};
use super::{cwd, lookup};
use crate::{link, platform};

/// Reads the records. Gives the program's first descriptors that are local, with their numbers.
pub fn take() -> Vec<(u32, Local, Description)> {
    let len = limen_protocol::size(link::setting(Setting::Startup)).min(BUFFER);
    let bytes = alloc::vec![0; if link::is_direct() { len } else { 0 }].leak();
    platform::region().startup().read(0, bytes);
    let (mut bytes, mut descriptors, mut start) = (&*bytes, Vec::new(), None);
    while let Some(record) = Record::read(&mut bytes) {
        match record {
            Record::Descriptor {
                number,
                fd,
                is_terminal,
                description,
            } => {
                let local = Local::new(Fd::own(fd as usize), is_terminal);
                descriptors.push((number, local, description));
            }
            Record::Node { parent, name, node } => lookup::add(parent, name, node),
            Record::WorkingDirectory(path) => start = Some(path),
            Record::Moved { inode } => lookup::note_moved(inode),
            Record::GoesUp => lookup::allow_going_up(),
        }
    }
    cwd::init(start);
    descriptors
}
