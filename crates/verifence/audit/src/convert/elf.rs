//! A relocatable ELF file, taken apart so that it can be changed. Indices stay as they are.

use anyhow::{Context, Result, ensure};
use limen_bpf::Insn;

use super::{add_string, string};

const PROGBITS: u32 = 1;
const SYMTAB: u32 = 2;
const STRTAB: u32 = 3;
const RELA: u32 = 4;
const NOBITS: u32 = 8;
const REL: u32 = 9;
const EXECUTABLE: u64 = 4;

pub const NOTYPE: u8 = 0;
pub const OBJECT: u8 = 1;
pub const FUNC: u8 = 2;
pub const SECTION: u8 = 3;
pub const LOCAL: u8 = 0;
pub const GLOBAL: u8 = 1;

#[derive(Clone, Default)]
pub struct Section {
    pub name: String,
    kind: u32,
    flags: u64,
    link: u32,
    /// For relocations, the section that they apply to.
    pub target: usize,
    entry_size: u64,
    /// The size of a section that has no data in the file.
    zeros: u64,
    pub data: Vec<u8>,
    pub relocations: Vec<Relocation>,
}

impl Section {
    pub fn is_code(&self) -> bool {
        self.kind == PROGBITS && self.flags & EXECUTABLE != 0 && !self.data.is_empty()
    }

    pub fn insn(&self, offset: u64) -> Option<Insn> {
        let bytes = self.data.get(usize::try_from(offset).ok()?..)?;
        Some(Insn::from_bits(u64::from_le_bytes(*bytes.first_chunk()?)))
    }

    /// Does nothing outside the section.
    pub fn set_insn(&mut self, offset: u64, insn: Insn) {
        let rest = usize::try_from(offset).ok();
        let rest = rest.and_then(|at| self.data.get_mut(at..));
        if let Some(bytes) = rest.and_then(|rest| rest.first_chunk_mut()) {
            *bytes = insn.to_bits().to_le_bytes();
        }
    }
}

#[derive(Clone, Copy)]
pub struct Relocation {
    pub offset: u64,
    kind: u32,
    /// Less than the number of symbols.
    pub symbol: usize,
}

#[derive(Clone, Default)]
pub struct Symbol {
    pub name: String,
    pub binding: u8,
    pub kind: u8,
    pub visibility: u8,
    /// 0 if it is undefined. It need not be a section's index.
    pub section: usize,
    pub value: u64,
    pub size: u64,
}

pub struct Elf {
    header: [u8; 64],
    pub sections: Vec<Section>,
    pub symbols: Vec<Symbol>,
    symbol_table: usize,
}

/// Cuts a record into little-endian numbers of these sizes.
fn fields<const N: usize>(mut record: &[u8], sizes: [usize; N]) -> [u64; N] {
    sizes.map(|size| {
        let field;
        (field, record) = record.split_at(size);
        (field.iter().rev()).fold(0, |all, &byte| (all << 8) | u64::from(byte))
    })
}

fn put<const N: usize>(to: &mut Vec<u8>, sizes: [usize; N], values: [u64; N]) {
    for (size, value) in sizes.into_iter().zip(values) {
        to.extend(&value.to_le_bytes()[..size]);
    }
}

const SECTION_HEADER: [usize; 10] = [4, 4, 8, 8, 8, 8, 4, 4, 8, 8];
const SYMBOL: [usize; 6] = [4, 1, 1, 2, 8, 8];
const RELOCATION: [usize; 3] = [8, 4, 4];

fn range(bytes: &[u8], start: u64, size: u64) -> Option<&[u8]> {
    let rest = bytes.get(usize::try_from(start).ok()?..)?;
    rest.get(..usize::try_from(size).ok()?)
}

#[expect(
    clippy::cast_possible_truncation,
    reason = "`fields` was given each size"
)]
impl Elf {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let header: [u8; 64] = *bytes.first_chunk().context("it has no header")?;
        let [table, _, _, _, count, names] = fields(&header[40..], [8, 4, 4, 4, 2, 2]);
        let table = range(bytes, table, count * 64).context("its sections are not in it")?;
        let (mut sections, mut name_offsets, mut total) = (Vec::new(), Vec::new(), 0);
        for record in table.chunks(64) {
            let [name, kind, flags, _, start, size, link, info, _, entry_size] =
                fields(record, SECTION_HEADER);
            let zeros = if kind as u32 == NOBITS { size } else { 0 };
            let data = range(bytes, start, size - zeros).or((zeros > 0).then_some(&[]));
            let data = data.context("a section is not in it")?;
            total += data.len();
            ensure!(total <= 2 * bytes.len(), "its sections overlap");
            name_offsets.push(name as u32);
            sections.push(Section {
                kind: kind as u32,
                flags,
                link: link as u32,
                target: info as usize,
                entry_size,
                zeros,
                data: data.into(),
                ..Section::default()
            });
        }
        let names = sections.get(names as usize).map(|names| names.data.clone());
        for (section, offset) in sections.iter_mut().zip(name_offsets) {
            section.name = (names.as_ref().and_then(|names| string(names, offset)))
                .context("a section has no name")?;
        }

        let symbol_table = sections.iter().position(|section| section.kind == SYMTAB);
        let symbol_table = symbol_table.context("it has no symbol table")?;
        let table = &sections[symbol_table];
        let names = sections.get(table.link as usize);
        let names = names.context("its symbols have no names")?;
        let symbol = |record| {
            let [name, info, visibility, section, value, size] = fields(record, SYMBOL);
            Some(Symbol {
                name: string(&names.data, name as u32)?,
                binding: info as u8 >> 4,
                kind: info as u8 & 15,
                visibility: visibility as u8,
                section: section as usize,
                value,
                size,
            })
        };
        let symbols: Option<Vec<_>> = table.data.chunks_exact(24).map(symbol).collect();
        let symbols = symbols.context("a symbol has no name")?;

        for section in sections.iter_mut().filter(|section| section.kind == REL) {
            for record in section.data.chunks_exact(16) {
                let [offset, kind, symbol] = fields(record, RELOCATION);
                let (kind, symbol) = (kind as u32, symbol as usize);
                ensure!(symbol < symbols.len(), "a relocation has no symbol");
                section.relocations.push(Relocation {
                    offset,
                    kind,
                    symbol,
                });
            }
        }
        Ok(Self {
            header,
            sections,
            symbols,
            symbol_table,
        })
    }

    /// Turns each table of code's relocations that has addends, all 0, into one without them.
    /// Old compilers wrote such tables, and libbpf ignores them. Says whether there was one.
    pub fn drop_addends(&mut self) -> Result<bool> {
        let mut any = false;
        for at in 0..self.sections.len() {
            let table = &self.sections[at];
            let code = self.sections.get(table.target).filter(|it| it.is_code());
            let Some(code) = code.filter(|_| table.kind == RELA) else {
                continue;
            };
            let (name, mut relocations) = (format!(".rel{}", code.name), Vec::new());
            for record in table.data.chunks_exact(24) {
                let [offset, kind, symbol, addend] = fields(record, [8, 4, 4, 8]);
                let (kind, symbol) = (kind as u32, symbol as usize);
                ensure!(symbol < self.symbols.len(), "a relocation has no symbol");
                ensure!(addend == 0, "a relocation has an addend");
                relocations.push(Relocation {
                    offset,
                    kind,
                    symbol,
                });
            }
            let table = &mut self.sections[at];
            (table.name, table.kind, table.entry_size) = (name, REL, 16);
            table.relocations = relocations;
            any = true;
        }
        Ok(any)
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        (self.sections.iter()).position(|section| section.name == name)
    }

    pub fn add(&mut self, section: Section) -> usize {
        self.sections.push(section);
        self.sections.len() - 1
    }

    /// Adds an empty section for data.
    pub fn add_data(&mut self, name: &str) -> usize {
        self.add(Section {
            name: name.into(),
            kind: PROGBITS,
            ..Section::default()
        })
    }

    /// Lets `keep` see and change each relocation of code, with its section and the symbols.
    pub fn retain_relocations(
        &mut self,
        mut keep: impl FnMut(&mut Relocation, &mut Section, &[Symbol]) -> bool,
    ) {
        for at in 0..self.sections.len() {
            let mut relocations = std::mem::take(&mut self.sections[at].relocations);
            let target = self.sections[at].target;
            if let Some(code) = self.sections.get_mut(target).filter(|code| code.is_code()) {
                relocations.retain_mut(|relocation| keep(relocation, code, &self.symbols));
            }
            self.sections[at].relocations = relocations;
        }
    }

    /// All names go into one new table.
    pub fn into_bytes(mut self) -> Result<Vec<u8>> {
        let (mut names, mut symbols) = (vec![0], Vec::new());
        for symbol in &self.symbols {
            let values = [
                add_string(&mut names, &symbol.name).into(),
                ((symbol.binding << 4) | symbol.kind).into(),
                symbol.visibility.into(),
                symbol.section as u64,
                symbol.value,
                symbol.size,
            ];
            put(&mut symbols, SYMBOL, values);
        }
        let name_table = self.add(Section {
            name: ".strtab".into(),
            kind: STRTAB,
            ..Section::default()
        });
        ensure!(name_table < 0xff00, "it has too many sections");
        let name_of = |section: &Section| add_string(&mut names, &section.name);
        let name_offsets: Vec<_> = self.sections.iter().map(name_of).collect();
        self.sections[name_table].data = names;
        let table = &mut self.sections[self.symbol_table];
        (table.data, table.link) = (symbols, name_table as u32);

        let (mut bytes, mut table) = (self.header.to_vec(), Vec::new());
        for (section, name) in self.sections.iter().zip(name_offsets) {
            let start = bytes.len() as u64;
            if section.kind == REL {
                for entry in &section.relocations {
                    let values = [entry.offset, entry.kind.into(), entry.symbol as u64];
                    put(&mut bytes, RELOCATION, values);
                }
            } else {
                bytes.extend(&section.data);
            }
            let values = [
                name.into(),
                section.kind.into(),
                section.flags,
                0,
                start,
                bytes.len() as u64 - start + section.zeros,
                section.link.into(),
                section.target as u64,
                8,
                section.entry_size,
            ];
            // The first header is all zeros.
            let values = if table.is_empty() { [0; 10] } else { values };
            put(&mut table, SECTION_HEADER, values);
            bytes.resize(bytes.len().next_multiple_of(8), 0);
        }
        let table_start = bytes.len() as u64;
        bytes[40..48].copy_from_slice(&table_start.to_le_bytes());
        bytes[60..62].copy_from_slice(&(name_table as u16 + 1).to_le_bytes());
        bytes[62..64].copy_from_slice(&(name_table as u16).to_le_bytes());
        bytes.extend(table);
        Ok(bytes)
    }
}
