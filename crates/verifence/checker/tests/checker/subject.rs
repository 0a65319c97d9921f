//! A program under test, with its maps in the guest's kernel.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};

use limen_checker::insn::{BARRIER, Insn, listing};
use limen_checker::{Bounds, Input, Map, MapKind, OtherFields, Program, Report, check, check_jit};

use crate::kernel::{self, Kind, Loader};
use crate::{asm, inputs, sys};

const BPF_F_INNER_MAP: u32 = 1 << 12;

/// The maps that programs can name: name, type, size of a value, entries and flags.
const MAPS: [(&str, MapKind, u32, u32, u32); 11] = [
    ("data", MapKind::Array, 256, 1, 0),
    ("out", MapKind::Array, 40, 1, 0),
    ("array", MapKind::Array, 24, 5, 0),
    ("wide", MapKind::Array, 48, 3, 0),
    ("even", MapKind::Array, 32, 4, 0),
    // The flag keeps the verifier from inlining lookups.
    ("called", MapKind::Array, 24, 5, BPF_F_INNER_MAP),
    ("percpu", MapKind::PerCpuArray, 24, 3, 0),
    ("hash", MapKind::Hash, 24, 16, 0),
    ("ring", MapKind::RingBuffer, 0, 1 << 18, 0),
    ("jumps", MapKind::ProgArray, 4, 3, 0),
    ("leaps", MapKind::ProgArray, 4, 5, 0),
];

pub struct Subject {
    kind: Kind,
    pub text: String,
    pub code: Vec<Insn>,
    pub bounds: Bounds,
    maps: BTreeMap<String, (sys::Map, Map)>,
}

pub struct Loaded {
    pub loader: Loader,
    pub fd: OwnedFd,
    pub program: Program,
    bounds: Bounds,
}

/// All that a run leaves behind.
#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub returned: u32,
    frame: Vec<u8>,
    maps: BTreeMap<(u32, u32), Vec<u8>>,
}

impl Subject {
    /// Root makes the maps.
    pub fn new(kind: Kind, text: &str) -> Self {
        Self::with_maps_by(Loader::Undefended, kind, text)
    }

    pub fn with_maps_by(maker: Loader, kind: Kind, text: &str) -> Self {
        let mut maps = BTreeMap::new();
        let code = asm::assemble(text, &mut |name| {
            if name.starts_with("bpf_") {
                return kernel::kfunc(name);
            }
            maps.entry(name.to_owned())
                .or_insert_with(|| make_map(name, maker))
                .0
                .fd
                .as_raw_fd()
        });
        Self {
            kind,
            text: text.to_owned(),
            code,
            bounds: Bounds::default(),
            maps,
        }
    }

    pub fn map(&self, name: &str) -> &sys::Map {
        &self.maps[name].0
    }

    fn described_maps(&self) -> Vec<Map> {
        self.maps.values().map(|(_, map)| map.clone()).collect()
    }

    pub fn inputs(&self, seed: u64, count: usize) -> Vec<Input> {
        inputs::inputs(&self.described_maps(), seed, count)
    }

    /// The error is the verifier's log.
    pub fn load(&self, loader: Loader) -> Result<Loaded, String> {
        let (fd, log) = loader.load(self.kind, &self.code);
        let fd = fd.map_err(|error| format!("{loader:?} is refused: {error}\n{log}"))?;
        let frames = log.lines().filter(|line| line.starts_with("subprog "));
        let (code, functions) = sys::translated(&fd);
        let functions: Vec<_> = functions
            .iter()
            .map(|(at, bytes)| (*at, &bytes[..]))
            .collect();
        if let Err(at) = check_jit(&code, &functions, kernel::HELPERS.0) {
            panic!("the machine code lacks {at} of\n{}", listing(&code));
        }
        let program = Program {
            code,
            frames: frames
                .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
                .collect(),
            maps: self.described_maps(),
            context: kernel::context(self.kind),
            other_fields: OtherFields::None,
            helpers: kernel::HELPERS.1.clone(),
            perfmon: loader.perfmon(),
        };
        Ok(Loaded {
            loader,
            fd,
            program,
            bounds: self.bounds,
        })
    }

    pub fn run(&self, loaded: &Loaded, input: &Input) -> Outcome {
        let plain = |map: &&(sys::Map, Map)| {
            !matches!(map.1.kind, MapKind::RingBuffer | MapKind::ProgArray)
        };
        let maps = self.maps.values().filter(plain);
        for (real, map) in maps.clone() {
            if map.kind == MapKind::Hash {
                real.keys().into_iter().for_each(|key| real.remove(key));
            }
            for (&key, value) in &input.maps[&map.id] {
                real.set(key.try_into().unwrap(), value);
            }
        }
        // A socket filter does not see the Ethernet header.
        let header = if self.kind == Kind::SocketFilter {
            &[0x88; 14][..]
        } else {
            &[]
        };
        let (returned, frame) = sys::test_run(&loaded.fd, &[header, &input.packet].concat());
        let values = maps.flat_map(|(real, map)| {
            real.keys()
                .into_iter()
                .map(|key| ((map.id, key), real.get(key).unwrap()))
        });
        Outcome {
            returned,
            frame,
            maps: values.collect(),
        }
    }

    /// Demands that each loader's code loads, passes the checker, and does what undefended code
    /// does. The checker's own real paths must return the same too.
    pub fn defend(&self, loaders: &[Loader], inputs: &[Input]) -> Result<Vec<Loaded>, String> {
        let undefended = self.load(Loader::Undefended)?;
        let expected: Vec<_> = inputs
            .iter()
            .map(|input| self.run(&undefended, input))
            .collect();
        let defend = |&loader: &Loader| {
            let loaded = self.load(loader)?;
            let report = loaded.pass(inputs)?;
            for (index, (input, expected)) in inputs.iter().zip(&expected).enumerate() {
                let (outcome, modelled) = (self.run(&loaded, input), report.returned[index]);
                if outcome != *expected || modelled != Some(expected.returned) {
                    return Err(loaded.blame(format!(
                        "input {index} gives\n{outcome:x?}\nand in the checker {modelled:x?}, not\n{expected:x?}"
                    )));
                }
            }
            Ok(loaded)
        };
        loaders.iter().map(defend).collect()
    }
}

impl Loaded {
    pub fn blame(&self, what: impl std::fmt::Display) -> String {
        let code = &self.program.code;
        format!(
            "{:?}: {what}\ntranslated:\n{}",
            self.loader,
            listing(&code[..code.len().min(1000)])
        )
    }

    /// The inputs, then some again with what a test run does not have: a full ring, a tiny packet,
    /// or a tail call that succeeds.
    fn widen(&self, inputs: &[Input]) -> Vec<Input> {
        let harder = inputs
            .iter()
            .enumerate()
            .step_by(3)
            .map(|(index, input)| Input {
                packet: input.packet[..index % 14].to_vec(),
                full: index % 2 == 1,
                tail_calls: u8::from(index % 6 == 0),
                ..input.clone()
            });
        inputs.iter().cloned().chain(harder).collect()
    }

    pub fn pass(&self, inputs: &[Input]) -> Result<Report, String> {
        let report = check(&self.program, &self.widen(inputs), self.bounds)
            .map_err(|error| self.blame(error))?;
        match report.violations.first() {
            Some(violation) => Err(self.blame(violation)),
            None => Ok(report),
        }
    }

    /// Whether a real path runs each instruction.
    pub fn reached(&self, inputs: &[Input]) -> Vec<bool> {
        check(
            &self.program,
            inputs,
            Bounds {
                depth: 0,
                ..self.bounds
            },
        )
        .unwrap()
        .reached
    }

    /// Each barrier's position and reason.
    pub fn barriers(&self) -> Vec<(usize, i16)> {
        let code = self.program.code.iter().enumerate();
        code.filter(|(_, insn)| insn.code == BARRIER)
            .map(|(at, insn)| (at, insn.off))
            .collect()
    }

    /// Whether the checker finds a violation once the barriers at these positions are gone.
    pub fn fails_without(&self, barriers: &[usize], inputs: &[Input]) -> bool {
        let mut program = self.program.clone();
        for &at in barriers {
            program.code[at] = Insn::NOTHING;
        }
        let report = check(&program, &self.widen(inputs), self.bounds);
        !report
            .unwrap_or_else(|error| panic!("{}", self.blame(error)))
            .violations
            .is_empty()
    }
}

/// The position of the only instruction that is this statement.
pub fn position(code: &[Insn], statement: &str) -> usize {
    let insn = asm::assemble(statement, &mut |_| 0)[0];
    let found: Vec<_> = (0..code.len()).filter(|&at| code[at] == insn).collect();
    assert_eq!(found.len(), 1, "{statement} in\n{}", listing(code));
    found[0]
}

/// As `Result::unwrap`, but keeps the message's lines.
#[track_caller]
pub fn must<T>(result: Result<T, String>) -> T {
    match result {
        Ok(value) => value,
        Err(message) => panic!("{message}"),
    }
}

fn make_map(name: &str, maker: Loader) -> (sys::Map, Map) {
    let &(_, kind, value_size, entries, flags) = MAPS.iter().find(|map| map.0 == name).expect(name);
    let number = match kind {
        MapKind::Hash => 1,
        MapKind::Array => 2,
        MapKind::ProgArray => 3,
        MapKind::PerCpuArray => 6,
        MapKind::RingBuffer => 27,
        _ => unreachable!("MAPS has no other"),
    };
    let real = maker.act(|| sys::Map::create(number, value_size, entries, flags));
    let allocated = if maker.perfmon() {
        entries
    } else {
        entries.next_power_of_two()
    };
    let map = Map {
        id: real.id(),
        kind,
        key_size: 4,
        value_size,
        entries,
        allocated,
    };
    (real, map)
}
