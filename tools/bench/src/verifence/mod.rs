//! The experiments of "VeriFence: Lightweight and Precise Spectre Defenses for Untrusted Linux
//! Kernel Extensions" by Gerhorst and others.
//!
//! A corpus of other people's programs is loaded undefended, with 7.3's defences and with ours.

mod audits;
mod corpus;
mod figures;
mod runtime;
mod table;

use std::fmt;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Report, guest};
use audits::Audited;
use corpus::{Sources, VERIFENCE};

/// The parts of the benchmark.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// Refusals, barriers and the verifier's work over a corpus of objects
    Corpus,
    /// What the barriers cost a server
    Runtime,
}

/// What to measure.
#[derive(clap::Args)]
pub struct Options {
    /// Make only some of the measurements
    #[arg(long)]
    only: Option<Part>,
    /// Take only the files whose paths contain this, such as libbpf-tools/ or selftests/pyperf
    #[arg(long, value_name = "TEXT")]
    files: Option<String>,
    /// Load every file again, though this kernel has loaded it before
    #[arg(long)]
    fresh: bool,
    /// Take the undefended and 7.3 results from an earlier kernel, to try a change sooner
    #[arg(long, conflicts_with = "fresh")]
    keep_baseline: bool,
    /// How many guests load the corpus [default: one for each CPU]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Measure the server on the running kernel, with the tools in this folder
    #[arg(long, hide = true, value_name = "FOLDER")]
    here: Option<PathBuf>,
}

impl Options {
    fn has(&self, part: Part) -> bool {
        self.only.is_none_or(|only| only == part)
    }

    fn jobs(&self) -> usize {
        let jobs = self.jobs.or(std::thread::available_parallelism().ok());
        jobs.map_or(1, usize::from)
    }
}

/// What a run found.
#[derive(Default)]
pub struct Results {
    audited: Option<Audited>,
    runtime: Option<Report>,
}

/// Runs the benchmark. `limen` is the program that has `vm` and `audit`, and boots `kernel`.
pub fn run(limen: &Path, kernel: &Path, options: &Options) -> Result<Results> {
    let mut results = Results::default();
    if let Some(folder) = &options.here {
        results.runtime = Some(runtime::run(folder)?);
        return Ok(results);
    }
    if options.has(Part::Corpus) {
        let filter = options.files.as_deref().unwrap_or_default();
        let sources = Sources::prepare(limen, filter)?;
        results.audited = Some(audits::run(limen, kernel, &sources, options)?);
    }
    if options.has(Part::Runtime) {
        let folder = Sources::prepare(limen, "-tools/")?.folder;
        eprintln!("bench: booting, to count guest instructions");
        let mut command = guest::command(limen, "", "verifence");
        let json = guest::results(command.arg("--here").arg(folder), &[])?;
        let report = results.runtime.insert(Report::default());
        report.add_guest(&json)?;
    }
    Ok(results)
}

/// Each program that VeriFence refuses: its file, its name and the verifier's message.
fn refusals(audited: &Audited) -> impl Iterator<Item = [&str; 3]> {
    audited.corpus.files.iter().flat_map(|file| {
        file.refused(VERIFENCE).map(|program| {
            let message = program.verifence.reason.as_deref().unwrap_or_default();
            [file.path.as_str(), &program.name, message]
        })
    })
}

impl Results {
    /// False if a crash, a timeout or a kernel warning spoilt part of the run.
    pub fn is_complete(&self) -> bool {
        self.audited.iter().all(|audited| audited.faults.is_empty())
    }

    /// The form that `limen bench --json` prints, with the lists of files under `corpus`.
    pub fn to_json(&self) -> Value {
        let mut report = self.runtime.clone().unwrap_or_default();
        let Some(audited) = &self.audited else {
            return report.to_json();
        };
        for table in figures::tables(&audited.corpus.files) {
            table.add_to(&mut report);
        }
        let refused = refusals(audited).map(
            |[file, program, text]| json!({ "file": file, "program": program, "message": text }),
        );
        let mut json = report.to_json();
        json["corpus"] = json!({
            "refused": refused.collect::<Vec<_>>(),
            "left_out": audited.corpus.left_out,
            "faults": audited.faults,
            "remembered": audited.remembered,
            "old_baselines": audited.old_baselines,
        });
        json
    }
}

fn show(audited: &Audited, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    for table in figures::tables(&audited.corpus.files) {
        writeln!(f, "{table}")?;
    }
    write!(
        f,
        "VeriFence refuses {} programs",
        refusals(audited).count()
    )?;
    for [file, program, message] in refusals(audited) {
        write!(f, "\n  {file}: {program}: {}", message.escape_debug())?;
    }
    for (reason, paths) in &audited.corpus.left_out {
        write!(f, "\nLeft out: {} files that {reason}", paths.len())?;
    }
    let notes = [
        (
            audited.remembered,
            "come from an earlier run on this kernel",
        ),
        (audited.old_baselines, "have another kernel's baseline"),
    ];
    for (count, note) in notes.iter().filter(|(count, _)| *count > 0) {
        write!(f, "\nThe results of {count} files {note}")?;
    }
    (audited.faults.iter()).try_for_each(|fault| write!(f, "\nFAULT: {fault}"))
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.audited.iter().try_for_each(|found| show(found, f))?;
        match (&self.audited, &self.runtime) {
            (_, None) => Ok(()),
            (None, Some(runtime)) => write!(f, "{runtime}"),
            (Some(_), Some(runtime)) => write!(f, "\n\n{runtime}"),
        }
    }
}
