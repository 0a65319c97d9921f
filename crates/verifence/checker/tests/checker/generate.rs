//! Seeded programs that are valid without `CAP_PERFMON`, and full of speculative hazards.
//!
//! A program is a row of gadgets, some nested in branches and loops. R6 holds the context, R7 the
//! map `data` with the inputs, and R8 a sum of all that was read, which the program returns.
//! The frame has a buffer at -32, six slots below it, then a key, a loop's counter, a dynptr and
//! an iterator.

use fastrand::Rng;

use crate::kernel::Kind;

const BUFFER: i32 = 32;
const SLOTS: usize = 6;
const KEY: i32 = -88;
const COUNTER: i32 = -96;
const DYNPTR: i32 = -112;
const ITERATOR: i32 = -120;

/// What every path has left in a slot.
#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Unknown,
    Number,
    /// A pointer to so many bytes.
    Pointer(i32),
}

pub struct Generated {
    pub kind: Kind,
    /// Whether the program does without what needs `CAP_BPF`: loops, calls and tracked spills.
    pub unprivileged: bool,
    pub text: String,
}

pub fn generate(seed: u64) -> Generated {
    let (kind, unprivileged) = match seed % 4 {
        0 => (Kind::SocketFilter, true),
        1 => (Kind::SocketFilter, false),
        _ => (Kind::Xdp, false),
    };
    let mut writer = Writer {
        rng: Rng::with_seed(seed),
        program: Generated {
            kind,
            unprivileged,
            text: String::new(),
        },
        functions: String::new(),
        labels: 0,
        slots: [Slot::Unknown; SLOTS],
        changes: [0; SLOTS],
        busy: None,
        buffer: false,
        nested: false,
    };
    writer.line("r6 = r1; r7 = value data; r8 = u64[r7+248]");
    for _ in 0..writer.rng.u8(1..=5) {
        writer.gadget();
    }
    writer.line("r0 = r8; r0 >>= 32; r0 ^= r8; exit");
    writer.program.text += &writer.functions;
    writer.program
}

struct Writer {
    rng: Rng,
    program: Generated,
    functions: String,
    labels: u32,
    slots: [Slot; SLOTS],
    /// How often each slot has changed its type.
    changes: [u32; SLOTS],
    /// The slot that filler must leave alone.
    busy: Option<usize>,
    /// Whether every path has written the buffer.
    buffer: bool,
    nested: bool,
}

macro_rules! emit {
    ($writer:ident, $($format:tt)*) => {{
        let line = format!($($format)*);
        $writer.line(&line);
    }};
}

fn slot_offset(slot: usize) -> i32 {
    -BUFFER - 8 - 8 * i32::try_from(slot).unwrap()
}

/// The pieces that gadgets are made of.
impl Writer {
    fn line(&mut self, line: &str) {
        self.program.text += line;
        self.program.text.push('\n');
    }

    fn label(&mut self) -> String {
        self.labels += 1;
        format!("l{}", self.labels)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn input(&mut self, register: &str) {
        emit!(
            self,
            "{register} = u{}[r7+{}]",
            self.pick(&[64, 64, 32, 8]),
            8 * self.rng.u8(..31)
        );
    }

    fn set(&mut self, slot: usize, now: Slot) {
        self.changes[slot] += u32::from(self.slots[slot] != now);
        self.slots[slot] = now;
    }

    fn free_slot(&mut self) -> usize {
        let free: Vec<_> = (0..SLOTS).filter(|&slot| Some(slot) != self.busy).collect();
        self.pick(&free)
    }

    /// Writes code that only some paths run. They skip it by the label that `body` gets.
    fn maybe(&mut self, body: impl FnOnce(&mut Self, &str)) {
        let (changes, buffer, skip) = (self.changes, self.buffer, self.label());
        body(self, &skip);
        emit!(self, "{skip}:");
        // A path may leave at any point, so a slot is known only if it never changed its type.
        for (slot, before) in changes.into_iter().enumerate() {
            if self.changes[slot] != before {
                self.slots[slot] = Slot::Unknown;
            }
        }
        self.buffer = buffer;
    }

    fn either(&mut self, register: &str, one: &str, other: &str) {
        let (second, end) = (self.label(), self.label());
        self.input(register);
        emit!(
            self,
            "{register} &= 1; if {register} == 0 goto {second}; {one}; goto {end}"
        );
        emit!(self, "{second}: {other}; {end}:");
    }

    /// Uses a number in a way that shows in the result, and may show in a side channel.
    fn sink(&mut self, register: &str) {
        emit!(self, "r8 *= 31; r8 += {register}");
        match self.rng.u8(..4) {
            0 => {
                self.maybe(|writer, skip| emit!(writer, "if {register} & 2 goto {skip}; r8 ^= 85"))
            }
            1 => emit!(
                self,
                "{register} &= 248; r0 = r7; r0 += {register}; r0 = u8[r0+0]; r8 += r0"
            ),
            _ => {}
        }
    }

    /// Puts distance between a check and what it guards. It changes only R0, R5 and R8.
    fn filler(&mut self) {
        while self.rng.u8(..5) < 2 {
            let slot = self.free_slot();
            match self.rng.u8(..4) {
                0 => self.store_number(slot),
                1 => self.read_slot(slot),
                2 => self.either("r5", "r8 += 3", "r8 ^= 9"),
                _ => emit!(
                    self,
                    "r8 {} {}",
                    self.pick(&["+=", "^=", "*="]),
                    self.rng.u8(..) | 1
                ),
            }
        }
    }

    fn store_number(&mut self, slot: usize) {
        let bits = if self.slots[slot] == Slot::Number {
            self.pick(&[64, 32, 8])
        } else {
            64
        };
        self.input("r5");
        emit!(
            self,
            "u{bits}[r10{}] = {}",
            slot_offset(slot),
            self.pick(&["r5", "r5", "r8", "0", "77"])
        );
        self.set(slot, Slot::Number);
    }

    fn read_slot(&mut self, slot: usize) {
        let at = slot_offset(slot);
        match self.slots[slot] {
            Slot::Unknown => return,
            Slot::Number => emit!(self, "r5 = u{}[r10{at}]", self.pick(&[64, 64, 32, 8])),
            Slot::Pointer(size) => emit!(
                self,
                "r5 = u64[r10{at}]; r5 = u8[r5+{}]",
                self.rng.i32(0..size)
            ),
        }
        self.sink("r5");
    }

    fn fill_buffer(&mut self) {
        if !std::mem::replace(&mut self.buffer, true) {
            self.line("u64[r10-32] = r8; u64[r10-24] = r8; u64[r10-16] = 0; u64[r10-8] = r8");
        }
    }

    /// Without `CAP_PERFMON`, a store at a variable offset must not meet a spilled register.
    fn unspill_buffer(&mut self) {
        self.line("u8[r10-31] = r8; u8[r10-23] = r8; u8[r10-15] = r8; u8[r10-7] = r8");
    }

    /// Code that points R2 at memory, its size, and whether it is the stack.
    fn pointer(&mut self) -> (&'static str, i32, bool) {
        let choice = self.pick(&[
            ("r2 = r10; r2 += -32", BUFFER, true),
            ("r2 = r7", 256, false),
            ("r2 = value out", 40, false),
            ("r2 = value out; r2 += 32", 8, false),
        ]);
        if choice.2 {
            self.fill_buffer();
        }
        choice
    }

    fn access(&mut self, bytes: i32, off: i32, store: bool) {
        if store {
            emit!(self, "u{}[r2{off:+}] = r8", 8 * bytes);
        } else {
            emit!(self, "r3 = u{}[r2{off:+}]", 8 * bytes);
            self.sink("r3");
        }
    }

    /// Adds an input to R2 so that R2 plus the result lies from 0 to `most` past the old R2.
    fn advance(&mut self, most: i32, stack: bool, skip: &str) -> i32 {
        let (half, mut off, mut sign) = (most / 2, 0, "+=");
        self.input("r3");
        match self.rng.u8(..13) {
            0 => emit!(self, "r3 &= {}", (1 << (most + 1).ilog2()) - 1),
            1 => emit!(
                self,
                "if r3 s< -{half} goto {skip}; if r3 s> {half} goto {skip}; r2 += {half}"
            ),
            2 => emit!(
                self,
                "if r3 s< -{most} goto {skip}; if r3 s> -1 goto {skip}; r2 += {most}"
            ),
            3 if !stack => {
                emit!(self, "if r3 > {most} goto {skip}; r2 += {most}");
                sign = "-=";
            }
            4 => self.either(
                "r5",
                &format!("if r3 > {most} goto {skip}"),
                &format!("if r3 > {half} goto {skip}; r2 += {half}"),
            ),
            5 => self.either(
                "r5",
                &format!("r3 = {most}"),
                &format!("r3 = 1; r2 += {half}"),
            ),
            6 if !self.program.unprivileged => {
                emit!(
                    self,
                    "u64[r10{KEY}] = r3; r3 &= {}",
                    (1 << (most + 1).ilog2()) - 1
                );
                emit!(self, "u64[r10{KEY}] = r3; r3 = u64[r10{KEY}]");
            }
            7 => {
                off = -self.rng.i32(1..6);
                emit!(
                    self,
                    "if r3 < {} goto {skip}; if r3 > {} goto {skip}",
                    -off,
                    most - off
                );
            }
            9 if !self.program.unprivileged => emit!(
                self,
                "u64[r10{KEY}] = r3; u64[r10{KEY}] = {half}; r3 = u64[r10{KEY}]"
            ),
            10 => emit!(self, "if r3 != {half} goto {skip}"),
            8 => emit!(self, "w3 = w3; if w3 > {most} goto {skip}"),
            _ => emit!(self, "if r3 > {most} goto {skip}"),
        }
        if sign == "+=" && self.rng.u8(..4) == 0 {
            self.line("r3 += r2; r2 = r3");
        } else {
            emit!(self, "r2 {sign} r3");
        }
        off
    }

    /// Reads or writes somewhere in the `size` bytes at R2.
    fn index(&mut self, size: i32, stack: bool) {
        let bytes = if stack { 1 } else { self.pick(&[1, 2, 4]) };
        let store = self.rng.u8(..3) == 0;
        if stack && store {
            self.unspill_buffer();
        }
        self.filler();
        self.maybe(|writer, skip| {
            let off = writer.advance(size - bytes, stack, skip);
            writer.filler();
            writer.access(bytes, off, store);
        });
    }
}

/// The gadgets.
impl Writer {
    fn gadget(&mut self) {
        let (privileged, xdp) = (!self.program.unprivileged, self.program.kind == Kind::Xdp);
        match self.rng.u8(..22) {
            0 | 1 => self.confusion(),
            2 | 3 => self.spills(),
            4 => self.conditional_store(),
            5 | 6 => self.lookup(),
            7 => self.update(),
            8 => self.record(),
            9 => self.sized_call(),
            10 => self.tail_call(),
            11 | 12 if xdp => self.packet(),
            13 if privileged => self.byte_loop(),
            14 if privileged => self.subprogram(),
            15 if privileged => self.callback(),
            18 if privileged => self.dynptr(),
            19 if privileged && !self.nested => self.iterator(),
            16 | 17 if !self.nested => self.nest(privileged),
            _ => {
                let (pointer, size, stack) = self.pointer();
                self.line(pointer);
                self.index(size, stack);
            }
        }
    }

    fn nest(&mut self, may_loop: bool) {
        self.nested = true;
        if may_loop && self.rng.bool() {
            let again = self.label();
            self.slots = [Slot::Unknown; SLOTS];
            emit!(self, "r5 = 0; {again}: u64[r10{COUNTER}] = r5");
            self.gadget();
            emit!(
                self,
                "r5 = u64[r10{COUNTER}]; r5 += 1; if r5 {} goto {again}",
                self.pick(&["< 2", "!= 3"])
            );
        } else {
            self.maybe(|writer, skip| {
                writer.input("r5");
                emit!(writer, "if r5 & 4 goto {skip}");
                writer.gadget();
                writer.gadget();
            });
        }
        self.nested = false;
    }

    /// Two branches on one condition: the first picks R2's type, and the second relies on it.
    fn confusion(&mut self) {
        let (good, size, _) = self.pointer();
        let (bad, is_number) = match self.rng.u8(..5) {
            0 | 1 => ("r2 = u64[r7+240]", true),
            2 => ("r2 = r6", false),
            _ => (self.pointer().0, false),
        };
        self.either("r9", good, bad);
        let slot = self.rng.bool().then(|| self.free_slot());
        if let Some(slot) = slot {
            emit!(self, "u64[r10{}] = r2", slot_offset(slot));
            self.set(slot, Slot::Unknown);
            self.busy = Some(slot);
        }
        self.filler();
        if let Some(slot) = self.busy.take() {
            emit!(self, "r2 = u64[r10{}]", slot_offset(slot));
        }
        self.maybe(|writer, skip| {
            emit!(writer, "if r9 == 0 goto {skip}");
            let (off, store) = (writer.rng.i32(0..size), writer.rng.bool());
            writer.access(1, off, store);
        });
        if is_number {
            self.maybe(|writer, skip| {
                emit!(writer, "if r9 != 0 goto {skip}");
                writer.sink("r2");
            });
        }
    }

    /// A run of stores of pointers and numbers over each other, with reads between.
    fn spills(&mut self) {
        let slots = [self.free_slot(), self.free_slot()];
        for _ in 0..self.rng.u8(2..8) {
            let slot = self.pick(&slots);
            match self.rng.u8(..5) {
                0 | 1 => {
                    let (pointer, size, _) = self.pointer();
                    emit!(self, "{pointer}; u64[r10{}] = r2", slot_offset(slot));
                    self.set(slot, Slot::Pointer(size));
                }
                2 | 3 => self.store_number(slot),
                _ => self.read_slot(slot),
            }
        }
        self.filler();
        self.read_slot(slots[0]);
    }

    /// A slot that is written and read under one condition.
    fn conditional_store(&mut self) {
        let slot = self.free_slot();
        let at = slot_offset(slot);
        let other = if self.rng.bool() {
            "r8 += 1".into()
        } else {
            format!("u64[r10{at}] = r7")
        };
        self.either("r9", &format!("u64[r10{at}] = r8"), &other);
        if self.rng.bool() {
            // This brings a barrier, which settles those stores.
            emit!(self, "u64[r10{KEY}] = r7; r3 = u64[r10{KEY}]");
            // Without CAP_PERFMON, a key may not overwrite half a pointer.
            emit!(self, "u64[r10{KEY}] = 0");
        }
        self.set(slot, Slot::Unknown);
        self.busy = Some(slot);
        self.filler();
        self.busy = None;
        self.maybe(|writer, skip| {
            emit!(writer, "if r9 == 0 goto {skip}");
            if writer.rng.bool() {
                // On real paths, this is a number over a number.
                emit!(writer, "u64[r10{at}] = 9");
            }
            emit!(writer, "r3 = u64[r10{at}]");
            writer.sink("r3");
        });
    }

    fn key(&mut self) {
        self.input("r3");
        match self.rng.u8(..4) {
            0 => emit!(self, "u32[r10{KEY}] = r3; u32[r10{KEY}] = 2"),
            1 => emit!(self, "r3 &= 7; u32[r10{KEY}] = r3"),
            _ => emit!(self, "u32[r10{KEY}] = r3"),
        }
        emit!(self, "r2 = r10; r2 += {KEY}");
    }

    fn lookup(&mut self) {
        self.key();
        match self.rng.u8(..8) {
            0 => self.either("r5", "r1 = map array", "r1 = map wide"),
            _ => emit!(
                self,
                "r1 = map {}",
                self.pick(&["array", "even", "called", "percpu", "hash"])
            ),
        }
        self.line("call map_lookup_elem; r2 = r0");
        self.maybe(|writer, skip| {
            let found = writer.label();
            // Where it is NULL, it may be used as a number.
            emit!(
                writer,
                "if r2 != 0 goto {found}; {}; goto {skip}; {found}:",
                writer.pick(&["r8 += 5", "r8 += r2"])
            );
            match writer.rng.u8(..3) {
                0 => writer.index(24, false),
                1 => writer.line("u64[r2+16] += r8"),
                _ => writer.access(8, 8, false),
            }
        });
    }

    fn update(&mut self) {
        self.fill_buffer();
        self.key();
        emit!(
            self,
            "r1 = map {}; r3 = r10; r3 += -32; r4 = 0",
            self.pick(&["array", "percpu", "hash"])
        );
        self.line("call map_update_elem; r8 += r0");
    }

    fn record(&mut self) {
        self.line("r1 = map ring; r2 = 24; r3 = 0; call ringbuf_reserve");
        self.maybe(|writer, skip| {
            emit!(writer, "if r0 == 0 goto {skip}; r9 = r0; r2 = r0");
            writer.line("u64[r2+0] = r8; u64[r2+8] = r8; u64[r2+16] = 0");
            writer.index(24, false);
            emit!(
                writer,
                "r1 = r9; r2 = 0; call ringbuf_{}",
                writer.pick(&["submit", "discard"])
            );
        });
    }

    fn sized_call(&mut self) {
        let (pointer, size, stack) = self.pointer();
        self.line(pointer);
        self.maybe(|writer, skip| {
            let mut most = size.min(40);
            if writer.rng.u8(..3) == 0 {
                most /= 2;
                let off = writer.advance(most, stack, skip);
                emit!(writer, "r2 += {off}");
            }
            writer.input("r4");
            match writer.rng.u8(..6) {
                0 => emit!(writer, "r4 = {most}"),
                2 => emit!(writer, "if r4 != {most} goto {skip}"),
                3 if !writer.program.unprivileged => emit!(
                    writer,
                    "u64[r10{KEY}] = r4; u64[r10{KEY}] = {most}; r4 = u64[r10{KEY}]"
                ),
                1 => writer.either(
                    "r5",
                    &format!("r4 = {most}"),
                    &format!("r4 = 1; r2 += {}", most - 1),
                ),
                _ => emit!(writer, "if r4 > {most} goto {skip}; if r4 < 1 goto {skip}"),
            }
            if writer.rng.bool() {
                writer.line("r1 = map ring; r3 = r4; r4 = 0; call ringbuf_output");
            } else {
                let helper = if writer.program.kind == Kind::Xdp {
                    "xdp"
                } else {
                    "skb"
                };
                emit!(writer, "r1 = r6; r3 = r2; r2 = 2; call {helper}_load_bytes");
            }
        });
        self.line(pointer);
        self.access(8, 0, false);
    }

    fn tail_call(&mut self) {
        self.maybe(|writer, skip| {
            writer.input("r3");
            match writer.rng.u8(..4) {
                0 => emit!(writer, "if r3 > 2 goto {skip}"),
                1 => writer.line("r3 = 1"),
                _ => {}
            }
            writer.line("r1 = r6; r2 = map jumps; call tail_call");
        });
    }

    fn packet(&mut self) {
        self.line("r2 = u32[r6+0]; r4 = u32[r6+4]");
        self.maybe(|writer, skip| {
            for _ in 0..writer.rng.u8(1..3) {
                let (bytes, length) = (writer.pick(&[1, 2, 4]), writer.rng.i32(4..24));
                if writer.rng.bool() {
                    writer.input("r3");
                    emit!(writer, "if r3 > 40 goto {skip}; r2 += r3");
                }
                let check = writer.pick(&["r1 > r4", "r4 < r1", "r1 >= r4"]);
                emit!(writer, "r1 = r2; r1 += {length}; if {check} goto {skip}");
                writer.filler();
                let (off, store) = (writer.rng.i32(0..=length - bytes), writer.rng.u8(..3) == 0);
                writer.access(bytes, off, store);
            }
            // At least four bytes are there.
            match writer.rng.u8(..5) {
                0 => writer.line("r1 = map array; call map_lookup_elem"),
                1 => {
                    let name = writer.function("r0 = u32[r2+0]; exit");
                    emit!(writer, "call {name}; r8 += r0");
                }
                _ => {}
            }
        });
    }

    fn byte_loop(&mut self) {
        let (pointer, size, _) = self.pointer();
        let (again, count, store) = (self.label(), self.rng.i32(2..=8), self.rng.bool());
        let (start, test) = (self.pick(&[0, size - count]), self.pick(&["<", "!=", "s<"]));
        emit!(self, "{pointer}; r2 += {start}; r1 = r2; r4 = 0; {again}:");
        if self.rng.bool() {
            self.line("r2 = r1; r2 += r4");
        }
        self.access(1, 0, store);
        emit!(self, "r2 += 1; r4 += 1; if r4 {test} {count} goto {again}");
    }

    fn function(&mut self, body: &str) -> String {
        let name = self.label();
        self.functions += &format!("{name}: {}\n", body.replace('@', &name));
        name
    }

    /// A function that gets a slot in R1, a number in R2, and pointers in R3 and R4.
    fn subprogram(&mut self) {
        let slot = self.free_slot();
        self.fill_buffer();
        let old = self.slots[slot];
        let (body, after) = self.pick(&[
            ("u64[r1+0] = r2; r0 = 1; exit", Slot::Number),
            ("u64[r1+0] = r3; r0 = 2; exit", Slot::Pointer(256)),
            (
                "u64[r1+0] = r2; u64[r1+0] = r3; r0 = u64[r1+0]; r0 = u8[r0+9]; exit",
                Slot::Pointer(256),
            ),
            (
                "u64[r10-8] = r3; u64[r10-16] = r2; r0 = u64[r10-8]; r0 = u8[r0+1]; exit",
                old,
            ),
            (
                "r0 = 0; if r2 > 31 goto @end; r4 += r2; r0 = u8[r4+0]; @end: exit",
                old,
            ),
            ("r0 = u64[r4+8]; r0 += r2; u64[r4+16] = r0; exit", old),
        ]);
        let name = self.function(body);
        self.input("r2");
        emit!(
            self,
            "r1 = r10; r1 += {}; r3 = r7; r4 = r10; r4 += -32",
            slot_offset(slot)
        );
        emit!(self, "call {name}; r8 += r0");
        self.set(slot, after);
        self.read_slot(slot);
    }

    /// A dynptr over `out`, and an access to it at an input's offset.
    fn dynptr(&mut self) {
        emit!(
            self,
            "r1 = value out; r2 = 40; r3 = 0; r4 = r10; r4 += {DYNPTR}; call dynptr_from_mem"
        );
        self.filler();
        if self.rng.bool() {
            self.fill_buffer();
            self.input("r4");
            emit!(
                self,
                "w4 = w4; r1 = r10; r1 += -32; r2 = 8; r3 = r10; r3 += {DYNPTR}; r5 = 0"
            );
            self.line("call dynptr_read; r8 += r0; r3 = u64[r10-32]");
            return self.sink("r3");
        }
        self.input("r2");
        emit!(
            self,
            "w2 = w2; r1 = r10; r1 += {DYNPTR}; r3 = 8; call dynptr_data"
        );
        self.maybe(|writer, skip| {
            emit!(writer, "if r0 == 0 goto {skip}; r2 = r0");
            writer.index(8, false);
        });
    }

    /// A loop of up to three rounds over an iterator, whose number indexes `out`.
    fn iterator(&mut self) {
        let (again, done, it) = (
            self.label(),
            self.label(),
            format!("r1 = r10; r1 += {ITERATOR}"),
        );
        self.input("r3");
        emit!(self, "r3 &= 3; {it}; r2 = 0; kfunc bpf_iter_num_new");
        emit!(
            self,
            "{again}: {it}; kfunc bpf_iter_num_next; if r0 == 0 goto {done}"
        );
        emit!(
            self,
            "r3 = u32[r0+0]; if r3 > 2 goto {done}; r2 = value out; r2 += r3"
        );
        emit!(self, "r3 = u8[r2+37]; r8 ^= r3; goto {again}");
        emit!(self, "{done}: {it}; kfunc bpf_iter_num_destroy");
    }

    /// `bpf_loop`, with the buffer as its callback's context.
    fn callback(&mut self) {
        self.fill_buffer();
        let body = self.pick(&[
            "r0 = u64[r2+0]; r0 += r1; u64[r2+0] = r0; r0 = 0; exit",
"u64[r10-8] = r2; u64[r10-16] = r1; r3 = u64[r10-8]; r0 = u64[r10-16]; u64[r3+0] = r0; r0 = 0; exit",
            "r0 = 1; if r1 > 3 goto @end; r3 = value out; r1 <<= 3; r3 += r1; u64[r3+8] = r1; r0 = 0; @end: exit",
            "r3 = r2; r0 = u8[r2+0]; if r0 > 31 goto @end; r3 += r0; r0 = u8[r3+0]; u8[r2+1] = r0; @end: r0 &= 1; exit",
            "r3 = value out; u64[r2+8] = r3; r3 = u64[r2+8]; r0 = u64[r3+0]; u64[r2+8] = r0; r0 = 0; exit",
        ]);
        let name = self.function(body);
        if self.rng.u8(..3) == 0 {
            // A call that has two callbacks is not inlined.
            let other = self.function("r0 = 0; exit");
            self.either(
                "r5",
                &format!("r2 = function {name}"),
                &format!("r2 = function {other}"),
            );
        } else {
            emit!(self, "r2 = function {name}");
        }
        self.input("r1");
        emit!(
            self,
            "{}; r3 = r10; r3 += -32; r4 = 0",
            self.pick(&["r1 &= 3", "r1 = 1", "r1 = 5", "r1 = 0"])
        );
        emit!(
            self,
            "call loop; r8 += r0; r3 = u64[r10-{}]",
            self.pick(&[32, 24])
        );
        self.sink("r3");
    }
}
