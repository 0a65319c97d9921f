//! Declares maps as libbpf wants them.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use libbpf_rs::libbpf_sys as sys;
use limen_bpf::Insn;

use super::btf::{Type, Types};
use super::elf::{Elf, GLOBAL, OBJECT, SECTION, Symbol};
use super::words;

/// The first words of every legacy definition, by libbpf's names.
const FIELDS: [&str; 5] = ["type", "key_size", "value_size", "max_entries", "map_flags"];
/// The other fields that libbpf knows in `.maps`.
const MORE_FIELDS: [&str; 6] = [
    "key",
    "value",
    "values",
    "numa_node",
    "pinning",
    "map_extra",
];
/// Room in `.maps` for a pointer for each of them.
const DEFINITION_SIZE: u32 = 40;
/// `LIBBPF_PIN_BY_NAME`
const PIN_BY_NAME: u32 = 1;
/// A `DATASEC` counts its variables in 16 bits.
const MAX_MAPS: usize = 0xffff;

/// `struct bpf_map_def`, with what the kernel's samples or iproute2 add to it.
struct Legacy {
    symbol: usize,
    words: Vec<u32>,
}

impl Legacy {
    fn field(&self, index: usize) -> u32 {
        self.words.get(index).copied().unwrap_or(0)
    }

    fn holds_maps(&self) -> bool {
        matches!(
            self.field(0),
            sys::BPF_MAP_TYPE_ARRAY_OF_MAPS | sys::BPF_MAP_TYPE_HASH_OF_MAPS
        )
    }

    /// The model for the maps in this one. iproute2's nine words name it by its ID, and the
    /// samples' seven by its position.
    fn inner<'a>(&self, all: &'a [Self]) -> Option<&'a Self> {
        let found = if self.words.len() >= 9 {
            all.iter().find(|map| map.field(5) == self.field(7))
        } else {
            all.get(self.field(5) as usize)
        };
        found.filter(|inner| self.holds_maps() && !inner.holds_maps())
    }

    /// Adds its definition, and gives the ID of that.
    fn declare(&self, inner: Option<&Self>, types: &mut Types) -> u32 {
        let mut members = Vec::new();
        for ((index, name), bit) in FIELDS.into_iter().enumerate().zip((0..).step_by(64)) {
            let number = types.add_number(self.field(index));
            members.extend([types.add_string(name), number, bit]);
        }
        if let Some(inner) = inner {
            let inner = inner.declare(None, types);
            let pointer = types.add_pointer(inner);
            let values = types.add_array(Some(pointer), 0);
            members.extend([types.add_string("values"), values, 8 * DEFINITION_SIZE]);
        }
        types.add(sys::BTF_KIND_STRUCT, "", DEFINITION_SIZE, &members)
    }
}

fn is_legacy(section: &str) -> bool {
    section == "maps" || section.starts_with("maps/")
}

/// The indices of the named symbols in a section, by their offsets.
fn symbols_in(elf: &Elf, section: usize) -> Vec<usize> {
    let named = |s: &Symbol| s.section == section && s.kind != SECTION && !s.name.is_empty();
    let mut found: Vec<_> = (0..elf.symbols.len()).collect();
    found.retain(|&index| named(&elf.symbols[index]));
    found.sort_by_key(|&index| elf.symbols[index].value);
    found
}

/// A reference to a static map names its section and an offset. Makes it name the map.
fn name_static_maps(elf: &mut Elf) {
    let holds_maps = |at: usize| {
        let section = elf.sections.get(at);
        section.is_some_and(|section| section.name == ".maps" || is_legacy(&section.name))
    };
    let maps = (elf.symbols.iter().enumerate())
        .filter(|(_, symbol)| symbol.kind != SECTION && holds_maps(symbol.section));
    let maps: HashMap<_, _> = (maps.map(|(index, s)| ((s.section, s.value), index))).collect();
    elf.retain_relocations(|relocation, code, symbols| {
        let symbol = &symbols[relocation.symbol];
        let insn = code.insn(relocation.offset).unwrap_or_default();
        let map = maps.get(&(symbol.section, insn.imm.unsigned_abs().into()));
        if let (Some(&map), SECTION) = (map, symbol.kind) {
            relocation.symbol = map;
            code.set_insn(relocation.offset, Insn { imm: 0, ..insn });
        }
        true
    });
}

fn read_legacy(elf: &mut Elf) -> Result<Vec<Legacy>> {
    let mut maps = Vec::new();
    for at in 0..elf.sections.len() {
        if !is_legacy(&elf.sections[at].name) {
            continue;
        }
        let (symbols, section) = (symbols_in(elf, at), &mut elf.sections[at]);
        // Old compilers give a symbol no size.
        let size = section.data.len() / symbols.len().max(1);
        for symbol in symbols {
            let Symbol { name, value, .. } = &elf.symbols[symbol];
            let rest = section.data.get(usize::try_from(*value)?..);
            let bytes = rest
                .and_then(|rest| rest.get(..size))
                .filter(|_| size >= 16);
            let bytes =
                bytes.with_context(|| format!("the definition of map {name} is cut short"))?;
            maps.push(Legacy {
                symbol,
                words: words(&bytes[..size.min(64)]),
            });
        }
        section.name = "converted maps".into();
    }
    Ok(maps)
}

/// The IDs of the sections of variables that have such a name.
fn data_sections(types: &Types, matches: impl Fn(&str) -> bool) -> Vec<u32> {
    let all = types.all(sys::BTF_KIND_DATASEC);
    let found = all.filter(|(_, section)| matches(&types.string(section.name)));
    found.map(|(id, _)| id).collect()
}

/// Moves the maps into `.maps`, and gives the entries for its `DATASEC`.
fn declare_legacy(
    maps: &[Legacy],
    elf: &mut Elf,
    types: &mut Types,
    assumed: &mut Vec<String>,
) -> Result<Vec<u32>> {
    let section = elf.find(".maps").unwrap_or_else(|| elf.add_data(".maps"));
    let mut entries = Vec::new();
    for map in maps {
        let inner = map.inner(maps);
        if let Some(inner) = inner {
            let [outer, inner] = [map, inner].map(|map| &elf.symbols[map.symbol].name);
            assumed.push(format!("map {outer} holds maps like {inner}"));
        }
        let (definition, data) = (map.declare(inner, types), &mut elf.sections[section].data);
        let offset = u32::try_from(data.len().next_multiple_of(8))?;
        data.resize(offset as usize + DEFINITION_SIZE as usize, 0);
        let symbol = &mut elf.symbols[map.symbol];
        *symbol = Symbol {
            name: symbol.name.clone(),
            binding: GLOBAL,
            kind: OBJECT,
            visibility: 0,
            section,
            value: offset.into(),
            size: DEFINITION_SIZE.into(),
        };
        let linkage = [sys::BTF_VAR_GLOBAL_ALLOCATED];
        let variable = types.add(sys::BTF_KIND_VAR, &symbol.name, definition, &linkage);
        entries.extend([variable, offset, DEFINITION_SIZE]);
    }
    Ok(entries)
}

fn convert_legacy(elf: &mut Elf, types: &mut Types, assumed: &mut Vec<String>) -> Result<()> {
    let maps = read_legacy(elf)?;
    if maps.is_empty() {
        return Ok(());
    }
    ensure!(maps.len() < MAX_MAPS, "it has {MAX_MAPS} maps or more");
    assumed.push("legacy maps start with type, key size, value size, entries and flags".into());
    let mut entries = declare_legacy(&maps, elf, types, assumed)?;
    // Each old section keeps its ID, as a pointer that nothing uses.
    for id in data_sections(types, |name| name == ".maps" || is_legacy(name)) {
        let unused = Type {
            name: 0,
            kind: sys::BTF_KIND_PTR,
            info: 0,
            size_or_type: 0,
            rest: Vec::new(),
        };
        let old = types.get_mut(id).map(|old| std::mem::replace(old, unused));
        let old = old.filter(|old| types.string(old.name) == ".maps");
        entries.extend(old.into_iter().flat_map(|old| old.rest));
    }
    ensure!(
        entries.len() / 3 < MAX_MAPS,
        "it has {MAX_MAPS} maps or more"
    );
    // Given no size, libbpf takes that and the offsets from the ELF file.
    types.add(sys::BTF_KIND_DATASEC, ".maps", 0, &entries);
    Ok(())
}

/// Mends one variable of `.maps`. Gives nothing where its types are damaged, which libbpf reports.
fn mend(variable: u32, elf: &mut Elf, types: &mut Types, assumed: &mut Vec<String>) -> Option<()> {
    let found = types
        .get(variable)
        .filter(|it| it.kind == sys::BTF_KIND_VAR)?;
    let name = types.string(found.name);
    if found.rest[0] == sys::BTF_VAR_STATIC {
        types.get_mut(variable)?.rest[0] = sys::BTF_VAR_GLOBAL_ALLOCATED;
        let section = elf.find(".maps")?;
        let is_it = |symbol: &&mut Symbol| symbol.section == section && symbol.name == name;
        elf.symbols.iter_mut().find(is_it)?.binding = GLOBAL;
        assumed.push(format!("static map {name} is global"));
    }
    let definition = types.resolve(variable)?;
    let members = &(types
        .get(definition)
        .filter(|it| it.kind == sys::BTF_KIND_STRUCT))?
    .rest;
    for field in members.chunks(3).map(|member| types.string(member[0])) {
        if !FIELDS
            .iter()
            .chain(&MORE_FIELDS)
            .any(|known| *known == field)
        {
            assumed.push(format!("the field {field} of map {name} is ignored"));
        }
    }
    // Cilium has ways of pinning that libbpf refuses. An audit pins nothing anyway.
    let at = (members.chunks(3)).position(|member| types.string(member[0]) == "pinning")?;
    if types.number(members[3 * at + 1])? > PIN_BY_NAME {
        let by_name = types.add_number(PIN_BY_NAME);
        types.get_mut(definition)?.rest[3 * at + 1] = by_name;
    }
    Some(())
}

pub fn convert(elf: &mut Elf, types: &mut Types, assumed: &mut Vec<String>) -> Result<()> {
    name_static_maps(elf);
    for id in data_sections(types, |name| name == ".maps") {
        let entries = types.get(id).map(|section| section.rest.clone());
        for entry in entries.unwrap_or_default().chunks(3) {
            mend(entry[0], elf, types, assumed);
        }
    }
    convert_legacy(elf, types, assumed)?;

    // The verifier never sees these entries, and libbpf would load no program without all those
    // that a program array names.
    let table = elf.find(".rel.maps").map(|at| &mut elf.sections[at]);
    if table.is_some_and(|table| !std::mem::take(&mut table.relocations).is_empty()) {
        assumed.push("program arrays and maps of maps start empty".into());
    }
    Ok(())
}
