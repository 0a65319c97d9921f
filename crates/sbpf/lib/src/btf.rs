//! Finds the numbers of SBPF's commands in the running kernel, which may have renumbered them.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{Error, Kind, Result};

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

/// Values of `enum bpf_cmd`.
#[derive(Debug, Clone, Copy)]
pub struct Commands {
    pub bless: u32,
    pub claim: u32,
}

pub fn commands() -> Result<Commands> {
    // A lock could be held at a fork. Threads that race store the same values, and neither is 0.
    static FOUND: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];
    let [bless, claim] = FOUND.each_ref().map(|number| number.load(Relaxed));
    if bless != 0 && claim != 0 {
        return Ok(Commands { bless, claim });
    }
    let btf = std::fs::read(VMLINUX).map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => no_blessing(),
        _ => Error::os(format!("cannot read {VMLINUX}"), &error),
    })?;
    let found = find(&btf).ok_or_else(no_blessing)?;
    FOUND[0].store(found.bless, Relaxed);
    FOUND[1].store(found.claim, Relaxed);
    Ok(found)
}

/// Whether the administrator has switched the kernel's part off.
pub fn is_switched_off() -> bool {
    std::fs::read("/proc/sys/kernel/sbpf_disabled").is_ok_and(|value| value.starts_with(b"1"))
}

pub fn no_blessing() -> Error {
    let why = if is_switched_off() {
        "blessing and slots are switched off by the sysctl kernel.sbpf_disabled"
    } else {
        "this kernel cannot bless: it takes the Limen kernel, with CONFIG_SBPF and BTF"
    };
    Error::new(Kind::NoBlessing, why)
}

fn find(btf: &[u8]) -> Option<Commands> {
    let word = |at: usize| Some(u32::from_le_bytes(btf.get(at..at + 4)?.try_into().ok()?));
    let size = |at| word(at).map(|word| word as usize);
    let (types, strings) = (size(4)? + size(8)?, size(4)? + size(16)?);
    let is_named = |at, name: &[u8]| {
        let text = size(at).and_then(|offset| btf.get(strings + offset..));
        text.is_some_and(|text| text.starts_with(name))
    };

    let mut at = types;
    while at < types + size(12)? {
        let info = size(at + 4)?;
        let (kind, count) = ((info >> 24) & 0x1f, info & 0xffff);
        if kind == 6 && is_named(at, b"bpf_cmd\0") {
            let members = (0..count).map(|index| at + 12 + 8 * index);
            let value = |name| word(members.clone().find(|&at| is_named(at, name))? + 4);
            return Some(Commands {
                bless: value(b"BPF_SBPF_BLESS\0")?,
                claim: value(b"BPF_SBPF_CLAIM\0")?,
            });
        }
        // What follows a type depends on its kind; see Documentation/bpf/btf.rst.
        at += 12
            + match kind {
                1 | 14 | 17 => 4,
                3 => 12,
                4 | 5 | 15 | 19 => 12 * count,
                6 | 13 => 8 * count,
                2 | 7..=12 | 16 | 18 => 0,
                _ => return None,
            };
    }
    None
}
