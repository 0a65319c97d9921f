//! QEMU's command line and process.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use crate::log::{self, Log};
use crate::wire::Ports;
use crate::{host, initramfs};

/// The 9p tag of the host's root.
pub const ROOT_TAG: &str = "root";

/// The 9p tag of a writable folder.
pub fn rw_tag(index: usize) -> String {
    format!("rw{index}")
}

/// Each share takes one of the PCI bus's 32 slots.
const MAX_RW: usize = 24;
/// x86's `COMMAND_LINE_SIZE`, less the NUL.
const MAX_CMDLINE: usize = 2047;

/// With ERMS or FSRM the kernel copies by `rep movsb`, which counts once for each byte.
/// Five-level paging only lengthens the emulator's page walks.
const EMULATED_CPU: &str = "max,-erms,-fsrm,-la57";

#[derive(Clone, Copy)]
pub enum Accelerator {
    Icount,
    Tcg,
    Kvm,
}

impl Accelerator {
    pub fn name(self) -> &'static str {
        match self {
            Self::Icount => "icount",
            Self::Tcg => "tcg",
            Self::Kvm => "kvm",
        }
    }

    fn qemu_args(self) -> &'static [&'static str] {
        match self {
            // With sleep=off an idle guest's clock jumps to its next timer.
            Self::Icount => &[
                "-accel",
                "tcg",
                "-cpu",
                EMULATED_CPU,
                "-icount",
                "shift=0,sleep=off",
            ],
            // With a thread for each CPU, one can go on running a stale translation
            // of code that another has patched, and the kernel dies on an int3.
            Self::Tcg => &["-accel", "tcg,thread=single", "-cpu", EMULATED_CPU],
            Self::Kvm => &["-accel", "kvm", "-cpu", "host"],
        }
    }

    fn kernel_args(self) -> &'static str {
        match self {
            // The TSC ticks once for each instruction. Declare it 1 GHz, and hide
            // the timers against which the kernel would refine that figure. The
            // PIT gives the ticks: calibrating the APIC's timer takes half a minute.
            Self::Icount => "tsc=reliable tsc_early_khz=1000000 nohpet pmtmr=0 nolapic_timer",
            // A busy host would make the clocksource watchdog give up the TSC.
            // No emulated device needs exact delays, so skip their calibration.
            Self::Tcg => "tsc=reliable lpj=4000000",
            Self::Kvm => "",
        }
    }
}

pub struct Machine {
    pub accelerator: Accelerator,
    pub cpus: u32,
    pub memory_mib: u64,
    pub kernel: PathBuf,
    pub append: String,
    pub rw: Vec<PathBuf>,
}

impl Machine {
    fn cmdline(&self) -> String {
        [
            // The console takes warnings and worse; `dmesg` has the rest.
            "console=ttyS0,115200 loglevel=5 printk.devkmsg=on",
            // What would leave the guest stuck becomes a panic, and a panic ends QEMU.
            "oops=panic sysctl.kernel.panic_on_rcu_stall=1 hung_task_panic=1 panic=-1 reboot=t",
            "sysctl.vm.panic_on_oom=1",
            "no_timer_check hostname=limen",
            &format!(
                "rdinit={} LD_LIBRARY_PATH={}",
                initramfs::INIT,
                initramfs::LIBRARIES
            ),
            self.accelerator.kernel_args(),
            &self.append,
        ]
        .join(" ")
    }
}

/// A running QEMU. It ends when this is dropped, or with the thread that started it.
pub struct Qemu {
    child: Child,
    log: File,
}

impl Qemu {
    pub fn start(machine: &Machine, initramfs: &File) -> Result<(Self, Ports)> {
        ensure!(
            machine.rw.len() <= MAX_RW,
            "at most {MAX_RW} folders can be writable"
        );
        let cmdline = machine.cmdline();
        ensure!(
            cmdline.len() <= MAX_CMDLINE,
            "the kernel's command line is {} bytes too long",
            cmdline.len() - MAX_CMDLINE
        );
        let log = log::create().context("cannot make the log")?;
        let program = host::find_qemu()?;
        let mut command = Command::new(&program);
        command
            .args([
                "-nodefaults",
                "-no-user-config",
                "-no-reboot",
                "-display",
                "none",
            ])
            // This board and firmware are the quickest to boot that have ACPI and PCI.
            .args(["-machine", "q35,sata=off,smbus=off", "-bios", "qboot.rom"])
            .args(["-nic", "none"])
            .args(machine.accelerator.qemu_args())
            .args(["-smp", &machine.cpus.to_string()])
            .args(["-m", &format!("{}M", machine.memory_mib)])
            .arg("-kernel")
            .arg(&machine.kernel)
            .args(["-initrd", &path_of(initramfs), "-append", &cmdline])
            .args([
                "-chardev",
                &format!("file,id=log,append=on,path={}", path_of(&log)),
            ])
            .args(["-serial", "chardev:log"])
            // The agent expects its ports on the first virtio device.
            .args(["-device", "virtio-serial-pci,max_ports=5"]);

        let mut far_ends = Vec::new();
        let ports = Ports::open(|number| {
            let (near, far) = UnixStream::pair()?;
            command
                .args([
                    "-chardev",
                    &format!("socket,id=port{number},fd={}", far.as_raw_fd()),
                ])
                .args([
                    "-device",
                    &format!("virtserialport,chardev=port{number},nr={number}"),
                ]);
            far_ends.push(far);
            io::Result::Ok(OwnedFd::from(near).into())
        })
        .context("cannot make the guest's ports")?;

        if !matches!(machine.accelerator, Accelerator::Kvm) {
            // An emulated CPU can start a request itself, without waking another thread.
            command.args(["-global", "virtio-9p-pci.ioeventfd=off"]);
        }
        share(&mut command, ROOT_TAG, "/".as_ref(), "on");
        for (index, dir) in machine.rw.iter().enumerate() {
            share(&mut command, &rw_tag(index), dir, "off");
        }

        command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?);
        let inherited = far_ends
            .iter()
            .map(AsRawFd::as_raw_fd)
            .chain([initramfs.as_raw_fd(), log.as_raw_fd()]);
        let child = spawn_with_death_signal(command, inherited.collect())
            .with_context(|| format!("cannot start {}", program.display()))?;
        Ok((Self { child, log }, ports))
    }

    /// Kills QEMU unless it exits within `grace`, and returns its status and the log.
    pub fn stop(mut self, grace: Duration) -> io::Result<(ExitStatus, Log)> {
        let start = Instant::now();
        while self.child.try_wait()?.is_none() && start.elapsed() < grace {
            thread::sleep(Duration::from_millis(2));
        }
        self.child.kill()?;
        Ok((self.child.wait()?, Log::read(&self.log)?))
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}

fn path_of(inherited: &File) -> String {
    format!("/proc/self/fd/{}", inherited.as_raw_fd())
}

fn share(command: &mut Command, tag: &str, dir: &Path, readonly: &str) {
    // `remap` keeps inode numbers apart where the folder spans several mounts.
    let mut option =
        format!("local,id={tag},security_model=none,multidevs=remap,readonly={readonly},path=")
            .into_bytes();
    for &byte in dir.as_os_str().as_bytes() {
        option.push(byte);
        if byte == b',' {
            option.push(byte);
        }
    }
    command.arg("-fsdev").arg(OsString::from_vec(option));
    command.args([
        "-device",
        &format!("virtio-9p-pci,fsdev={tag},mount_tag={tag}"),
    ]);
}

/// Starts a child that inherits the open descriptors `fds` and dies with this thread.
fn spawn_with_death_signal(mut command: Command, fds: Vec<RawFd>) -> io::Result<Child> {
    let parent = getpid();
    let prepare = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(parent) {
            return Err(Errno::SRCH.into());
        }
        for &fd in &fds {
            // SAFETY: the caller holds `fds` open across the fork, and the child closes none.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: `prepare` only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
    // QEMU stays out of the terminal's reach: on Ctrl-C it would race us to a clean exit.
    command.process_group(0).spawn()
}
