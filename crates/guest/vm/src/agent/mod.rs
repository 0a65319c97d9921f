//! The guest's init: sets the machine up, runs the job, reports and powers off.

mod checks;
mod command;
mod memory;
mod mounts;
mod network;

use std::fs::{self, File};
use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, process, thread};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::system::{RebootCommand, finit_module, reboot};

use crate::initramfs;
use crate::job::{self, Job};
use crate::wire::{self, Message, Ports};

static CAN_SERVE: AtomicBool = AtomicBool::new(false);

/// Does the work of a guest's init and never returns, if this process is one.
///
/// A program that uses [`Guest`](crate::Guest) calls this at the top of `main`.
pub fn serve_if_init() {
    CAN_SERVE.store(true, Ordering::Relaxed);
    if process::id() == 1
        && env::args_os()
            .next()
            .is_some_and(|name| name == initramfs::INIT)
    {
        if let Err(error) = serve() {
            eprintln!("limen-init: {error:#}");
        }
        // The kernel panics when init exits, and the launcher shows the console.
        process::exit(1);
    }
}

/// Whether a copy of this program would act as the agent.
pub fn can_serve() -> bool {
    CAN_SERVE.load(Ordering::Relaxed)
}

fn serve() -> Result<()> {
    load_modules()?;
    mounts::mount_devices()?;
    let Ports {
        mut control,
        stdin,
        stdout,
        stderr,
    } = Ports::open(open_port)?;

    // The ports stay open to the end, so that nothing in flight is dropped.
    let (command_stdin, sink) = pipe()?;
    thread::spawn(move || wire::receive(&stdin, sink));
    let output = |port: &File| {
        let (source, command_end) = pipe()?;
        let port = port.try_clone()?;
        thread::spawn(move || wire::send(source, &port));
        io::Result::Ok(command_end)
    };
    let streams = [command_stdin, output(&stdout)?, output(&stderr)?];

    let last = match work(&control, streams) {
        Ok(status) => Message::Exited(status),
        Err(error) => Message::Failed(format!("{error:#}")),
    };
    rustix::fs::sync();
    last.write(&control)?;
    control.read_exact(&mut [0])?;
    reboot(RebootCommand::PowerOff).context("cannot power off")
}

/// A distribution's kernel has the drivers for the ports and for the host's files as modules.
fn load_modules() -> Result<()> {
    let files = (0..).map_while(|index| File::open(initramfs::module_path(index)).ok());
    for (file, number) in files.zip(1..) {
        finit_module(file, c"", 0)
            .with_context(|| format!("cannot load module number {number}"))?;
    }
    Ok(())
}

fn work(control: &File, streams: [File; 3]) -> Result<u8> {
    let job = Job::decode(&fs::read(job::PATH)?).context("the job is malformed")?;
    mounts::enter_host_root(&job)?;
    network::raise_loopback().context("cannot bring the loopback interface up")?;
    let checks = checks::Checks::open(job.scan_for_leaks)?;
    env::set_current_dir(&job.cwd)
        .with_context(|| format!("cannot enter {} in the guest", job.cwd.display()))?;
    let memory = memory::Watch::start()?;
    Message::Booted.write(control)?;
    let status = command::run(&job, streams)?;
    Message::Finishing.write(control)?;
    command::kill_the_rest().context("cannot end the command's children")?;
    memory.check()?;
    checks.run()?;
    Ok(status)
}

/// Waits for a port to appear and connect. The launcher's boot deadline bounds this.
fn open_port(number: u32) -> Result<File> {
    let path = format!("/dev/vport0p{number}");
    let pause = || thread::sleep(Duration::from_millis(1));
    let port = loop {
        match File::options().read(true).write(true).open(&path) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENXIO)) => {
                pause()
            }
            other => break other.with_context(|| format!("cannot open {path}"))?,
        }
    };
    loop {
        let mut fds = [PollFd::new(&port, PollFlags::OUT)];
        poll(&mut fds, None)?;
        if !fds[0].revents().contains(PollFlags::HUP) {
            return Ok(port);
        }
        pause();
    }
}

fn pipe() -> io::Result<(File, File)> {
    let (reader, writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
    // A command that changes its user can still open /dev/stdout.
    rustix::fs::fchmod(&reader, 0o666.into())?;
    Ok((reader.into(), writer.into()))
}
