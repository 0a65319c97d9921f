//! Encrypted blocks on the host: where a new one goes, and when an old one's place is free again.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::mem;

use aes_gcm_siv::{AeadInPlace, Aes256GcmSiv, KeyInit};

use crate::bytes::Reader;
use crate::space::Space;
use crate::{BLOCK, Errno, Error, Host, MAX_SIZE, Result};

/// The blocks that hold the superblocks.
pub const SUPERBLOCKS: u32 = 2;
/// The most adjacent blocks in one read or write of the host's.
pub const MAX_RUN: usize = 16;
/// The volume grows by an eighth of its size, within these counts of blocks.
const GROWTH: (u64, u64) = (64, 2048);

pub const CUT: Error = Error::Damaged("its end is cut off");

pub type Block = Box<[u8; BLOCK]>;

pub fn zeroed() -> Block {
    Box::new([0; BLOCK])
}

pub fn offset(block: impl Into<u64>) -> u64 {
    block.into() * BLOCK as u64
}

/// Where a block is, and what it must hold. All zeroes is a hole.
#[derive(Clone, Copy, Default)]
pub struct Pointer {
    pub block: u32,
    /// The commit that wrote it.
    pub generation: u64,
    nonce: [u8; 12],
    tag: [u8; 16],
}

impl Pointer {
    pub const SIZE: usize = 40;

    pub fn read(from: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            block: from.u32()?,
            generation: from.u64()?,
            nonce: from.array()?,
            tag: from.array()?,
        })
    }

    pub fn bytes(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..12].copy_from_slice(&self.associated_data());
        bytes[12..24].copy_from_slice(&self.nonce);
        bytes[24..].copy_from_slice(&self.tag);
        bytes
    }

    fn associated_data(&self) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..4].copy_from_slice(&self.block.to_le_bytes());
        bytes[4..].copy_from_slice(&self.generation.to_le_bytes());
        bytes
    }

    pub fn is_hole(&self) -> bool {
        self.block == 0
    }
}

pub struct Store<H> {
    pub host: H,
    /// Each key of blocks after the first generation that had it, oldest first.
    ciphers: Vec<(u64, Aes256GcmSiv)>,
    /// It counts up from a random start.
    nonce: u128,
    /// The commit that is being prepared, and the last one that is on the disk.
    pub generation: u64,
    pub synced: u64,
    pub space: Space,
    /// How many blocks the host's file has.
    pub capacity: u64,
    /// Released blocks that the last commit still uses, and those that the last synced one does.
    until_commit: Vec<u32>,
    pub until_sync: Vec<u32>,
    /// Adjacent encrypted blocks that are yet to be written, and the number of the first.
    run: (u32, Vec<u8>),
    /// How many decrypted blocks the trees hold, and how many of those have changed.
    pub cached: usize,
    pub dirty: u64,
}

impl<H: Host> Store<H> {
    pub fn new(mut host: H) -> Result<Self> {
        let capacity = host.size().map_err(Error::Host)?.min(MAX_SIZE) / BLOCK as u64;
        let nonce = u128::from_le_bytes(Reader(&host.random()).array()?);
        let mut store = Self {
            host,
            ciphers: Vec::new(),
            nonce,
            generation: 1,
            synced: 0,
            space: Space::default(),
            capacity,
            until_commit: Vec::new(),
            until_sync: Vec::new(),
            run: (0, Vec::new()),
            cached: 0,
            dirty: 0,
        };
        store.reset();
        Ok(store)
    }

    /// Forgets all keys and blocks, before a state is loaded.
    pub fn reset(&mut self) {
        (self.ciphers, self.space, self.cached) = (Vec::new(), Space::default(), 0);
        (0..SUPERBLOCKS).for_each(|block| _ = self.space.take(block));
    }

    pub fn add_key(&mut self, (first, key): (u64, [u8; 32])) {
        let at = self.ciphers.partition_point(|it| it.0 < first);
        let cipher = Aes256GcmSiv::new(&key.into());
        self.ciphers.insert(at, (first, cipher));
    }

    fn cipher(&self, generation: u64) -> Result<&Aes256GcmSiv> {
        let found = self.ciphers.iter().rfind(|it| it.0 <= generation);
        Ok(&found.ok_or(Error::Damaged("a block has no key"))?.1)
    }

    pub fn next_nonce(&mut self) -> [u8; 12] {
        self.nonce = self.nonce.wrapping_add(1);
        let bytes = self.nonce.to_le_bytes();
        core::array::from_fn(|at| bytes[at])
    }

    pub fn read_exact(&mut self, block: u32, to: &mut [u8]) -> Result<()> {
        let count = self.host.read(offset(block), to).map_err(Error::Host)?;
        if count == to.len() { Ok(()) } else { Err(CUT) }
    }

    /// Checks and decrypts what was read for `pointer`.
    pub fn decrypt(&self, pointer: &Pointer, block: &mut Block) -> Result<()> {
        let (nonce, tag) = (pointer.nonce.into(), pointer.tag.into());
        self.cipher(pointer.generation)?
            .decrypt_in_place_detached(&nonce, &pointer.associated_data(), &mut block[..], &tag)
            .map_err(|_| Error::Damaged("a block is not the one that was written"))
    }

    pub fn read(&mut self, pointer: &Pointer) -> Result<Block> {
        let mut block = zeroed();
        if !pointer.is_hole() {
            self.read_exact(pointer.block, &mut block[..])?;
            self.decrypt(pointer, &mut block)?;
        }
        Ok(block)
    }

    /// Encrypts a block for a free place. It reaches the host by the next [`Self::flush`].
    pub fn write(&mut self, plain: &[u8; BLOCK]) -> Result<Pointer> {
        let block = self.space.take_lowest();
        let block = block.filter(|&it| u64::from(it) < self.capacity);
        let block = block.ok_or(Error::Host(Errno::ENOSPC))?;
        let queued = self.run.1.len() / BLOCK;
        if queued == MAX_RUN || block as usize != self.run.0 as usize + queued {
            self.flush()?;
            self.run.0 = block;
        }
        let mut pointer = Pointer {
            block,
            generation: self.generation,
            nonce: self.next_nonce(),
            tag: [0; 16],
        };
        let mut secret = *plain;
        let (nonce, associated) = (pointer.nonce.into(), pointer.associated_data());
        let tag = (self.cipher(self.generation)?)
            .encrypt_in_place_detached(&nonce, &associated, &mut secret)
            .expect("a block is within the cipher's limit");
        pointer.tag = tag.into();
        self.run.1.extend_from_slice(&secret);
        Ok(pointer)
    }

    pub fn flush(&mut self) -> Result<()> {
        let (first, bytes) = &mut self.run;
        if !bytes.is_empty() {
            (self.host.write(offset(*first), bytes)).map_err(Error::Host)?;
            bytes.clear();
        }
        Ok(())
    }

    /// Frees a block as soon as no state that could be opened after a crash has it.
    pub fn release(&mut self, pointer: Pointer) {
        match pointer.generation {
            _ if pointer.is_hole() => {}
            born if born == self.generation => self.space.free(pointer.block),
            born if born > self.synced => self.until_commit.push(pointer.block),
            _ => self.until_sync.push(pointer.block),
        }
    }

    /// The host has this generation's superblock.
    pub fn note_commit(&mut self) {
        self.generation += 1;
        for block in mem::take(&mut self.until_commit) {
            self.space.free(block);
        }
    }

    /// The last commit is on the disk, and nothing has changed since.
    pub fn note_sync(&mut self) {
        self.synced = self.generation - 1;
        for block in mem::take(&mut self.until_sync) {
            self.space.free(block);
        }
    }

    /// Makes room for all changed blocks, and for `more`.
    pub fn reserve(&mut self, more: u64) -> Result<(), Errno> {
        let missing = (self.space.used + self.dirty + more).saturating_sub(self.capacity);
        if missing == 0 {
            return Ok(());
        }
        let mut grow = |count: u64| {
            if offset(self.capacity + count) > MAX_SIZE {
                return Err(Errno::ENOSPC);
            }
            self.host.grow(offset(self.capacity), offset(count))?;
            Ok(count)
        };
        let ample = missing + (self.capacity / 8).clamp(GROWTH.0, GROWTH.1);
        self.capacity += grow(ample).or_else(|_| grow(missing))?;
        Ok(())
    }

    /// Gives the host the free blocks at the volume's end, if they are more than `slack`.
    pub fn trim(&mut self, slack: u64) -> Result<()> {
        if self.capacity > self.space.end() + slack {
            self.capacity = self.space.end();
            (self.host.shrink(offset(self.capacity))).map_err(Error::Host)?;
        }
        Ok(())
    }
}
