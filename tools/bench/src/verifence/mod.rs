//! The experiments of "VeriFence: Lightweight and Precise Spectre Defenses for Untrusted Linux
//! Kernel Extensions" by Gerhorst and others.
//!
//! A corpus of other people's programs is loaded undefended, with 7.3's defences and with ours.

mod audits;
mod corpus;
mod figures;
mod inputs;
mod native;
mod own;
mod runtime;
mod soundness;
mod table;

use std::fmt;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Report, guest};
use audits::Audited;
use corpus::{Sources, VERIFENCE};
use own::Own;
use soundness::Checked;

/// The parts of the benchmark.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// Refusals, barriers and the verifier's work over a corpus of objects
    Corpus,
    /// The speculative checker, on the corpus's applications and on Limen's routines
    Checker,
    /// The checker on the routines alone, which needs no corpus
    Routines,
    /// What the barriers cost a server, in guest instructions
    Runtime,
    /// The time that the JIT's code takes on this machine's CPU
    Native,
}

/// What to measure.
#[derive(clap::Args)]
pub struct Options {
    /// Make only some of the measurements
    #[arg(long, value_delimiter = ',', value_name = "PARTS")]
    only: Vec<Part>,
    /// Take the .o files below this folder in place of the corpus
    #[arg(long, value_name = "FOLDER")]
    objects: Option<PathBuf>,
    /// Take only the files whose paths contain this, such as libbpf-tools/ or selftests/pyperf
    #[arg(long, value_name = "TEXT")]
    files: Option<String>,
    /// Load every file again, though this kernel has loaded it before
    #[arg(long)]
    fresh: bool,
    /// Take the undefended and 7.3 results from an earlier kernel, to try a change sooner
    #[arg(long, conflicts_with = "fresh")]
    keep_baseline: bool,
    /// How many guests load the corpus, and how many threads check it [default: one for each CPU]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Measure the server on the running kernel, with the tools in this folder
    #[arg(long, hide = true, value_name = "FOLDER")]
    here: Option<PathBuf>,
    /// Print what the running kernel makes of Limen's own programs
    #[arg(long, hide = true)]
    translate: bool,
}

impl Options {
    fn has(&self, part: Part) -> bool {
        self.only.is_empty() || self.only.contains(&part)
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
    checked: Option<Checked>,
    /// The figures that are in no table.
    runtime: Option<Report>,
    /// Only for the run that started this guest.
    own: Option<Own>,
}

/// Runs the benchmark. `limen` is the program that has `vm` and `audit`, and boots `kernel`.
pub fn run(limen: &Path, kernel: &Path, options: &Options) -> Result<Results> {
    let mut results = Results::default();
    if let Some(folder) = &options.here {
        results.runtime = Some(runtime::run(folder)?);
        return Ok(results);
    }
    if options.translate {
        results.own = Some(Own::here()?);
        return Ok(results);
    }
    if options.has(Part::Corpus) || options.has(Part::Checker) {
        let filter = options.files.as_deref().unwrap_or_default();
        let mut sources = match &options.objects {
            Some(folder) => Sources::below(folder, kernel, filter)?,
            None => Sources::prepare(limen, filter)?,
        };
        if !options.has(Part::Corpus) {
            sources.paths.retain(|path| corpus::is_application(path));
        }
        results.audited = Some(audits::run(limen, kernel, &sources, options)?);
    }
    let checks = options.has(Part::Checker) || options.has(Part::Routines);
    if checks || options.has(Part::Native) {
        let own = Own::in_guest(limen)?;
        let audited = results
            .audited
            .as_ref()
            .filter(|_| options.has(Part::Checker));
        let files = audited.map_or(&[][..], |audited| &audited.corpus.files);
        results.checked = checks.then(|| soundness::run(&own, files, options.jobs()));
        results.runtime = (options.has(Part::Native).then(|| native::run(&own))).transpose()?;
    }
    if options.has(Part::Runtime) {
        let folder = Sources::prepare(limen, "-tools/")?.folder;
        eprintln!("bench: booting, to count guest instructions");
        let mut command = guest::command(limen, "", "verifence");
        let json = guest::results(command.arg("--here").arg(folder), &[])?;
        results.runtime.get_or_insert_default().add_guest(&json)?;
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
    /// False if a crash, a timeout or a kernel warning spoilt part of the run, or if a program
    /// has not passed the checker.
    pub fn is_complete(&self) -> bool {
        self.audited.iter().all(|audited| audited.faults.is_empty())
            && self.checked.iter().all(|it| it.failures.is_empty())
    }

    /// The form that `limen bench --json` prints, with the lists of files under `corpus`.
    pub fn to_json(&self) -> Value {
        if let Some(own) = &self.own {
            return json!(own);
        }
        let mut report = self.runtime.clone().unwrap_or_default();
        let tables = (self.audited.iter()).flat_map(|it| figures::tables(&it.corpus.files));
        for table in tables.chain(self.checked.iter().map(Checked::table)) {
            table.add_to(&mut report);
        }
        let mut json = report.to_json();
        if let Some(checked) = &self.checked {
            json["checker"] = json!({ "failures": checked.failures });
        }
        if let Some(audited) = &self.audited {
            let refused = refusals(audited).map(
                |[file, program, text]| json!({ "file": file, "program": program, "message": text }),
            );
            json["corpus"] = json!({
                "objects": audited.corpus.objects,
                "not_loaded": audited.corpus.not_loaded,
                "refused": refused.collect::<Vec<_>>(),
                "left_out": audited.corpus.left_out,
                "faults": audited.faults,
                "remembered": audited.remembered,
                "old_baselines": audited.old_baselines,
            });
        }
        json
    }
}

impl fmt::Display for Audited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(self, f)
    }
}

fn show(audited: &Audited, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    for table in figures::tables(&audited.corpus.files) {
        writeln!(f, "{table}")?;
    }
    let (objects, rest) = (audited.corpus.objects, &audited.corpus.not_loaded);
    writeln!(
        f,
        "{} of {objects} objects load undefended with all their programs. --json has a cause for each other",
        objects - rest.len()
    )?;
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
        let parts = [
            self.audited.as_ref().map(ToString::to_string),
            self.checked.as_ref().map(ToString::to_string),
            self.runtime.as_ref().map(ToString::to_string),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n"))
    }
}
