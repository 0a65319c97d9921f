//! Makes programs of all that other loaders take for programs.

use std::collections::{BTreeMap, HashSet};

use libbpf_rs::libbpf_sys as sys;
use limen_bpf::Insn;

use super::btf::Types;
use super::elf::{Elf, FUNC, GLOBAL, LOCAL, NOTYPE, Section, Symbol};
use super::words;

/// The copy of `.text` in which its programs are. To libbpf, `.text` holds only what they call.
pub const TEXT_PROGRAMS: &str = ".text programs";
/// No helper has such a number. libbpf marks what it cannot resolve in the same way.
pub const UNDEFINED_CALL: i32 = 2_003_000_000;

fn is_label(symbol: &Symbol) -> bool {
    symbol.binding == LOCAL && ["LBB", ".L"].iter().any(|s| symbol.name.starts_with(s))
}

/// Gives each function the type, size and binding that libbpf looks for. Old compilers and
/// assemblers leave them out.
pub fn define_functions(elf: &mut Elf, assumed: &mut Vec<String>) {
    let mut by_section = BTreeMap::<_, Vec<_>>::new();
    for (index, symbol) in elf.symbols.iter().enumerate() {
        by_section.entry(symbol.section).or_default().push(index);
    }
    let (mut untyped, mut local) = (0, 0);
    let code = elf.sections.iter().enumerate().filter(|(_, s)| s.is_code());
    for (at, section) in code {
        let own = by_section.remove(&at).unwrap_or_default();
        let is_text = section.name == ".text";
        let typed = own.iter().any(|&index| elf.symbols[index].kind == FUNC);
        let is_function = |symbol: &Symbol| match symbol.kind {
            FUNC => true,
            // Inside a program, a local name is a label, whatever it is called.
            NOTYPE if !typed && !symbol.name.is_empty() && !is_label(symbol) => {
                symbol.binding != LOCAL || symbol.value == 0 || is_text
            }
            _ => false,
        };
        let functions = own.into_iter().filter(|&i| is_function(&elf.symbols[i]));
        let mut starts: BTreeMap<_, _> = functions.map(|i| (elf.symbols[i].value, i)).collect();
        if starts.is_empty() {
            starts.insert(0, elf.symbols.len());
            elf.symbols.push(Symbol {
                name: (section.name).replace(|c: char| !c.is_ascii_alphanumeric(), "_"),
                binding: GLOBAL,
                section: at,
                ..Symbol::default()
            });
        }
        let mut end = section.data.len() as u64;
        for (start, index) in starts.into_iter().rev() {
            let symbol = &mut elf.symbols[index];
            if symbol.kind != FUNC || symbol.size == 0 {
                (symbol.kind, symbol.size) = (FUNC, end.saturating_sub(start));
                untyped += 1;
            }
            if symbol.binding == LOCAL && !is_text {
                symbol.binding = GLOBAL;
                local += 1;
            }
            end = start;
        }
    }
    if untyped > 0 {
        assumed
            .push("a symbol of code without a type or a size is a function up to the next".into());
    }
    if local > 0 {
        assumed.push("static functions outside .text are programs".into());
    }
}

/// The offsets in `.text` that its own code calls, or takes the addresses of.
fn referenced(elf: &Elf, text: usize) -> HashSet<u64> {
    let code = &elf.sections[text];
    let tables = elf.sections.iter().filter(|table| table.target == text);
    let relocations = tables.flat_map(|table| &table.relocations);
    let symbols: BTreeMap<_, _> =
        (relocations.map(|r| (r.offset, &elf.symbols[r.symbol]))).collect();
    let target = |offset| {
        let insn = code.insn(offset)?;
        let imm = i64::from(insn.imm);
        match symbols.get(&offset) {
            Some(symbol) if symbol.section != text => None,
            Some(symbol) if insn.is_local_call() => symbol.value.checked_add_signed(8 * imm + 8),
            Some(symbol) => symbol.value.checked_add_signed(imm),
            None if insn.is_local_call() => offset.checked_add_signed(8 * imm + 8),
            None => None,
        }
    };
    let offsets = (0..code.data.len() as u64).step_by(8);
    offsets.filter_map(target).collect()
}

/// Repeats for [`TEXT_PROGRAMS`] what `.BTF.ext` says of the functions and lines of `.text`.
fn copy_debug_info(ext: &[u8], types: &mut Types) -> Option<Vec<u8>> {
    let all = words(ext);
    let mut header = all.get(..*all.get(1)? as usize / 4)?.to_vec();
    let (start, name) = (header.len(), types.add_string(TEXT_PROGRAMS));
    let mut body = Vec::new();
    for place in header.get_mut(2..)?.chunks_exact_mut(2) {
        let old = (all.get(start + place[0] as usize / 4..)?).get(..place[1] as usize / 4)?;
        let mut new = old.to_vec();
        let mut rest = old.get(1..).unwrap_or_default();
        while let Some((&[section, count], after)) = rest.split_first_chunk() {
            let records;
            (records, rest) = after.split_at_checked(count as usize * (old[0] as usize / 4))?;
            if types.string(section) == ".text" {
                new.extend([name, count].iter().chain(records));
            }
        }
        place[0] = u32::try_from(4 * body.len()).ok()?;
        place[1] = u32::try_from(4 * new.len()).ok()?;
        body.extend(new);
    }
    let all = header.into_iter().chain(body);
    Some(all.flat_map(u32::to_le_bytes).collect())
}

/// Where all code is in `.text`, makes programs of the functions that no other one uses.
pub fn expose_text(elf: &mut Elf, types: &mut Types, assumed: &mut Vec<String>) -> Option<()> {
    let mut code = (0..elf.sections.len()).filter(|&at| elf.sections[at].is_code());
    let (Some(text), None) = (code.next(), code.next()) else {
        return Some(());
    };
    if elf.sections[text].name != ".text" {
        return Some(());
    }
    let referenced = referenced(elf, text);
    // libbpf looks for the target of a call in `.text`, so the copy needs no new relocations.
    let mut copy = elf.sections[text].clone();
    copy.name = TEXT_PROGRAMS.into();
    let copy = elf.add(copy);
    let is_table = |table: &&Section| table.target == text && !table.relocations.is_empty();
    if let Some(mut table) = elf.sections.iter().find(is_table).cloned() {
        (table.name, table.target) = (format!(".rel{TEXT_PROGRAMS}"), copy);
        elf.add(table);
    }
    for index in 0..elf.symbols.len() {
        let symbol = &elf.symbols[index];
        if symbol.section == text && symbol.kind == FUNC && !referenced.contains(&symbol.value) {
            assumed.push(format!("function {} in .text is a program", symbol.name));
            elf.symbols.push(Symbol {
                binding: GLOBAL,
                section: copy,
                ..symbol.clone()
            });
        }
    }
    if let Some(ext) = elf.find(".BTF.ext") {
        elf.sections[ext].data = copy_debug_info(&elf.sections[ext].data, types)?;
    }
    Some(())
}

/// Turns each use of a symbol that neither the object nor the kernel can define into a call that
/// the verifier refuses. So only the programs that reach one fail. Gives the symbols' names.
pub fn poison_undefined(elf: &mut Elf, types: &Types) -> Vec<String> {
    let mut external = HashSet::new();
    for (_, section) in types.all(sys::BTF_KIND_DATASEC) {
        if [".ksyms", ".kconfig"].contains(&types.string(section.name).as_str()) {
            let entries = section.rest.chunks(3).filter_map(|it| types.get(it[0]));
            external.extend(entries.map(|entry| types.string(entry.name)));
        }
    }
    let (mut names, mut calls) = (Vec::new(), BTreeMap::new());
    for (index, symbol) in elf.symbols.iter_mut().enumerate() {
        if symbol.section == 0 && !symbol.name.is_empty() && !external.contains(&symbol.name) {
            let number = i32::try_from(names.len()).unwrap_or(0);
            calls.insert(index, UNDEFINED_CALL.saturating_add(number));
            names.push(std::mem::take(symbol).name);
        }
    }
    elf.retain_relocations(|relocation, code, _| {
        let (Some(&number), Some(old)) =
            (calls.get(&relocation.symbol), code.insn(relocation.offset))
        else {
            return true;
        };
        let call = Insn::new(Insn::CALL, 0, 0, 0, number);
        code.set_insn(relocation.offset, call);
        if old.code == Insn::LOAD_WIDE {
            code.set_insn(relocation.offset + 8, call);
        }
        false
    });
    names
}
