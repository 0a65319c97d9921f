//! What the experiments share: a folder, two CPUs, and the variants that work here.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;

use super::job::Job;
use super::options::{Options, Variant};
use super::table::Table;
use crate::Report;
use crate::report::turns;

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
    limen: &'a Path,
    dir: TempDir,
    /// The same one twice, if there is no other.
    cpus: [usize; 2],
    variants: Vec<Variant>,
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
    pub fn new(limen: &'a Path, options: &'a Options, report: &mut Report) -> Result<Self> {
        let mut setup = Self {
            options,
            limen,
            dir: tempfile::tempdir().context("cannot make a temporary folder")?,
            cpus: two_cpus()?,
            variants: options.variants(),
        };
        if setup.cpus[0] == setup.cpus[1] {
            eprintln!("bench: with one CPU, no figure has the spare core that it is meant to have");
        }
        report.note("cpus used", setup.cpus.to_vec());
        report.note("rounds", options.rounds);
        if !options.run_options.is_empty() {
            report.note("run options", options.run_options.as_str());
        }
        if setup.variants.contains(&Variant::Gvisor) {
            let mut trial = setup.command(Variant::Gvisor, Cpus::Both, "/bin/true");
            if let Err(error) = Job::output(&mut trial) {
                leave_out(report, "gvisor", &error);
                setup.variants.retain(|&variant| variant != Variant::Gvisor);
            }
        }
        ensure!(!setup.variants.is_empty(), "there is nothing to measure");
        Ok(setup)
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

    pub fn command(&self, variant: Variant, cpus: Cpus, program: impl AsRef<OsStr>) -> Command {
        let limen = |options: &[&str]| {
            let mut command = Command::new(self.limen);
            command.args(["run", "--net", "--rw"]).arg(self.dir());
            command
                .args(options)
                .args(self.options.run_options.split_whitespace());
            if matches!(cpus, Cpus::OneSpare) && !self.options.run_options.contains("--vprocs") {
                command.args(["--vprocs", "1"]);
            }
            command.arg("--").arg(&program);
            command
        };
        let mut command = match variant {
            Variant::Native => Command::new(&program),
            Variant::Limen => limen(&[]),
            Variant::LimenEpoll => limen(&["--io", "epoll"]),
            Variant::Unbuffered => limen(&["--write-through"]),
            Variant::SgxEmu => limen(&["--backend", "sgx-emu"]),
            Variant::ExitPerCall => limen(&["--backend", "sgx-emu", "--exit-per-call"]),
            Variant::Gvisor => {
                // Without the first two, runsc changes the machine's network settings.
                let mut command = Command::new("runsc");
                command
                    .args(["--rootless", "--network=host", "do"])
                    .arg(&program);
                command
            }
        };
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

    /// Measures the variants in turns. `measure` gives the same list of figures each time.
    pub fn rounds(
        &self,
        report: &mut Report,
        title: &str,
        measure: impl FnMut(Variant) -> Result<Vec<f64>>,
    ) -> Result<Table> {
        self.rounds_of(&self.variants, report, title, measure)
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
        for index in turns(self.options.rounds.into(), variants.len()) {
            let variant = variants[index];
            if !table.has(variant) {
                continue;
            }
            match measure(variant) {
                Ok(figures) => table.push(variant, figures),
                Err(error) if variant == Variant::Gvisor => {
                    leave_out(report, &format!("gvisor for {title}"), &error);
                    table.remove(variant);
                }
                Err(error) => return Err(error.context(format!("{title}, {}", variant.name()))),
            }
        }
        Ok(table)
    }
}
