//! What the kernel's verifier allows, and uBPF lacks or would get wrong.
//!
//! uBPF refuses unknown opcodes by itself. This is about known ones to which Linux has given
//! more meanings, and it names the causes that a compiler's output is likely to meet.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Insn, Refusal, calls};

/// uBPF's stack has room for this many frames of 512 bytes.
const MAX_FRAMES: usize = 8;
const MAX_INSNS: usize = 65535;

const ATOMIC_32: u8 = 0xc3;
const ATOMIC_64: u8 = 0xdb;
const MOV_32: u8 = 0xbc;
const MOV_64: u8 = 0xbf;
const MAY_GOTO: u8 = 0xe5;

fn lacks(insn: Insn) -> Option<String> {
    let what = match (insn.code, insn.src()) {
        (Insn::CALL, 0) if !u32::try_from(insn.imm).is_ok_and(calls::exists) => {
            return Some(format!("helper {}", insn.imm));
        }
        (Insn::CALL, 2..) => "kernel functions",
        (Insn::LOAD_WIDE, 1..) => "references to maps, functions or kernel variables",
        (MAY_GOTO, _) => "may_goto",
        (MOV_32 | MOV_64, _) if !matches!(insn.off, 0 | 8 | 16 | 32) => "address space casts",
        (ATOMIC_32 | ATOMIC_64, _) => match insn.imm {
            0x00 | 0x40 | 0x50 | 0xa0 | 0xe1 | 0xf1 => return None,
            // uBPF loads the old value into r0 and then uses r0 as the address again.
            0x01 | 0x41 | 0x51 | 0xa1 if insn.dst() == 0 => {
                "fetching atomics whose address is in r0"
            }
            0x01 | 0x41 | 0x51 | 0xa1 => return None,
            _ => "load-acquire, store-release and other new atomics",
        },
        _ => return None,
    };
    Some(what.into())
}

/// Whether some chain of calls is longer than the stack. Recursion is.
fn calls_too_deep(insns: &[Insn]) -> bool {
    let target = |(at, insn): (usize, &Insn)| {
        let to = (at + 1).checked_add_signed(insn.imm as isize)?;
        insn.is_local_call().then_some((at, to))
    };
    let calls: BTreeMap<usize, usize> = insns.iter().enumerate().filter_map(target).collect();
    let starts: BTreeSet<usize> = calls.values().copied().collect();
    let callees = |&start: &usize| {
        let end = starts.range(start + 1..).next().unwrap_or(&usize::MAX);
        calls.range(start..*end).map(|(_, &to)| to)
    };
    let mut level = BTreeSet::from([0]);
    for _ in 0..MAX_FRAMES {
        level = level.iter().flat_map(callees).collect();
    }
    !level.is_empty()
}

pub fn check(insns: &[Insn]) -> Result<(), Refusal> {
    if !(1..=MAX_INSNS).contains(&insns.len()) {
        return Err(Refusal::lacks(format!(
            "the VM takes 1 to {MAX_INSNS} instructions, not {}",
            insns.len()
        )));
    }
    for (at, &insn) in insns.iter().enumerate() {
        if let Some(what) = lacks(insn) {
            return Err(Refusal::lacks(format!(
                "instruction {at}: the VM lacks {what}"
            )));
        }
    }
    if calls_too_deep(insns) {
        return Err(Refusal::lacks(format!(
            "the VM lacks the stack for calls more than {MAX_FRAMES} frames deep"
        )));
    }
    Ok(())
}
