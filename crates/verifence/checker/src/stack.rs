//! Stack frames, and the stores to them since the last barrier.
//!
//! One list of overwritten slots serves twice: it holds the stale values that a load may get, and
//! it undoes a speculative path.

use std::hash::{Hash, Hasher};

use crate::callbacks::Rounds;
use crate::report::Fault;
use crate::value::{Tag, Value};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Byte {
    bits: u8,
    tag: Tag,
}

const UNWRITTEN: Byte = Byte {
    bits: 0xa5,
    tag: Tag::Poison(Fault::UnwrittenStack),
};

/// Where a function returns to.
#[derive(Debug, Clone, Copy, Hash)]
pub struct Caller {
    pub frame: u32,
    pub pc: usize,
    /// R6 to R9.
    pub saved: [Value; 4],
    /// If it returns to a helper, the loop that goes on there.
    pub rounds: Option<Rounds>,
}

struct Frame {
    bytes: Vec<Byte>,
    caller: Option<Caller>,
}

struct Overwritten {
    pc: usize,
    frame: u32,
    start: usize,
    old: [Byte; 8],
}

/// Up to 8 bytes inside a frame. `start` counts from the frame's lowest address.
#[derive(Debug, Clone, Copy, Hash)]
pub struct Span {
    pub frame: u32,
    pub start: usize,
    pub size: usize,
}

/// A state to roll back to.
pub struct Mark {
    frames: usize,
    stores: usize,
    history: Fingerprint,
}

/// Each call gets a new frame, so none sees what an earlier one wrote.
pub struct Stack {
    frames: Vec<Frame>,
    stores: Vec<Overwritten>,
    perfmon: bool,
    /// Stands for all that has happened to the stack.
    pub history: Fingerprint,
}

impl Stack {
    pub fn new(perfmon: bool) -> Self {
        Self {
            frames: Vec::new(),
            stores: Vec::new(),
            perfmon,
            history: Fingerprint::default(),
        }
    }

    pub fn push(&mut self, size: u32, caller: Option<Caller>) -> u32 {
        caller.hash(&mut self.history);
        let bytes = vec![UNWRITTEN; size.next_multiple_of(8) as usize];
        self.frames.push(Frame { bytes, caller });
        self.frames.len() as u32 - 1
    }

    pub fn caller(&self, frame: u32) -> Option<Caller> {
        self.frames[frame as usize].caller
    }

    /// Where `size` bytes at `offset` from a frame pointer start, if the function that runs in
    /// `current` can reach them.
    pub fn locate(&self, current: u32, frame: u32, offset: i64, size: u64) -> Result<usize, Fault> {
        let mut live =
            std::iter::successors(Some(current), |&frame| Some(self.caller(frame)?.frame));
        if !live.any(|live| live == frame) || offset > 0 || size > offset.unsigned_abs() {
            return Err(Fault::OutOfBounds);
        }
        let length = self.frames[frame as usize].bytes.len();
        length
            .checked_add_signed(offset as isize)
            .ok_or(Fault::OutOfBounds)
    }

    pub fn load(&self, span: Span) -> Value {
        self.assemble(span, self.bytes(span))
    }

    /// What a load gets if it bypasses the last store to its bytes, the last two, and so on, each
    /// with the position of the earliest store bypassed.
    pub fn stale(&self, span: Span, stores: usize) -> Vec<(usize, Value)> {
        let current = self.bytes(span);
        let mut seen = [UNWRITTEN; 8];
        let seen = &mut seen[..span.size];
        seen.copy_from_slice(current);
        let mut found = Vec::new();
        for store in self.stores.iter().rev().take(stores) {
            let shared = span.start.max(store.start)..(span.start + span.size).min(store.start + 8);
            if store.frame != span.frame || shared.is_empty() {
                continue;
            }
            for at in shared {
                seen[at - span.start] = store.old[at - store.start];
            }
            if seen == current {
                continue;
            }
            let changed = seen.iter().zip(current).filter(|(old, new)| old != new);
            let fault = changed.filter_map(|(old, _)| match old.tag {
                Tag::Pointer(_) | Tag::Secret => Some(Fault::StalePointer),
                tag if tag == UNWRITTEN.tag => Some(Fault::StaleUnwritten),
                _ => None,
            });
            let value = match fault.min() {
                Some(fault) => Value::tagged(Tag::Poison(fault)),
                None => self.assemble(span, seen),
            };
            if found.iter().all(|&(_, known)| known != value) {
                found.push((store.pc, value));
            }
        }
        found
    }

    pub fn store(&mut self, pc: usize, span: Span, value: Value) {
        (span, value).hash(&mut self.history);
        let whole = span.size == 8 && span.start % 8 == 0;
        let tag = if whole {
            value.tag
        } else {
            value.tag.as_number(self.perfmon)
        };
        let bytes = &mut self.frames[span.frame as usize].bytes;
        for start in (span.start & !7..span.start + span.size).step_by(8) {
            let old = std::array::from_fn(|index| bytes[start + index]);
            self.stores.push(Overwritten {
                pc,
                frame: span.frame,
                start,
                old,
            });
            // What is left of a pointer is none.
            for byte in &mut bytes[start..start + 8] {
                byte.tag = byte.tag.as_number(self.perfmon);
            }
        }
        for (byte, bits) in bytes[span.start..][..span.size]
            .iter_mut()
            .zip(value.bits.to_le_bytes())
        {
            *byte = Byte { bits, tag };
        }
    }

    /// A barrier on the real path.
    pub fn commit(&mut self) {
        self.stores.len().hash(&mut self.history);
        self.stores.clear();
    }

    pub fn mark(&self) -> Mark {
        Mark {
            frames: self.frames.len(),
            stores: self.stores.len(),
            history: self.history,
        }
    }

    pub fn roll_back(&mut self, mark: Mark) {
        for store in self.stores.drain(mark.stores..).rev() {
            self.frames[store.frame as usize].bytes[store.start..][..8].copy_from_slice(&store.old);
        }
        self.frames.truncate(mark.frames);
        self.history = mark.history;
    }

    fn bytes(&self, span: Span) -> &[Byte] {
        &self.frames[span.frame as usize].bytes[span.start..][..span.size]
    }

    fn assemble(&self, span: Span, bytes: &[Byte]) -> Value {
        let bits = bytes
            .iter()
            .rev()
            .fold(0, |bits, byte| (bits << 8) | u64::from(byte.bits));
        let tags = bytes.iter().map(|byte| match byte.tag {
            tag if tag == UNWRITTEN.tag && self.perfmon => Tag::Number,
            tag => tag,
        });
        let first = tags.clone().next().unwrap_or(Tag::Number);
        let tag = if span.size == 8 && span.start % 8 == 0 && tags.clone().all(|tag| tag == first) {
            first
        } else {
            tags.fold(Tag::Number, |all, tag| {
                all.join(tag.as_number(self.perfmon))
            })
        };
        Value { bits, tag }
    }
}

/// A quick 64-bit hash in which each bit of the input moves all others, so that it can stand for
/// the state that it was made from.
#[derive(Debug, Clone, Copy, Default)]
pub struct Fingerprint(u64);

impl Hasher for Fingerprint {
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            let word = crate::heap::little_endian(chunk);
            let product = u128::from(self.0 ^ word ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
            self.0 = product as u64 ^ (product >> 64) as u64;
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
