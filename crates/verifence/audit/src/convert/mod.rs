//! Rewrites an object that was made for another loader into one that libbpf takes.
//!
//! The kernel's old samples, iproute2, cilium/ebpf and Cilium each accept things that libbpf does
//! not. The instructions stay as they are, but for references that cannot be resolved.

mod btf;
mod elf;
mod maps;
mod programs;

use anyhow::{Context, Result};

use btf::Types;
use elf::Elf;
pub use programs::{TEXT_PROGRAMS, UNDEFINED_CALL};

/// An object as libbpf wants it.
#[derive(Default)]
pub struct Converted {
    pub bytes: Vec<u8>,
    /// What was chosen or changed, in words.
    pub assumed: Vec<String>,
    /// The symbols that nothing defines. A use of one calls [`UNDEFINED_CALL`] plus its index.
    pub undefined: Vec<String>,
}

pub fn convert(bytes: &[u8]) -> Result<Converted> {
    let mut elf = Elf::parse(bytes).context("it is damaged")?;
    // libbpf ignores types that it cannot read, unless it needs them. Then it says so.
    let parsed = elf
        .find(".BTF")
        .map(|at| Types::parse(&elf.sections[at].data));
    let mut types = parsed.flatten().unwrap_or_default();
    let mut assumed = Vec::new();

    if elf.drop_addends().context("it cannot be converted")? {
        assumed.push(".rela sections are plain relocations".into());
    }
    programs::define_functions(&mut elf, &mut assumed);
    programs::expose_text(&mut elf, &mut types, &mut assumed).context("its BTF is damaged")?;
    let undefined = programs::poison_undefined(&mut elf, &types);
    maps::convert(&mut elf, &mut types, &mut assumed)?;

    if types.changed {
        let at = elf.find(".BTF").unwrap_or_else(|| elf.add_data(".BTF"));
        elf.sections[at].data = types.to_bytes()?;
    }
    Ok(Converted {
        bytes: elf.into_bytes()?,
        assumed,
        undefined,
    })
}

/// The little-endian words of some bytes.
fn words(bytes: &[u8]) -> Vec<u32> {
    let word = |b: &[u8]| u32::from_le_bytes([b[0], b[1], b[2], b[3]]);
    bytes.chunks_exact(4).map(word).collect()
}

/// The string at an offset in a table of C strings.
fn string(table: &[u8], offset: u32) -> Option<String> {
    let text = std::ffi::CStr::from_bytes_until_nul(table.get(offset as usize..)?).ok()?;
    Some(text.to_string_lossy().into())
}

/// Adds to a table of C strings, and gives the offset.
#[expect(clippy::cast_possible_truncation, reason = "a file has at most 1 GiB")]
fn add_string(table: &mut Vec<u8>, text: &str) -> u32 {
    if text.is_empty() {
        return 0;
    }
    let offset = table.len() as u32;
    table.extend(text.bytes().chain([0]));
    offset
}
