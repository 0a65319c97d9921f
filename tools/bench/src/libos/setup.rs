//! What the experiments share: a folder, two CPUs, and the variants that work here.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;

use super::job::Job;
use super::options::{Experiment, Options, Variant, name_of};
use super::plan::Plan;
use super::programs::peer;
use super::table::Table;
use crate::Report;
use crate::report::turns;

/// These give about what `limen run --rw` gives. The folder follows.
const BUBBLEWRAP: &str = "--unshare-all --die-with-parent --ro-bind / / --dev /dev --proc /proc \
                          --tmpfs /tmp --bind";
const SANDLOCK: &str =
    "run -r /usr -r /bin -r /lib -r /etc -r /proc -r /dev -w /dev/null -w /tmp -w";

/// Where a command may run, with all its processes and threads.
#[derive(Clone, Copy)]
pub enum Cpus {
    First,
    Second,
    Both,
    /// Both, and as in the paper one virtual processor, which leaves the other to the delegate.
    OneSpare,
}

pub struct Setup<'a> {
    pub options: &'a Options,
    /// That of the experiment in progress.
    pub plan: Plan,
    limen: PathBuf,
    dir: TempDir,
    /// Each run with an overlay gets a new store in here.
    stores: TempDir,
    stores_made: AtomicUsize,
    /// The same one twice, if there is no other.
    cpus: [usize; 2],
}

/// The first CPU that this process may use, and if possible one of another core.
fn two_cpus() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu))
        .collect();
    let core = |cpu: usize| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        std::fs::read(path).ok()
    };
    let apart = cpus.iter().find(|&&cpu| core(cpu) != core(cpus[0]));
    Ok([cpus[0], *apart.or(cpus.get(1)).unwrap_or(&cpus[0])])
}

pub fn leave_out(report: &mut Report, what: &str, error: &anyhow::Error) {
    eprintln!("bench: going on without {what}: {error:#}");
    report.note(&format!("without {what}"), format!("{error:#}"));
}

impl<'a> Setup<'a> {
    pub fn new(limen: &Path, options: &'a Options, report: &mut Report) -> Result<Self> {
        let limen = options.limen.as_deref().unwrap_or(limen);
        let folder = || tempfile::tempdir().context("cannot make a temporary folder");
        let setup = Self {
            options,
            plan: Plan::default(),
            limen: (limen.canonicalize())
                .with_context(|| format!("cannot find {}", limen.display()))?,
            dir: folder()?,
            stores: folder()?,
            stores_made: AtomicUsize::new(0),
            cpus: two_cpus()?,
        };
        if setup.cpus[0] == setup.cpus[1] {
            eprintln!("bench: with one CPU, no figure has the spare core that it is meant to have");
        }
        report.note("cpus used", setup.cpus.to_vec());
        if !options.run_options.is_empty() {
            report.note("run options", options.run_options.as_str());
        }
        Ok(setup)
    }

    /// Takes up the plan of an experiment, less the peers that do not work here.
    pub fn begin(&mut self, experiment: Experiment, report: &mut Report) -> Result<()> {
        let mut plan = Plan::new(experiment, self.options);
        plan.variants.retain(|&variant| {
            let trial = || Job::output(&mut self.command(variant, Cpus::Both, "/bin/true"));
            let leave_out = |error: &_| leave_out(report, &variant.name(), error);
            !variant.is_peer() || trial().inspect_err(leave_out).is_ok()
        });
        ensure!(!plan.variants.is_empty(), "there is nothing to measure");
        report.note(&format!("rounds of {}", name_of(experiment)), plan.rounds);
        self.plan = plan;
        Ok(())
    }

    /// Every command's working directory.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn cpu_set(&self, cpus: Cpus) -> CpuSet {
        let mut set = CpuSet::new();
        match cpus {
            Cpus::First => set.set(self.cpus[0]),
            Cpus::Second => set.set(self.cpus[1]),
            Cpus::Both | Cpus::OneSpare => self.cpus.iter().for_each(|&cpu| set.set(cpu)),
        }
        set
    }

    /// All that were chosen and work here.
    pub fn variants(&self) -> &[Variant] {
        &self.plan.variants
    }

    /// Runs `program` with the folder to write in, and the network.
    pub fn command(&self, variant: Variant, cpus: Cpus, program: impl AsRef<OsStr>) -> Command {
        self.command_with(&["--net"], variant, cpus, program.as_ref())
    }

    /// The same, without the network in `limen run`.
    pub fn offline_command(&self, variant: Variant, cpus: Cpus, program: &str) -> Command {
        self.command_with(&[], variant, cpus, program.as_ref())
    }

    /// The start of a command line for `limen run`, up to its program.
    fn limen(&self, grants: &[&str], variant: Variant, cpus: Cpus) -> Command {
        let mut command = Command::new(&self.limen);
        command.arg("run").args(grants);
        if variant == Variant::LimenOverlay {
            let store = self.stores_made.fetch_add(1, Relaxed).to_string();
            command.arg("--changes").arg(self.stores.path().join(store));
            command.arg("--overlay").arg(self.dir());
        } else {
            command.arg("--rw").arg(self.dir());
        }
        command.args::<&[&str], _>(match variant {
            Variant::LimenNested => &["--ro", ".git/hooks", "--hide", ".env"],
            Variant::Buffered => &["--buffered"],
            Variant::LimenEpoll => &["--buffered", "--io", "epoll"],
            Variant::Unbuffered => &["--delegate-all"],
            Variant::SgxEmu => &["--backend", "sgx-emu"],
            Variant::ExitPerCall => &["--backend", "sgx-emu", "--exit-per-call"],
            _ => &[],
        });
        command.args(self.options.run_options.split_whitespace());
        if matches!(cpus, Cpus::OneSpare) && !self.options.run_options.contains("--vprocs") {
            command.args(["--vprocs", "1"]);
        }
        command.arg("--");
        command
    }

    fn command_with(
        &self,
        grants: &[&str],
        variant: Variant,
        cpus: Cpus,
        program: &OsStr,
    ) -> Command {
        let start = |name, words: &str| {
            let mut command = Command::new(peer(name));
            command.args(words.split_whitespace());
            command
        };
        let mut command = match variant {
            Variant::Native => Command::new(program),
            Variant::Bubblewrap => {
                let mut command = start("bwrap", BUBBLEWRAP);
                command.args([self.dir(); 2]).arg("--");
                command
            }
            Variant::Sandlock => {
                let mut command = start("sandlock", SANDLOCK);
                command.arg(self.dir()).arg("--");
                command
            }
            // Without the first two, runsc changes the machine's network settings.
            Variant::Gvisor => start("runsc", "--rootless --network=host do"),
            _ => self.limen(grants, variant, cpus),
        };
        if variant != Variant::Native {
            command.arg(program);
        }
        self.confine(command, cpus)
    }

    /// `limen` with no arguments yet.
    pub fn own_command(&self, cpus: Cpus) -> Command {
        self.confine(Command::new(&self.limen), cpus)
    }

    /// Has a command run in the folder, on these CPUs, and end with us.
    fn confine(&self, mut command: Command, cpus: Cpus) -> Command {
        let set = self.cpu_set(cpus);
        // SAFETY: the closure makes two system calls and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                set_parent_process_death_signal(Some(Signal::TERM))?;
                Ok(sched_setaffinity(None, &set)?)
            })
        };
        command.current_dir(self.dir());
        command
    }

    /// Measures the variants in turns, except those that are set up for everyday jobs only.
    /// `measure` gives the same list of figures each time.
    pub fn rounds(
        &self,
        report: &mut Report,
        title: &str,
        measure: impl FnMut(Variant) -> Result<Vec<f64>>,
    ) -> Result<Table> {
        let mut variants = self.variants().to_vec();
        variants.retain(|it| !matches!(it, Variant::Bubblewrap | Variant::Sandlock));
        self.rounds_of(&variants, report, title, measure)
    }

    /// The same, for an experiment with variants of its own.
    pub fn rounds_of(
        &self,
        variants: &[Variant],
        report: &mut Report,
        title: &str,
        mut measure: impl FnMut(Variant) -> Result<Vec<f64>>,
    ) -> Result<Table> {
        eprintln!("bench: {title}");
        let mut table = Table::new(variants);
        for index in turns(self.plan.rounds, variants.len()) {
            let variant = variants[index];
            if !table.has(variant) {
                continue;
            }
            match measure(variant) {
                Ok(figures) => table.push(variant, figures),
                Err(error) if variant.is_peer() => {
                    leave_out(report, &format!("{} for {title}", variant.name()), &error);
                    table.remove(variant);
                }
                Err(error) => return Err(error.context(format!("{title}, {}", variant.name()))),
            }
        }
        Ok(table)
    }
}
