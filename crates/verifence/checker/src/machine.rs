//! The interpreter, and its search through speculative paths.

use std::collections::HashMap;
use std::fmt::Write;
use std::hash::{BuildHasherDefault, Hash, Hasher};

use crate::callbacks::Rounds;
use crate::heap::Heap;
use crate::insn::{self, AX, Alu, Condition, Op, Operand};
use crate::program::{Bounds, Input, MapKind, OtherFields, Program};
use crate::report::{Error, Fault, Report, Stop, Violation};
use crate::stack::{Caller, Fingerprint, Stack};
use crate::value::{Object, Tag, Value, compare, compute, sign_extend};

/// The most instructions that a real path may run.
const LONGEST_PATH: u32 = 1 << 20;
/// `BPF_MAX_VAR_OFF` for a pointer's constant offset, and as much for its variable one.
const FURTHEST: u64 = 1 << 30;
/// Where the kernel's half of the address space starts.
const KERNEL_START: u64 = 0xffff_8000_0000_0000;
/// How many instructions of the real path a witness shows.
const PRELUDE: usize = 24;

/// Runs a program on each input, and on the way follows each speculative path within `bounds`.
///
/// # Errors
///
/// If there is no input, if something has no model, or if a real path is at fault.
pub fn check(program: &Program, inputs: &[Input], bounds: Bounds) -> Result<Report, Error> {
    let unmodelled = |at, what| Error::Unmodelled { at, what };
    let ops = insn::decode(&program.code, program.frames.len())
        .map_err(|at| unmodelled(at, "this instruction"))?;
    if inputs.is_empty() {
        return Err(unmodelled(0, "a run without an input"));
    }
    let mut report = Report {
        reached: vec![false; ops.len()],
        reached_speculatively: vec![false; ops.len()],
        ..Report::default()
    };
    for input in inputs {
        if report.violations.len() >= bounds.violations.max(1) {
            break;
        }
        let mut machine = Machine {
            program,
            input,
            bounds,
            cpu: Cpu {
                pc: 0,
                registers: [Value::UNSET; 13],
                frame: 0,
                records: 0,
                reserved: 0,
                item: 0,
                calls: 0,
                tail_calls: 0,
                out_of_bounds: false,
                endless: None,
            },
            at: 0,
            stack: Stack::new(program.perfmon),
            heap: Heap::new(program, &ops, input),
            ops: &ops,
            depth: 0,
            left: LONGEST_PATH,
            trace: Vec::new(),
            explored: HashMap::default(),
            report: &mut report,
        };
        match machine.run_real_path() {
            Ok(returned) => report.returned.push(returned),
            Err(Stop::Fault(fault)) => return Err(Error::Architectural(machine.violation(fault))),
            Err(Stop::Error(error)) => return Err(*error),
        }
    }
    Ok(report)
}

/// What a speculative path can change, but for the stack.
#[derive(Clone, Copy, Hash)]
pub struct Cpu {
    pub pc: usize,
    pub registers: [Value; 13],
    pub frame: u32,
    /// A bit for each record that is reserved and not released.
    pub records: u64,
    /// How many records there have been.
    pub reserved: u8,
    /// What an iterator has last given.
    pub item: u64,
    /// How many helpers have made something up.
    pub calls: u32,
    pub tail_calls: u8,
    /// The helper that has just returned reached outside its object.
    pub out_of_bounds: bool,
    /// The backward branch that this path predicts to be taken, each time.
    endless: Option<usize>,
}

impl Cpu {
    /// What the return from any call does to the registers.
    pub fn return_with(&mut self, result: Value) {
        self.registers[0] = result;
        self.registers[1..=5].fill(Value::UNSET);
        self.registers[usize::from(AX)] = Value::UNSET;
    }
}

/// How the CPU goes wrong.
#[derive(Debug, Clone, Copy)]
pub enum Misprediction {
    Branch,
    Bypass { store: usize },
    InsideHelper,
}

enum Event {
    Ran(usize),
    Speculated(Misprediction),
}

pub struct Machine<'a> {
    pub program: &'a Program,
    pub input: &'a Input,
    pub bounds: Bounds,
    pub cpu: Cpu,
    /// The instruction that is running. `cpu.pc` is the next.
    pub at: usize,
    pub stack: Stack,
    pub heap: Heap,
    ops: &'a [Op],
    /// How many mispredictions this path has.
    depth: u32,
    /// How many more instructions it may run.
    left: u32,
    trace: Vec<Event>,
    /// For each state after a misprediction, the `depth` and `left` that it was explored with.
    explored: HashMap<u64, (u32, u32), BuildHasherDefault<Fingerprint>>,
    report: &'a mut Report,
}

impl Machine<'_> {
    pub fn speculating(&self) -> bool {
        self.depth > 0
    }

    pub fn may_speculate(&self) -> bool {
        self.depth < self.bounds.depth
            && (self.depth == 0 || self.report.speculated <= self.bounds.budget)
            && self.report.violations.len() < self.bounds.violations.max(1)
    }

    pub fn end_path(&mut self) {
        self.left = 0;
    }

    /// For when the heap changes, which a state's fingerprint leaves out.
    pub fn forget_states(&mut self) {
        self.explored.clear();
    }

    pub fn unmodelled(&self, what: &'static str) -> Stop {
        Stop::Error(Box::new(Error::Unmodelled { at: self.at, what }))
    }

    /// Finishes the running instruction with `wrongly`, follows that path to its end, and undoes it.
    pub fn speculate(
        &mut self,
        misprediction: Misprediction,
        wrongly: &dyn Fn(&mut Self) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        if !self.may_speculate() {
            return Ok(());
        }
        let saved = (self.cpu, self.at, self.depth, self.left);
        let (mark, events) = (self.stack.mark(), self.trace.len());
        if !self.speculating() {
            self.left = self.bounds.window;
        }
        self.depth += 1;
        self.trace.push(Event::Speculated(misprediction));
        match wrongly(self).and_then(|()| self.run_speculative_path()) {
            Ok(()) => {}
            Err(Stop::Fault(fault)) => {
                let mut known = self.report.violations.iter();
                if !known.any(|known| (known.at, known.fault) == (self.at, fault)) {
                    self.report.violations.push(self.violation(fault));
                }
            }
            Err(error) => return Err(error),
        }
        (self.cpu, self.at, self.depth, self.left) = saved;
        self.stack.roll_back(mark);
        self.trace.truncate(events);
        Ok(())
    }

    fn run_real_path(&mut self) -> Result<Option<u32>, Stop> {
        self.enter(0, None)?;
        self.cpu.registers[1] = Value::pointer(Object::Context, 0);
        while self.left > 0 {
            let running = self.step()?;
            self.report.reached[self.at] = true;
            if !running {
                let result = self.cpu.registers[0];
                return Ok(matches!(result.tag, Tag::Number | Tag::Null | Tag::Kernel)
                    .then_some(result.bits as u32));
            }
        }
        Err(self.unmodelled("a path of over a million instructions"))
    }

    fn run_speculative_path(&mut self) -> Result<(), Stop> {
        // A path that can speculate no further is cheaper to run again than to remember.
        if self.may_speculate() && self.left > 0 {
            let mut state = self.stack.history;
            self.cpu.hash(&mut state);
            let now = (self.depth, self.left);
            let before = self.explored.entry(state.finish()).or_insert((u32::MAX, 0));
            if before.0 <= now.0 && before.1 >= now.1 {
                return Ok(());
            }
            *before = now;
        }
        while self.left > 0 && self.step()? {
            self.report.reached_speculatively[self.at] = true;
            self.report.speculated += 1;
        }
        Ok(())
    }

    /// Runs one instruction, and says whether the path goes on.
    fn step(&mut self) -> Result<bool, Stop> {
        let perfmon = self.program.perfmon;
        self.at = self.cpu.pc;
        self.cpu.pc += 1;
        self.left -= 1;
        let op = *self
            .ops
            .get(self.at)
            .ok_or_else(|| self.unmodelled("the end of the code"))?;
        self.trace.push(Event::Ran(self.at));
        if self.cpu.out_of_bounds && !matches!(op, Op::Barrier) {
            return Err(Fault::OutOfBounds.into());
        }
        match op {
            Op::Alu {
                alu,
                wide,
                dst,
                src,
            } => {
                let result = compute(
                    alu,
                    wide,
                    self.cpu.registers[dst],
                    self.operand(src),
                    perfmon,
                )?;
                // With CAP_PERFMON, such a sum may be meant as a number.
                if !perfmon
                    && matches!(result.tag, Tag::Pointer(_))
                    && result.offset().unsigned_abs() > FURTHEST
                {
                    return Err(Fault::WildPointer.into());
                }
                self.cpu.registers[dst] = match (alu, src) {
                    (Alu::Add, Operand::Register(_)) => self.narrow(result),
                    (Alu::Add, Operand::Immediate(1..)) => self.enter_structure(result),
                    _ => result,
                };
            }
            Op::Negate { wide, dst } => {
                self.cpu.registers[dst] = compute(
                    Alu::Sub,
                    wide,
                    Value::number(0),
                    self.cpu.registers[dst],
                    perfmon,
                )?;
            }
            Op::Swap { dst, bits } => {
                let old = self.cpu.registers[dst].usable()?;
                self.cpu.registers[dst] = Value {
                    bits: old.bits.swap_bytes() >> (64 - bits),
                    tag: old.tag.as_number(perfmon),
                };
            }
            Op::SignExtend {
                wide,
                dst,
                src,
                bits,
            } => {
                let long = sign_extend(self.cpu.registers[src], bits, perfmon)?;
                self.cpu.registers[dst] = compute(Alu::Mov, wide, long, long, perfmon)?;
            }
            Op::PerCpu { dst, src } => {
                let old = self.cpu.registers[src].usable()?;
                self.cpu.registers[dst] = match old.tag {
                    Tag::Pointer(Object::Value { .. }) | Tag::Absent => old,
                    // An inlined helper has just set it to the address of its variable.
                    Tag::Number | Tag::Kernel if old.bits >= KERNEL_START => {
                        Value::pointer(Object::PerCpuVariable, 0)
                    }
                    _ => Value::number(old.bits),
                };
            }
            Op::Constant { dst, bits } => {
                let is_address =
                    bits >= KERNEL_START && self.program.other_fields == OtherFields::Kernel;
                let tag = if is_address { Tag::Kernel } else { Tag::Number };
                self.set_long(dst, Value { bits, tag });
            }
            Op::Map { dst, id } => {
                self.set_long(dst, Value::pointer(Object::Map(self.map_index(id)?), 0))
            }
            Op::MapValue { dst, id, off } => {
                let map = self.map_index(id)?;
                if self.program.maps[usize::from(map)].kind != MapKind::Array {
                    return Err(self.unmodelled("a direct pointer into such a map"));
                }
                self.set_long(
                    dst,
                    Value::pointer(Object::Value { map, entry: 0 }, off.into()),
                );
            }
            Op::Function {
                dst,
                start,
                function,
            } => {
                let start = start as u32;
                self.set_long(dst, Value::pointer(Object::Function { start, function }, 0));
            }
            Op::Continued => return Err(self.unmodelled("a jump into an instruction")),
            Op::Load { dst, from, signed } => self.load(from, &|machine, value| {
                machine.cpu.registers[dst] = match signed {
                    true => sign_extend(value, 8 * from.size as u32, perfmon)?,
                    false => value,
                };
                Ok(())
            })?,
            Op::Store { to, src } => self.store(to, self.operand(src))?,
            Op::Atomic {
                alu,
                fetches,
                to,
                src,
            } => self.load(to, &|machine, old| {
                let new = compute(alu, to.size == 8, old, machine.cpu.registers[src], perfmon)?;
                if fetches {
                    machine.cpu.registers[src] = old;
                }
                machine.store(to, new)
            })?,
            Op::CompareExchange { to, src } => self.load(to, &|machine, old| {
                let expected = std::mem::replace(&mut machine.cpu.registers[0], old);
                let same = compare(Condition::Eq, to.size == 8, old, expected, perfmon)?;
                machine.store(
                    to,
                    if same {
                        machine.cpu.registers[src]
                    } else {
                        old
                    },
                )
            })?,
            Op::Jump { to } => self.cpu.pc = to,
            Op::Branch {
                condition,
                wide,
                left,
                right,
                to,
            } => {
                let taken = compare(
                    condition,
                    wide,
                    self.cpu.registers[left],
                    self.operand(right),
                    perfmon,
                )?;
                // A predictor that has learnt a loop goes round it many times on one guess.
                if !taken && to <= self.at && self.cpu.endless != Some(self.at) {
                    self.speculate(Misprediction::Branch, &|machine| {
                        (machine.cpu.pc, machine.cpu.endless) = (to, Some(machine.at));
                        Ok(())
                    })?;
                }
                let (right, wrong) = if taken || self.cpu.endless == Some(self.at) {
                    (to, self.cpu.pc)
                } else {
                    (self.cpu.pc, to)
                };
                self.speculate(Misprediction::Branch, &|machine| {
                    machine.cpu.pc = wrong;
                    Ok(())
                })?;
                self.cpu.pc = right;
            }
            Op::Call { to, function } => self.call(to, function, None)?,
            Op::Helper(imm) => self.call_helper(imm)?,
            Op::Exit => {
                let Some(caller) = self.stack.caller(self.cpu.frame) else {
                    return Ok(false);
                };
                self.cpu.return_with(self.cpu.registers[0]);
                self.cpu.registers[6..10].copy_from_slice(&caller.saved);
                self.cpu.pc = caller.pc;
                self.use_frame(caller.frame);
                if let Some(rounds) = caller.rounds {
                    let stopped = self.cpu.registers[0].observe(perfmon)? != 0;
                    self.next_round(rounds, stopped)?;
                }
            }
            Op::Barrier if self.speculating() => return Ok(false),
            Op::Barrier => self.stack.commit(),
        }
        Ok(true)
    }

    fn operand(&self, operand: Operand) -> Value {
        match operand {
            Operand::Register(register) => self.cpu.registers[register],
            Operand::Immediate(0) => Value::NULL,
            Operand::Immediate(imm) => Value::signed(imm.into()),
        }
    }

    /// Finishes an instruction that takes two slots.
    fn set_long(&mut self, dst: usize, value: Value) {
        self.cpu.registers[dst] = value;
        self.cpu.pc += 1;
    }

    fn map_index(&self, id: u32) -> Result<u16, Stop> {
        let index = self.program.maps.iter().position(|map| map.id == id);
        Ok(index.ok_or_else(|| self.unmodelled("this map"))? as u16)
    }

    /// Enters a function, which returns to the next instruction or to a helper's loop.
    pub fn call(
        &mut self,
        start: usize,
        function: usize,
        rounds: Option<Rounds>,
    ) -> Result<(), Stop> {
        let caller = Caller {
            frame: self.cpu.frame,
            pc: self.cpu.pc,
            saved: std::array::from_fn(|index| self.cpu.registers[6 + index]),
            rounds,
        };
        self.cpu.pc = start;
        self.enter(function, Some(caller))
    }

    pub fn enter(&mut self, function: usize, caller: Option<Caller>) -> Result<(), Stop> {
        let size = self.program.frames.get(function);
        let size = *size.ok_or_else(|| self.unmodelled("a function whose frame has no size"))?;
        let frame = self.stack.push(size, caller);
        self.use_frame(frame);
        self.cpu.registers[0] = Value::UNSET;
        self.cpu.registers[6..10].fill(Value::UNSET);
        Ok(())
    }

    fn use_frame(&mut self, frame: u32) {
        self.cpu.frame = frame;
        self.cpu.registers[10] = Value::pointer(Object::Frame(frame), 0);
    }

    fn violation(&self, fault: Fault) -> Violation {
        let real = self
            .trace
            .iter()
            .take_while(|event| matches!(event, Event::Ran(_)))
            .count();
        let mut witness = String::new();
        // Writing to a string cannot fail.
        for event in &self.trace[real.saturating_sub(PRELUDE)..] {
            let _ = match *event {
                Event::Ran(at) => writeln!(witness, "{at:5}: {}", self.ops[at]),
                Event::Speculated(Misprediction::Branch) => {
                    writeln!(witness, "       is mispredicted")
                }
                Event::Speculated(Misprediction::Bypass { store }) => {
                    writeln!(witness, "       bypasses the store at {store}")
                }
                Event::Speculated(Misprediction::InsideHelper) => {
                    writeln!(witness, "       mispredicts inside the helper")
                }
            };
        }
        for (register, value) in self.cpu.registers.iter().enumerate() {
            if *value != Value::UNSET {
                let _ = write!(witness, " r{register}={value}");
            }
        }
        Violation {
            fault,
            at: self.at,
            input: self.report.returned.len(),
            witness,
        }
    }
}
