//! The bytes of the packet, map values and records. Only the real path changes them.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use crate::insn::{Op, Operand};
use crate::program::{Input, Program};
use crate::stack::Fingerprint;
use crate::value::Object;

/// Makes up what an input does not give. The same question always gets the same answer.
pub struct Unknown {
    seed: u64,
    /// What the program compares with, and so what gets a path further.
    constants: Vec<u32>,
}

impl Unknown {
    pub fn hash(&self, question: impl Hash) -> u64 {
        let mut state = Fingerprint::default();
        (self.seed, question).hash(&mut state);
        state.finish()
    }

    fn half(&self, draw: u64) -> u64 {
        let rest = draw >> 8;
        match draw % 8 {
            0..3 => 0,
            3 | 4 => rest % 8,
            5 | 6 => self.constants[rest as usize % self.constants.len()].into(),
            _ => rest & 0xffff_ffff,
        }
    }

    pub fn word(&self, question: impl Hash) -> u64 {
        let draw = self.hash(question);
        self.half(draw) | (self.half(self.hash(draw)) << 32)
    }
}

pub struct Heap {
    /// By their objects and their indices. A word that is missing is zero, or else made up.
    words: BTreeMap<(Object, usize), u64>,
    /// The keys of each hash map, in the order of their entries.
    pub keys: Vec<Vec<u64>>,
    pub unknown: Option<Unknown>,
}

impl Heap {
    pub fn new(program: &Program, ops: &[Op], input: &Input) -> Self {
        let compared = ops.iter().filter_map(|op| match op {
            Op::Branch {
                right: Operand::Immediate(imm),
                ..
            } => Some(*imm as u32),
            _ => None,
        });
        let mut heap = Self {
            words: BTreeMap::new(),
            keys: vec![Vec::new(); program.maps.len()],
            unknown: input.seed.map(|seed| Unknown {
                seed,
                constants: compared.chain([u32::MAX]).collect(),
            }),
        };
        heap.set(Object::Packet, &input.packet);
        for (index, map) in program.maps.iter().enumerate() {
            let contents = input.maps.get(&map.id).into_iter().flatten();
            for (position, (&key, value)) in contents.enumerate() {
                let entry = if map.is_array() {
                    key as u32
                } else {
                    position as u32
                };
                heap.set(
                    Object::Value {
                        map: index as u16,
                        entry,
                    },
                    value,
                );
                heap.keys[index].push(key);
            }
        }
        heap
    }

    fn set(&mut self, object: Object, bytes: &[u8]) {
        let words = bytes.chunks(8).map(little_endian).enumerate();
        self.words
            .extend(words.map(|(index, word)| ((object, index), word)));
    }

    fn word(&self, object: Object, index: usize) -> u64 {
        let made_up = || {
            self.unknown
                .as_ref()
                .map_or(0, |it| it.word((object, index)))
        };
        (self.words.get(&(object, index)).copied()).unwrap_or_else(made_up)
    }

    /// The two words that the bytes from `start` on lie in.
    fn pair(&self, object: Object, start: usize, size: usize) -> [u8; 16] {
        let high = if start % 8 + size > 8 {
            self.word(object, start / 8 + 1)
        } else {
            0
        };
        (u128::from(self.word(object, start / 8)) | (u128::from(high) << 64)).to_le_bytes()
    }

    pub fn read(&self, object: Object, start: usize, size: usize) -> u64 {
        little_endian(&self.pair(object, start, size)[start % 8..][..size])
    }

    pub fn write(&mut self, object: Object, start: usize, size: usize, bits: u64) {
        let mut bytes = self.pair(object, start, size);
        bytes[start % 8..][..size].copy_from_slice(&bits.to_le_bytes()[..size]);
        let words = bytes.chunks(8).take((start % 8 + size).div_ceil(8));
        for (index, word) in (start / 8..).zip(words) {
            self.words.insert((object, index), little_endian(word));
        }
    }
}

#[inline]
pub fn little_endian(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}
