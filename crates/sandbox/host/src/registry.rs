//! The keeper holds the run's [`Registry`], and delegates reach it through `rpc`.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use limen_policy::registry::{Record, Registry, Table};
use limen_protocol::size;
use rustix::io::{Errno, Result};

use crate::rpc::{Method, Packet, call_with};

/// How many of the latest records each table keeps.
const ROOM: [usize; 6] = [4096, 4096, 1024, 1024, 1024, 1024];

/// A delegate's side.
pub struct Client;

impl Registry for Client {
    fn put(
        &self,
        table: Table,
        key: &[u8],
        value: &[u8],
        fd: Option<BorrowedFd>,
    ) -> Result<Option<usize>> {
        let words = [table as u64, key.len() as u64];
        let answer = call_with(Method::Put, &words, &[key, value].concat(), fd.as_slice())?;
        Ok((answer.words[2] == 1).then_some(size(answer.words[1])))
    }

    fn get(&self, table: Table, key: &[u8]) -> Option<Record> {
        let mut answer = call_with(Method::Get, &[table as u64], key, &[]).ok()?;
        Some((answer.bytes, answer.fds.pop()))
    }
}

/// The keeper's side of one table.
#[derive(Default)]
struct Contents {
    records: HashMap<Vec<u8>, Record>,
    /// The keys, oldest first.
    order: VecDeque<Vec<u8>>,
}

#[derive(Default)]
pub struct Tables([Contents; ROOM.len()]);

impl Tables {
    pub fn put(&mut self, mut asked: Packet) -> Result<Packet> {
        let index = size(asked.words[1]);
        let table = self.0.get_mut(index).ok_or(Errno::INVAL)?;
        let parts = asked.bytes.split_at_checked(size(asked.words[2]));
        let (key, value) = parts.ok_or(Errno::INVAL)?;
        let had = table.order.len();
        let record = (value.into(), asked.fds.pop());
        let is_new = table.records.insert(key.into(), record).is_none();
        if is_new {
            table.order.push_back(key.into());
        }
        if table.order.len() > ROOM[index] {
            let oldest = table.order.pop_front().unwrap_or_default();
            table.records.remove(&oldest);
        }
        Ok(Packet::answer(&[had as u64, is_new.into()]))
    }

    pub fn get(&self, asked: &Packet) -> Result<Packet> {
        let table = self.0.get(size(asked.words[1])).ok_or(Errno::INVAL)?;
        let (value, fd) = table.records.get(&asked.bytes).ok_or(Errno::NOENT)?;
        let copy = |fd: &OwnedFd| rustix::io::fcntl_dupfd_cloexec(fd.as_fd(), 0);
        Ok(Packet {
            bytes: value.clone(),
            fds: fd.iter().map(copy).collect::<Result<_>>()?,
            ..Packet::default()
        })
    }
}
