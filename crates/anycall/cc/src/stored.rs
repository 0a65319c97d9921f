//! The record of a routine's BPF form that stays in each object, executable or library.
//!
//! A record is [`MAGIC`] and five parts: the name, the licence, the kfuncs' names with a space
//! between them, the instructions and the constants. Each part has its length in front, in 64
//! bits, and is padded with zeros to a multiple of 8 bytes. The linker joins the records.
//!
//! Its SHA-256 is what a program finds its routine by. So a record holds all that the kernel is
//! given, and nothing that depends on where it was built.

use std::fmt::Write;
use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use limen_bpf::Insn;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, ReadCache};
use sha2::{Digest, Sha256};

use crate::link::{self, GPL_COMPATIBLE, Image};
use crate::signature::is_identifier;

pub const SECTION: &str = ".limen.routines";

/// The last byte is the version of the format.
const MAGIC: &[u8; 8] = b"LIMENRT1";
const ALIGNMENT: usize = 8;
/// `MAX_KFUNCS` of `runtime/image.h`
const MAX_KFUNCS: usize = 16;
/// Far above the kernel's million instructions.
const MAX_SECTION: u64 = 256 << 20;

/// A routine's BPF form, checked as far as the loader relies on it. The kernel checks the rest.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stored {
    pub(crate) record: Vec<u8>,
    name: String,
    license: String,
    kfuncs: Vec<String>,
    pub(crate) insns: Range<usize>,
    pub(crate) constants: Range<usize>,
}

/// The part whose length is at `*at`, which moves on to the next.
fn next_part(bytes: &[u8], at: &mut usize) -> Option<Range<usize>> {
    let length = u64::from_le_bytes(*bytes.get(*at..)?.first_chunk()?);
    let start = *at + size_of::<u64>();
    let end = start.checked_add(length.try_into().ok()?)?;
    *at = end.checked_next_multiple_of(ALIGNMENT)?;
    (*at <= bytes.len()).then_some(start..end)
}

impl Stored {
    pub(crate) fn of(name: &str, image: &Image) -> Result<Self> {
        let insns = image.insns.iter();
        let insns: Vec<_> = insns
            .flat_map(|insn| insn.to_bits().to_le_bytes())
            .collect();
        let mut record = MAGIC.to_vec();
        for part in [
            name.as_bytes(),
            image.license.as_bytes(),
            image.kfuncs.join(" ").as_bytes(),
            &insns,
            &image.constants,
        ] {
            record.extend((part.len() as u64).to_le_bytes());
            record.extend(part);
            record.resize(record.len().next_multiple_of(ALIGNMENT), 0);
        }
        Self::first_in(&record)
    }

    /// Reads the record that `bytes` start with.
    fn first_in(bytes: &[u8]) -> Result<Self> {
        ensure!(
            bytes.starts_with(MAGIC),
            "a routine in it is damaged, or comes from a newer release of Limen"
        );
        let mut at = MAGIC.len();
        let mut part = || next_part(bytes, &mut at).context("a routine in it is cut short");
        let [name, license, kfuncs, insns, constants] =
            [part()?, part()?, part()?, part()?, part()?];
        let text = |part: Range<usize>| String::from_utf8_lossy(&bytes[part]).into_owned();
        let stored = Self {
            record: bytes[..at].into(),
            name: text(name),
            license: text(license),
            kfuncs: text(kfuncs).split(' ').map(Into::into).collect(),
            insns,
            constants,
        };
        ensure!(stored.is_sound(), "a routine in it is damaged");
        Ok(stored)
    }

    fn is_sound(&self) -> bool {
        let is_kfunc = |name: &String| is_identifier(name) && link::is_routine_kfunc(name);
        let is_self_contained = |insn: Insn| {
            let is_listed = usize::try_from(insn.imm).is_ok_and(|index| index < self.kfuncs.len());
            (is_listed || !link::is_kfunc_call(insn)) && !link::names_a_descriptor(insn)
        };
        is_identifier(&self.name)
            && GPL_COMPATIBLE.contains(&&*self.license)
            && self.kfuncs.len() <= MAX_KFUNCS
            && self.kfuncs.iter().all(is_kfunc)
            && self.kfuncs.is_sorted()
            && Insn::decode(self.insns())
                .is_some_and(|insns| !insns.is_empty() && insns.into_iter().all(is_self_contained))
    }

    fn all_of(mut section: &[u8]) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        while !section.is_empty() {
            let stored = Self::first_in(section)?;
            section = &section[stored.record.len()..];
            all.push(stored);
        }
        Ok(all)
    }

    /// The routines in an object from `limen cc`, or in a program or library that has some linked in.
    ///
    /// # Errors
    ///
    /// The file is no such thing, or has none. The message does not name the file.
    pub fn all_in(file: File) -> Result<Vec<Self>> {
        let file = ReadCache::new(file);
        let Ok(elf) = ElfFile64::<Endianness, _>::parse(&file) else {
            bail!("it is not an object file, a program or a shared library for x86-64");
        };
        let section = elf.section_by_name(SECTION).context(
            "it has no routine that can be preloaded: build one with this release's `limen cc`",
        )?;
        ensure!(section.size() <= MAX_SECTION, "its routines are too large");
        Self::all_of(section.data().context("its routines are cut short")?)
    }

    /// The name of the routine's C function.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The licence that it states.
    pub fn license(&self) -> &str {
        &self.license
    }

    /// The kfuncs that it calls by their index, in the order of their names.
    pub fn kfuncs(&self) -> &[String] {
        &self.kfuncs
    }

    /// Its instructions, of 8 bytes each.
    pub fn insns(&self) -> &[u8] {
        &self.record[self.insns.clone()]
    }

    /// What its map of constants holds.
    pub fn constants(&self) -> &[u8] {
        &self.record[self.constants.clone()]
    }

    /// The SHA-256 of all that, in hexadecimal.
    pub fn hash(&self) -> String {
        let digest = Sha256::digest(&self.record);
        digest.iter().fold(String::new(), |mut text, byte| {
            let _ = write!(text, "{byte:02x}");
            text
        })
    }

    /// The name of the file that `limen load` keeps it in: `NAME-HASH`.
    pub fn file_name(&self) -> String {
        format!("{:.128}-{}", self.name, self.hash())
    }

    /// The program's name in the kernel, which has room for 15 characters. It tells builds
    /// apart, and is no defence.
    pub fn tag(&self) -> String {
        format!("{:.6}_{:.8}", self.name, self.hash())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image() -> Image {
        Image {
            insns: vec![
                Insn::new(Insn::CALL, 0, 2, 0, 1),
                Insn::new(Insn::EXIT, 0, 0, 0, 0),
            ],
            kfuncs: vec!["bpf_anycall_context".into(), "bpf_anycall_syscall".into()],
            constants: b"abc".into(),
            license: "GPL".into(),
            ..Image::default()
        }
    }

    #[test]
    fn joined_records_come_apart() {
        let both = ["f", "a_longer_name"].map(|name| Stored::of(name, &image()).unwrap());
        let section = [&both[0].record[..], &both[1].record].concat();
        assert_eq!(Stored::all_of(&section).unwrap(), both);
        assert_eq!(both[1].constants(), b"abc");
    }

    #[test]
    fn a_changed_record_is_refused_or_has_another_hash() {
        let stored = Stored::of("f", &image()).unwrap();
        for at in 0..stored.record.len() {
            assert!(Stored::first_in(&stored.record[..at]).is_err());
            for bit in 0..8 {
                let mut record = stored.record.clone();
                record[at] ^= 1 << bit;
                if let Ok(changed) = Stored::first_in(&record) {
                    assert_ne!(changed.hash(), stored.hash());
                }
            }
        }
    }

    #[test]
    fn the_loader_is_given_nothing_that_it_cannot_take() {
        assert!(Stored::of("../f", &image()).is_err());
        let changes: [fn(&mut Image); 5] = [
            |image| image.insns[0].imm = 2,
            |image| image.insns[0].imm = -1,
            |image| image.insns[0] = Insn::new(Insn::LOAD_WIDE, 1, 1, 0, 3),
            |image| image.kfuncs.reverse(),
            |image| image.kfuncs[1] = "bpf_task_acquire".into(),
        ];
        for change in changes {
            let mut image = image();
            change(&mut image);
            assert!(Stored::of("f", &image).is_err());
        }
    }
}
