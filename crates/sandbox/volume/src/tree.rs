//! A file's bytes: a tree of blocks, of which the part in memory is also the cache.
//!
//! Level 0 is data, and each block above holds pointers. A tree has the least height that covers
//! its size. The bytes past the size are zeroes, and all above a changed block is marked changed.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::mem;

use crate::bytes::{Reader, index};
use crate::store::{Block, CUT, MAX_RUN, Pointer, Store, zeroed};
use crate::{BLOCK, Error, Host, MAX_SIZE, Result};

const FANOUT: usize = BLOCK / Pointer::SIZE;
const MAX_HEIGHT: u64 = height(MAX_SIZE) as u64;

/// How many data blocks a block at this level covers.
const fn span(level: u32) -> u64 {
    (FANOUT as u64).pow(level)
}

const fn height(size: u64) -> u32 {
    let mut level = 0;
    while span(level) < size.div_ceil(BLOCK as u64) {
        level += 1;
    }
    level
}

/// The most blocks that a write of `len` bytes can change, with those that a higher tree adds.
pub const fn blocks_for(len: u64) -> u64 {
    let data = len / BLOCK as u64 + 2;
    data + data / (FANOUT as u64 - 1) + 3 * MAX_HEIGHT
}

#[derive(Default)]
enum Cached {
    #[default]
    No,
    Data(Block),
    Index(Box<[Node]>),
}

#[derive(Default)]
struct Node {
    /// Where it was last written.
    pointer: Pointer,
    is_dirty: bool,
    cached: Cached,
}

fn decode(block: &Block) -> Result<Box<[Node]>> {
    let mut from = Reader(&block[..]);
    let nodes = (0..FANOUT).map(|_| Pointer::read(&mut from).map(Node::new));
    nodes.collect()
}

impl Node {
    fn new(pointer: Pointer) -> Self {
        Self {
            pointer,
            ..Self::default()
        }
    }

    fn is_cached(&self) -> bool {
        !matches!(self.cached, Cached::No)
    }

    fn is_hole(&self) -> bool {
        self.pointer.is_hole() && !self.is_cached()
    }

    fn keep(&mut self, store: &mut Store<impl Host>, cached: Cached) {
        self.cached = cached;
        store.cached += 1;
    }

    fn mark_dirty(&mut self, store: &mut Store<impl Host>) {
        store.dirty += u64::from(!mem::replace(&mut self.is_dirty, true));
    }

    fn data(&mut self, store: &mut Store<impl Host>) -> Result<&mut Block> {
        if !self.is_cached() {
            let block = store.read(&self.pointer)?;
            self.keep(store, Cached::Data(block));
        }
        match &mut self.cached {
            Cached::Data(block) => Ok(block),
            _ => unreachable!("a node's level never changes"),
        }
    }

    fn children(&mut self, store: &mut Store<impl Host>) -> Result<&mut [Node]> {
        if !self.is_cached() {
            let children = decode(&store.read(&self.pointer)?)?;
            self.keep(store, Cached::Index(children));
        }
        match &mut self.cached {
            Cached::Index(children) => Ok(children),
            _ => unreachable!("a node's level never changes"),
        }
    }

    /// Makes it a hole, and releases all its blocks.
    fn clear(&mut self, store: &mut Store<impl Host>, level: u32) -> Result<()> {
        if level > 0 && !self.is_hole() {
            for child in self.children(store)? {
                child.clear(store, level - 1)?;
            }
        }
        store.cached -= usize::from(self.is_cached());
        store.dirty -= u64::from(self.is_dirty);
        store.release(mem::take(self).pointer);
        Ok(())
    }

    /// Zeroes all from byte `size` of what it covers.
    fn cut(&mut self, store: &mut Store<impl Host>, level: u32, size: u64) -> Result<()> {
        if self.is_hole() || size >= span(level) * BLOCK as u64 {
            return Ok(());
        } else if size == 0 {
            return self.clear(store, level);
        } else if level == 0 {
            self.data(store)?[index(size)..].fill(0);
        } else {
            let each = span(level - 1) * BLOCK as u64;
            for (child, at) in self.children(store)?.iter_mut().zip(0..) {
                child.cut(store, level - 1, size.saturating_sub(at * each))?;
            }
        }
        self.mark_dirty(store);
        Ok(())
    }

    fn write_back(&mut self, store: &mut Store<impl Host>) -> Result<()> {
        if !self.is_dirty {
            return Ok(());
        }
        store.release(mem::take(&mut self.pointer));
        self.pointer = match &mut self.cached {
            Cached::No => unreachable!("a changed node is in memory"),
            Cached::Data(block) => store.write(block)?,
            Cached::Index(children) => {
                let mut block = zeroed();
                for (child, to) in children.iter_mut().zip(block.chunks_mut(Pointer::SIZE)) {
                    child.write_back(store)?;
                    to.copy_from_slice(&child.pointer.bytes());
                }
                store.write(&block)?
            }
        };
        self.is_dirty = false;
        store.dirty -= 1;
        Ok(())
    }

    /// The first data block that is no hole, from number `first` of those that it covers.
    fn next_data(
        &mut self,
        store: &mut Store<impl Host>,
        level: u32,
        first: u64,
    ) -> Result<Option<u64>> {
        if self.is_hole() || level == 0 {
            return Ok((!self.is_hole()).then_some(0));
        }
        let each = span(level - 1);
        for (child, at) in self
            .children(store)?
            .iter_mut()
            .zip(0..)
            .skip(index(first / each))
        {
            if let Some(found) =
                child.next_data(store, level - 1, first.saturating_sub(at * each))?
            {
                return Ok(Some(at * each + found));
            }
        }
        Ok(None)
    }

    fn count_cached(&self) -> usize {
        match &self.cached {
            Cached::No => 0,
            Cached::Data(_) => 1,
            Cached::Index(children) => 1 + children.iter().map(Self::count_cached).sum::<usize>(),
        }
    }
}

/// Loads the first of some data nodes, with those after it that lie next to it on the host.
fn read_run(store: &mut Store<impl Host>, nodes: &mut [Node]) -> Result<()> {
    let first = nodes[0].pointer.block;
    let is_next = |(node, block): &(&Node, u64)| {
        !node.is_cached() && !node.is_hole() && u64::from(node.pointer.block) == *block
    };
    let count = nodes.iter().zip(first.into()..).take_while(is_next).count();
    if count > 1 {
        let mut bytes = alloc::vec![0; count * BLOCK];
        store.read_exact(first, &mut bytes)?;
        for (node, bytes) in nodes.iter_mut().zip(bytes.chunks(BLOCK)) {
            let mut block = zeroed();
            block.copy_from_slice(bytes);
            store.decrypt(&node.pointer, &mut block)?;
            node.keep(store, Cached::Data(block));
        }
    }
    Ok(())
}

/// Notes that a stored subtree's blocks are in use, and checks those newer than `synced`.
fn claim(store: &mut Store<impl Host>, pointer: &Pointer, level: u32, synced: u64) -> Result<()> {
    if pointer.is_hole() {
        return Ok(());
    } else if u64::from(pointer.block) >= store.capacity {
        return Err(CUT);
    } else if !store.space.take(pointer.block) {
        return Err(Error::Damaged("a block is used twice"));
    }
    if level > 0 {
        for child in decode(&store.read(pointer)?)? {
            claim(store, &child.pointer, level - 1, synced)?;
        }
    } else if pointer.generation > synced {
        store.read(pointer)?;
    }
    Ok(())
}

#[derive(Default)]
pub struct Tree {
    size: u64,
    top: Node,
    /// Where the last read ended. One that starts there reads ahead.
    read_end: u64,
}

impl Tree {
    pub fn new(size: u64, top: Pointer) -> Result<Self> {
        if size > MAX_SIZE {
            return Err(Error::Damaged("a file is too large"));
        }
        Ok(Self {
            size,
            top: Node::new(top),
            read_end: 0,
        })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// As of the last [`Self::write_back`].
    pub fn top(&self) -> Pointer {
        self.top.pointer
    }

    pub fn claim(&self, store: &mut Store<impl Host>, synced: u64) -> Result<()> {
        claim(store, &self.top.pointer, height(self.size), synced)
    }

    /// A data block, unless it is a hole. A miss loads up to `ahead` blocks.
    fn find(
        &mut self,
        store: &mut Store<impl Host>,
        number: u64,
        ahead: usize,
    ) -> Result<Option<&Block>> {
        let mut node = &mut self.top;
        for level in (0..height(self.size)).rev() {
            if node.is_hole() {
                return Ok(None);
            }
            let rest = &mut node.children(store)?[index(number / span(level)) % FANOUT..];
            if level == 0 {
                let count = rest.len().min(ahead);
                read_run(store, &mut rest[..count])?;
            }
            node = &mut rest[0];
        }
        if node.is_hole() {
            return Ok(None);
        }
        Ok(Some(node.data(store)?))
    }

    pub fn read(
        &mut self,
        store: &mut Store<impl Host>,
        offset: u64,
        to: &mut [u8],
    ) -> Result<usize> {
        let count = to.len().min(index(self.size.saturating_sub(offset)));
        let is_sequential = offset != 0 && offset == self.read_end;
        let mut done = 0;
        while done < count {
            let at = offset + done as u64;
            let (number, within) = (at / BLOCK as u64, index(at) % BLOCK);
            let wanted = (within + count - done).div_ceil(BLOCK).min(MAX_RUN);
            let ahead = if is_sequential { MAX_RUN } else { wanted };
            let part = &mut to[done..count.min(done + BLOCK - within)];
            match self.find(store, number, ahead)? {
                Some(block) => part.copy_from_slice(&block[within..][..part.len()]),
                None => part.fill(0),
            }
            done += part.len();
        }
        self.read_end = offset + count as u64;
        Ok(count)
    }

    /// The first byte from `offset` on that is not in a hole.
    pub fn next_data(&mut self, store: &mut Store<impl Host>, offset: u64) -> Result<Option<u64>> {
        if offset >= self.size {
            return Ok(None);
        }
        let found = (self.top).next_data(store, height(self.size), offset / BLOCK as u64)?;
        Ok(found.map(|number| offset.max(number * BLOCK as u64)))
    }

    pub fn read_all(&mut self, store: &mut Store<impl Host>) -> Result<Vec<u8>> {
        let mut bytes = alloc::vec![0; index(self.size)];
        self.read(store, 0, &mut bytes)?;
        Ok(bytes)
    }

    /// The caller has reserved [`blocks_for`] the bytes, and checked that they end by [`MAX_SIZE`].
    pub fn write(&mut self, store: &mut Store<impl Host>, offset: u64, from: &[u8]) -> Result<()> {
        self.resize(store, self.size.max(offset + from.len() as u64))?;
        let mut done = 0;
        while done < from.len() {
            let at = offset + done as u64;
            let (number, within) = (at / BLOCK as u64, index(at) % BLOCK);
            let part = &from[done..from.len().min(done + BLOCK - within)];
            let mut node = &mut self.top;
            for level in (0..height(self.size)).rev() {
                node.mark_dirty(store);
                node = &mut node.children(store)?[index(number / span(level)) % FANOUT];
            }
            if part.len() == BLOCK && !node.is_cached() {
                node.keep(store, Cached::Data(zeroed()));
            }
            node.mark_dirty(store);
            node.data(store)?[within..][..part.len()].copy_from_slice(part);
            done += part.len();
        }
        Ok(())
    }

    /// The caller has reserved [`blocks_for`] no bytes, unless the size is 0.
    pub fn resize(&mut self, store: &mut Store<impl Host>, size: u64) -> Result<()> {
        let (old, new) = (height(self.size), height(size));
        if size < self.size {
            self.top.cut(store, old, size)?;
        }
        self.size = size;
        for level in (new..old).rev() {
            if !self.top.is_hole() {
                let first = mem::take(&mut self.top.children(store)?[0]);
                mem::replace(&mut self.top, first).clear(store, level + 1)?;
            }
        }
        for _ in old..new {
            if !self.top.is_hole() {
                let first = mem::take(&mut self.top);
                self.top.children(store)?[0] = first;
                self.top.mark_dirty(store);
            }
        }
        Ok(())
    }

    /// Gives each changed block a new place.
    pub fn write_back(&mut self, store: &mut Store<impl Host>) -> Result<()> {
        self.top.write_back(store)
    }

    /// Writes back, and empties the cache.
    pub fn evict(&mut self, store: &mut Store<impl Host>) -> Result<()> {
        self.write_back(store)?;
        store.cached -= self.top.count_cached();
        self.top.cached = Cached::No;
        Ok(())
    }
}
