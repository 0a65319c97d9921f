//! What one of a run's delegates learns and the others must know.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use limen_protocol::size;
use rustix::io::{Errno, Result};

use super::link::{Packet, Verb, ask_with};
use crate::policy::place::Meta;

#[derive(Clone, Copy)]
pub enum Shelf {
    /// The subjects of hints.
    Hints,
    /// The socket files that the program made.
    Sockets,
    /// For each address that the kernel was given, the one that the program gave.
    Addresses,
    /// The pseudo-terminals that the program made, held so that their numbers mean them alone.
    Terminals,
    /// The spills of TCP sockets that were sent to another process.
    Spills,
}

/// How many of the latest things each shelf keeps.
const ROOM: [usize; 5] = [4096, 4096, 4096, 1024, 1024];

/// Tells a file from any other, even one that had its inode number.
pub fn key_of(file: &Meta) -> Vec<u8> {
    let (seconds, nanoseconds) = file.born;
    let words = [
        file.id.device,
        file.id.inode,
        seconds.unsigned_abs(),
        nanoseconds.into(),
    ];
    words.map(u64::to_ne_bytes).concat()
}

impl Shelf {
    /// If the key is new, gives how many things the shelf had.
    pub fn put(self, key: &[u8], value: &[u8], fd: Option<BorrowedFd>) -> Result<Option<usize>> {
        let words = [self as u64, key.len() as u64];
        let answer = ask_with(Verb::Put, &words, &[key, value].concat(), fd.as_slice())?;
        Ok((answer.words[2] == 1).then_some(size(answer.words[1])))
    }

    pub fn get(self, key: &[u8]) -> Option<(Vec<u8>, Option<OwnedFd>)> {
        let mut answer = ask_with(Verb::Get, &[self as u64], key, &[]).ok()?;
        Some((answer.bytes, answer.fds.pop()))
    }
}

/// The keeper's side of one shelf.
#[derive(Default)]
struct Contents {
    things: HashMap<Vec<u8>, (Vec<u8>, Option<OwnedFd>)>,
    /// The keys, oldest first.
    order: VecDeque<Vec<u8>>,
}

#[derive(Default)]
pub struct Shelves([Contents; ROOM.len()]);

impl Shelves {
    pub fn put(&mut self, mut asked: Packet) -> Result<Packet> {
        let index = size(asked.words[1]);
        let shelf = self.0.get_mut(index).ok_or(Errno::INVAL)?;
        let parts = asked.bytes.split_at_checked(size(asked.words[2]));
        let (key, value) = parts.ok_or(Errno::INVAL)?;
        let had = shelf.order.len();
        let thing = (value.into(), asked.fds.pop());
        let is_new = shelf.things.insert(key.into(), thing).is_none();
        if is_new {
            shelf.order.push_back(key.into());
        }
        if shelf.order.len() > ROOM[index] {
            let oldest = shelf.order.pop_front().unwrap_or_default();
            shelf.things.remove(&oldest);
        }
        Ok(Packet::answer(&[had as u64, is_new.into()]))
    }

    pub fn get(&self, asked: &Packet) -> Result<Packet> {
        let shelf = self.0.get(size(asked.words[1])).ok_or(Errno::INVAL)?;
        let (value, fd) = shelf.things.get(&asked.bytes).ok_or(Errno::NOENT)?;
        let copy = |fd: &OwnedFd| rustix::io::fcntl_dupfd_cloexec(fd.as_fd(), 0);
        Ok(Packet {
            bytes: value.clone(),
            fds: fd.iter().map(copy).collect::<Result<_>>()?,
            ..Packet::default()
        })
    }
}
