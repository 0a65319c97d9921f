//! BPF instructions, as `bpf_prog_info.xlated_prog_insns` shows them.

use std::fmt;

/// The opcode of a speculation barrier.
pub const BARRIER: u8 = 0xc2;
/// The register that the kernel keeps for its own rewrites.
pub const AX: u8 = 12;

/// `struct bpf_insn` on a little-endian machine.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Insn {
    /// The opcode.
    pub code: u8,
    /// The destination register in the low four bits, and the source in the high four.
    pub registers: u8,
    /// The offset.
    pub off: i16,
    /// The immediate.
    pub imm: i32,
}

impl Insn {
    /// `goto +0`, which can take a barrier's place.
    pub const NOTHING: Self = Self::new(0x05, 0, 0, 0, 0);

    /// Takes apart the 8 bytes of an instruction, read as a little-endian number.
    pub const fn from_bits(bits: u64) -> Self {
        Self {
            code: bits as u8,
            registers: (bits >> 8) as u8,
            off: (bits >> 16) as i16,
            imm: (bits >> 32) as i32,
        }
    }

    /// Puts an instruction together.
    pub const fn new(code: u8, dst: u8, src: u8, off: i16, imm: i32) -> Self {
        Self {
            code,
            registers: dst | (src << 4),
            off,
            imm,
        }
    }
}

/// An arithmetic operation with two operands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "ARITHMETIC spells each")]
pub enum Alu {
    Add,
    Sub,
    Mul,
    Div,
    Or,
    And,
    Lsh,
    Rsh,
    Mod,
    Xor,
    Mov,
    Arsh,
    SignedDiv,
    SignedMod,
}

/// Each operation with its opcode bits and its spelling.
pub const ARITHMETIC: [(Alu, u8, &str); 14] = [
    (Alu::Add, 0x00, "+="),
    (Alu::Sub, 0x10, "-="),
    (Alu::Mul, 0x20, "*="),
    (Alu::Div, 0x30, "/="),
    (Alu::Or, 0x40, "|="),
    (Alu::And, 0x50, "&="),
    (Alu::Lsh, 0x60, "<<="),
    (Alu::Rsh, 0x70, ">>="),
    (Alu::Mod, 0x90, "%="),
    (Alu::Xor, 0xa0, "^="),
    (Alu::Mov, 0xb0, "="),
    (Alu::Arsh, 0xc0, "s>>="),
    // These two also have an offset of 1.
    (Alu::SignedDiv, 0x30, "s/="),
    (Alu::SignedMod, 0x90, "s%="),
];

/// The condition of a branch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "CONDITIONS spells each")]
pub enum Condition {
    Eq,
    Gt,
    Ge,
    Set,
    Ne,
    Sgt,
    Sge,
    Lt,
    Le,
    Slt,
    Sle,
}

/// Each condition with its opcode bits and its spelling.
pub const CONDITIONS: [(Condition, u8, &str); 11] = [
    (Condition::Eq, 0x10, "=="),
    (Condition::Gt, 0x20, ">"),
    (Condition::Ge, 0x30, ">="),
    (Condition::Set, 0x40, "&"),
    (Condition::Ne, 0x50, "!="),
    (Condition::Sgt, 0x60, "s>"),
    (Condition::Sge, 0x70, "s>="),
    (Condition::Lt, 0xa0, "<"),
    (Condition::Le, 0xb0, "<="),
    (Condition::Slt, 0xc0, "s<"),
    (Condition::Sle, 0xd0, "s<="),
];

/// The sizes of an access in bytes, by bits 3 and 4 of its opcode.
pub const SIZES: [usize; 4] = [4, 2, 1, 8];

#[derive(Debug, Clone, Copy)]
pub(crate) enum Operand {
    Register(usize),
    Immediate(i32),
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Place {
    pub base: usize,
    pub off: i16,
    pub size: usize,
}

/// A decoded instruction. Targets are absolute.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Op {
    Alu {
        alu: Alu,
        wide: bool,
        dst: usize,
        src: Operand,
    },
    Negate {
        wide: bool,
        dst: usize,
    },
    Swap {
        dst: usize,
        bits: u32,
    },
    SignExtend {
        wide: bool,
        dst: usize,
        src: usize,
        bits: u32,
    },
    PerCpu {
        dst: usize,
        src: usize,
    },
    Constant {
        dst: usize,
        bits: u64,
    },
    Map {
        dst: usize,
        id: u32,
    },
    MapValue {
        dst: usize,
        id: u32,
        off: i32,
    },
    Function {
        dst: usize,
        start: usize,
        function: u16,
    },
    /// The second half of any of the four above.
    Continued,
    Load {
        dst: usize,
        from: Place,
        signed: bool,
    },
    Store {
        to: Place,
        src: Operand,
    },
    /// An exchange is a move that fetches.
    Atomic {
        alu: Alu,
        fetches: bool,
        to: Place,
        src: usize,
    },
    CompareExchange {
        to: Place,
        src: usize,
    },
    Jump {
        to: usize,
    },
    Branch {
        condition: Condition,
        wide: bool,
        left: usize,
        right: Operand,
        to: usize,
    },
    Call {
        to: usize,
        function: usize,
    },
    Helper(i32),
    Exit,
    Barrier,
}

/// Decodes a program, or gives the position of the first instruction that has no model.
pub(crate) fn decode(code: &[Insn], functions: usize) -> Result<Vec<Op>, usize> {
    // A function that ends by throwing hides the start of the next.
    let is_far_call = |insn: &Insn| (insn.code, insn.registers >> 4, insn.off) == (0x85, 1, 0);
    let starts: Vec<_> = function_starts(code).collect();
    match code.iter().position(is_far_call) {
        Some(at) if starts.len() != functions => return Err(at),
        _ => {}
    }
    let mut ops = Vec::with_capacity(code.len());
    while ops.len() < code.len() {
        let at = ops.len();
        ops.push(decode_one(code, &starts, at).ok_or(at)?);
        if code[at].code == 0x18 {
            ops.push(Op::Continued);
        }
    }
    Ok(ops)
}

/// The kernel has removed dead code, so a function starts wherever the code before cannot lead.
fn function_starts(program: &[Insn]) -> impl Iterator<Item = usize> {
    let mut end = 0;
    (0..program.len()).filter(move |&at| {
        let (Insn { code, off, imm, .. }, is_start) = (program[at], at >= end);
        let furthest = match code {
            0x95 => 0,
            0x05 => isize::from(off) + 1,
            0x06 => imm as isize + 1,
            0x85 => 1,
            _ if matches!(code & 7, 5 | 6) => isize::from(off.max(0)) + 1,
            _ => 1,
        };
        end = end.max((at + 1).saturating_add_signed(furthest));
        is_start
    })
}

fn decode_one(program: &[Insn], starts: &[usize], at: usize) -> Option<Op> {
    let Insn {
        code,
        registers,
        off,
        imm,
    } = program[at];
    let (dst, src) = (usize::from(registers & 15), usize::from(registers >> 4));
    // Register 11 points to arguments on the stack.
    if [dst, src]
        .iter()
        .any(|&register| register > 10 && register != AX.into())
    {
        return None;
    }
    let target = |by: i32| {
        (at + 1)
            .checked_add_signed(by as isize)
            .filter(|&to| to < program.len())
    };
    let operand = match code & 8 {
        0 => Operand::Immediate(imm),
        _ => Operand::Register(src),
    };
    let place = |base| Place {
        base,
        off,
        size: SIZES[usize::from((code >> 3) & 3)],
    };
    Some(match code {
        BARRIER => Op::Barrier,
        0x18 => {
            let high = program.get(at + 1)?.imm;
            match src {
                0 => Op::Constant {
                    dst,
                    bits: u64::from(imm as u32) | ((high as u64) << 32),
                },
                1 => Op::Map {
                    dst,
                    id: imm as u32,
                },
                2 => Op::MapValue {
                    dst,
                    id: imm as u32,
                    off: high,
                },
                4 => Op::Function {
                    dst,
                    start: target(imm)?,
                    function: high.try_into().ok()?,
                },
                _ => return None,
            }
        }
        0x05 => Op::Jump {
            to: target(off.into())?,
        },
        0x06 => Op::Jump { to: target(imm)? },
        0x85 if src == 0 || src == 2 => Op::Helper(imm),
        0x85 if src == 1 => Op::Call {
            to: match off {
                // The dump gives 0 for a distance that does not fit.
                0 => *starts.get(usize::try_from(imm).ok()?)?,
                _ => target(off.into())?,
            },
            function: imm.try_into().ok()?,
        },
        0x95 => Op::Exit,
        0x84 | 0x87 => Op::Negate {
            wide: code == 0x87,
            dst,
        },
        0xd7 | 0xdc if matches!(imm, 16 | 32 | 64) => Op::Swap {
            dst,
            bits: imm as u32,
        },
        0xbf if off == -1 => Op::PerCpu { dst, src },
        0xbc | 0xbf if matches!(off, 8 | 16 | 32) => Op::SignExtend {
            wide: code == 0xbf,
            dst,
            src,
            bits: off as u32,
        },
        // The kernel's own prologues clear a register so, whatever it held.
        0xac | 0xaf if dst == src => Op::Alu {
            alu: Alu::Mov,
            wide: true,
            dst,
            src: Operand::Immediate(0),
        },
        // To little-endian is to cut.
        0xd4 if imm == 16 || imm == 32 => Op::Alu {
            alu: Alu::And,
            wide: false,
            dst,
            src: Operand::Immediate(if imm == 16 { 0xffff } else { -1 }),
        },
        0xc3 | 0xdb if imm == 0xf1 => Op::CompareExchange {
            to: place(dst),
            src,
        },
        0xc3 | 0xdb => Op::Atomic {
            alu: match imm {
                0xe1 => Alu::Mov,
                _ => {
                    ARITHMETIC
                        .iter()
                        .find(|row| i32::from(row.1) == imm & !1)?
                        .0
                }
            },
            fetches: imm & 1 == 1,
            to: place(dst),
            src,
        },
        _ => match (code & 7, code & 0xe0) {
            (1, mode @ (0x60 | 0x80)) => Op::Load {
                dst,
                from: place(src),
                signed: mode == 0x80,
            },
            (2, 0x60) => Op::Store {
                to: place(dst),
                src: Operand::Immediate(imm),
            },
            (3, 0x60) => Op::Store {
                to: place(dst),
                src: Operand::Register(src),
            },
            (class @ (4 | 7), _) if off == 0 || off == 1 => Op::Alu {
                alu: ARITHMETIC[12 * off as usize..]
                    .iter()
                    .find(|row| row.1 == code & 0xf0)?
                    .0,
                wide: class == 7,
                dst,
                src: operand,
            },
            (class @ (5 | 6), _) => Op::Branch {
                condition: CONDITIONS.iter().find(|row| row.1 == code & 0xf0)?.0,
                wide: class == 5,
                left: dst,
                right: operand,
                to: target(off.into())?,
            },
            _ => return None,
        },
    })
}

/// Shows translated code, one numbered instruction a line.
pub fn listing(code: &[Insn]) -> String {
    let starts: Vec<_> = function_starts(code).collect();
    let line = |(at, insn): (usize, &Insn)| match decode_one(code, &starts, at) {
        Some(Op::Barrier) => format!("{at:5}: barrier {:#x} for {}\n", insn.off, insn.imm),
        Some(op) => format!("{at:5}: {op}\n"),
        None if insn.code == 0 => String::new(),
        None => format!("{at:5}: {insn:x?}\n"),
    };
    code.iter().enumerate().map(line).collect()
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "u{}[r{}{:+}]", self.size * 8, self.base, self.off)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |wide, register| format!("{}{register}", if wide { 'r' } else { 'w' });
        let show = |wide, operand| match operand {
            Operand::Register(register) => name(wide, register),
            Operand::Immediate(imm) => imm.to_string(),
        };
        match *self {
            Op::Alu {
                alu,
                wide,
                dst,
                src,
            } => {
                let sign = ARITHMETIC[alu as usize].2;
                write!(f, "{} {sign} {}", name(wide, dst), show(wide, src))
            }
            Op::Negate { wide, dst } => write!(f, "negate {}", name(wide, dst)),
            Op::Swap { dst, bits } => write!(f, "swap{bits} r{dst}"),
            Op::PerCpu { dst, src } => write!(f, "r{dst} = percpu r{src}"),
            Op::Constant { dst, bits } => write!(f, "r{dst} = {bits:#x}"),
            Op::Map { dst, id } => write!(f, "r{dst} = map {id}"),
            Op::MapValue { dst, id, off } => write!(f, "r{dst} = value {id} {off:+}"),
            Op::Function { dst, start, .. } => write!(f, "r{dst} = function {start}"),
            Op::SignExtend {
                wide,
                dst,
                src,
                bits,
            } => {
                write!(f, "{} = (s{bits})r{src}", name(wide, dst))
            }
            Op::Continued => Ok(()),
            Op::Load {
                dst,
                from,
                signed: false,
            } => write!(f, "r{dst} = {from}"),
            Op::Load { dst, from, .. } => write!(f, "r{dst} = signed {from}"),
            Op::Store { to, src } => write!(f, "{to} = {}", show(true, src)),
            Op::Atomic { alu, to, src, .. } => {
                write!(f, "{to} {} r{src}", ARITHMETIC[alu as usize].2)
            }
            Op::CompareExchange { to, src } => write!(f, "r0 = cmpxchg {to}, r{src}"),
            Op::Jump { to } => write!(f, "goto {to}"),
            Op::Branch {
                condition,
                wide,
                left,
                right,
                to,
            } => {
                let sign = CONDITIONS[condition as usize].2;
                write!(
                    f,
                    "if {} {sign} {} goto {to}",
                    name(wide, left),
                    show(wide, right)
                )
            }
            Op::Call { to, .. } => write!(f, "call {to}"),
            Op::Helper(imm) => write!(f, "call helper {imm}"),
            Op::Exit => f.write_str("exit"),
            Op::Barrier => f.write_str("barrier"),
        }
    }
}
