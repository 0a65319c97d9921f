//! What the checker is given: a program with its surroundings, inputs, and bounds.

use std::collections::BTreeMap;

use crate::insn::Insn;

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
    /// The helpers, by the immediates of their calls.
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
}

/// A map.
#[derive(Debug, Clone)]
pub struct Map {
    /// The number that translated code knows it by.
    pub id: u32,
    /// Its type.
    pub kind: MapKind,
    /// The size of a key, at most 8.
    pub key_size: u32,
    /// The size of a value.
    pub value_size: u32,
    /// `max_entries`.
    pub entries: u32,
    /// How many elements an array has memory for. A maker without `CAP_PERFMON` gets a power of two.
    pub allocated: u32,
    /// Where the elements start in `struct bpf_array`, or the value in `struct htab_elem`.
    pub header: u32,
    /// Where `max_entries` is in `struct bpf_map`.
    pub entries_at: u32,
}

/// The types of map that have a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "these are the kernel's names")]
pub enum MapKind {
    Array,
    PerCpuArray,
    ProgArray,
    Hash,
    RingBuffer,
}

/// The functions that have a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Helper {
    /// A lookup in any map, or the function that serves one type only.
    Lookup(Option<MapKind>),
    /// The lookup in a hash map that returns the element and not its value.
    LookupElement,
    /// An update of any map, or the function that serves one type only.
    Update(Option<MapKind>),
    /// `bpf_tail_call`. It fails, since the program ends if it succeeds.
    TailCall,
    /// `bpf_ringbuf_reserve`.
    Reserve,
    /// `bpf_ringbuf_submit` or `bpf_ringbuf_discard`.
    Release,
    /// `bpf_ringbuf_output`.
    Output,
    /// `bpf_skb_load_bytes`, which clears its buffer when it fails.
    LoadSkbBytes,
    /// `bpf_xdp_load_bytes`, which does not.
    LoadXdpBytes,
    /// `bpf_get_prandom_u32`.
    Random,
}

impl Helper {
    /// The immediate of a tail call, which is an instruction and has no address.
    pub const TAIL_CALL: i32 = 12;

    /// The helper that a kernel symbol stands for.
    pub fn named(symbol: &str) -> Option<Self> {
        Some(match symbol {
            "bpf_map_lookup_elem" => Self::Lookup(None),
            "array_map_lookup_elem" => Self::Lookup(Some(MapKind::Array)),
            "percpu_array_map_lookup_elem" => Self::Lookup(Some(MapKind::PerCpuArray)),
            "htab_map_lookup_elem" => Self::Lookup(Some(MapKind::Hash)),
            "__htab_map_lookup_elem" => Self::LookupElement,
            "bpf_map_update_elem" => Self::Update(None),
            "array_map_update_elem" => Self::Update(Some(MapKind::Array)),
            "htab_map_update_elem" => Self::Update(Some(MapKind::Hash)),
            "bpf_ringbuf_reserve" => Self::Reserve,
            "bpf_ringbuf_submit" | "bpf_ringbuf_discard" => Self::Release,
            "bpf_ringbuf_output" => Self::Output,
            "bpf_skb_load_bytes" => Self::LoadSkbBytes,
            "bpf_xdp_load_bytes" => Self::LoadXdpBytes,
            "bpf_user_rnd_u32" => Self::Random,
            _ => return None,
        })
    }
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
}

/// How far the checker looks.
#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    /// How many mispredictions and bypasses one path may have.
    pub depth: u32,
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
            window: 200,
            stores: 128,
            violations: 1,
        }
    }
}
