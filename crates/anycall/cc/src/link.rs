//! Links a routine's BPF object, so that loading it takes no ELF reader.
//!
//! What is left for run time is what only the running kernel knows: the ids of its
//! kfuncs, and the descriptor of the map that holds the constants.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use limen_bpf::Insn;
use object::read::elf::{ElfFile64, ElfSection64, ElfSymbol64};
use object::{
    Endianness, Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionIndex, SectionKind,
    SymbolKind,
};

use crate::lines::{self, Line};

/// The section of the function that the kernel enters.
pub const ENTRY_SECTION: &str = "anycall";

const CONTEXT_KFUNC: &str = "bpf_anycall_context";
/// Other names for it, from `<limen/routine/bpf.h>`.
const SLOTS_ALIAS: &str = "__limen_context_with_slots";
const ERRNO_ALIAS: &str = "__limen_context_for_errno";

/// The kernel's own list, from `include/linux/license.h`.
pub const GPL_COMPATIBLE: [&str; 6] = [
    "GPL",
    "GPL v2",
    "GPL and additional rights",
    "Dual BSD/GPL",
    "Dual MIT/GPL",
    "Dual MPL/GPL",
];

/// `LIMEN_SLOT_SIZE`
const SLOT_SIZE: usize = 1024;

const PSEUDO_MAP_VALUE: u8 = 2;
const PSEUDO_KFUNC_CALL: u8 = 2;

fn immediate(value: i64) -> Result<i32> {
    value.try_into().context("the routine is too large")
}

/// A routine's BPF form.
#[derive(Default)]
pub struct Image {
    pub insns: Vec<Insn>,
    pub kfuncs: Vec<String>,
    pub constants: Vec<u8>,
    pub lines: Vec<Line>,
    pub license: String,
    pub uses_slots: bool,
    pub scratch_size: u64,
}

type Section<'a> = ElfSection64<'a, 'a, Endianness>;
type Symbol<'a> = ElfSymbol64<'a, 'a, Endianness>;

struct Linker<'a> {
    elf: &'a ElfFile64<'a>,
    lines: HashMap<String, Vec<Line>>,
    /// Where each section went: an instruction index, or an offset into the constants.
    placed: HashMap<SectionIndex, usize>,
    /// Code whose relocations are still to do.
    pending: Vec<Section<'a>>,
    image: Image,
}

/// Links what the entry reaches. Errors start with a place in `source`.
pub fn link(object: &[u8], source: &Path) -> Result<Image> {
    let elf = ElfFile64::parse(object)?;
    let data = |name| {
        elf.section_by_name(name)
            .and_then(|section| section.data().ok())
    };
    let lines = data(".BTF")
        .zip(data(".BTF.ext"))
        .and_then(|(btf, ext)| lines::read(btf, ext));
    let mut linker = Linker {
        elf: &elf,
        lines: lines.context("clang wrote no line table")?,
        placed: HashMap::new(),
        pending: Vec::new(),
        image: Image::default(),
    };
    linker.image.license =
        license(data("license")).with_context(|| source.display().to_string())?;
    linker.image.scratch_size = data("scratch")
        .and_then(<[u8]>::first_chunk)
        .map_or(0, |bytes| u64::from_le_bytes(*bytes));
    linker.place_code(
        elf.section_by_name(ENTRY_SECTION)
            .context("clang wrote no entry")?,
    )?;
    if linker.image.lines.is_empty() {
        linker.image.lines.push(Line {
            insn: 0,
            file: source.display().to_string(),
            number: 1,
        });
    }

    while let Some(section) = linker.pending.pop() {
        for (offset, relocation) in section.relocations() {
            let RelocationTarget::Symbol(symbol) = relocation.target() else {
                bail!("clang wrote a relocation without a symbol");
            };
            let at = linker.placed[&section.index()] + usize::try_from(offset / 8)?;
            linker
                .relocate(at, &elf.symbol_by_index(symbol)?)
                .with_context(|| linker.place_of(at))?;
        }
    }
    if let Some(at) = recursive_call(&linker.image.insns) {
        bail!(
            "{}: a routine cannot use recursion: write a limen_for() with a stack in mapped memory",
            linker.place_of(at)
        );
    }
    if linker.image.uses_slots {
        // A call given one of two strings copies as many bytes as the longer one has.
        let size = linker.image.constants.len();
        linker.image.constants.resize(size + size.min(SLOT_SIZE), 0);
    }
    sort_kfuncs(&mut linker.image)?;
    Ok(linker.image)
}

/// The kernel's BTF is in the order of names, so the loader then finds them in one pass.
fn sort_kfuncs(image: &mut Image) -> Result<()> {
    let as_met = image.kfuncs.clone();
    image.kfuncs.sort();
    for insn in image.insns.iter_mut().filter(|insn| is_kfunc_call(**insn)) {
        let name = &as_met[usize::try_from(insn.imm)?];
        let index = image.kfuncs.partition_point(|other| other < name);
        insn.imm = index.try_into()?;
    }
    Ok(())
}

pub fn is_kfunc_call(insn: Insn) -> bool {
    insn.code == Insn::CALL && insn.src() == PSEUDO_KFUNC_CALL
}

pub fn is_routine_kfunc(name: &str) -> bool {
    name.starts_with("bpf_anycall_") || name.starts_with("bpf_iter_anycall_")
}

/// Whether an instruction names a map or the like, other than the routine's own constants.
pub fn names_a_descriptor(insn: Insn) -> bool {
    insn.code == Insn::LOAD_WIDE && ![0, PSEUDO_MAP_VALUE].contains(&insn.src())
}

/// A call that can lead back to itself. The verifier would not say where it is.
fn recursive_call(insns: &[Insn]) -> Option<usize> {
    let calls: Vec<_> = (insns.iter().enumerate())
        .filter(|(_, insn)| insn.is_local_call())
        .map(|(at, insn)| (at, (at + 1).wrapping_add_signed(insn.imm as isize)))
        .collect();
    let function_of = |at| {
        calls
            .iter()
            .map(|call| call.1)
            .filter(|&start| start <= at)
            .max()
    };

    calls.iter().find_map(|&(at, callee)| {
        let mut reached = vec![callee];
        while let Some(&(_, next)) = calls.iter().find(|(from, to)| {
            function_of(*from).is_some_and(|caller| reached.contains(&caller))
                && !reached.contains(to)
        }) {
            reached.push(next);
        }
        reached.contains(&function_of(at)?).then_some(at)
    })
}

fn license(section: Option<&[u8]>) -> Result<String> {
    let choices = GPL_COMPATIBLE.map(|name| format!("{name:?}")).join(", ");
    let Some(bytes) = section else {
        bail!(
            "the routine states no licence. Add LIMEN_LICENSE(...); with one that the kernel takes: {choices}"
        );
    };
    let name = String::from_utf8_lossy(bytes.strip_suffix(b"\0").unwrap_or(bytes));
    ensure!(
        GPL_COMPATIBLE.contains(&&*name),
        "the kernel runs no routine under the licence {name:?}. It takes: {choices}"
    );
    Ok(name.into())
}

impl<'a> Linker<'a> {
    fn place_of(&self, insn: usize) -> String {
        let lines = &self.image.lines;
        let line = &lines[lines
            .partition_point(|line| line.insn <= insn)
            .saturating_sub(1)];
        format!("{}:{}", line.file, line.number)
    }

    fn place_code(&mut self, section: Section<'a>) -> Result<usize> {
        if let Some(&start) = self.placed.get(&section.index()) {
            return Ok(start);
        }
        let start = self.image.insns.len();
        for bytes in section.data()?.chunks_exact(8) {
            self.image
                .insns
                .push(Insn::from_bits(u64::from_le_bytes(bytes.try_into()?)));
        }
        let lines = self.lines.remove(section.name()?).unwrap_or_default();
        self.image.lines.extend(lines.into_iter().map(|line| Line {
            insn: start + line.insn,
            ..line
        }));
        self.placed.insert(section.index(), start);
        self.pending.push(section);
        Ok(start)
    }

    fn place_constants(&mut self, section: &Section<'a>) -> Result<usize> {
        if let Some(&start) = self.placed.get(&section.index()) {
            return Ok(start);
        }
        ensure!(
            section.relocations().next().is_none(),
            "a constant holds a pointer, which BPF cannot follow: use an array of arrays, or offsets"
        );
        let constants = &mut self.image.constants;
        let start = constants.len().next_multiple_of(8);
        constants.resize(start, 0);
        constants.extend(section.data()?);
        self.placed.insert(section.index(), start);
        Ok(start)
    }

    fn relocate(&mut self, at: usize, symbol: &Symbol<'a>) -> Result<()> {
        let mut insn = self.image.insns[at];
        let is_call = insn.code == Insn::CALL;
        let name = symbol.name()?;
        let Some(index) = symbol.section_index() else {
            ensure!(
                is_call,
                "`{name}` is defined outside the routine: pass its address as an argument"
            );
            return self.call_kfunc(at, name);
        };
        let section = self.elf.section_by_index(index)?;
        let address = i64::try_from(symbol.address())?;

        if is_call {
            let target =
                i64::try_from(self.place_code(section)?)? + address / 8 + i64::from(insn.imm);
            insn.imm = immediate(target - i64::try_from(at)?)?;
        } else {
            let offset = address + i64::from(insn.imm);
            match section.kind() {
                SectionKind::ReadOnlyData | SectionKind::ReadOnlyString => {}
                SectionKind::Text => {
                    bail!("a routine cannot take a function's address: call it by name")
                }
                _ => bail!(
                    "`{}` is writable and global, but a routine keeps nothing between runs: \
                     make it const or local, or have the caller pass memory",
                    self.variable_at(index, offset)
                ),
            }
            let start = i64::try_from(self.place_constants(&section)?)?;
            insn.set_src(PSEUDO_MAP_VALUE);
            insn.imm = 0;
            self.image.insns[at + 1].imm = immediate(start + offset)?;
        }
        self.image.insns[at] = insn;
        Ok(())
    }

    fn variable_at(&self, section: SectionIndex, offset: i64) -> &'a str {
        let mut variables = self
            .elf
            .symbols()
            .filter(|symbol| symbol.kind() == SymbolKind::Data);
        let found = variables.find(|symbol| {
            let range = symbol.address()..symbol.address() + symbol.size();
            symbol.section_index() == Some(section)
                && u64::try_from(offset).is_ok_and(|at| range.contains(&at))
        });
        found
            .and_then(|symbol| symbol.name().ok())
            .unwrap_or("a variable")
    }

    fn call_kfunc(&mut self, at: usize, name: &str) -> Result<()> {
        let image = &mut self.image;
        image.uses_slots |= name == SLOTS_ALIAS;
        let name = if [SLOTS_ALIAS, ERRNO_ALIAS].contains(&name) {
            CONTEXT_KFUNC
        } else {
            name
        };
        ensure!(
            is_routine_kfunc(name),
            "a routine cannot call {name}(): it has its own static functions and those of \
             <limen/routine.h>, where syscall() makes any allowed call"
        );
        let index = image
            .kfuncs
            .iter()
            .position(|known| known == name)
            .unwrap_or_else(|| {
                image.kfuncs.push(name.into());
                image.kfuncs.len() - 1
            });
        image.insns[at].set_src(PSEUDO_KFUNC_CALL);
        image.insns[at].imm = index.try_into()?;
        Ok(())
    }
}
