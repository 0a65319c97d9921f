//! What the checker is given: a program with its surroundings, inputs, and bounds.

use std::collections::BTreeMap;

use crate::insn::Insn;
use crate::signatures::Helper;

/// Translated code, and what it takes to understand it.
#[derive(Debug, Clone)]
pub struct Program {
    /// From `bpf_prog_info.xlated_prog_insns`.
    pub code: Vec<Insn>,
    /// The size of each function's stack frame, as the verifier logs it.
    pub frames: Vec<u32>,
    /// The maps that the code refers to.
    pub maps: Vec<Map>,
    /// The fields that the code may read, by their offsets in the kernel's own context structure.
    pub context: BTreeMap<i64, Field>,
    /// What the rest of the context is.
    pub other_fields: OtherFields,
    /// The helpers and kfuncs, by the immediates of their calls.
    pub helpers: BTreeMap<i32, Helper>,
    /// Whether the loader had `CAP_PERFMON`, and so may see pointers and unwritten stack.
    pub perfmon: bool,
}

/// A field of the context.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Field {
    /// The pointer to the packet's first byte.
    Data,
    /// The pointer past its last byte.
    DataEnd,
    /// Its length, in 32 bits.
    Length,
    /// The type of its Ethernet frame, in 16 bits.
    Protocol,
}

/// The parts of a context that are no [`Field`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OtherFields {
    /// A real path does not touch them, and a speculative one may not.
    None,
    /// Plain memory of this size.
    Memory(u32),
    /// A structure of the kernel's, whose words are numbers or pointers to more of them.
    Kernel,
}

/// A map.
#[derive(Debug, Clone)]
pub struct Map {
    /// The number that translated code knows it by.
    pub id: u32,
    /// Its type.
    pub kind: MapKind,
    /// The size of a key.
    pub key_size: u32,
    /// The size of a value.
    pub value_size: u32,
    /// `max_entries`.
    pub entries: u32,
    /// How many elements an array has memory for. A maker without `CAP_PERFMON` gets a power of two.
    pub allocated: u32,
}

/// The types of map that have a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "these are the kernel's names")]
pub enum MapKind {
    Array,
    PerCpuArray,
    /// An XSKMAP.
    SocketArray,
    ProgArray,
    /// Also any other map whose lookup is a call.
    Hash,
    LruHash,
    PerCpuHash,
    RingBuffer,
    /// One that programs only pass to helpers.
    Opaque,
}

/// A map's values by their keys, which are read as little-endian numbers.
pub type Contents = BTreeMap<u64, Vec<u8>>;

/// Everything that one run depends on.
#[derive(Debug, Clone, Default)]
pub struct Input {
    /// The packet, as the program sees it.
    pub packet: Vec<u8>,
    /// The maps' contents by their ids. What is missing from an array is zero.
    pub maps: BTreeMap<u32, Contents>,
    /// What `bpf_get_prandom_u32` returns.
    pub random: u32,
    /// Whether the ring buffers are full.
    pub full: bool,
    /// How many tail calls succeed.
    pub tail_calls: u8,
    /// With a seed, all that is not given is made up: the rest of the maps, the kernel's memory,
    /// and the results of helpers.
    pub seed: Option<u64>,
}

/// How far the checker looks.
#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    /// How many mispredictions and bypasses one path may have.
    pub depth: u32,
    /// Once this many instructions have run speculatively, a path may have only one.
    pub budget: u64,
    /// How many instructions a path runs after the first of them.
    pub window: u32,
    /// How many of the latest stores to the stack a load may bypass.
    pub stores: usize,
    /// The checker stops when it has found this many violations.
    pub violations: usize,
}

impl Default for Bounds {
    fn default() -> Self {
        Self {
            depth: 3,
            budget: u64::MAX,
            window: 200,
            stores: 128,
            violations: 1,
        }
    }
}
