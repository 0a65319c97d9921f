//! Stand-ins for the kernel's helpers. They do the same work, without its locks and its RCU.

use std::cell::Cell;
use std::marker::PhantomData;
use std::slice;

/// The bytes before a packet, into which it may grow.
pub const HEADROOM: usize = 64;
const E2BIG: i64 = 7;
const EINVAL: i64 = 22;
const RING_BYTES: usize = 1 << 16;

thread_local! {
    static THREAD: Cell<u64> = const { Cell::new(0) };
    static NOW: Cell<u64> = const { Cell::new(0) };
}

pub fn switch_to(thread: usize) {
    THREAD.set(thread as u64);
}

/// The start of the kernel's `struct xdp_buff`.
#[repr(C)]
pub struct Packet<'a> {
    data: *mut u8,
    data_end: *mut u8,
    data_meta: *mut u8,
    hard_start: *mut u8,
    buffer: PhantomData<&'a mut [u8]>,
}

impl<'a> Packet<'a> {
    /// What follows the headroom in `buffer`.
    pub fn new(buffer: &'a mut [u8]) -> Self {
        assert!(buffer.len() >= HEADROOM);
        let all = buffer.as_mut_ptr_range();
        let data = all.start.wrapping_add(HEADROOM);
        Self {
            data,
            data_end: all.end,
            data_meta: data,
            hard_start: all.start,
            buffer: PhantomData,
        }
    }
}

/// A hash map with open addressing. A slot has a word that says if it is used, a key and a value.
pub struct Table {
    words: Vec<u64>,
    slots: usize,
    /// How many more entries it takes. At least half of the slots stay free.
    room: usize,
    pub key_words: usize,
    pub value_words: usize,
    /// What the JIT's code adds to an element to get its value.
    to_value: usize,
}

impl Table {
    pub fn new(key_words: usize, value_words: usize, entries: usize, to_value: usize) -> Self {
        let slots = (2 * entries).next_power_of_two();
        Self {
            words: vec![0; slots * (1 + key_words + value_words)],
            slots,
            room: entries,
            key_words,
            value_words,
            to_value,
        }
    }

    /// Where the key's slot starts, or else the free one that it would get.
    fn find(&self, key: &[u64]) -> usize {
        let mix = |hash: u64, word: &u64| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut slot = (key.iter().fold(0, mix) >> 40) as usize;
        loop {
            let at = (slot & (self.slots - 1)) * (1 + self.key_words + self.value_words);
            if self.words[at] == 0 || key.iter().eq(&self.words[at + 1..][..key.len()]) {
                return at;
            }
            slot += 1;
        }
    }

    /// Says whether there was room.
    pub fn insert(&mut self, key: &[u64], value: &[u64]) -> bool {
        let at = self.find(key);
        if self.words[at] == 0 {
            let Some(room) = self.room.checked_sub(1) else {
                return false;
            };
            (self.room, self.words[at]) = (room, 1);
        }
        self.words[at + 1..][..key.len()].copy_from_slice(key);
        self.words[at + 1 + key.len()..][..value.len()].copy_from_slice(value);
        true
    }
}

/// A ring buffer that nobody reads.
pub struct Ring {
    bytes: Vec<u8>,
    head: usize,
}

impl Default for Ring {
    fn default() -> Self {
        Self {
            bytes: vec![0; RING_BYTES],
            head: 0,
        }
    }
}

/// The most words of a key or a value in a [`Table`].
pub const MAX_WORDS: usize = 2;

/// # Safety
///
/// `from` points to `count` words, which need not be aligned.
unsafe fn words(from: *const u64, count: usize) -> [u64; MAX_WORDS] {
    std::array::from_fn(|at| {
        if at < count {
            // SAFETY: it is one of the first `count` words.
            unsafe { from.add(at).read_unaligned() }
        } else {
            0
        }
    })
}

unsafe extern "C" fn lookup(table: &mut Table, key: *const u64) -> *mut u8 {
    // SAFETY: the verifier has checked that a whole key is there.
    let key = unsafe { words(key, table.key_words) };
    let at = table.find(&key[..table.key_words]);
    if table.words[at] == 0 {
        return std::ptr::null_mut();
    }
    let value = table
        .words
        .as_mut_ptr()
        .wrapping_add(at + 1 + table.key_words);
    value.cast::<u8>().wrapping_sub(table.to_value)
}

unsafe extern "C" fn update(table: &mut Table, key: *const u64, value: *const u64) -> i64 {
    let (keys, values) = (table.key_words, table.value_words);
    // SAFETY: the verifier has checked that a whole key and a whole value are there.
    let (key, value) = unsafe { (words(key, keys), words(value, values)) };
    if table.insert(&key[..keys], &value[..values]) {
        0
    } else {
        -E2BIG
    }
}

unsafe extern "C" fn output(ring: &mut Ring, from: *const u8, size: usize) -> i64 {
    if ring.head + size > RING_BYTES {
        ring.head = 0;
    }
    // SAFETY: the verifier has checked that `size` bytes are there.
    let record = unsafe { slice::from_raw_parts(from, size) };
    ring.bytes[ring.head..][..size].copy_from_slice(record);
    ring.head += size;
    0
}

unsafe extern "C" fn name(to: *mut u8, size: u32) -> i64 {
    // SAFETY: the verifier has checked that `size` bytes are there.
    unsafe { to.write_bytes(b'x', size as usize) };
    0
}

extern "C" fn adjust_head(packet: &mut Packet, delta: i32) -> i64 {
    let data = packet.data.wrapping_offset(delta as isize);
    if data < packet.hard_start || data > packet.data_end {
        return -EINVAL;
    }
    (packet.data, packet.data_meta) = (data, data);
    0
}

extern "C" fn thread() -> u64 {
    THREAD.get()
}

/// Reading a real clock would be a barrier of its own.
extern "C" fn now() -> u64 {
    NOW.replace(NOW.get() + 100)
}

pub const LOOKUP: &str = "__htab_map_lookup_elem";

/// The stand-in for one of the kernel's functions.
pub fn named(symbol: &str) -> Option<*const ()> {
    Some(match symbol {
        LOOKUP => lookup as *const (),
        "htab_map_update_elem" => update as *const (),
        "bpf_ringbuf_output" => output as *const (),
        "bpf_get_current_comm" => name as *const (),
        "bpf_xdp_adjust_head" => adjust_head as *const (),
        "bpf_get_current_pid_tgid" => thread as *const (),
        "bpf_ktime_get_ns" => now as *const (),
        _ => return None,
    })
}
