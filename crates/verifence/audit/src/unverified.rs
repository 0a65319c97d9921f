//! Finds the read-only variables whose values keep the verifier from some code.
//!
//! The verifier knows what such a variable holds, and follows only the side of a branch that this
//! value takes. Here constants are propagated through the registers to find those branches.

use std::collections::BTreeSet;

use libbpf_rs::libbpf_sys as sys;
use limen_bpf::Insn;

/// A variable in a read-only section.
pub struct Variable {
    pub name: String,
    /// The descriptor of its section's map.
    pub map: i32,
    pub offset: i64,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Value {
    Unknown,
    /// A map's descriptor and an offset in its value.
    Address(i32, i64),
    /// With the index of the variable that it comes from, if any.
    Number(u64, Option<usize>),
}

type Registers = [Value; 16];

fn operand(insn: Insn, registers: &Registers) -> Value {
    if insn.code & 8 == 0 {
        let bits = i64::from(insn.imm).to_le_bytes();
        return Value::Number(u64::from_le_bytes(bits), None);
    }
    registers[usize::from(insn.src())]
}

fn signed(bits: u64, wide: bool) -> i64 {
    let unused = if wide { 0 } else { 32 };
    i64::from_le_bytes(bits.to_le_bytes()) << unused >> unused
}

fn compute(insn: Insn, left: Value, right: Value) -> Value {
    let wide = insn.code & 7 == 7;
    let mask = if wide { u64::MAX } else { u32::MAX.into() };
    let (left, right, origin) = match (u32::from(insn.code & 0xf0), left, right) {
        _ if insn.off != 0 => return Value::Unknown,
        (sys::BPF_MOV, _, right) if wide => return right,
        (sys::BPF_MOV, _, Value::Number(bits, origin)) => {
            return Value::Number(bits & mask, origin);
        }
        (sys::BPF_ADD, Value::Address(map, at), Value::Number(by, _)) if wide => {
            return Value::Address(map, at.wrapping_add(signed(by, true)));
        }
        (_, Value::Number(left, one), Value::Number(right, other)) => {
            (left & mask, right & mask, one.or(other))
        }
        _ => return Value::Unknown,
    };
    let shift = right & if wide { 63 } else { 31 };
    let bits = match u32::from(insn.code & 0xf0) {
        sys::BPF_ADD => left.wrapping_add(right),
        sys::BPF_SUB => left.wrapping_sub(right),
        sys::BPF_MUL => left.wrapping_mul(right),
        sys::BPF_OR => left | right,
        sys::BPF_AND => left & right,
        sys::BPF_XOR => left ^ right,
        sys::BPF_LSH => left << shift,
        sys::BPF_RSH => left >> shift,
        sys::BPF_ARSH => u64::from_le_bytes((signed(left, wide) >> shift).to_le_bytes()),
        _ => return Value::Unknown,
    };
    Value::Number(bits & mask, origin)
}

fn load(insn: Insn, from: Value, variables: &[Variable]) -> Option<Value> {
    let (Value::Address(map, at), 0x60) = (from, insn.code & 0xe0) else {
        return None;
    };
    let size = [4, 2, 1, 8][usize::from((insn.code >> 3) & 3)];
    let mut own = variables.iter().enumerate().filter(|(_, v)| v.map == map);
    own.find_map(|(index, variable)| {
        let start = at
            .wrapping_add(insn.off.into())
            .wrapping_sub(variable.offset);
        let bytes = (variable.bytes.get(usize::try_from(start).ok()?..)?).get(..size)?;
        let bits = (bytes.iter().rev()).fold(0, |all, &byte| (all << 8) | u64::from(byte));
        Some(Value::Number(bits, Some(index)))
    })
}

/// Whether a branch is taken, if a variable decides that, and which one does.
fn decide(insn: Insn, registers: &Registers) -> Option<(bool, usize)> {
    let (Value::Number(left, one), Value::Number(right, other)) =
        (registers[usize::from(insn.dst())], operand(insn, registers))
    else {
        return None;
    };
    let [left, right] = [left, right].map(|bits| signed(bits, insn.code & 7 == 5));
    let unsigned = left.to_be_bytes().cmp(&right.to_be_bytes());
    let taken = match u32::from(insn.code & 0xf0) {
        sys::BPF_JEQ => left == right,
        sys::BPF_JNE => left != right,
        sys::BPF_JSET => left & right != 0,
        sys::BPF_JGT => unsigned.is_gt(),
        sys::BPF_JGE => unsigned.is_ge(),
        sys::BPF_JLT => unsigned.is_lt(),
        sys::BPF_JLE => unsigned.is_le(),
        sys::BPF_JSGT => left > right,
        sys::BPF_JSGE => left >= right,
        sys::BPF_JSLT => left < right,
        sys::BPF_JSLE => left <= right,
        _ => return None,
    };
    Some((taken, one.or(other)?))
}

struct Flow<'a> {
    code: &'a [Insn],
    variables: &'a [Variable],
    /// What is known before each instruction that can be reached.
    before: Vec<Option<Registers>>,
    pending: BTreeSet<usize>,
}

fn target(at: usize, distance: i32) -> usize {
    (at + 1).wrapping_add_signed(distance as isize)
}

fn is_branch(insn: Insn) -> bool {
    matches!(insn.code & 7, 5 | 6) && !matches!(insn.code & 0xf0, 0x00 | 0x80 | 0x90)
}

impl Flow<'_> {
    fn reach(&mut self, at: usize, mut registers: Registers) {
        let Some(known) = self.before.get_mut(at) else {
            return;
        };
        for (new, old) in registers.iter_mut().zip(known.iter().flatten()) {
            if new != old {
                *new = Value::Unknown;
            }
        }
        if known.replace(registers) != Some(registers) {
            self.pending.insert(at);
        }
    }

    fn step(&mut self, at: usize, mut registers: Registers) {
        let insn = self.code[at];
        let (dst, src) = (usize::from(insn.dst()), usize::from(insn.src()));
        match insn.code {
            Insn::EXIT => return,
            0x05 => return self.reach(target(at, insn.off.into()), registers),
            0x06 => return self.reach(target(at, insn.imm), registers),
            Insn::CALL => {
                if insn.is_local_call() {
                    self.reach(target(at, insn.imm), registers);
                }
                registers[..6].fill(Value::Unknown);
            }
            Insn::LOAD_WIDE => {
                let high = self.code.get(at + 1).map_or(0, |next| next.imm);
                registers[dst] = match u32::from(insn.src()) {
                    sys::BPF_PSEUDO_MAP_VALUE => Value::Address(insn.imm, high.into()),
                    _ => Value::Unknown,
                };
                if u32::from(insn.src()) == sys::BPF_PSEUDO_FUNC {
                    self.reach(target(at, insn.imm), [Value::Unknown; 16]);
                }
                return self.reach(at + 2, registers);
            }
            _ if is_branch(insn) => {
                let taken = decide(insn, &registers).map(|(taken, _)| taken);
                if taken != Some(false) {
                    self.reach(target(at, insn.off.into()), registers);
                }
                if taken == Some(true) {
                    return;
                }
            }
            code => match code & 7 {
                // The old loads from a packet are calls.
                0 => registers[..6].fill(Value::Unknown),
                1 => {
                    let value = load(insn, registers[src], self.variables);
                    registers[dst] = value.unwrap_or(Value::Unknown);
                }
                // An atomic operation may fetch into any of these.
                3 if code & 0xe0 == 0xc0 => [0, dst, src]
                    .iter()
                    .for_each(|&at| registers[at] = Value::Unknown),
                4 | 7 => registers[dst] = compute(insn, registers[dst], operand(insn, &registers)),
                _ => {}
            },
        }
        self.reach(at + 1, registers);
    }
}

/// The indices of the variables that decide a branch whose other side nothing reaches.
pub fn deciding(code: &[Insn], variables: &[Variable]) -> BTreeSet<usize> {
    let mut flow = Flow {
        code,
        variables,
        before: vec![None; code.len()],
        pending: BTreeSet::new(),
    };
    flow.reach(0, [Value::Unknown; 16]);
    while let Some(at) = flow.pending.pop_first() {
        flow.step(at, flow.before[at].unwrap_or([Value::Unknown; 16]));
    }
    let hides_code = |(at, &insn): (usize, &Insn)| {
        let (taken, variable) =
            decide(insn, flow.before[at].as_ref().filter(|_| is_branch(insn))?)?;
        let other = target(at, if taken { 0 } else { insn.off.into() });
        flow.before.get(other)?.is_none().then_some(variable)
    };
    code.iter().enumerate().filter_map(hides_code).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_named_only_where_it_hides_code() {
        let i = Insn::new;
        let code = |condition| {
            let test = [i(0x18, 1, 2, 0, 9), i(0, 0, 0, 0, 4), i(0x71, 1, 1, 0, 0)];
            let rest = [
                i(condition, 1, 0, 1, 0),
                i(0xb7, 0, 0, 0, 1),
                i(0x95, 0, 0, 0, 0),
            ];
            [test, rest].concat()
        };
        let variables = |value| {
            [0, 4].map(|offset| Variable {
                name: String::new(),
                map: 9,
                offset,
                bytes: vec![value],
            })
        };
        assert_eq!(deciding(&code(0x15), &variables(0)), [1].into());
        assert_eq!(deciding(&code(0x15), &variables(1)), [].into());
        assert_eq!(deciding(&code(0x56), &variables(1)), [1].into());
    }
}
