//! Reads a loaded program's translated code. Barriers are as `<linux/bpf_verifence.h>` has them.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use libbpf_rs::Btf;
use limen_bpf::Insn;

use crate::{Barrier, Kind, Load, Translation, Verdict};

const NOSPEC_CODE: u8 = 0xc2;

/// `enum bpf_nospec_reason`: each value, its name, and what it tells a programmer.
const REASONS: [(u16, &str, &str); 11] = [
    (0x101, "path", "unsafe after a mispredicted branch"),
    (
        0x102,
        "packet",
        "the check of the packet's length may be mispredicted",
    ),
    (0x103, "null", "a pointer may be mispredicted to be NULL"),
    (
        0x104,
        "masked",
        "a mask lets through an offset that no real path has",
    ),
    (0x105, "pointer-alu", "no mask fits this pointer arithmetic"),
    (
        0x106,
        "argument",
        "the call is safe only for some values of an argument",
    ),
    (
        0x107,
        "array",
        "no mask guards the access to a map or a dynptr just before",
    ),
    (
        0x108,
        "limit",
        "the verifier had no budget left for this speculative path",
    ),
    (
        0x201,
        "store",
        "a later load could bypass this store to the stack",
    ),
    (
        0x202,
        "load",
        "this could bypass an earlier store to the stack",
    ),
    (
        0x203,
        "loop",
        "stores to the stack are settled before a loop",
    ),
];

impl Barrier {
    /// Its reason, in words.
    pub fn explanation(&self) -> &str {
        let known = REASONS.iter().find(|(_, name, _)| *name == self.reason);
        known.map_or("the kernel gives no known reason", |(.., words)| words)
    }
}

fn barrier(position: u32, insn: Insn) -> Option<Barrier> {
    if insn.code != NOSPEC_CODE {
        return None;
    }
    let reason = u16::from_le_bytes(insn.off.to_le_bytes());
    let known = REASONS.iter().find(|(value, ..)| *value == reason);
    Some(Barrier {
        position,
        instruction: (reason != 0).then_some(insn.imm.unsigned_abs()),
        kind: match reason >> 8 {
            1 => Kind::Branch,
            2 => Kind::StoreBypass,
            _ => Kind::Unknown,
        },
        reason: known.map_or_else(|| format!("{reason:#x}"), |(_, name, _)| (*name).into()),
        source: None,
    })
}

/// Describes a program that the kernel took. `btf` is its object's.
pub fn inspect(program: BorrowedFd, btf: Option<&Btf>, keep_code: bool) -> Result<Load> {
    let (translation, processed) = Translation::read(program, btf, keep_code)?;
    let barriers = (0..)
        .zip(&translation.code)
        .filter_map(|(position, &bits)| {
            let mut barrier = barrier(position, Insn::from_bits(bits))?;
            let line = translation.lines.range(..=position).next_back();
            barrier.source = line.map(|(_, source)| source.clone());
            Some(barrier)
        });
    Ok(Load {
        verdict: Verdict::Ok,
        processed: processed.into(),
        instructions: translation.code.len() as u64,
        barriers: barriers.collect(),
        translation: keep_code.then_some(translation),
        ..Load::default()
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_reasons_are_the_kernels() {
        let header = include_str!("../../../../kernel/overlay/include/uapi/linux/bpf_verifence.h");
        let body = header.split("enum bpf_nospec_reason {").nth(1).unwrap();
        let entries = body.split("};").next().unwrap().lines().filter_map(|line| {
            let (name, value) = line
                .trim()
                .strip_prefix("BPF_NOSPEC_")?
                .split_once("= 0x")?;
            let value = u16::from_str_radix(value.split(',').next()?, 16).ok()?;
            Some((value, name.trim().to_lowercase().replace('_', "-")))
        });
        let ours = super::REASONS.map(|(value, name, _)| (value, name.to_owned()));
        assert_eq!(entries.collect::<Vec<_>>(), ours);
    }
}
