//! Has guests load the corpus, and keeps what they found, as it takes them minutes.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use limen_audit::{Defences, Input, Object, Verdict};
use serde::{Deserialize, Serialize};

use super::corpus::{Corpus, Sources, is_application};
use super::{Options, Part};

/// Files for one call of the audit. An interrupted run loses no more.
const BATCH: usize = 100;
/// For one load. A busy emulator takes minutes for the verifier's million instructions.
const TIMEOUT: Duration = Duration::from_secs(1800);
/// Parts of the audit's messages for a loader that failed, or a load that hung or crashed.
const TRANSIENT_ERRORS: [&str; 6] = [
    "cannot start",
    "the loader or its kernel failed",
    "cannot fork",
    "the load took",
    "the load crashed",
    "the load gave no result",
];

/// The objects of a file, as one kernel loaded them.
#[derive(Serialize, Deserialize)]
struct Loaded {
    kernel: u64,
    objects: Vec<Object>,
}

/// What is kept for a file. The verifier's counts depend only on the file and the kernel.
#[derive(Serialize, Deserialize)]
struct Record {
    classic: Loaded,
    verifence: Loaded,
    /// Whether VeriFence's loads have their code.
    #[serde(default)]
    has_code: bool,
}

struct Entry<'a> {
    path: &'a str,
    file: PathBuf,
    kept_in: PathBuf,
    record: Option<Record>,
    /// The checker needs it.
    wants_code: bool,
}

/// The corpus, and how far this run measured it.
#[derive(Default)]
pub struct Audited {
    pub corpus: Corpus,
    /// Crashes, timeouts and kernel warnings. With any, the figures are incomplete.
    pub faults: Vec<String>,
    /// Files whose results are those of an earlier run on the same kernel.
    pub remembered: usize,
    /// Files whose undefended and 7.3 results are those of another kernel.
    pub old_baselines: usize,
}

fn hash(file: &Path) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    hasher.write(&fs::read(file).with_context(|| format!("cannot read {}", file.display()))?);
    Ok(hasher.finish())
}

/// An error that says nothing about the object, and may not recur.
fn transient_error(object: &Object) -> Option<&str> {
    let loads = (object.programs.iter()).flat_map(|p| [&p.undefended, &p.defended]);
    let errors = loads.filter(|load| load.verdict == Verdict::Error);
    let reasons = errors.map(|load| &load.reason).chain([&object.error]);
    let is_transient = |text: &&String| TRANSIENT_ERRORS.iter().any(|part| text.contains(part));
    reasons.flatten().find(is_transient).map(String::as_str)
}

struct Auditor<'a> {
    limen: &'a Path,
    image: &'a Path,
    kernel: u64,
    options: limen_audit::Options,
    faults: Vec<String>,
}

impl Auditor<'_> {
    /// Gives each entry a record. Without `Classic` among the defences, it has a baseline already.
    fn load(&mut self, entries: &mut [&mut Entry], defences: &[Defences]) -> Result<()> {
        self.options.code = entries.iter().any(|entry| entry.wants_code);
        let inputs: Vec<_> = entries.iter().map(|e| Input::new(&e.file)).collect();
        let reports = limen_audit::audit(self.limen, &inputs, &self.options, defences, &|_| ())?;
        ensure!(
            hash(self.image)? == self.kernel,
            "the kernel was rebuilt during the run"
        );
        if reports[0].kernel.is_empty() {
            let cause = reports[0].objects.iter().find_map(transient_error);
            ensure!(cause.is_none(), "{}", cause.unwrap_or_default());
        }
        if let Some(fault) = &reports[0].fault {
            let (first, last) = (entries[0].path, entries[entries.len() - 1].path);
            self.faults.push(format!("{first} to {last}: {fault}"));
        }
        for entry in entries {
            let mut passes = reports.iter().map(|report| {
                let objects = report.objects.iter();
                let objects = objects.filter(|object| entry.file == Path::new(&object.file));
                Loaded {
                    kernel: self.kernel,
                    objects: objects.cloned().collect(),
                }
            });
            let verifence = passes.next().context("no report")?;
            let classic = passes.next().or(entry.record.take().map(|r| r.classic));
            let classic = classic.context("no baseline")?;
            let mut objects = verifence.objects.iter().chain(&classic.objects);
            let transient_error = objects.find_map(transient_error).map(String::from);
            let record = entry.record.insert(Record {
                classic,
                verifence,
                has_code: self.options.code,
            });
            match transient_error {
                Some(cause) => self.faults.push(format!("{}: {cause}", entry.path)),
                None if reports[0].fault.is_some() => {}
                None => fs::write(&entry.kept_in, serde_json::to_vec(record)?)?,
            }
        }
        Ok(())
    }
}

/// Loads the sources in the kernel `image`, which is the one that `limen` boots.
pub fn run(limen: &Path, image: &Path, sources: &Sources, options: &Options) -> Result<Audited> {
    let mut audited = Audited::default();
    let kernel = hash(image)?;
    let records = &sources.records;
    fs::create_dir_all(records).with_context(|| format!("cannot make {}", records.display()))?;
    let mut entries = Vec::new();
    for path in &sources.paths {
        let file = sources.folder.join(path);
        if !file.exists() {
            audited.corpus.leave_out(path, "do not compile");
            continue;
        }
        let kept_in = records.join(format!("{:016x}.json", hash(&file)?));
        let kept = fs::read(&kept_in).ok().filter(|_| !options.fresh);
        let record = (kept.and_then(|json| serde_json::from_slice::<Record>(&json).ok()))
            .filter(|record| options.keep_baseline || record.classic.kernel == kernel);
        entries.push(Entry {
            path,
            file,
            kept_in,
            record,
            wants_code: options.has(Part::Checker) && is_application(path),
        });
    }

    let (mut new, mut outdated) = (Vec::new(), Vec::new());
    for entry in &mut entries {
        match &entry.record {
            None => new.push(entry),
            Some(record) if record.verifence.kernel != kernel => outdated.push(entry),
            Some(record) if entry.wants_code && !record.has_code => outdated.push(entry),
            Some(_) => audited.remembered += 1,
        }
    }
    let mut auditor = Auditor {
        limen,
        image,
        kernel,
        options: limen_audit::Options {
            timeout: TIMEOUT,
            jobs: options.jobs(),
            ..Default::default()
        },
        faults: Vec::new(),
    };
    let both = [Defences::VeriFence, Defences::Classic];
    let mut left = new.len() + outdated.len();
    for (entries, defences) in [(&mut new, &both[..]), (&mut outdated, &both[..1])] {
        entries.sort_by_key(|entry| !entry.wants_code);
        let alike = entries.chunk_by_mut(|one, other| one.wants_code == other.wants_code);
        for batch in alike.flat_map(|entries| entries.chunks_mut(BATCH)) {
            eprintln!("bench: {left} files to load, from {} on", batch[0].path);
            auditor.load(batch, defences)?;
            left -= batch.len();
        }
    }

    audited.faults = auditor.faults;
    for Entry { path, record, .. } in entries {
        let Record {
            classic, verifence, ..
        } = record.context("a file was not loaded")?;
        audited.old_baselines += usize::from(classic.kernel != kernel);
        for (classic, verifence) in classic.objects.into_iter().zip(verifence.objects) {
            audited.corpus.add(path, classic, verifence);
        }
    }
    Ok(audited)
}
