//! The paper's Table 1 and Figures 1, 3 and 6, and what the defences cost the verifier.

use std::collections::{BTreeMap, BTreeSet};

use limen_audit::{Kind, Load};

use super::corpus::{CLASSIC, File, Program, Side, VERIFENCE};
use super::table::{Table, percentiles};

const SIDES: [(&str, Side); 2] = [("7.3", CLASSIC), ("verifence", VERIFENCE)];

/// A part of a refusal's text, and its cause. The first that matches holds.
const CAUSES: [(&str, &str); 12] = [
    ("mixed signed bounds", "offset of either sign"),
    (
        "unsupported alu operation",
        "arithmetic on a packet or other unmasked pointer",
    ),
    (
        "from different maps, paths or scalars",
        "one instruction needs two masks",
    ),
    ("beyond pointer bounds", "pointer out of range"),
    ("goes out of range", "pointer out of range"),
    ("stack access prohibited", "variable stack offset"),
    ("too complex", "verifier's limits"),
    ("too large", "verifier's limits"),
    ("could not be pushed", "verifier's limits"),
    ("infinite loop", "loop looks endless"),
    ("abusing map_ptr", "two program arrays at one tail call"),
    ("16-bit range", "jump too long"),
];

pub fn tables(files: &[File]) -> [Table; 5] {
    [
        rejections(files),
        causes(files),
        distribution(files),
        barriers(files),
        cost(files),
    ]
}

/// Applications, the rest, and both.
fn groups(files: &[File]) -> [(&'static str, Vec<&File>); 3] {
    let (applications, rest) = files.iter().partition(|file| file.is_application());
    let all = files.iter().collect();
    [("applications", applications), ("rest", rest), ("all", all)]
}

/// The programs of the files that load with each of these defences.
fn accepted<'a>(files: &[&'a File], sides: &[Side]) -> Vec<&'a Program> {
    let files = files.iter();
    let files = files.filter(|file| sides.iter().all(|&side| file.loads(side)));
    files.flat_map(|file| &file.programs).collect()
}

fn rejections(files: &[File]) -> Table {
    let row = |(label, files): (&str, Vec<&File>)| {
        let counts = [
            files.iter().map(|file| file.programs.len()).sum(),
            files.len(),
            files.iter().filter(|file| file.whole).count(),
            files.iter().filter(|file| !file.loads(CLASSIC)).count(),
            files.iter().filter(|file| !file.loads(VERIFENCE)).count(),
        ];
        (label.into(), counts.map(|count| count as f64).into())
    };
    let projects: BTreeSet<_> = files.iter().map(File::project).collect();
    let projects = projects.into_iter().map(|project| {
        let files = files.iter().filter(|file| file.project() == project);
        (project, files.collect())
    });
    Table {
        name: "corpus",
        title: "What loads undefended, and the files that the defences refuse (Table 1).\n\
                In a whole file every program loads undefended.",
        columns: &[
            ("programs", "programs", 0),
            ("files", "files", 0),
            ("whole", "files", 0),
            ("7.3-refuses", "files", 0),
            ("verifence-refuses", "files", 0),
        ],
        rows: projects.chain(groups(files)).map(row).collect(),
    }
}

fn cause(load: &Load) -> &'static str {
    let text = load.reason.as_deref().unwrap_or_default();
    let known = CAUSES.iter().find(|(part, _)| text.contains(part));
    known.map_or("other", |(_, cause)| cause)
}

fn causes(files: &[File]) -> Table {
    let mut counts = BTreeMap::<_, [f64; 2]>::new();
    for file in files {
        if let Some(program) = file.refused(CLASSIC).next() {
            let count = counts.entry(cause(&program.classic)).or_default();
            count[0] += 1.0;
            count[1] += f64::from(file.is_application());
        }
    }
    let rows = counts
        .into_iter()
        .map(|(cause, n)| (cause.into(), n.into()));
    Table {
        name: "7.3-refusals",
        title: "Why 7.3 refuses, by each file's first refused program (Figure 1)",
        columns: &[("files", "files", 0), ("applications", "files", 0)],
        rows: rows.collect(),
    }
}

fn distribution(files: &[File]) -> Table {
    let variants: [(&str, Side, &[Side]); 3] = [
        ("7.3", CLASSIC, &[CLASSIC]),
        (
            "verifence-where-7.3-loads",
            VERIFENCE,
            &[CLASSIC, VERIFENCE],
        ),
        ("verifence", VERIFENCE, &[VERIFENCE]),
    ];
    let mut rows = Vec::new();
    for (group, files) in groups(files) {
        for (variant, side, sides) in variants {
            let loads = accepted(&files, sides).into_iter().map(side);
            let share = |load: &Load| 100.0 * load.barriers.len() as f64 / load.instructions as f64;
            let shares: Vec<_> = loads.map(share).collect();
            let count = shares.len() as f64;
            let mut row = vec![count, shares.iter().sum::<f64>() / count];
            row.extend(percentiles(shares, &[25, 50, 75, 90, 99, 100]));
            rows.push((format!("{group}/{variant}"), row));
        }
    }
    const UNIT: &str = "% of a program's instructions";
    Table {
        name: "barrier-share",
        title: "Barriers, in percent of each program's translated instructions (Figures 3 and 6)",
        columns: &[
            ("programs", "programs", 0),
            ("mean", UNIT, 1),
            ("p25", UNIT, 1),
            ("p50", UNIT, 1),
            ("p75", UNIT, 1),
            ("p90", UNIT, 1),
            ("p99", UNIT, 1),
            ("max", UNIT, 1),
        ],
        rows,
    }
}

fn barriers(files: &[File]) -> Table {
    let mut rows = Vec::new();
    let mut add = |label: String, [classic, ours]: [f64; 2]| {
        rows.push((label, vec![classic, ours, 100.0 * (1.0 - ours / classic)]));
    };
    for (group, files) in groups(files) {
        let programs = accepted(&files, &[CLASSIC, VERIFENCE]);
        let total = |side: Side| {
            programs
                .iter()
                .map(|p| side(p).barriers.len())
                .sum::<usize>()
        };
        add(group.into(), SIDES.map(|(_, side)| total(side) as f64));
    }
    let mut counts = BTreeMap::<_, [f64; 2]>::new();
    for program in accepted(&files.iter().collect::<Vec<_>>(), &[CLASSIC, VERIFENCE]) {
        for (column, (_, side)) in SIDES.iter().enumerate() {
            for barrier in &side(program).barriers {
                let kind = match barrier.kind {
                    Kind::Branch => "branch",
                    Kind::StoreBypass => "store-bypass",
                    Kind::Unknown => "unknown",
                };
                for label in [kind.to_owned(), format!("{kind}/{}", barrier.reason)] {
                    counts.entry(label).or_default()[column] += 1.0;
                }
            }
        }
    }
    for (label, count) in counts {
        add(label, count);
    }
    Table {
        name: "barriers",
        title: "Barriers in the files that both accept, then by kind and reason",
        columns: &[
            ("7.3", "barriers", 0),
            ("verifence", "barriers", 0),
            ("fall-%", "% fewer barriers", 1),
        ],
        rows,
    }
}

fn cost(files: &[File]) -> Table {
    let mut rows = Vec::new();
    for (group, files) in groups(files) {
        for (variant, side) in SIDES {
            let programs = accepted(&files, &[side]);
            let pair = |p: &&Program| (side(p).processed as f64, p.undefended.processed as f64);
            let pairs = programs.iter().map(pair);
            let (of, to) = pairs
                .clone()
                .fold((0.0, 0.0), |a, b| (a.0 + b.0, a.1 + b.1));
            let mut row = percentiles(pairs.map(|(of, to)| of / to).collect(), &[50, 90, 99, 100]);
            row.push(of / to);
            rows.push((format!("{group}/{variant}"), row));
        }
    }
    const UNIT: &str = "ratio of instructions processed";
    Table {
        name: "verification",
        title: "Instructions processed for each program, defended to undefended",
        columns: &[
            ("p50", UNIT, 2),
            ("p90", UNIT, 2),
            ("p99", UNIT, 2),
            ("max", UNIT, 2),
            ("of-sums", UNIT, 2),
        ],
        rows,
    }
}

#[cfg(test)]
mod tests {
    use limen_audit::{Barrier, Object, Verdict};

    use super::*;
    use crate::verifence::corpus::Corpus;

    fn loaded(barriers: usize, processed: u64) -> Load {
        let barrier = Barrier {
            position: 0,
            instruction: None,
            kind: Kind::StoreBypass,
            reason: "store".into(),
            source: None,
        };
        Load {
            verdict: Verdict::Ok,
            processed,
            instructions: 50,
            barriers: vec![barrier; barriers],
            ..Load::default()
        }
    }

    fn refused(reason: &str) -> Load {
        Load {
            verdict: Verdict::Rejected,
            reason: Some(reason.into()),
            ..Load::default()
        }
    }

    /// Each program has its undefended load, 7.3's and ours.
    fn add(corpus: &mut Corpus, path: &str, digest: &str, programs: &[[Load; 3]]) {
        let [classic, verifence] = [1, 2].map(|side| {
            let program = |loads: &[Load; 3]| limen_audit::Program {
                name: "program".into(),
                section: "xdp".into(),
                undefended: loads[0].clone(),
                defended: loads[side].clone(),
            };
            Object {
                digest: digest.into(),
                programs: programs.iter().map(program).collect(),
                ..Object::default()
            }
        });
        corpus.add(path, classic, verifence);
    }

    #[test]
    fn only_distinct_code_that_loads_undefended_counts() {
        let plain = || [loaded(0, 10), loaded(10, 40), loaded(4, 15)];
        let rescued = || [loaded(0, 10), refused("is too large"), loaded(25, 30)];
        let unsafe_anyway = || [refused("x"), refused("x"), refused("x")];
        let timed_out = [loaded(0, 10), loaded(7, 10), Load::default()];
        let mut corpus = Corpus::default();
        add(&mut corpus, "xdp-tools/a", "a", &[plain(), unsafe_anyway()]);
        add(&mut corpus, "samples/copy", "a", &[plain()]);
        add(&mut corpus, "samples/bad", "b", &[unsafe_anyway()]);
        add(&mut corpus, "selftests/pyperf50", "c", &[rescued()]);
        add(&mut corpus, "selftests/slow", "d", &[timed_out]);

        let tables = tables(&corpus.files);
        let row = |name: &str, label: &str| {
            let table = tables.iter().find(|table| table.name == name).unwrap();
            let row = table.rows.iter().find(|row| row.0 == label);
            row.unwrap().1.clone()
        };
        assert_eq!(corpus.left_out.values().flatten().count(), 2);
        assert_eq!(row("corpus", "applications"), [2.0, 2.0, 1.0, 1.0, 0.0]);
        assert_eq!(row("corpus", "rest"), [1.0, 1.0, 1.0, 0.0, 1.0]);
        assert_eq!(row("7.3-refusals", "verifier's limits"), [1.0, 1.0]);
        assert_eq!(row("barriers", "store-bypass"), [10.0, 4.0, 60.0]);
        assert_eq!(row("barrier-share", "all/verifence")[..2], [2.0, 29.0]);
        assert_eq!(row("verification", "all/verifence")[0], 2.25);
    }
}
