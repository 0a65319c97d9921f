//! A program's machine code, moved from the kernel into this process.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;

use anyhow::{Context, Result, bail, ensure};
use libbpf_sys as sys;
use limen_audit::Translation;
use limen_bpf::Insn;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::helpers::{self, MAX_WORDS, Packet, Ring, Table};

/// `r += imm`, in 64 bits
const ADD: u8 = 0x07;
/// `r = *(u32 *)(r + off)`
const LOAD_WORD: u8 = 0x61;
const X86_CALL: u8 = 0xe8;
const X86_NOP: u8 = 0x90;
/// `mov r9, imm32`, `movabs r9, imm64` and `add r9, gs:[address]`, less their operands
const MOV_R9: [u8; 3] = [0x49, 0xc7, 0xc1];
const MOVABS_R9: [u8; 2] = [0x49, 0xb9];
const ADD_CPU_OFFSET: [u8; 5] = [0x65, 0x4c, 0x03, 0x0c, 0x25];
/// `MAX_BPF_STACK`
const STACK_WORDS: usize = 512 / 8;

/// What stands in for a map.
enum Memory {
    /// The values start so many words in, after the kernel's header, and take so many each.
    Array(Vec<u64>, usize, usize),
    Hash(Table),
    Ring(Ring),
}

pub struct Image {
    start: *mut c_void,
    size: usize,
    /// By their names. The code has their addresses, and writes to them.
    maps: BTreeMap<String, Box<UnsafeCell<Memory>>>,
    /// The same goes for this.
    _stack: Vec<u64>,
}

fn instructions(translation: &Translation) -> Vec<Insn> {
    translation
        .code
        .iter()
        .map(|&bits| Insn::from_bits(bits))
        .collect()
}

/// The one number in `found`: what inlined lookups add to get past the kernel's own header.
fn header(mut found: impl Iterator<Item = i32>) -> Result<usize> {
    let first = found.next().context("no lookup in such a map is inlined")?;
    ensure!(
        found.all(|other| other == first),
        "its maps have headers of several sizes"
    );
    Ok(first.try_into()?)
}

impl Memory {
    fn new(map: &limen_audit::Map, translation: &Translation) -> Result<Self> {
        let code = instructions(translation);
        let [key, value] = [map.key_size, map.value_size].map(|size| size as usize / 8);
        let entries = map.max_entries as usize;
        ensure!(map.value_size % 8 == 0, "its values are not whole words");
        Ok(match map.map_type {
            sys::BPF_MAP_TYPE_ARRAY => {
                let is_lookup = |it: &&[Insn]| {
                    (it[0].code, it[0].dst()) == (ADD, 1)
                        && it[1] == Insn::new(LOAD_WORD, 0, 2, 0, 0)
                };
                let start = header(code.windows(2).filter(is_lookup).map(|it| it[0].imm))? / 8;
                Self::Array(vec![0; start + entries * value], start, value)
            }
            sys::BPF_MAP_TYPE_HASH => {
                let fits = map.key_size % 8 == 0 && key.max(value) <= MAX_WORDS;
                ensure!(fits, "its keys or values do not fit the stand-in");
                let is_lookup = |it: &&[Insn]| {
                    let called = translation.calls.get(&it[0].imm);
                    it[0].code == Insn::CALL && called.is_some_and(|name| name == helpers::LOOKUP)
                };
                let to_value = header(code.windows(3).filter(is_lookup).map(|it| it[2].imm))?;
                Self::Hash(Table::new(key, value, entries, to_value))
            }
            sys::BPF_MAP_TYPE_RINGBUF => Self::Ring(Ring::default()),
            _ => bail!("its type has no stand-in"),
        })
    }

    fn address(&mut self) -> u64 {
        match self {
            Self::Array(words, ..) => limen_bpf::address(words.as_mut_ptr()),
            Self::Hash(table) => limen_bpf::address(ptr::from_mut(table)),
            Self::Ring(ring) => limen_bpf::address(ptr::from_mut(ring)),
        }
    }
}

/// A tracer with a large frame keeps that in per-CPU memory, below R9. Puts it below `top`.
fn relocate_private_stack(bytes: &mut [u8], top: u64) -> Result<()> {
    let Some(add) = bytes.windows(5).position(|it| it == ADD_CPU_OFFSET) else {
        return Ok(());
    };
    let before = |size, opcode: &[u8]| {
        let start = add.checked_sub(size);
        start.filter(|&start| bytes[start..].starts_with(opcode))
    };
    let start = before(7, &MOV_R9).or(before(10, &MOVABS_R9));
    let both = start.and_then(|start| bytes.get_mut(start..add + 9));
    let both = both.context("its private stack is set up in an unknown way")?;
    both.fill(X86_NOP);
    both[..2].copy_from_slice(&MOVABS_R9);
    both[2..10].copy_from_slice(&top.to_le_bytes());
    Ok(())
}

/// Gives each `movabs` of a kernel address the address of its map. They come in the same order
/// as in the translated code.
fn relocate_maps(bytes: &mut [u8], code: &[Insn], addresses: &BTreeMap<u32, u64>) -> Result<()> {
    let is_kernels = |it: &[u8]| it[0] & !1 == 0x48 && it[1] & !7 == 0xb8 && it[8..] == [0xff; 2];
    let places = bytes
        .windows(10)
        .enumerate()
        .filter(|(_, it)| is_kernels(it));
    let places: Vec<_> = places.map(|(at, _)| at + 2).collect();
    let is_map = |insn: &&Insn| insn.code == Insn::LOAD_WIDE && insn.src() == 1;
    let loads: Vec<_> = code.iter().filter(is_map).collect();
    ensure!(
        places.len() == loads.len(),
        "it has addresses that are not those of maps"
    );
    for (at, load) in places.into_iter().zip(loads) {
        let address = addresses
            .get(&load.imm.try_into()?)
            .context("a map is not described")?;
        bytes[at..at + 8].copy_from_slice(&address.to_le_bytes());
    }
    Ok(())
}

/// Calls `function` with the stack aligned to 16 bytes, which the kernel does without.
fn thunk(function: *const ()) -> Vec<u8> {
    // push rbp; mov rbp, rsp; and rsp, -16; movabs rax, function
    let before = [0x55, 0x48, 0x89, 0xe5, 0x48, 0x83, 0xe4, 0xf0, 0x48, 0xb8];
    // call rax; leave; ret
    let after = [0xff, 0xd0, 0xc9, 0xc3];
    [
        &before[..],
        &limen_bpf::address(function).to_le_bytes(),
        &after,
    ]
    .concat()
}

/// Sends each call of a helper to a thunk, which is added after the code that was at `address`.
fn relocate_calls(bytes: &mut Vec<u8>, address: u64, translation: &Translation) -> Result<()> {
    let base = address.wrapping_sub(translation.call_base) as i64;
    let mut left = instructions(translation)
        .iter()
        .filter(|it| it.code == Insn::CALL)
        .count();
    for end in 5..=bytes.len() {
        let [X86_CALL, distance @ ..] = <[u8; 5]>::try_from(&bytes[end - 5..end])? else {
            continue;
        };
        let target = i32::try_from(base + end as i64 + i64::from(i32::from_le_bytes(distance)));
        let Some(symbol) = target
            .ok()
            .and_then(|target| translation.calls.get(&target))
        else {
            continue;
        };
        let function =
            helpers::named(symbol).with_context(|| format!("{symbol} has no stand-in"))?;
        bytes.resize(bytes.len().next_multiple_of(32), 0xcc);
        let distance = i32::try_from(bytes.len() - end)?;
        bytes[end - 4..end].copy_from_slice(&distance.to_le_bytes());
        bytes.extend(thunk(function));
        left = left.wrapping_sub(1);
    }
    ensure!(
        left == 0,
        "its calls do not match those of the translated code"
    );
    Ok(())
}

fn words(bytes: &[u8], count: usize) -> Vec<u64> {
    let byte = |at| bytes.get(at).copied().unwrap_or(0);
    let word = |index| u64::from_le_bytes(std::array::from_fn(|at| byte(8 * index + at)));
    (0..count).map(word).collect()
}

impl Image {
    /// # Safety
    ///
    /// The verifier has accepted the program, and it uses no more of its context than a
    /// [`Packet`] has.
    pub unsafe fn new(translation: &Translation) -> Result<Self> {
        let [function] = &translation.functions[..] else {
            bail!("it is not one function");
        };
        let (mut maps, mut addresses) = (BTreeMap::new(), BTreeMap::new());
        for map in &translation.maps {
            let memory =
                Memory::new(map, translation).with_context(|| format!("map {}", map.name))?;
            let memory = maps
                .entry(map.name.clone())
                .or_insert(Box::new(UnsafeCell::new(memory)));
            addresses.insert(map.id, memory.get_mut().address());
        }
        let (mut bytes, mut stack) = (function.code.clone(), vec![0; STACK_WORDS]);
        relocate_private_stack(&mut bytes, limen_bpf::address(stack.as_mut_ptr_range().end))?;
        relocate_maps(&mut bytes, &instructions(translation), &addresses)?;
        relocate_calls(&mut bytes, function.address, translation)?;

        let (size, writable) = (bytes.len(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, and has `size` bytes.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), size, writable, MapFlags::PRIVATE)?;
            let image = Self {
                start,
                size,
                maps,
                _stack: stack,
            };
            ptr::copy_nonoverlapping(bytes.as_ptr(), start.cast(), size);
            mm::mprotect(start, size, MprotectFlags::READ | MprotectFlags::EXEC)?;
            Ok(image)
        }
    }

    /// Sets an entry of a map. The key and the value are padded with zeros.
    pub fn set(&mut self, map: &str, key: &[u8], value: &[u8]) -> Result<()> {
        match self.maps.get_mut(map).map(|memory| memory.get_mut()) {
            Some(Memory::Array(all, start, size)) => {
                let at = *start + *size * usize::try_from(words(key, 1)[0])?;
                let entry = all
                    .get_mut(at..at + *size)
                    .context("the index is too large")?;
                entry.copy_from_slice(&words(value, *size));
            }
            Some(Memory::Hash(table)) => {
                let (key, value) = (words(key, table.key_words), words(value, table.value_words));
                ensure!(table.insert(&key, &value), "map {map} is full");
            }
            _ => bail!("it has no map {map} with entries"),
        }
        Ok(())
    }

    pub fn run(&self, context: &mut Packet) -> u32 {
        type Entry = unsafe extern "C" fn(&mut Packet) -> u32;
        // SAFETY: the JIT follows the C calling convention. By the contract of `new`, the code
        // reaches only its stack, the context and the maps, which `self` keeps in cells.
        unsafe { std::mem::transmute::<*mut c_void, Entry>(self.start)(context) }
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        // SAFETY: `new` made this mapping, and no call into it is running.
        let _ = unsafe { mm::munmap(self.start, self.size) };
    }
}
