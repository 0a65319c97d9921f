//! The assembler of seccomp filters for x86-64. It allocates nothing and takes no lock, so a
//! freestanding image and a freshly forked child can both use it.
//!
//! A filter finds a call's rules by binary search. Classic BPF jumps only forwards, so the code
//! is written from its end to its start, and each jump's target is known when it is written.

use core::marker::PhantomData;

use crate::split;

/// The most rules in a filter.
pub const MAX_RULES: usize = 256;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

// Opcodes of classic BPF, each with a constant operand.
const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP_IF_ABOVE: u16 = 0x25;
const JUMP_IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

/// `struct sock_filter`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Instruction {
    code: u16,
    if_true: u8,
    if_false: u8,
    constant: u32,
}

/// `struct sock_fprog`, whose address `seccomp(2)` takes.
#[repr(C)]
pub struct Program<'a> {
    len: u16,
    first: *const Instruction,
    buffer: PhantomData<&'a [Instruction]>,
}

/// What becomes of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// It runs.
    Allow,
    /// It fails with this error number.
    Errno(u16),
    /// It raises `SIGSYS`.
    Trap,
    /// It waits for the filter's listener.
    Notify,
    /// It ends the process.
    Kill,
}

impl Action {
    const fn value(self) -> u32 {
        match self {
            Self::Allow => 0x7fff_0000,
            Self::Errno(errno) => 0x0005_0000 | errno as u32,
            Self::Trap => 0x0003_0000,
            Self::Notify => 0x7fc0_0000,
            Self::Kill => 0x8000_0000,
        }
    }
}

/// A value that a condition tests.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    /// The low 32 bits of the argument at this index, for one that Linux narrows so.
    Low(u8),
    /// All 64 bits of the argument at this index.
    Whole(u8),
    /// The address after the `syscall` instruction.
    InstructionPointer,
}

impl Operand {
    /// The offsets of its low half, and of its high half if it has one.
    fn offsets(self) -> (u32, Option<u32>) {
        let argument = |index: u8| {
            assert!(index < 6, "a system call has six arguments");
            ARGUMENTS + 8 * u32::from(index)
        };
        match self {
            Self::Low(index) => (argument(index), None),
            Self::Whole(index) => (argument(index), Some(argument(index) + 4)),
            Self::InstructionPointer => (8, Some(12)),
        }
    }
}

/// A test of an operand, as an unsigned number.
#[derive(Clone, Copy, Debug)]
pub enum Condition<'a> {
    /// It is one of these values.
    OneOf(Operand, &'a [u32]),
    /// It is this value.
    Equal(Operand, u64),
    /// `(operand, mask, value)`: the operand's bits under the mask are the value.
    Masked(Operand, u64, u64),
    /// It is no less than this value.
    AtLeast(Operand, u64),
    /// It is less than this value.
    Below(Operand, u64),
}

/// What becomes of a call that meets all of some conditions.
#[derive(Clone, Copy, Debug)]
pub struct Rule<'a> {
    /// The call's number.
    pub call: u32,
    /// All must hold.
    pub conditions: &'a [Condition<'a>],
    /// What then becomes of the call.
    pub action: Action,
}

impl<'a> Rule<'a> {
    /// Lets a call run that meets all of `conditions`.
    pub const fn allow(call: u32, conditions: &'a [Condition<'a>]) -> Self {
        Self {
            call,
            conditions,
            action: Action::Allow,
        }
    }
}

/// A whole filter.
#[derive(Clone, Copy, Debug)]
pub struct Filter<'a> {
    /// What every call must meet before any rule applies, beside being one of x86-64.
    pub required: &'a [Condition<'a>],
    /// The rules of one call are alternatives, and the first that applies decides.
    pub rules: &'a [Rule<'a>],
    /// What becomes of a call to which no rule applies.
    pub otherwise: Action,
}

impl Filter<'_> {
    /// Writes the filter at the end of `buffer`.
    ///
    /// # Panics
    /// If it does not fit, or has more than [`MAX_RULES`] rules.
    pub fn assemble<'b>(&self, buffer: &'b mut [Instruction]) -> Program<'b> {
        let mut calls = [0; MAX_RULES];
        let mut count = 0;
        for rule in self.rules {
            if let Err(at) = calls[..count].binary_search(&rule.call) {
                count += 1;
                let shift = |call, slot: &mut u32| core::mem::replace(slot, call);
                calls[at..count].iter_mut().fold(rule.call, shift);
            }
        }
        let start = buffer.len();
        let mut code = Code { buffer, start };
        let otherwise = code.push(RETURN, self.otherwise.value());
        let search = code.search(&calls[..count], self.rules, otherwise);
        let rules = code.load(NUMBER, search);
        let required = code.all(self.required, rules, otherwise);
        code.branch(JUMP_IF_EQUAL, AUDIT_ARCH_X86_64, required, otherwise);
        code.push(LOAD, ARCHITECTURE);

        let Code { buffer, start } = code;
        Program {
            len: u16::try_from(buffer.len() - start).expect("the filter is too long"),
            first: buffer[start..].as_ptr(),
            buffer: PhantomData,
        }
    }
}

/// An instruction's index in the buffer.
type Label = usize;

/// The code so far, which is `buffer[start..]`. Each method puts more before it, and gives the
/// label at which to enter that.
struct Code<'b> {
    buffer: &'b mut [Instruction],
    start: Label,
}

impl Code<'_> {
    fn push(&mut self, code: u16, constant: u32) -> Label {
        self.start = self.start.checked_sub(1).expect("the filter is too long");
        self.buffer[self.start] = Instruction {
            code,
            constant,
            ..Instruction::default()
        };
        self.start
    }

    fn jump(&mut self, to: Label) -> Label {
        self.push(JUMP, split((to - self.start) as u64).0)
    }

    /// A conditional jump skips at most 255 instructions, so a longer one goes by a plain jump.
    fn branch(&mut self, code: u16, constant: u32, mut yes: Label, mut no: Label) -> Label {
        loop {
            match [yes, no].map(|to| u8::try_from(to - self.start)) {
                [Ok(if_true), Ok(if_false)] => {
                    let at = self.push(code, constant);
                    (self.buffer[at].if_true, self.buffer[at].if_false) = (if_true, if_false);
                    return at;
                }
                [Err(_), _] => yes = self.jump(yes),
                [_, Err(_)] => no = self.jump(no),
            }
        }
    }

    fn load(&mut self, offset: u32, then: Label) -> Label {
        if then != self.start {
            self.jump(then);
        }
        self.push(LOAD, offset)
    }

    /// Tests one half of an operand. A half that the operand lacks is zero.
    fn masked(&mut self, half: Option<u32>, mask: u32, value: u32, yes: Label, no: Label) -> Label {
        let Some(offset) = half.filter(|_| mask != 0) else {
            return if value == 0 { yes } else { no };
        };
        self.branch(JUMP_IF_EQUAL, value, yes, no);
        if mask != u32::MAX {
            self.push(AND, mask);
        }
        self.push(LOAD, offset)
    }

    fn condition(&mut self, condition: Condition<'_>, yes: Label, no: Label) -> Label {
        match condition {
            Condition::OneOf(operand, values) => {
                let (low, high) = operand.offsets();
                let compare = |next, &value| self.branch(JUMP_IF_EQUAL, value, yes, next);
                let first = values.iter().rfold(no, compare);
                let low = self.load(low, first);
                self.masked(high, u32::MAX, 0, low, no)
            }
            Condition::Equal(operand, value) => {
                self.condition(Condition::Masked(operand, u64::MAX, value), yes, no)
            }
            Condition::Masked(operand, mask, value) => {
                let ((low, high), mask, value) = (operand.offsets(), split(mask), split(value));
                let low = self.masked(Some(low), mask.0, value.0, yes, no);
                self.masked(high, mask.1, value.1, low, no)
            }
            Condition::AtLeast(operand, value) => {
                let ((low, high), value) = (operand.offsets(), split(value));
                self.branch(JUMP_IF_AT_LEAST, value.0, yes, no);
                let low = self.push(LOAD, low);
                let Some(high) = high else {
                    return if value.1 == 0 { low } else { no };
                };
                let not_above = self.branch(JUMP_IF_EQUAL, value.1, low, no);
                self.branch(JUMP_IF_ABOVE, value.1, yes, not_above);
                self.push(LOAD, high)
            }
            Condition::Below(operand, value) => {
                self.condition(Condition::AtLeast(operand, value), no, yes)
            }
        }
    }

    fn all(&mut self, conditions: &[Condition<'_>], yes: Label, no: Label) -> Label {
        let test = |next, &condition| self.condition(condition, next, no);
        conditions.iter().rfold(yes, test)
    }

    /// Finds the number in the accumulator among `calls`, which are sorted, and tries its rules.
    fn search(&mut self, calls: &[u32], rules: &[Rule<'_>], otherwise: Label) -> Label {
        match *calls {
            [] => otherwise,
            [call] => {
                let rules = rules.iter().filter(|rule| rule.call == call);
                let first = rules.rfold(otherwise, |next, rule| {
                    let action = self.push(RETURN, rule.action.value());
                    self.all(rule.conditions, action, next)
                });
                self.branch(JUMP_IF_EQUAL, call, first, otherwise)
            }
            _ => {
                let (lower, upper) = calls.split_at(calls.len() / 2);
                let [above, below] = [upper, lower].map(|it| self.search(it, rules, otherwise));
                self.branch(JUMP_IF_AT_LEAST, upper[0], above, below)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use fastrand::Rng;

    use super::*;

    /// `struct seccomp_data`, in words.
    type Data = [u64; 8];

    /// Runs classic BPF. Gives the result, and how many instructions ran.
    fn run(code: &[Instruction], data: &Data) -> (u32, usize) {
        let (mut at, mut accumulator) = (0, 0);
        for steps in 1.. {
            let it = code[at];
            let branch = |holds| usize::from(if holds { it.if_true } else { it.if_false });
            at += 1;
            match it.code {
                LOAD => {
                    let halves = split(data[it.constant as usize / 8]);
                    accumulator = [halves.0, halves.1][it.constant as usize / 4 % 2];
                }
                AND => accumulator &= it.constant,
                JUMP => at += it.constant as usize,
                JUMP_IF_EQUAL => at += branch(accumulator == it.constant),
                JUMP_IF_ABOVE => at += branch(accumulator > it.constant),
                JUMP_IF_AT_LEAST => at += branch(accumulator >= it.constant),
                RETURN => return (it.constant, steps),
                other => panic!("opcode {other:#x}"),
            }
        }
        unreachable!()
    }

    fn holds(condition: &Condition<'_>, data: &Data) -> bool {
        let read = |operand| match operand {
            Operand::Low(index) => data[2 + usize::from(index)] & 0xffff_ffff,
            Operand::Whole(index) => data[2 + usize::from(index)],
            Operand::InstructionPointer => data[1],
        };
        match *condition {
            Condition::OneOf(it, values) => values.iter().any(|&v| u64::from(v) == read(it)),
            Condition::Equal(it, value) => read(it) == value,
            Condition::Masked(it, mask, value) => read(it) & mask == value,
            Condition::AtLeast(it, value) => read(it) >= value,
            Condition::Below(it, value) => read(it) < value,
        }
    }

    fn meaning(filter: &Filter<'_>, data: &Data) -> Action {
        let (call, architecture) = split(data[0]);
        let all = |conditions: &[Condition<'_>]| conditions.iter().all(|it| holds(it, data));
        let is_eligible = architecture == AUDIT_ARCH_X86_64 && all(filter.required);
        let applies = |rule: &&Rule<'_>| is_eligible && rule.call == call && all(rule.conditions);
        let rule = filter.rules.iter().find(applies);
        rule.map_or(filter.otherwise, |rule| rule.action)
    }

    fn assembled(filter: &Filter<'_>) -> Vec<Instruction> {
        let mut buffer = std::vec![Instruction::default(); 1 << 14];
        let len = filter.assemble(&mut buffer).len;
        buffer.split_off(buffer.len() - usize::from(len))
    }

    /// Few values, so that conditions often hold.
    fn value(rng: &mut Rng) -> u64 {
        let [low, high] = [(); 2].map(|()| [0, 0, 1, 2, u32::MAX][rng.usize(..5)]);
        crate::join(low, high)
    }

    fn conditions(rng: &mut Rng, most: usize) -> &'static [Condition<'static>] {
        let count = rng.usize(..=most);
        let one = |_| {
            let operand = match rng.u8(..5) {
                0 => Operand::InstructionPointer,
                1 | 2 => Operand::Low(rng.u8(..6)),
                _ => Operand::Whole(rng.u8(..6)),
            };
            match rng.u8(..5) {
                0 => {
                    let len = [0, 1, 3, 3, 3, 3, 260][rng.usize(..7)];
                    let values = (0..len).map(|_| rng.u32(..=len));
                    Condition::OneOf(operand, values.collect::<Vec<_>>().leak())
                }
                1 => Condition::Equal(operand, value(rng)),
                2 => Condition::Masked(operand, value(rng), value(rng)),
                3 => Condition::AtLeast(operand, value(rng)),
                _ => Condition::Below(operand, value(rng)),
            }
        };
        (0..count).map(one).collect::<Vec<_>>().leak()
    }

    #[test]
    fn random_filters_mean_what_their_rules_say() {
        let (mut long_jumps, mut decided) = (0, 0);
        for seed in 0..200 {
            let rng = &mut Rng::with_seed(seed);
            let rules: Vec<_> = (0..rng.u16(..90))
                .map(|index| Rule {
                    call: rng.u32(..50),
                    conditions: conditions(rng, 3),
                    action: Action::Errno(index),
                })
                .collect();
            let filter = Filter {
                required: conditions(rng, 1),
                rules: &rules,
                otherwise: Action::Trap,
            };
            let code = assembled(&filter);
            let is_long = |it: &&Instruction| it.code == JUMP && it.constant > 255;
            long_jumps += code.iter().filter(is_long).count();
            for _ in 0..500 {
                let mut data: Data = core::array::from_fn(|_| value(rng));
                // Some are calls of x32, and some of i386.
                let call = rng.u32(..52) | (u32::from(rng.u8(..20) == 0) << 30);
                data[0] = crate::join(call, AUDIT_ARCH_X86_64 - u32::from(rng.u8(..20) == 0));
                let expected = meaning(&filter, &data);
                decided += usize::from(expected != Action::Trap);
                assert_eq!(run(&code, &data).0, expected.value(), "seed {seed}");
            }
        }
        assert!(long_jumps > 100 && decided > 1000);
    }

    #[test]
    fn a_call_is_found_among_64_in_a_dozen_instructions() {
        let rules: Vec<_> = (0..64).map(|call| Rule::allow(5 * call, &[])).collect();
        let code = assembled(&Filter {
            required: &[],
            rules: &rules,
            otherwise: Action::Kill,
        });
        for rule in rules {
            let data = [crate::join(rule.call, AUDIT_ARCH_X86_64); 8];
            let (result, steps) = run(&code, &data);
            assert!(result == Action::Allow.value() && steps <= 12);
        }
    }
}
