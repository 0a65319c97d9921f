//! Random programs, with the kernel as the VM's oracle.

use std::ops::Range;

use fastrand::Rng;
use limen_sbpf::{Insn, Layout, Program, Vm};

const SIZE: i16 = 128;
const EDGES: [i64; 12] = [
    0,
    1,
    -1,
    2,
    31,
    32,
    64,
    i32::MIN as i64,
    i32::MAX as i64,
    u32::MAX as i64,
    i64::MIN,
    i64::MAX,
];
/// The size bits of an access, and its bytes.
const WIDTHS: [(u8, i16); 4] = [(0x10, 1), (0x08, 2), (0x00, 4), (0x18, 8)];

fn number(random: &mut Rng) -> i64 {
    match random.u8(..3) {
        0 => random.i64(..),
        _ => EDGES[random.usize(..EDGES.len())],
    }
}

fn halves(number: i64) -> [i32; 2] {
    let [a, b, c, d, e, f, g, h] = number.to_le_bytes();
    [[a, b, c, d], [e, f, g, h]].map(i32::from_le_bytes)
}

const fn mov(dst: u8, src: u8) -> Insn {
    Insn::new(0xbf, dst, src, 0, 0)
}

/// Writes one function. Any two registers hold its pointers, and the rest hold numbers.
///
/// Its stack has the two pointers at -8 and -16, a view at -32, and numbers from -96 to -40.
struct Writer<'a> {
    random: &'a mut Rng,
    pointers: [u8; 2],
    scalars: Vec<u8>,
}

impl Writer<'_> {
    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())]
    }

    fn scalar(&mut self) -> u8 {
        self.scalars[self.random.usize(..self.scalars.len())]
    }

    fn imm(&mut self) -> i32 {
        halves(number(self.random))[0]
    }

    /// A base register and an aligned offset.
    fn place(&mut self, bytes: i16) -> (u8, i16) {
        match self.random.usize(..3) {
            2 => (10, -96 + self.random.i16(0..64 / bytes) * bytes),
            which => (
                self.pointers[which],
                self.random.i16(0..SIZE / bytes) * bytes,
            ),
        }
    }

    /// Gives a value to each register that a call may have changed, but a result in r0.
    fn refill(&mut self, registers: Range<u8>) -> Vec<Insn> {
        let [region, io] = self.pointers;
        let mut insns = vec![
            Insn::new(0x79, region, 10, -8, 0),
            Insn::new(0x79, io, 10, -16, 0),
        ];
        for register in registers.filter(|register| self.scalars.contains(register)) {
            insns.push(Insn::new(0x79, register, io, 8 * i16::from(register), 0));
        }
        insns
    }

    fn arithmetic(&mut self) -> Insn {
        let (dst, src, class) = (self.scalar(), self.scalar(), self.pick(&[4, 7]));
        let (op, by_register) = (self.random.u8(..14) << 4, self.random.bool());
        let (off, imm) = match op {
            0x30 | 0x90 => (
                self.random.i16(0..2),
                Some(self.imm()).filter(|&imm| imm != 0),
            ),
            0x60 | 0x70 | 0xc0 => (
                0,
                Some(self.random.i32(0..if class == 4 { 32 } else { 64 })),
            ),
            0x80 => return Insn::new(op | class, dst, 0, 0, 0),
            0xb0 if by_register && class == 4 => (self.pick(&[0, 8, 16]), None),
            0xb0 if by_register => (self.pick(&[0, 8, 16, 32]), None),
            0xd0 => {
                return Insn::new(
                    self.pick(&[0xd4, 0xdc, 0xd7]),
                    dst,
                    0,
                    0,
                    self.pick(&[16, 32, 64]),
                );
            }
            _ => (0, Some(self.imm())),
        };
        match imm {
            Some(imm) if !by_register => Insn::new(op | class, dst, 0, off, imm),
            _ => Insn::new(op | 8 | class, dst, src, off, 0),
        }
    }

    fn access(&mut self) -> Insn {
        let (size, bytes) = self.pick(&WIDTHS);
        let ((base, off), register) = (self.place(bytes), self.scalar());
        match self.random.u8(..6) {
            0 => Insn::new(0x62 | size, base, 0, off, self.imm()),
            1 => Insn::new(0x63 | size, base, register, off, 0),
            2 if bytes < 8 => Insn::new(0x81 | size, register, base, off, 0),
            3 | 4 if bytes >= 4 => {
                let op = match self.pick(&[0, 0x40, 0x50, 0xa0, 1, 0x41, 0x51, 0xa1, 0xe1, 0xf1]) {
                    // The VM refuses the first, and the second compares with r0.
                    1 | 0x41 | 0x51 | 0xa1 if base == 0 => 0xe1,
                    0xf1 if self.pointers.contains(&0) => 0xe1,
                    op => op,
                };
                Insn::new(0xc3 | size, base, register, off, op)
            }
            _ => Insn::new(0x61 | size, register, base, off, 0),
        }
    }

    /// Reads or writes the region through a view, in or out of its bounds.
    fn library_call(&mut self) -> Vec<Insn> {
        let set = |register, value| Insn::new(0xb7, register, 0, 0, value);
        let view = |register| [mov(register, 10), Insn::new(0x07, register, 0, 0, -32)];
        let io = |register| Insn::new(0x79, register, 10, -16, 0);
        let (size, offset, len) = (
            self.random.i32(0..129),
            self.random.i32(0..100),
            self.random.i32(0..64),
        );
        let flags = [(); 2].map(|()| i32::from(self.random.u8(..16) == 0));
        let mut insns = vec![
            Insn::new(0x79, 1, 10, -8, 0),
            set(2, size),
            set(3, flags[0]),
        ];
        insns.extend(view(4));
        insns.extend([Insn::new(Insn::CALL, 0, 0, 0, 197), set(5, flags[1])]);
        if self.random.bool() {
            insns.extend(view(3));
            insns.extend([
                io(1),
                set(2, len),
                set(4, offset),
                Insn::new(Insn::CALL, 0, 0, 0, 201),
            ]);
        } else {
            insns.extend(view(1));
            insns.extend([
                set(2, offset),
                io(3),
                set(4, len),
                Insn::new(Insn::CALL, 0, 0, 0, 202),
            ]);
        }
        insns.extend(self.refill(1..6));
        insns
    }

    fn block(&mut self, depth: u8, may_call: bool) -> Vec<Insn> {
        match self.random.u8(..32) {
            0..3 if depth < 2 => {
                let body: Vec<_> = (0..3)
                    .flat_map(|_| self.block(depth + 1, may_call))
                    .collect();
                let op =
                    (self.pick(&[1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13]) << 4) | self.pick(&[5, 6]);
                let (dst, over) = (self.scalar(), i16::try_from(body.len()).unwrap());
                let jump = if self.random.bool() {
                    Insn::new(op | 8, dst, self.scalar(), over, 0)
                } else {
                    Insn::new(op, dst, 0, over, self.imm())
                };
                [&[jump], &body[..]].concat()
            }
            3 => {
                let [low, high] = halves(number(self.random));
                vec![
                    Insn::new(Insn::LOAD_WIDE, self.scalar(), 0, 0, low),
                    Insn::new(0, 0, 0, 0, high),
                ]
            }
            4 => self.library_call(),
            5 if may_call => {
                let arguments = [
                    Insn::new(0x79, 1, 10, -8, 0),
                    Insn::new(0x79, 2, 10, -16, 0),
                ];
                [
                    &arguments[..],
                    &[Insn::new(Insn::CALL, 0, 1, 0, 0)],
                    &self.refill(1..6),
                ]
                .concat()
            }
            6 => {
                // A load at an offset that is computed.
                let (register, base) = (self.scalar(), self.pointers[0]);
                let mask = Insn::new(0x57, register, 0, 0, 0x78);
                vec![
                    mask,
                    Insn::new(0x0f, register, base, 0, 0),
                    Insn::new(0x79, register, register, 0, 0),
                ]
            }
            7..15 => vec![self.access()],
            _ => vec![self.arithmetic()],
        }
    }
}

fn function(random: &mut Rng, may_call: bool) -> Vec<Insn> {
    let mut scalars: Vec<u8> = (0..10).collect();
    random.shuffle(&mut scalars);
    let pointers = [scalars.pop().unwrap(), scalars.pop().unwrap()];
    let mut writer = Writer {
        random,
        pointers,
        scalars,
    };

    let mut insns = vec![
        Insn::new(0x7b, 10, 1, -8, 0),
        Insn::new(0x7b, 10, 2, -16, 0),
    ];
    insns.extend(writer.refill(0..10));
    insns.extend((0..8).map(|word| Insn::new(0x7b, 10, writer.scalar(), -96 + 8 * word, 0)));
    for _ in 0..if may_call { 40 } else { 8 } {
        insns.extend(writer.block(0, may_call));
    }
    for &register in &writer.scalars {
        insns.push(Insn::new(
            0x7b,
            pointers[1],
            register,
            8 * i16::from(register),
            0,
        ));
    }
    insns.extend([mov(0, writer.scalar()), Insn::new(Insn::EXIT, 0, 0, 0, 0)]);
    insns
}

fn program(random: &mut Rng) -> Vec<Insn> {
    let mut insns = function(random, true);
    let mut calls = false;
    for (distance, insn) in (0..).zip(insns.iter_mut().rev()) {
        if insn.is_local_call() {
            (insn.imm, calls) = (distance, true);
        }
    }
    if calls {
        insns.extend(function(random, false));
    }
    insns
}

fn compare(seeds: Range<u64>) {
    let size = usize::try_from(SIZE).unwrap();
    let first = Program::open(
        Vm::BuiltIn,
        Layout::Bytes(size),
        &crate::support::case("count_up"),
        0,
    );
    let region = first.unwrap().region().clone();
    for seed in seeds {
        let random = &mut Rng::with_seed(seed);
        let program = Program::load(&region, &program(random).into(), size)
            .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        for _ in 0..4 {
            let words = |_| number(random).to_ne_bytes();
            let start: Vec<u8> = (0..SIZE / 4).flat_map(words).collect();
            let [vm, kernel] = [Program::run, Program::run_in_kernel].map(|run| {
                let mut io = start[size..].to_vec();
                region.restore(&start[..size]).unwrap();
                (
                    run(&program, &mut io).unwrap(),
                    io,
                    region.snapshot().unwrap(),
                )
            });
            assert_eq!(vm, kernel, "seed {seed}");
        }
    }
}

#[test]
fn random_programs_agree() {
    need_cap_bpf!();
    compare(0..500);
}

#[test]
#[ignore = "takes a minute"]
fn full_random_programs_agree() {
    need_cap_bpf!();
    compare(500..5000);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_random_programs_agree() {
    compare(0..10);
}
