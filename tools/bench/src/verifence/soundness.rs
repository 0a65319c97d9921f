//! Runs the speculative checker on real programs, as VeriFence has translated them.

use std::collections::BTreeMap;
use std::fmt;

use fastrand::Rng;
use libbpf_sys as sys;
use limen_audit::Translation;
use limen_checker::insn::{BARRIER, Insn};
use limen_checker::{
    Bounds, Field, Helper, Input, Map, MapKind, OtherFields, Program, check, check_jit, frame_size,
};

use super::corpus::File;
use super::own::Own;
use super::table::Table;

const INPUTS: u64 = 48;
const BOUNDS: Bounds = Bounds {
    depth: 2,
    window: 100,
    stores: 128,
    violations: 1,
};
/// `sizeof(struct bpf_anycall_ctx)`
const ROUTINE_CONTEXT: u32 = 80;

/// Sums over some programs.
#[derive(Default)]
struct Tally {
    programs: usize,
    passed: usize,
    instructions: usize,
    reached: usize,
    barriers: usize,
    /// The programs that have a barrier,
    fenced: usize,
    /// and those of them that fail the checker without their barriers.
    hazardous: usize,
}

#[derive(Default)]
pub struct Checked {
    groups: BTreeMap<String, Tally>,
    /// Each program that has not passed, with a violation or with what has no model.
    pub failures: BTreeMap<String, String>,
}

fn describe_map(map: &limen_audit::Map) -> Map {
    let kind = match map.map_type {
        sys::BPF_MAP_TYPE_ARRAY => MapKind::Array,
        sys::BPF_MAP_TYPE_PERCPU_ARRAY => MapKind::PerCpuArray,
        sys::BPF_MAP_TYPE_XSKMAP => MapKind::SocketArray,
        sys::BPF_MAP_TYPE_PROG_ARRAY => MapKind::ProgArray,
        sys::BPF_MAP_TYPE_LRU_HASH => MapKind::LruHash,
        sys::BPF_MAP_TYPE_PERCPU_HASH => MapKind::PerCpuHash,
        sys::BPF_MAP_TYPE_RINGBUF => MapKind::RingBuffer,
        sys::BPF_MAP_TYPE_HASH
        | sys::BPF_MAP_TYPE_LRU_PERCPU_HASH
        | sys::BPF_MAP_TYPE_LPM_TRIE
        | sys::BPF_MAP_TYPE_DEVMAP
        | sys::BPF_MAP_TYPE_DEVMAP_HASH
        | sys::BPF_MAP_TYPE_CPUMAP => MapKind::Hash,
        _ => MapKind::Opaque,
    };
    let entries = map.max_entries;
    Map {
        id: map.id,
        kind,
        key_size: map.key_size,
        value_size: map.value_size,
        entries,
        allocated: entries,
    }
}

/// As root has loaded it, with a context that has no packet.
fn describe(translation: &Translation) -> Program {
    let model = |(&imm, name): (&i32, &String)| Some((imm, Helper::named(name)?));
    let functions = translation.functions.iter();
    Program {
        code: translation
            .code
            .iter()
            .map(|&bits| Insn::from_bits(bits))
            .collect(),
        frames: match translation.frames.is_empty() {
            true => functions
                .map(|function| frame_size(&function.code))
                .collect(),
            false => translation.frames.clone(),
        },
        maps: translation.maps.iter().map(describe_map).collect(),
        context: BTreeMap::new(),
        other_fields: OtherFields::Kernel,
        helpers: translation.calls.iter().filter_map(model).collect(),
        perfmon: true,
    }
}

/// The fields that tell a program in this section where its packet is.
fn packet_fields(own: &Own, section: &str) -> BTreeMap<i64, Field> {
    let kind = match section.split(['/', '.']).next().unwrap_or_default() {
        "xdp" => "xdp_",
        "tc" | "tcx" | "classifier" | "action" => "tc_",
        _ => return BTreeMap::new(),
    };
    let field = |(name, &offset): (&String, &i16)| {
        let field = match name.strip_prefix(kind)? {
            "len" => Field::Length,
            "data_end" => Field::DataEnd,
            _ => Field::Data,
        };
        Some((offset.into(), field))
    };
    own.fields.iter().filter_map(field).collect()
}

/// A frame whose headers are often right, and which is often cut short.
fn packet(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![2; 12];
    for _ in 0..rng.u8(..6).saturating_sub(3) {
        bytes.extend([0x81, 0, 0, 1]);
    }
    let protocol = rng.choice([6, 6, 17, 17, 1, 58, 0, 4]).unwrap_or(0);
    match rng.u8(..8) {
        0 => bytes.extend([8, 6, 0, 1, 8, 0, 6, 4, 0, 1]),
        1..4 => bytes.extend([0x86, 0xdd, 0x60, 0, 0, 0, 0, 64, protocol, 64]),
        _ => bytes.extend([
            8,
            0,
            0x45 + rng.u8(..8) / 6,
            0,
            0,
            84,
            0,
            0,
            0,
            0,
            64,
            protocol,
        ]),
    }
    bytes.extend((0..160).map(|_| rng.u8(..) & rng.choice([0, 1, 0x57, 0xff]).unwrap_or(0)));
    if rng.bool() {
        bytes.truncate(rng.usize(..80));
    }
    bytes
}

fn inputs(translation: &Translation) -> Vec<Input> {
    let maps = translation.maps.iter();
    let constants = maps.filter_map(|map| Some((map.id, [(0, map.constants.clone()?)].into())));
    let constants: BTreeMap<_, _> = constants.collect();
    let input = |seed| {
        let mut rng = Rng::with_seed(seed);
        Input {
            packet: packet(&mut rng),
            maps: constants.clone(),
            random: rng.u32(..),
            full: seed % 8 == 7,
            tail_calls: u8::from(seed % 4 == 3),
            seed: Some(seed),
        }
    };
    (0..INPUTS).map(input).collect()
}

impl Tally {
    fn check(&mut self, translation: &Translation, mut program: Program) -> Result<(), String> {
        self.programs += 1;
        let functions = translation.functions.iter();
        let functions: Vec<_> = functions.map(|it| (it.address, &it.code[..])).collect();
        check_jit(&program.code, &functions, translation.call_base)
            .map_err(|at| format!("the machine code lacks the barrier or the call at {at}"))?;
        let inputs = inputs(translation);
        let report = check(&program, &inputs, BOUNDS).map_err(|error| error.to_string())?;
        if let Some(violation) = report.violations.first() {
            return Err(violation.to_string());
        }
        self.passed += 1;
        let mut barriers = 0;
        // The second half of a 64-bit immediate has no opcode.
        for (at, insn) in program
            .code
            .iter_mut()
            .enumerate()
            .filter(|(_, it)| it.code != 0)
        {
            self.instructions += 1;
            self.reached += usize::from(report.reached[at] || report.reached_speculatively[at]);
            if insn.code == BARRIER {
                *insn = Insn::NOTHING;
                barriers += 1;
            }
        }
        if barriers > 0 {
            let bare = check(&program, &inputs, BOUNDS);
            self.barriers += barriers;
            self.fenced += 1;
            self.hazardous += usize::from(bare.is_ok_and(|bare| !bare.violations.is_empty()));
        }
        Ok(())
    }
}

impl Checked {
    fn check(&mut self, group: &str, label: String, translation: &Translation, program: Program) {
        let tally = self.groups.entry(group.into()).or_default();
        if let Err(failure) = tally.check(translation, program) {
            self.failures.insert(label, failure);
        }
    }

    pub fn table(&self) -> Table {
        let row = |(group, it): (&String, &Tally)| {
            let counts = [it.programs, it.passed, it.barriers, it.fenced, it.hazardous];
            let mut row = counts.map(|count| count as f64).to_vec();
            row.push(100.0 * it.reached as f64 / it.instructions as f64);
            (group.clone(), row)
        };
        Table {
            name: "checker",
            title: "The checker on VeriFence's code. A program that passes has each of its barriers in the\n\
                    JIT's code too. A hazardous one fails once its barriers are taken out.",
            columns: &[
                ("programs", "programs", 0),
                ("pass", "programs", 0),
                ("barriers", "barriers", 0),
                ("with-barriers", "programs", 0),
                ("hazardous", "programs", 0),
                ("reached-%", "% of instructions", 0),
            ],
            rows: self.groups.iter().map(row).collect(),
        }
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{} programs do not pass",
            self.table(),
            self.failures.len()
        )?;
        (self.failures.iter())
            .try_for_each(|(label, why)| write!(f, "\n  {}: {why}", label.escape_debug()))
    }
}

/// Checks the routines, and each program of the applications among `files`.
pub fn run(own: &Own, files: &[File]) -> Checked {
    let mut checked = Checked::default();
    for (name, translation) in &own.routines {
        // Whoever runs a routine need not have its loader's capabilities.
        let program = Program {
            other_fields: OtherFields::Memory(ROUTINE_CONTEXT),
            perfmon: false,
            ..describe(translation)
        };
        checked.check("routines", name.clone(), translation, program);
    }
    for file in files.iter().filter(|file| file.is_application()) {
        for loaded in &file.programs {
            // One that VeriFence refuses has no code, and is reported as refused.
            let Some(translation) = &loaded.verifence.translation else {
                continue;
            };
            let program = Program {
                context: packet_fields(own, &loaded.section),
                ..describe(translation)
            };
            let label = format!("{}: {}", file.path, loaded.name);
            checked.check(file.project(), label, translation, program);
        }
    }
    checked
}
