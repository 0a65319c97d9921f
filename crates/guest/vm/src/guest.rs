//! A guest's options, and the job that they and the caller's state add up to.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::job::Job;
use crate::qemu::{Accelerator, Machine, Qemu};
use crate::supervise::{Limits, supervise};
use crate::{agent, host, initramfs};

/// The most CPUs that the Limen kernel is configured for.
pub const MAX_CPUS: u32 = 16;
/// The least memory in which the fast kernel boots and runs a shell, in MiB.
pub const MIN_MEMORY_MIB: u64 = 128;

/// A virtual machine to run one command in.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Guest {
    debug: bool,
    icount: bool,
    cpus: Option<u32>,
    memory_mib: Option<u64>,
    append: Vec<String>,
    rw: Vec<PathBuf>,
    timeout: Option<Duration>,
    kernel: Option<PathBuf>,
    modules: Vec<PathBuf>,
}

impl Guest {
    /// A guest with the fast kernel, 2 CPUs, 2 GiB of memory and no timeout.
    pub fn new() -> Self {
        Self::default()
    }

    /// Boots the debug kernel, and scans for leaked memory after the command.
    pub fn debug(mut self, debug: bool) -> Self {
        self.debug = debug;
        self
    }

    /// Emulates one CPU on which a nanosecond of `CLOCK_MONOTONIC` is one instruction.
    pub fn icount(mut self, icount: bool) -> Self {
        self.icount = icount;
        self
    }

    /// Sets the number of CPUs, from 1 to [`MAX_CPUS`].
    pub fn cpus(mut self, cpus: u32) -> Self {
        self.cpus = Some(cpus);
        self
    }

    /// Sets the memory, at least [`MIN_MEMORY_MIB`].
    pub fn memory_mib(mut self, mib: u64) -> Self {
        self.memory_mib = Some(mib);
        self
    }

    /// Adds to the end of the kernel's command line.
    pub fn append(mut self, args: impl Into<String>) -> Self {
        self.append.push(args.into());
        self
    }

    /// Adds a host folder that the guest may write to.
    pub fn rw(mut self, dir: impl Into<PathBuf>) -> Self {
        self.rw.push(dir.into());
        self
    }

    /// Limits the whole run, boot included, in host time.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Boots this image in place of the one that [`find_kernel`](crate::find_kernel) gives.
    pub fn kernel(mut self, image: impl Into<PathBuf>) -> Self {
        self.kernel = Some(image.into());
        self
    }

    /// Loads this kernel module before anything else, and after those that were added earlier.
    pub fn module(mut self, file: impl Into<PathBuf>) -> Self {
        self.modules.push(file.into());
        self
    }

    /// Boots the guest and runs `argv` in it, with this process's environment,
    /// working directory and standard streams.
    ///
    /// Returns the command's status as a shell gives it: 128+N for signal N, 126
    /// if it cannot be run and 127 if it is not found.
    ///
    /// # Errors
    ///
    /// The guest could not start, ran out of time or memory, or its kernel reported a bug.
    /// The message ends with the kernel's log, if there is one.
    pub fn run(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<i32> {
        ensure!(
            agent::can_serve(),
            "a program that starts guests must call limen_vm::serve_if_init() first"
        );
        let machine = self.machine()?;
        let job = self.job(
            &machine,
            argv.into_iter().map(|arg| arg.as_ref().into()).collect(),
        )?;
        let initramfs =
            initramfs::build(&job, &self.modules).context("cannot build the initramfs")?;
        // A distribution's kernel, which needs modules, takes several times as long to boot.
        let is_slow = self.debug || !self.modules.is_empty();
        let limits = Limits {
            whole: self.timeout,
            phase: Duration::from_secs(if is_slow { 600 } else { 120 }),
        };
        supervise(Qemu::start(&machine, &initramfs)?, &limits).map(i32::from)
    }

    fn machine(&self) -> Result<Machine> {
        let cpus = self.cpus.unwrap_or(if self.icount { 1 } else { 2 });
        ensure!(
            (1..=MAX_CPUS).contains(&cpus),
            "a guest has 1 to {MAX_CPUS} CPUs, not {cpus}"
        );
        ensure!(
            !self.icount || cpus == 1,
            "instructions are counted on one CPU, not {cpus}"
        );
        let memory_mib = self.memory_mib.unwrap_or(2048);
        ensure!(
            memory_mib >= MIN_MEMORY_MIB,
            "a guest needs {MIN_MEMORY_MIB} MiB, not {memory_mib}"
        );

        let mut rw = self
            .rw
            .iter()
            .map(|dir| shareable(dir).with_context(|| format!("cannot share {}", dir.display())))
            .collect::<Result<Vec<_>>>()?;
        // A folder inside another is writable already.
        rw.sort();
        rw.dedup_by(|inner, outer| inner.starts_with(outer));

        let kernel = self
            .kernel
            .clone()
            .map_or_else(|| host::find_kernel(self.debug), Ok)?;
        check_image(&kernel).with_context(|| format!("cannot boot {}", kernel.display()))?;

        let accelerator = if self.icount {
            Accelerator::Icount
        } else if host::kvm_usable() {
            Accelerator::Kvm
        } else {
            Accelerator::Tcg
        };
        Ok(Machine {
            accelerator,
            cpus,
            memory_mib,
            kernel,
            append: self.append.join(" "),
            rw,
        })
    }

    fn job(&self, machine: &Machine, argv: Vec<OsString>) -> Result<Job> {
        let program = argv.first().context("there is no command to run")?;
        ensure!(
            !argv.iter().any(|arg| arg.as_bytes().contains(&0)),
            "an argument holds a NUL byte"
        );
        let cwd = env::current_dir().context("cannot find the working directory")?;
        let program = if program.as_bytes().contains(&b'/') {
            Some(program.into())
        } else {
            host::find_on_path(program)
        };
        let programs = program
            .into_iter()
            .chain(env::current_exe())
            .map(|path| cwd.join(path))
            .collect();

        let mut env: Vec<_> = env::vars_os()
            .filter(|(name, _)| name != "LIMEN_VM")
            .collect();
        env.push(("LIMEN_VM".into(), machine.accelerator.name().into()));
        // The host's folder for temporary files is hidden or read-only in the guest.
        for (_, dir) in env.iter_mut().filter(|(name, _)| name == "TMPDIR") {
            if !fs::canonicalize(&dir)
                .is_ok_and(|dir| machine.rw.iter().any(|rw| dir.starts_with(rw)))
            {
                *dir = "/tmp".into();
            }
        }
        Ok(Job {
            argv,
            env,
            cwd,
            programs,
            rw: machine.rw.clone(),
            scan_for_leaks: self.debug,
        })
    }
}

fn shareable(dir: &Path) -> Result<PathBuf> {
    let dir = fs::canonicalize(dir)?;
    ensure!(dir.is_dir(), "it is not a folder");
    ensure!(
        dir.parent().is_some(),
        "the root stays read-only; name the folders under it"
    );
    ensure!(
        dir != Path::new("/dev") && !dir.starts_with("/proc") && !dir.starts_with("/sys"),
        "the guest has its own /dev, /proc and /sys"
    );
    Ok(dir)
}

/// Looks for the signature of the x86 boot protocol (Documentation/arch/x86/boot.rst).
fn check_image(kernel: &Path) -> Result<()> {
    ensure!(fs::metadata(kernel)?.is_file(), "it is not a file");
    let mut magic = [0; 4];
    File::open(kernel)?.read_at(&mut magic, 0x202)?;
    ensure!(&magic == b"HdrS", "it is not a bzImage");
    Ok(())
}
