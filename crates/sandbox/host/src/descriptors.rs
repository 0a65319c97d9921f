//! Which of the caller's descriptors beyond 0 to 2 reach the program.
//!
//! Callers leave descriptors open by accident, so only those are passed that something names:
//! `--fd`, an argument, or the variables of make's jobserver and of systemd's socket activation.

use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::{env, fs, process};

use anyhow::{Result, ensure};

use crate::Sandbox;

/// The first descriptor that is not passed in any case, and the first of systemd's.
const FIRST: RawFd = 3;
/// The program's table is filled one number at a time.
const MAX_NUMBER: RawFd = 4095;

/// Where shells put `<(command)`.
const FOLDERS: [&str; 2] = ["/dev/fd/", "/proc/self/fd/"];
const JOBSERVER_OPTIONS: [&str; 2] = ["--jobserver-auth=", "--jobserver-fds="];

/// Whether the caller gave us this one. Our own all close on exec.
fn is_inherited(fd: RawFd) -> bool {
    // SAFETY: F_GETFD takes no pointer and changes nothing.
    (FIRST..=MAX_NUMBER).contains(&fd) && unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0
}

fn is_fifo(path: impl AsRef<Path>) -> bool {
    fs::metadata(path).is_ok_and(|meta| meta.file_type().is_fifo())
}

fn is_pipe(fd: RawFd) -> bool {
    is_inherited(fd) && is_fifo(format!("/proc/self/fd/{fd}"))
}

/// An argument names a descriptor by being its path. Within a longer one, such as a script that
/// someone else may have written, only a pipe counts.
fn named_by(argument: &OsStr) -> Vec<RawFd> {
    let (text, mut found) = (argument.to_string_lossy(), Vec::new());
    for (at, folder) in FOLDERS.iter().flat_map(|it| text.match_indices(it)) {
        let rest = &text[at + folder.len()..];
        let digits = rest.split(|c: char| !c.is_ascii_digit()).next();
        let is_whole = at == 0 && digits == Some(rest);
        let fd = digits.and_then(|digits| digits.parse().ok());
        found.extend(fd.filter(|&fd| is_pipe(fd) || (is_whole && is_inherited(fd))));
    }
    found
}

impl Sandbox {
    /// Passes a descriptor of the caller's on, under the same number.
    pub fn pass_descriptor(&mut self, fd: RawFd) -> Result<()> {
        if (0..FIRST).contains(&fd) {
            return Ok(());
        }
        ensure!(
            fd <= MAX_NUMBER,
            "cannot pass descriptor {fd}: the highest that can be passed is {MAX_NUMBER}"
        );
        ensure!(
            is_inherited(fd),
            "cannot pass descriptor {fd}: it is not open"
        );
        self.descriptors.insert(fd);
        Ok(())
    }

    /// Passes on those that the command's arguments name.
    pub fn pass_named_descriptors(&mut self) {
        let arguments = self.command.iter().skip(1);
        self.descriptors
            .extend(arguments.flat_map(|it| named_by(it)));
    }

    /// Passes on those that make or systemd have meant for the program, with their variables.
    pub fn pass_announced_descriptors(&mut self) {
        for variable in ["MAKEFLAGS", "CARGO_MAKEFLAGS"] {
            self.join_jobserver(variable);
        }
        self.take_activated_sockets();
    }

    fn set_default(&mut self, name: &str, value: impl Into<OsString>) {
        self.environment.entry(name.into()).or_insert(value.into());
    }

    fn join_jobserver(&mut self, variable: &str) -> Option<()> {
        let value = env::var_os(variable)?;
        let value = value.to_string_lossy();
        // The variables of make's command line come after this, and may be secrets.
        let options = value.split(" -- ").next()?;
        let mut words = options.split(' ').rev();
        let address = words.find_map(|word| {
            JOBSERVER_OPTIONS
                .iter()
                .find_map(|it| word.strip_prefix(it))
        })?;
        match address.strip_prefix("fifo:") {
            Some(path) => self.grants.write.push(is_fifo(path).then(|| path.into())?),
            None => {
                let pipe = |end: &str| end.parse().ok().filter(|&fd| is_pipe(fd));
                let (read, write) = address.split_once(',')?;
                self.descriptors.extend([pipe(read)?, pipe(write)?]);
            }
        }
        self.set_default(variable, options);
        Some(())
    }

    /// As sd_listen_fds(3) describes. The program's first process has our pid.
    fn take_activated_sockets(&mut self) -> Option<()> {
        let number = |name| env::var(name).ok()?.parse::<u32>().ok();
        number("LISTEN_PID").filter(|&pid| pid == process::id())?;
        let announced = (FIRST..=MAX_NUMBER).take(number("LISTEN_FDS")? as usize);
        self.descriptors
            .extend(announced.filter(|&fd| is_inherited(fd)));
        for name in ["LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"] {
            self.set_default(name, env::var_os(name)?);
        }
        Some(())
    }

    /// For a process that has forked the one which hands them to the program. Whoever reads from
    /// one of them must see it end when the program closes it.
    pub(crate) fn close_descriptors(&self) {
        for &fd in &self.descriptors {
            // SAFETY: it was inherited, so nothing in this process owns it or uses it again.
            unsafe { libc::close(fd) };
        }
    }
}
