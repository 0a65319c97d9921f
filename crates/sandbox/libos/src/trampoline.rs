//! The code that a rewritten call site jumps to.
//!
//! This uses nothing else of the crate, so that `limen-fuzz` can compile it too.

use alloc::vec::Vec;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

pub const JUMP: u8 = 0xe9;
pub const JUMP_LEN: usize = 5;
/// One-byte opcodes that are invalid in 64-bit mode.
pub const INVALID: [u8; 13] = [
    0x06, 0x07, 0x0e, 0x16, 0x17, 0x1e, 0x1f, 0x27, 0x2f, 0x37, 0x3f, 0x60, 0x61,
];
/// The size and alignment of a trampoline.
pub const SLOT: usize = 64;
/// A trampoline's start: `lea rcx, [AFTER]`, a jump through its last word, and
/// in the two bytes before `AFTER` a jump back, for a call that is restarted.
const PROLOGUE: [u8; AFTER] = [
    0x48, 0x8d, 0x0d, 8, 0, 0, 0, 0xff, 0x25, 43, 0, 0, 0, 0xeb, 0xf1,
];
pub const AFTER: usize = 15;

/// For each moved instruction, and then for the jump back: its address in the
/// program and in the trampoline.
pub type Places = Vec<(usize, usize)>;

pub fn distance(from: usize, to: usize) -> Option<[u8; 4]> {
    Some(
        i32::try_from(to.wrapping_sub(from) as isize)
            .ok()?
            .to_le_bytes(),
    )
}

/// An instruction after a site, which can be moved.
pub struct Movable {
    instruction: Instruction,
    pub bytes: Vec<u8>,
    /// Where its displacement from rip is, if it has one.
    displacement: Option<usize>,
}

impl Movable {
    pub fn address(&self) -> usize {
        self.instruction.ip() as usize
    }

    /// Appends its equal to the code of the trampoline at `base`.
    fn emit(&self, base: usize, code: &mut Vec<u8>) -> Option<()> {
        let (it, start) = (&self.instruction, code.len());
        let (field, target) = if it.is_jcc_short_or_near() {
            let opcode = self.bytes[it.len() - if it.is_jcc_short() { 2 } else { 5 }];
            code.extend([0x0f, 0x80 | opcode & 0xf, 0, 0, 0, 0]);
            (start + 2, it.near_branch_target())
        } else if it.is_jmp_short_or_near() {
            code.extend([JUMP, 0, 0, 0, 0]);
            (start + 1, it.near_branch_target())
        } else {
            code.extend(&self.bytes);
            match self.displacement {
                Some(offset) => (start + offset, it.ip_rel_memory_address()),
                None => return Some(()),
            }
        };
        let distance = distance(base + code.len(), target as usize)?;
        code[field..field + 4].copy_from_slice(&distance);
        Some(())
    }
}

/// The instructions that start in the three bytes after `site`, as far as they can move.
pub fn movable(site: usize, following: &[u8]) -> Vec<Movable> {
    let mut decoder = Decoder::with_ip(64, following, site as u64 + 2, DecoderOptions::NONE);
    let (mut found, mut falls_through) = (Vec::new(), true);
    while decoder.position() < JUMP_LEN - 2 {
        let (start, it) = (decoder.position(), decoder.decode());
        let goes_on = it.flow_control() == FlowControl::Next || it.is_jcc_short_or_near();
        let leaves = it.mnemonic() == Mnemonic::Ret || it.is_jmp_short_or_near();
        let is_padding = matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
        // A branch with an operand-size prefix has another length and target on AMD's processors.
        let on_amd =
            Decoder::with_ip(64, &following[start..], it.ip(), DecoderOptions::AMD).decode();
        // Code after a return is reached by jumps alone, and each would fault. A call
        // stays too: unwinders would not know its return address.
        if it.is_invalid()
            || it != on_amd
            || !if falls_through {
                goes_on || leaves
            } else {
                is_padding
            }
        {
            break;
        }
        falls_through &= goes_on;
        let offsets = decoder.get_constant_offsets(&it);
        found.push(Movable {
            instruction: it,
            bytes: following[start..decoder.position()].to_vec(),
            displacement: it
                .is_ip_rel_memory_operand()
                .then(|| offsets.displacement_offset()),
        });
    }
    found
}

/// The trampoline at `base` for a site whose call goes to `entry`, and the places of its instructions.
pub fn assemble(
    site: usize,
    moved: &[Movable],
    base: usize,
    entry: usize,
) -> Option<(Vec<u8>, Places)> {
    let (mut code, mut places) = (PROLOGUE.to_vec(), Vec::new());
    for instruction in moved {
        places.push((instruction.address(), base + code.len()));
        instruction.emit(base, &mut code)?;
    }
    let next = moved
        .last()
        .map_or(site + 2, |it| it.address() + it.bytes.len());
    places.push((next, base + code.len()));
    code.push(JUMP);
    code.extend(distance(base + code.len() + 4, next)?);
    (code.len() <= SLOT - 8).then_some(())?;
    code.resize(SLOT - 8, INVALID[0]);
    code.extend(entry.to_le_bytes());
    Some((code, places))
}
