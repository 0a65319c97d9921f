//! A small BPF assembler. Statements end at a newline or a semicolon, and `#` starts a comment.
//!
//! ```text
//! again: r1 += -8; w2 = w3; r1 = u32[r6+4]; u64[r10-8] = r1; u8[r1+0] = 5; u64[r0+0] += r1
//! if r1 s> 5 goto again; goto again; call map_lookup_elem; call again; kfunc bpf_throw; exit
//! r1 = map hash; r1 = value data; r2 = function again; r0 = percpu r0; barrier
//! ```
//!
//! A function that starts with `global` is verified by itself, and takes a pointer to 8 bytes.

use std::collections::{BTreeMap, BTreeSet};

use limen_checker::insn::{ARITHMETIC, BARRIER, CONDITIONS, Insn, SIZES};

/// The helpers' numbers in `enum bpf_func_id`.
pub const HELPERS: [(&str, i32); 16] = [
    ("map_lookup_elem", 1),
    ("map_update_elem", 2),
    ("get_prandom_u32", 7),
    ("tail_call", 12),
    ("skb_load_bytes", 26),
    ("ringbuf_output", 130),
    ("ringbuf_reserve", 131),
    ("ringbuf_submit", 132),
    ("ringbuf_discard", 133),
    ("for_each_map_elem", 164),
    ("loop", 181),
    ("xdp_load_bytes", 189),
    ("dynptr_from_mem", 197),
    ("dynptr_read", 201),
    ("dynptr_write", 202),
    ("dynptr_data", 203),
];

/// `r1 = r1`, which marks a function as global.
pub const GLOBAL: Insn = Insn::new(0xbf, 1, 1, 0, 0);

/// `map` gives the number that stands for the name of a map or a kfunc.
pub fn assemble(text: &str, map: &mut dyn FnMut(&str) -> i32) -> Vec<Insn> {
    let mut labels = BTreeMap::new();
    let mut statements = Vec::new();
    let mut length = 0;
    for statement in text
        .lines()
        .flat_map(|line| line.split('#').next().unwrap().split(';'))
    {
        let mut words: Vec<_> = statement.split_whitespace().collect();
        while let Some(label) = words.first().and_then(|word| word.strip_suffix(':')) {
            assert!(labels.insert(label, length).is_none(), "two labels {label}");
            words.remove(0);
        }
        length += match words[..] {
            [] => continue,
            [_, "=", "map" | "value" | "function", _] => 2,
            _ => 1,
        };
        statements.push(words);
    }

    let mut code = Vec::new();
    for words in statements {
        let next = i32::try_from(code.len()).unwrap() + 1;
        let distance = |label| {
            labels
                .get(label)
                .unwrap_or_else(|| panic!("no label {label}"))
                - next
        };
        let near = |label| i16::try_from(distance(label)).unwrap();
        let insn = match words[..] {
            ["exit"] => Insn::new(0x95, 0, 0, 0, 0),
            ["global"] => GLOBAL,
            ["barrier"] => Insn::new(BARRIER, 0, 0, 0, 0),
            ["goto", label] => Insn::new(0x05, 0, 0, near(label), 0),
            ["kfunc", name] => Insn::new(0x85, 0, 2, 0, map(name)),
            ["call", name] => match HELPERS.iter().find(|helper| helper.0 == name) {
                Some(helper) => Insn::new(0x85, 0, 0, 0, helper.1),
                None => Insn::new(0x85, 0, 1, 0, distance(name)),
            },
            ["if", left, sign, right, "goto", label] => {
                let condition = CONDITIONS.iter().find(|row| row.2 == sign).expect(sign).1;
                let class = if left.starts_with('r') { 5 } else { 6 };
                binary(class | condition, left, right, near(label))
            }
            [dst, "=", "percpu", src] => binary(0xb7, dst, src, -1),
            [dst, "=", kind, name] => {
                let (source, imm) = match kind {
                    "map" => (1, map(name)),
                    "value" => (2, map(name)),
                    _ => (4, distance(name)),
                };
                code.push(Insn::new(0x18, register(dst).unwrap(), source, 0, imm));
                Insn::default()
            }
            [left, sign, right] => assignment(left, sign, right),
            _ => panic!("cannot assemble {words:?}"),
        };
        code.push(insn);
    }
    code
}

/// Where the functions of assembled code start.
pub fn functions(code: &[Insn]) -> Vec<usize> {
    let callees = code.iter().enumerate().filter_map(|(at, insn)| {
        matches!((insn.code, insn.registers >> 4), (0x85, 1) | (0x18, 4))
            .then(|| (at + 1).checked_add_signed(insn.imm as isize))?
    });
    callees
        .chain([0])
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

fn assignment(left: &str, sign: &str, right: &str) -> Insn {
    if let Some((size, base, off)) = place(right) {
        return Insn::new(0x61 | size, register(left).unwrap(), base, off, 0);
    }
    match (place(left), register(right)) {
        (Some((size, base, off)), Some(src)) => Insn::new(
            size | if sign == "+=" { 0xc3 } else { 0x63 },
            base,
            src,
            off,
            0,
        ),
        (Some((size, base, off)), None) => {
            Insn::new(0x62 | size, base, 0, off, right.parse().expect(right))
        }
        (None, _) => {
            let operation = ARITHMETIC.iter().find(|row| row.2 == sign).expect(sign).1;
            binary(
                operation | if left.starts_with('r') { 7 } else { 4 },
                left,
                right,
                0,
            )
        }
    }
}

fn binary(code: u8, left: &str, right: &str, off: i16) -> Insn {
    let dst = register(left).expect(left);
    match register(right) {
        Some(src) => Insn::new(code | 8, dst, src, off, 0),
        None => Insn::new(code, dst, 0, off, right.parse().expect(right)),
    }
}

fn register(word: &str) -> Option<u8> {
    word.strip_prefix(['r', 'w'])?.parse().ok()
}

/// The size bits, base and offset of `u32[r6+4]`.
fn place(word: &str) -> Option<(u8, u8, i16)> {
    let (bits, address) = word.strip_prefix('u')?.strip_suffix(']')?.split_once('[')?;
    let (size, _) = (0..)
        .zip(SIZES)
        .find(|(_, size)| Ok(size * 8) == bits.parse())?;
    let (base, off) = address.split_at(address.find(['+', '-'])?);
    Some((size << 3, register(base)?, off.parse().ok()?))
}
