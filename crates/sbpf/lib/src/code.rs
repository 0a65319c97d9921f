//! A program's instructions, before it has a region.

use std::collections::BTreeMap;

use object::read::elf::ElfFile64;
use object::{
    Architecture, LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationTarget,
    SectionIndex, SymbolKind,
};

use crate::{Error, Insn, Kind, Result};

/// Instructions that start with the entry, `uint64_t f(void *region, void *io)`.
#[derive(Debug, Clone)]
pub struct Code {
    insns: Vec<Insn>,
    /// The 64-bit immediates that stand for a size.
    sizes: Vec<(usize, Size)>,
}

#[derive(Debug, Clone, Copy)]
enum Size {
    Region,
    Io,
}

type Elf<'a> = ElfFile64<'a, LittleEndian>;

/// Where a function starts.
type Place = (usize, u64);

fn bad(message: impl Into<String>) -> Error {
    Error::new(Kind::BadProgram, message)
}

fn damaged(error: impl std::fmt::Display) -> Error {
    bad(format!("not a BPF object file: {error}"))
}

impl From<Vec<Insn>> for Code {
    fn from(insns: Vec<Insn>) -> Self {
        let sizes = Vec::new();
        Self { insns, sizes }
    }
}

impl Code {
    /// Takes the function `entry`, and those that it calls, from clang's object file.
    pub fn from_elf(object: &[u8], entry: &str) -> Result<Self> {
        // The parser wants the alignment of an allocation, which `include_bytes!` lacks.
        let object = object.to_vec();
        let elf = Elf::parse(&object).map_err(damaged)?;
        if elf.architecture() != Architecture::Bpf {
            return Err(damaged("compile it with --target=bpf"));
        }
        let start = elf
            .symbols()
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.name() == Ok(entry))
            .find_map(|symbol| Some((symbol.section_index()?.0, symbol.address())))
            .ok_or_else(|| bad(format!("the object file has no function {entry:?}")))?;

        let mut code = Self::from(Vec::new());
        let mut placed = BTreeMap::from([(start, 0)]);
        let mut calls = code.append(&elf, start)?;
        while let Some((at, callee)) = calls.pop() {
            let to = placed.get(&callee).copied().unwrap_or(code.insns.len());
            if placed.insert(callee, to).is_none() {
                calls.extend(code.append(&elf, callee)?);
            }
            let index = |index| i32::try_from(index).map_err(damaged);
            code.insns[at].imm = index(to)? - index(at + 1)?;
        }
        Ok(code)
    }

    /// Appends one function, and returns its calls with their targets.
    fn append(&mut self, elf: &Elf, (index, start): Place) -> Result<Vec<(usize, Place)>> {
        let section = elf.section_by_index(SectionIndex(index)).map_err(damaged)?;
        let function = elf
            .symbols()
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.address() == start)
            .find(|symbol| symbol.section_index() == Some(section.index()))
            .ok_or_else(|| damaged("a call leads to no function"))?;
        let insns = section
            .data_range(start, function.size())
            .map_err(damaged)?
            .and_then(Insn::decode)
            .ok_or_else(|| damaged("a function is cut short"))?;
        let relocations: BTreeMap<_, _> = section.relocations().collect();

        let mut calls = Vec::new();
        for (offset, insn) in (start..).step_by(8).zip(insns) {
            let at = self.insns.len();
            self.insns.push(insn);
            let target = |from: u64| from.wrapping_add_signed((i64::from(insn.imm) + 1) * 8);
            let symbol = match relocations.get(&offset).map(object::Relocation::target) {
                Some(RelocationTarget::Symbol(symbol)) => {
                    elf.symbol_by_index(symbol).map_err(damaged)?
                }
                Some(_) => return Err(damaged("a relocation has no symbol")),
                None => {
                    calls.extend(insn.is_local_call().then(|| (at, (index, target(offset)))));
                    continue;
                }
            };
            match (insn.code, symbol.name().map_err(damaged)?) {
                (Insn::LOAD_WIDE, "__sbpf_region_size") => self.sizes.push((at, Size::Region)),
                (Insn::LOAD_WIDE, "__sbpf_io_size") => self.sizes.push((at, Size::Io)),
                (_, name) => match symbol.section_index().filter(|_| insn.is_local_call()) {
                    Some(home) => calls.push((at, (home.0, target(symbol.address())))),
                    None => return Err(outside(name)),
                },
            }
        }
        Ok(calls)
    }

    /// The bytes that the kernel verifies and the VM compiles.
    pub(crate) fn with_sizes(&self, region: u32, io: u32) -> Vec<Insn> {
        let mut insns = self.insns.clone();
        for &(at, size) in &self.sizes {
            let size = match size {
                Size::Region => region,
                Size::Io => io,
            };
            insns[at].imm = i32::from_ne_bytes(size.to_ne_bytes());
        }
        insns
    }
}

fn outside(name: &str) -> Error {
    let what = match name {
        "" => "static data".into(),
        name => format!("{name:?}"),
    };
    Error::new(
        Kind::Unsupported,
        format!(
            "the program refers to {what}, but the VM lacks variables, constant data, maps and \
             outside functions: keep data in the region or in io"
        ),
    )
}
