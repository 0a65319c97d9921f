//! Checks that each barrier reaches the x86-64 JIT's output.

use std::collections::HashSet;

use crate::insn::{BARRIER, Insn};
use crate::signatures::Helper;

const LFENCE: [u8; 3] = [0x0f, 0xae, 0xe8];
const CALL: u8 = 0xe8;
const SUB_RSP: [u8; 3] = [0x48, 0x81, 0xec];
const LONGEST_PROLOGUE: usize = 48;

#[derive(PartialEq)]
enum Landmark {
    Barrier,
    /// By its distance from `__bpf_call_base`.
    Call(i32),
}

/// Compares the barriers and the calls of the kernel's functions in `code` with the `lfence` and
/// `call` instructions in machine code: they must be the same, in the same order.
///
/// `functions` has the address and the bytes of each, and `call_base` is `__bpf_call_base`.
///
/// # Errors
///
/// The position in `code` of the first that the machine code lacks.
pub fn check_jit(code: &[Insn], functions: &[(u64, &[u8])], call_base: u64) -> Result<(), usize> {
    let landmark = |(at, insn): (usize, &Insn)| match insn.code {
        BARRIER => Some((at, Landmark::Barrier)),
        0x85 if insn.registers >> 4 != 1 && insn.imm != Helper::TAIL_CALL => {
            Some((at, Landmark::Call(insn.imm)))
        }
        _ => None,
    };
    let wanted: Vec<_> = code.iter().enumerate().filter_map(landmark).collect();
    let called: HashSet<_> = (wanted.iter().filter(|(_, it)| *it != Landmark::Barrier))
        .map(|&(at, _)| code[at].imm)
        .collect();

    let mut found = Vec::new();
    for &(address, bytes) in functions {
        let mut at = 0;
        while let Some(rest) = bytes.get(at..).filter(|rest| !rest.is_empty()) {
            let target = rest
                .first_chunk::<5>()
                .filter(|call| call[0] == CALL)
                .map(|call| {
                    let distance = i32::from_le_bytes([call[1], call[2], call[3], call[4]]);
                    (address + at as u64 + 5).wrapping_sub(call_base) as i64 + i64::from(distance)
                });
            let target = target.and_then(|target| i32::try_from(target).ok());
            if rest.starts_with(&LFENCE) {
                found.push(Landmark::Barrier);
                at += LFENCE.len();
            } else if let Some(target) = target.filter(|target| called.contains(target)) {
                found.push(Landmark::Call(target));
                at += 5;
            } else {
                at += 1;
            }
        }
    }
    let mut found = found.into_iter();
    match wanted
        .into_iter()
        .find(|(_, next)| found.next().as_ref() != Some(next))
    {
        Some((at, _)) => Err(at),
        None if found.next().is_some() => Err(code.len()),
        None => Ok(()),
    }
}

/// The size of a function's stack frame, from the `sub rsp` in the prologue of its machine code.
pub fn frame_size(function: &[u8]) -> u32 {
    let prologue = &function[..function.len().min(LONGEST_PROLOGUE)];
    let size = prologue
        .windows(7)
        .find_map(|it| it.strip_prefix(&SUB_RSP)?.try_into().ok());
    size.map_or(0, u32::from_le_bytes)
}
