//! Reads a loaded program's translated code. Barriers are as `<linux/bpf_verifence.h>` has them.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Result, ensure};
use libbpf_rs::Btf;
use libbpf_rs::libbpf_sys::{bpf_line_info, bpf_prog_get_info_by_fd, bpf_prog_info};
use limen_bpf::Insn;

use crate::{Barrier, Kind, Load, Source, Verdict, btf};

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
        "no mask guards the access to a map just before",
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

/// Fills in `code` and `lines` as far as they reach. The result has their full sizes.
fn info(fd: BorrowedFd, code: &mut [u64], lines: &mut [bpf_line_info]) -> Result<bpf_prog_info> {
    let mut info = bpf_prog_info {
        xlated_prog_insns: code.as_mut_ptr() as u64,
        xlated_prog_len: size_of_val(code).try_into()?,
        line_info: lines.as_mut_ptr() as u64,
        nr_line_info: lines.len().try_into()?,
        line_info_rec_size: size_of::<bpf_line_info>().try_into()?,
        ..Default::default()
    };
    let mut size = size_of_val(&info).try_into()?;
    // SAFETY: the kernel writes to `info`, `code` and `lines`, within the sizes given.
    let result = unsafe { bpf_prog_get_info_by_fd(fd.as_raw_fd(), &mut info, &mut size) };
    ensure!(
        result == 0,
        "cannot read the translated code: {}",
        io::Error::from_raw_os_error(-result)
    );
    Ok(info)
}

fn source(btf: &Btf, lines: &[bpf_line_info], position: u32) -> Option<Source> {
    let line = lines[..lines.partition_point(|line| line.insn_off <= position)].last()?;
    let text = |offset| btf::string(btf, offset).trim().into();
    Some(Source {
        file: text(line.file_name_off),
        line: line.line_col >> 10,
        text: text(line.line_off),
    })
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
    let sizes = info(program, &mut [], &mut [])?;
    let mut code = vec![0; sizes.xlated_prog_len as usize / 8];
    let mut lines = vec![bpf_line_info::default(); sizes.nr_line_info as usize];
    ensure!(
        info(program, &mut code, &mut lines)?.xlated_prog_insns != 0 && !code.is_empty(),
        "the kernel hides the translated code: see net.core.bpf_jit_harden and kernel.kptr_restrict"
    );
    // Code that the compiler made up has line 0. It counts as part of the line before.
    lines.retain(|line| line.line_col >> 10 != 0);
    let barriers = (0..).zip(&code).filter_map(|(position, &instruction)| {
        let mut barrier = barrier(position, Insn::from_bits(instruction))?;
        barrier.source = btf.and_then(|btf| source(btf, &lines, position));
        Some(barrier)
    });
    Ok(Load {
        verdict: Verdict::Ok,
        reason: None,
        processed: sizes.verified_insns.into(),
        instructions: code.len() as u64,
        barriers: barriers.collect(),
        code: if keep_code { code } else { Vec::new() },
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
