//! Reads the inputs, and has workers load them: in this kernel if it will do, or else in guests.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Write};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::wire::{self, Findings, Reply, Request, TimedPipe};
use crate::{Caps, Defences, Object, Report, SectionType, Setting, elf, kernel};

/// How much longer than one load a worker may be silent. It covers a guest's boot.
const GRACE: Duration = Duration::from_secs(180);

/// A BPF object, or an executable that embeds some.
#[derive(Clone, Debug)]
pub struct Input {
    /// It is read here, so a guest need not see it.
    pub file: PathBuf,
    /// An object that lacks a setting's variable ignores it. If all that were given the setting
    /// lack it, they are errors.
    pub set: Vec<Setting>,
}

impl Input {
    /// A file whose variables keep their values.
    pub fn new(file: impl Into<PathBuf>) -> Self {
        Self {
            file: file.into(),
            set: Vec::new(),
        }
    }
}

/// How to load.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// The capabilities of defended loads, in place of root's. Undefended loads get these with
    /// CAP_BPF and CAP_PERFMON, without which the kernel defends every program.
    pub caps: Option<Caps>,
    /// For each load.
    pub timeout: Duration,
    /// How many files are audited at once, each with a worker or a guest of its own.
    pub jobs: usize,
    /// Whether the defended loads of the first report keep their translated code.
    pub code: bool,
    /// Programs to leave out, by name.
    pub skip: Vec<String>,
    /// The types of sections. If no object has such a section, all are errors.
    pub types: Vec<SectionType>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            caps: None,
            timeout: Duration::from_secs(300),
            jobs: 1,
            code: false,
            skip: Vec::new(),
            types: Vec::new(),
        }
    }
}

struct Worker {
    child: Child,
    answers: BufReader<TimedPipe<ChildStdout>>,
    idle_limit: Duration,
}

impl Worker {
    /// Also gives its kernel's release.
    fn start(limen: &Path, guest: bool, timeout: Duration) -> Result<(Self, String)> {
        let mut command = Command::new(limen);
        if guest {
            // With more CPUs, each load would wait for the others to see its code.
            command.args(["vm", "--cpus", "1", "--"]).arg(limen);
        }
        command.args(["audit", "--serve"]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let answers = child.stdout.take().context("no pipe from the worker")?;
        let idle_limit = timeout.saturating_add(GRACE);
        let mut worker = Self {
            child,
            answers: BufReader::new(TimedPipe(answers, idle_limit)),
            idle_limit,
        };
        let release = worker.receive()?;
        Ok((worker, release))
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            let mut line = String::new();
            match self.answers.read_line(&mut line) {
                Ok(_) if line == "\n" => {}
                Ok(_) if line.ends_with('\n') => return Ok(serde_json::from_str(&line)?),
                Ok(_) => bail!("it ended with {}", self.child.wait()?),
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    bail!("it was silent for {:?}", self.idle_limit)
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn ask(&mut self, request: &Request, bytes: &[u8]) -> Result<Reply> {
        let pipe = self.child.stdin.as_ref().context("no pipe to the worker")?;
        let mut pipe = TimedPipe(pipe, self.idle_limit);
        // If the worker is gone or stuck, the wait for its answer says so.
        let _ = wire::send(&mut pipe, request).map(|()| pipe.write_all(bytes));
        self.receive()
    }

    fn finish(mut self) -> Result<()> {
        drop(self.child.stdin.take());
        io::copy(&mut self.answers, &mut io::sink())?;
        let status = self.child.wait()?;
        ensure!(status.success(), "the loader ended with {status}");
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // It can only have ended already. A guest ends with its launcher.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// An object's identity, and what a worker found.
type Audited = (Object, Result<Findings>);

/// What the threads of an audit share.
struct Audit<'a> {
    limen: &'a Path,
    options: &'a Options,
    defences: &'a [Defences],
    guest: bool,
    /// The kernel's release once a worker has started, or why one would not.
    started: Mutex<Option<Result<String, String>>>,
}

impl Audit<'_> {
    fn start(&self) -> Result<Worker> {
        let lock = || self.started.lock().map_err(|_| anyhow!("a thread failed"));
        if let Some(Err(cause)) = &*lock()? {
            bail!(cause.clone());
        }
        let what = if self.guest { "a guest" } else { "the loader" };
        let started = Worker::start(self.limen, self.guest, self.options.timeout)
            .with_context(|| format!("cannot start {what}"));
        let outcome = started.as_ref().map(|(_, release)| release.clone());
        lock()?.get_or_insert(outcome.map_err(|error| format!("{error:#}")));
        Ok(started?.0)
    }

    fn object(&self, slot: &mut Option<Worker>, input: &Input, bytes: &[u8]) -> Result<Findings> {
        let request = Request {
            size: bytes.len(),
            set: input.set.clone(),
            options: self.options.clone(),
            defences: self.defences.into(),
        };
        // A worker that fails is dropped, and the next object gets a new one.
        let mut worker = slot.take().map_or_else(|| self.start(), Ok)?;
        let reply = (worker.ask(&request, bytes)).context("the loader or its kernel failed")?;
        *slot = Some(worker);
        reply.map_err(Error::msg)
    }

    fn file(&self, slot: &mut Option<Worker>, input: &Input) -> Vec<Audited> {
        let identity = |name| Object {
            file: input.file.to_string_lossy().into(),
            name,
            ..Object::default()
        };
        let audited = elf::read(&input.file).and_then(|bytes| {
            let objects = elf::embedded(&bytes)?.into_iter().map(|(name, bytes)| {
                let mut object = identity(name);
                let findings = elf::digest(bytes).and_then(|digest| {
                    object.digest = digest;
                    self.object(slot, input, bytes)
                });
                (object, findings)
            });
            Ok(objects.collect())
        });
        audited.unwrap_or_else(|cause| vec![(identity(None), Err(cause))])
    }
}

/// Audits the inputs, and gives a report for each of `defences`. The undefended loads are made
/// once for all of them. `limen` is the command, which serves as worker and starts guests.
/// `progress` hears of each file as its turn comes.
///
/// What cannot be checked is an error in the reports, and does not stop the rest.
pub fn audit(
    limen: &Path,
    inputs: &[Input],
    options: &Options,
    defences: &[Defences],
    progress: &(dyn Fn(&Path) + Sync),
) -> Result<Vec<Report>> {
    let audit = Audit {
        limen,
        options,
        defences,
        guest: !kernel::serves(options.caps, defences),
        started: Mutex::default(),
    };
    let next = AtomicUsize::new(0);
    let job = || {
        let (mut slot, mut done) = (None, Vec::new());
        loop {
            // Relaxed: the number is all that is handed over.
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(input) = inputs.get(index) else {
                return (done, slot.map_or(Ok(()), Worker::finish));
            };
            progress(&input.file);
            done.extend(audit.file(&mut slot, input).into_iter().map(|e| (index, e)));
        }
    };
    let (mut audited, mut fault) = (Vec::new(), None);
    thread::scope(|scope| {
        let jobs = options.jobs.min(inputs.len()).max(1);
        for thread in (0..jobs).map(|_| scope.spawn(job)).collect::<Vec<_>>() {
            let (done, ended) = thread.join().unwrap_or_else(|panic| resume_unwind(panic));
            audited.extend(done);
            fault = fault.take().or(ended.err().map(|e| format!("{e:#}")));
        }
    });
    audited.sort_by_key(|&(index, _)| index);
    refuse_unused_settings(inputs, &mut audited);
    refuse_unused_types(&options.types, &mut audited);

    let kernel = audit.started.into_inner()?.and_then(Result::ok);
    let report = |(pass, &defences): (usize, &Defences)| Report {
        guest: audit.guest && kernel.is_some(),
        kernel: kernel.clone().unwrap_or_default(),
        defences,
        caps: options.caps.map(|caps| caps.to_string()),
        fault: fault.clone(),
        objects: (audited.iter().map(|(_, audited)| conclude(audited, pass))).collect(),
    };
    Ok(defences.iter().enumerate().map(report).collect())
}

/// A misspelt setting would otherwise have the wrong program audited, and pass.
fn refuse_unused_settings(inputs: &[Input], audited: &mut [(usize, Audited)]) {
    let found = audited.iter().filter_map(|(_, (_, f))| f.as_ref().ok());
    let used: HashSet<_> = found.flat_map(|f| f.applied.iter().cloned()).collect();
    for (index, (_, findings)) in audited {
        let unused = inputs[*index].set.iter().find(|set| !used.contains(set));
        if let (Some(setting), true) = (unused, findings.is_ok()) {
            let name = setting.variable();
            *findings = Err(anyhow!("cannot set {setting}: no global variable {name}"));
        }
    }
}

/// As for settings.
fn refuse_unused_types(types: &[SectionType], audited: &mut [(usize, Audited)]) {
    let found = audited.iter().filter_map(|(_, (_, f))| f.as_ref().ok());
    let used: HashSet<_> = found.flat_map(|f| &f.typed).collect();
    let Some(unused) = types.iter().find(|given| !used.contains(given)) else {
        return;
    };
    for (_, (_, findings)) in audited.iter_mut().filter(|(_, (_, f))| f.is_ok()) {
        let name = &unused.section;
        *findings = Err(anyhow!(
            "cannot apply {unused}: no program is in a section {name}"
        ));
    }
}

fn conclude((object, findings): &Audited, pass: usize) -> Object {
    match findings {
        Ok(findings) => Object {
            assumed: findings.assumed.clone(),
            ..object.clone()
        }
        .with_programs(findings.programs.get(pass).cloned().unwrap_or_default()),
        Err(cause) => object.failed(cause),
    }
}
