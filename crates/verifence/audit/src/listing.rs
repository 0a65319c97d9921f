//! Shows translated code in the verifier's own notation.

use limen_bpf::Insn;

use crate::{Barrier, Source, Translation};

const ARITHMETIC: [&str; 13] = [
    "+=", "-=", "*=", "/=", "|=", "&=", "<<=", ">>=", "", "%=", "^=", "=", "s>>=",
];
const CONDITIONS: [&str; 14] = [
    "", "==", ">", ">=", "&", "!=", "s>", "s>=", "", "", "<", "<=", "s<", "s<=",
];

/// A line of a listing.
pub enum Line<'a> {
    /// The source of the instructions that follow.
    Source(&'a Source),
    /// A barrier, which has its position.
    Barrier(&'a Barrier),
    /// Any other instruction, with its position.
    Instruction(u32, String),
}

fn place(insn: Insn, base: u8) -> String {
    let sign = if insn.code & 0xe0 == 0x80 { 's' } else { 'u' };
    let bits = [32, 16, 8, 64][usize::from((insn.code >> 3) & 3)];
    format!("({sign}{bits} *)(r{base} {:+})", insn.off)
}

/// The destination, and the register or the immediate that goes with it.
fn operands(insn: Insn, wide: bool) -> (String, String) {
    let prefix = if wide { 'r' } else { 'w' };
    let source = match insn.code & 8 {
        0 => insn.imm.to_string(),
        _ => format!("{prefix}{}", insn.src()),
    };
    (format!("{prefix}{}", insn.dst()), source)
}

fn arithmetic(insn: Insn) -> Option<String> {
    let (dst, src) = operands(insn, insn.code & 7 == 7);
    Some(match (insn.code >> 4, insn.off) {
        (8, _) => format!("{dst} = -{dst}"),
        (13, _) => {
            let order = match insn.code {
                0xd4 => "le",
                0xdc => "be",
                _ => "bswap",
            };
            format!("r{0} = {order}{1} r{0}", insn.dst(), insn.imm)
        }
        (11, -1) => format!("{dst} = &(void __percpu *)({src})"),
        (11, 1) => format!("{dst} = addr_space_cast({src}, {:#x})", insn.imm),
        (11, bits @ 8..) => format!("{dst} = (s{bits}){src}"),
        (op, off) => {
            let sign = if off == 1 { "s" } else { "" };
            format!("{dst} {sign}{} {src}", ARITHMETIC.get(usize::from(op))?)
        }
    })
}

fn atomic(insn: Insn) -> Option<String> {
    let (dst, src, at) = (insn.dst(), insn.src(), place(insn, insn.dst()));
    Some(match insn.imm {
        0x100 => format!("r{dst} = load_acquire({})", place(insn, src)),
        0x110 => format!("store_release({at}, r{src})"),
        0xe1 => format!("r{src} = atomic_xchg({at}, r{src})"),
        0xf1 => format!("r0 = atomic_cmpxchg({at}, r0, r{src})"),
        op => {
            let sign = ARITHMETIC.get(usize::try_from(op >> 4).ok()?)?;
            let fetch = if op & 1 == 1 { ", fetching" } else { "" };
            format!("lock *{at} {sign} r{src}{fetch}")
        }
    })
}

impl Translation {
    fn wide(&self, insn: Insn, high: i32) -> String {
        let map = self
            .maps
            .iter()
            .find(|map| Ok(map.id) == insn.imm.try_into());
        let map = map.map_or("?", |map| &map.name);
        let value = match insn.src() {
            1 => format!("map[{map}]"),
            2 => format!("map[{map}][0]+{high}"),
            4 => "function".into(),
            _ if high == 0 => format!("{:#x}", insn.imm),
            _ => format!("{high:#x}{:08x}", insn.imm),
        };
        format!("r{} = {value}", insn.dst())
    }

    fn jump(&self, insn: Insn, at: u32) -> Option<String> {
        let target = |distance: i32| i64::from(at) + 1 + i64::from(distance);
        let near = target(insn.off.into());
        Some(match insn.code {
            0x05 => format!("goto {near}"),
            0x06 => format!("goto {}", target(insn.imm)),
            0x0d => format!("gotox r{}", insn.dst()),
            0xe5 => format!("may_goto {near}"),
            Insn::EXIT => "exit".into(),
            // The kernel gives no distance that does not fit 16 bits.
            Insn::CALL if insn.is_local_call() && insn.off == 0 => {
                format!("call function {}", insn.imm)
            }
            Insn::CALL if insn.is_local_call() => format!("call {near}"),
            Insn::CALL => match self.calls.get(&insn.imm) {
                Some(name) => format!("call {name}"),
                None => format!("call unknown#{}", insn.imm),
            },
            code => {
                let (left, right) = operands(insn, code & 7 == 5);
                let sign = CONDITIONS.get(usize::from(code >> 4))?;
                format!("if {left} {sign} {right} goto {near}")
            }
        })
    }

    fn instruction(&self, at: u32) -> String {
        let word = |at: u32| Insn::from_bits(self.code.get(at as usize).copied().unwrap_or(0));
        let insn = word(at);
        let (dst, src) = (insn.dst(), insn.src());
        let text = match insn.code & 7 {
            0 => (insn.code == Insn::LOAD_WIDE).then(|| self.wide(insn, word(at + 1).imm)),
            1 => Some(format!("r{dst} = *{}", place(insn, src))),
            2 => Some(format!("*{} = {}", place(insn, dst), insn.imm)),
            3 if insn.code & 0xe0 == 0xc0 => atomic(insn),
            3 => Some(format!("*{} = r{src}", place(insn, dst))),
            4 | 7 => arithmetic(insn),
            _ => self.jump(insn, at),
        };
        text.unwrap_or_else(|| format!("unknown {:#018x}", insn.to_bits()))
    }

    /// Each instruction, after its line of source where that changes.
    pub fn listing<'a>(&'a self, barriers: &'a [Barrier]) -> Vec<Line<'a>> {
        let (mut listing, mut shown) = (Vec::new(), None);
        // The second half of a 64-bit immediate has no opcode.
        for (at, _) in (0..).zip(&self.code).filter(|(_, bits)| *bits & 0xff != 0) {
            let source = self.lines.range(..=at).next_back().map(|(_, line)| line);
            if std::mem::replace(&mut shown, source) != source {
                listing.extend(source.map(Line::Source));
            }
            listing.push(match barriers.binary_search_by_key(&at, |b| b.position) {
                Ok(index) => Line::Barrier(&barriers[index]),
                Err(_) => Line::Instruction(at, self.instruction(at)),
            });
        }
        listing
    }
}
