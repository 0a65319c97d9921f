//! Finds BPF objects in files, whether they are the file or are embedded in it.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use object::elf::{FileHeader64, SectionHeader64};
use object::read::elf::{ElfFile64, FileHeader, SectionHeader};
use object::{LittleEndian as Le, Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};

const MAX_FILE: u64 = 1 << 30;
const MAX_OBJECTS: usize = 4096;

const MAGIC: &[u8] = b"\x7fELF";
/// 64 bits, little-endian, version 1.
const IDENTITY: &[u8] = b"\x7fELF\x02\x01\x01";
/// What follows `e_ident`: `ET_REL`, `EM_BPF`, version 1.
const RELOCATABLE_BPF: &[u8] = &[1, 0, 247, 0, 1, 0, 0, 0];
/// The same with `EM_NONE`, which LLVM wrote before BPF had a number.
const RELOCATABLE_NONE: &[u8] = &[1, 0, 0, 0, 1, 0, 0, 0];

/// Reads a file or a pipe. What is not ELF is refused from its first bytes.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path).context("cannot open it")?, Vec::new());
    let too_large = || format!("it is larger than {} GiB", MAX_FILE >> 30);
    ensure!(file.metadata()?.len() <= MAX_FILE, too_large());
    let mut more = |limit, bytes: &mut Vec<u8>| {
        let result = (&mut file).take(limit).read_to_end(bytes);
        result.context("cannot read it")
    };
    if more(MAGIC.len() as u64, &mut bytes)? == MAGIC.len() && bytes == MAGIC {
        more(MAX_FILE, &mut bytes)?;
    }
    ensure!(bytes.len() as u64 <= MAX_FILE, too_large());
    Ok(bytes)
}

fn is_bpf(bytes: &[u8]) -> bool {
    bytes.starts_with(IDENTITY) && bytes.get(16..24) == Some(RELOCATABLE_BPF)
}

/// How far the ELF file at the start of `bytes` reaches.
fn extent(bytes: &[u8]) -> Result<usize> {
    let truncated = |needed: u64| {
        let size = bytes.len();
        anyhow!("it is truncated: it has {size} bytes, and its headers call for {needed}")
    };
    let within = |end: u64| usize::try_from(end).ok().filter(|&end| end <= bytes.len());
    let (header, _) = object::from_bytes::<FileHeader64<Le>>(bytes).map_err(|()| truncated(64))?;
    let table = u64::from(header.e_shnum(Le)) * size_of::<SectionHeader64<Le>>() as u64;
    let end = header.e_shoff(Le).saturating_add(table).max(64);
    within(end).ok_or_else(|| truncated(end))?;
    let sections = header.section_headers(Le, bytes).context("it is damaged")?;
    let ranges = sections.iter().filter_map(|section| section.file_range(Le));
    let end = ranges.fold(end, |end, (at, size)| end.max(at.saturating_add(size)));
    within(end).ok_or_else(|| truncated(end))
}

fn parse(bytes: &[u8]) -> Result<ElfFile64<'_, Le>> {
    extent(bytes)?;
    ElfFile64::parse(bytes).context("it is damaged")
}

/// Its source file's name, or else that of its first global function.
fn name_of(bytes: &[u8]) -> Option<String> {
    let file = parse(bytes).ok()?;
    let symbol = (file.symbols().find(|s| s.kind() == SymbolKind::File))
        .or_else(|| (file.symbols()).find(|s| s.kind() == SymbolKind::Text && s.is_global()))?;
    let name = symbol.name().ok()?.rsplit('/').next()?;
    let name = name.trim_end_matches(".c").trim_end_matches(".bpf");
    (!name.is_empty()).then(|| name.into())
}

/// The BPF objects in a file: the file itself, without a name, or those that an executable or a
/// library embeds, each with a name of its own. They are found by their headers, so symbols are
/// not needed.
pub fn embedded(bytes: &[u8]) -> Result<Vec<(Option<String>, &[u8])>> {
    ensure!(!bytes.is_empty(), "it is empty");
    ensure!(
        bytes.starts_with(MAGIC),
        "it is not an ELF file: give a BPF object, or an executable that embeds one"
    );
    if bytes.get(18..20) == Some(&[0, 247]) {
        bail!("it is big-endian BPF: compile it with -target bpfel");
    }
    if bytes.starts_with(IDENTITY) {
        extent(bytes)?;
    }
    if is_bpf(bytes) || (bytes.starts_with(IDENTITY) && bytes.get(16..24) == Some(RELOCATABLE_NONE))
    {
        return Ok(vec![(None, bytes)]);
    }

    let (mut found, mut names, mut rest) = (Vec::new(), HashMap::new(), bytes);
    while let Some(start) = (0..rest.len()).find(|&at| rest[at] == 0x7f && is_bpf(&rest[at..])) {
        rest = &rest[start..];
        ensure!(
            found.len() < MAX_OBJECTS,
            "it embeds more than {MAX_OBJECTS} objects"
        );
        // A damaged one is passed on, so that it gets an error of its own.
        let size = extent(rest).ok();
        let object = &rest[..size.unwrap_or(rest.len())];
        let stem = name_of(object).unwrap_or_else(|| "object".into());
        let name = match names
            .entry(stem.clone())
            .and_modify(|n| *n += 1)
            .or_insert(1)
        {
            1 => stem,
            count => format!("{stem}#{count}"),
        };
        found.push((Some(name), object));
        rest = &rest[size.unwrap_or(1)..];
    }
    ensure!(!found.is_empty(), "it is not BPF, and embeds no BPF object");
    Ok(found)
}

/// FNV-1a of the object's code. Fails for an object that is truncated or damaged.
pub fn digest(bytes: &[u8]) -> Result<String> {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for section in parse(bytes)?.sections() {
        if section.kind() == SectionKind::Text {
            for &byte in section.data().context("it is damaged")? {
                hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            }
        }
    }
    Ok(format!("{hash:016x}"))
}

/// Whether it has indirect jumps, whose tables become maps.
pub fn has_jump_tables(bytes: &[u8]) -> Result<bool> {
    Ok(parse(bytes)?.section_by_name(".jumptables").is_some())
}
