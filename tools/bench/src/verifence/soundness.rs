//! Runs the speculative checker on real programs, as VeriFence has translated them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::{fmt, thread};

use libbpf_sys as sys;
use limen_audit::Translation;
use limen_checker::insn::{BARRIER, Insn};
use limen_checker::{
    Bounds, Field, Helper, Map, MapKind, OtherFields, Program, check, check_jit, frame_size,
};

use super::corpus::File;
use super::inputs::inputs;
use super::own::Own;
use super::table::Table;

const BOUNDS: Bounds = Bounds {
    depth: 2,
    // Two guesses in each of pyperf's 600 rounds would take hours.
    budget: 100_000_000,
    window: 100,
    stores: 128,
    violations: 1,
};
/// `sizeof(struct bpf_anycall_ctx)`
const ROUTINE_CONTEXT: u32 = 80;

const NO_PANIC: &str = "no thread panics with the lock held";

/// Sums over some programs.
#[derive(Default)]
struct Tally {
    programs: usize,
    passed: usize,
    /// Those that have spent their budget.
    shallow: usize,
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
            "protocol" => Field::Protocol,
            "data_end" => Field::DataEnd,
            _ => Field::Data,
        };
        Some((offset.into(), field))
    };
    own.fields.iter().filter_map(field).collect()
}

impl Tally {
    fn add(&mut self, more: &Self) {
        self.programs += more.programs;
        self.passed += more.passed;
        self.shallow += more.shallow;
        self.instructions += more.instructions;
        self.reached += more.reached;
        self.barriers += more.barriers;
        self.fenced += more.fenced;
        self.hazardous += more.hazardous;
    }

    fn check(&mut self, translation: &Translation, mut program: Program) -> Result<(), String> {
        self.programs += 1;
        let functions = translation.functions.iter();
        let functions: Vec<_> = functions.map(|it| (it.address, &it.code[..])).collect();
        check_jit(&program.code, &functions, translation.call_base)
            .map_err(|at| format!("the machine code lacks the barrier or the call at {at}"))?;
        let inputs = inputs(translation, !program.context.is_empty());
        let report = check(&program, &inputs, BOUNDS).map_err(|error| error.to_string())?;
        if let Some(violation) = report.violations.first() {
            return Err(violation.to_string());
        }
        self.passed += 1;
        self.shallow += usize::from(report.speculated > BOUNDS.budget);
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
    pub fn table(&self) -> Table {
        let row = |(group, it): (&String, &Tally)| {
            let counts = [
                it.programs,
                it.passed,
                it.shallow,
                it.barriers,
                it.fenced,
                it.hazardous,
            ];
            let mut row = counts.map(|count| count as f64).to_vec();
            row.push(100.0 * it.reached as f64 / it.instructions as f64);
            (group.clone(), row)
        };
        Table {
            name: "checker",
            title: "The checker on VeriFence's code. A program that passes has each of its barriers in the\n\
                    JIT's code too. A hazardous one fails once its barriers are taken out. A shallow one took so long\n\
                    that its later paths were followed one guess deep, and not two.",
            columns: &[
                ("programs", "programs", 0),
                ("pass", "programs", 0),
                ("shallow", "programs", 0),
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
pub fn run(own: &Own, files: &[File], threads: usize) -> Checked {
    let mut subjects = Vec::new();
    for (name, translation) in &own.routines {
        // Whoever runs a routine need not have its loader's capabilities.
        let program = Program {
            other_fields: OtherFields::Memory(ROUTINE_CONTEXT),
            perfmon: false,
            ..describe(translation)
        };
        subjects.push(("routines", name.clone(), translation, program));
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
            subjects.push((file.project(), label, translation, program));
        }
    }
    eprintln!("bench: checking {} programs", subjects.len());
    let (subjects, checked) = (Mutex::new(subjects), Mutex::new(Checked::default()));
    let next = || subjects.lock().expect(NO_PANIC).pop();
    let work = || {
        while let Some((group, label, translation, program)) = next() {
            let mut tally = Tally::default();
            let failure = tally.check(translation, program).err();
            let mut checked = checked.lock().expect(NO_PANIC);
            checked.groups.entry(group.into()).or_default().add(&tally);
            checked.failures.extend(failure.map(|why| (label, why)));
        }
    };
    thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    checked.into_inner().expect(NO_PANIC)
}
