//! Whole commands as users run them: with nothing preloaded, and after `limen load`.
//!
//! This mounts a file system and runs commands as another user, so it is for a guest only.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use limen_anycall::{Batch, Engine, Target};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::MAGIC;
use crate::Report;
use crate::clock::{Clock, childrens_cpu_time, time};

/// The sizes past 1,000 lie just after the points at which `auto` tries io_uring or loads.
const SIZES: [usize; 8] = [10, 100, 1000, 12_000, 20_000, 28_000, 56_000, 100_000];
/// Where the ordinary user's commands are measured, or at the last size if the tree is smaller.
const USERS_SIZE: usize = 20_000;
const FILES_IN_FOLDER: usize = 100;

const ROOT: u32 = 0;
const NOBODY: u32 = 65534;
const TREE: &str = "jobs";
const LIST: &str = "jobs.list";

const FIND: (&str, &[&str]) = ("find", &["find", TREE, "--magic", MAGIC]);
const DU: (&str, &[&str]) = ("du", &["du", TREE]);
const FIND_LISTED: (&str, &[&str]) = ("find-listed", &["find", "-", "--magic", MAGIC]);

/// The instructions of a whole `limen` process.
fn cost(user: u32, args: &[&str], engine: &str) -> Result<f64> {
    // Another user may be unable to search the folders above the program.
    let mut limen = Command::new("/proc/self/exe");
    limen.args(args).uid(user).gid(user);
    if !engine.is_empty() {
        limen.args(["--engine", engine]);
    }
    limen.stdin(File::open(LIST)?).stdout(Stdio::null());
    // Unlike the clock, CPU time does not jump while the guest waits for a host file.
    let before = childrens_cpu_time();
    let status = limen.status()?;
    ensure!(status.success(), "limen {args:?} failed ({status})");
    Ok((childrens_cpu_time() - before) * 1e6)
}

fn compare(report: &mut Report, name: &str, user: u32, args: &[&str]) -> Result<()> {
    let unit = Clock::Instructions.unit();
    let (twin, auto) = ([cost(user, args, "native")?], [cost(user, args, "auto")?]);
    report.add(name, "twin", unit, &twin);
    report.add_ratio(name, ("auto", &auto), ("twin", &twin), unit);
    Ok(())
}

/// Adds files to the tree and to the list. One in a hundred matches.
fn grow(files: std::ops::Range<usize>) -> Result<()> {
    let mut list = File::options().append(true).create(true).open(LIST)?;
    let mut lines = String::new();
    for index in files {
        let folder = format!("{TREE}/{}", index / FILES_IN_FOLDER);
        let is_first = index % FILES_IN_FOLDER == 0;
        if is_first {
            fs::create_dir_all(&folder)?;
        }
        let path = format!("{folder}/file-{index}");
        fs::write(&path, if is_first { MAGIC } else { "plain text" })?;
        // The first read of a file also sets its access time.
        File::open(&path)?.read_exact(&mut [0])?;
        lines += &path;
        lines.push('\n');
    }
    Ok(list.write_all(lines.as_bytes())?)
}

/// What a routine's first call costs more than its second, in a process that has not loaded it.
fn first_call_here() -> Result<f64> {
    // SAFETY: it takes no pointer.
    ensure!(unsafe { libc::setuid(NOBODY) } == 0, "cannot change user");
    let mut batch = Batch::new(Engine::Auto)?;
    let mut call = || time(|| Ok(batch.stat(&[Target::new(c".")], 0).remove(0).map(drop)?));
    let extra = call()? - call()?;
    ensure!(batch.stats().in_kernel == 2, "the routine was not found");
    Ok(extra)
}

fn first_call() -> Result<f64> {
    let (mut from_child, mut to_parent) = UnixStream::pair()?;
    // SAFETY: this process has one thread.
    let pid = unsafe { libc::fork() };
    ensure!(pid >= 0, "cannot fork");
    let Some(child) = Pid::from_raw(pid) else {
        let sent = first_call_here().and_then(|it| Ok(to_parent.write_all(&it.to_ne_bytes())?));
        // SAFETY: this ends the child without running its parent's destructors.
        unsafe { libc::_exit(sent.is_err().into()) }
    };
    drop(to_parent);
    let mut bytes = [0; size_of::<f64>()];
    let received = from_child.read_exact(&mut bytes);
    waitpid(Some(child), WaitOptions::empty())?;
    ensure!(received.is_ok(), "an ordinary user could not run a routine");
    Ok(f64::from_ne_bytes(bytes))
}

fn as_ordinary_user(report: &mut Report, files: usize) -> Result<()> {
    cost(ROOT, &["load"], "")?;
    for (name, args) in [FIND, DU, FIND_LISTED] {
        compare(report, &format!("preloaded-{name}-{files}"), NOBODY, args)?;
    }
    let clock = Clock::Instructions;
    let extra = (0..clock.rounds()).map(|_| first_call());
    let extra = extra.collect::<Result<Vec<_>>>()?;
    report.add("preloaded-first-call", "extra", clock.unit(), &extra);
    for routine in limen_load::own_routines()? {
        let loads = (0..clock.rounds()).map(|_| time(|| limen_load::load(&routine).map(drop)));
        let loads = loads.collect::<Result<Vec<_>>>()?;
        let name = format!("preload-{}", routine.name());
        report.add(&name, "anycall", clock.unit(), &loads);
    }
    cost(ROOT, &["load", "--unload"], "").map(drop)
}

/// Makes trees of up to twice `files` files. This process must not have used a built-in routine.
pub fn run(report: &mut Report, files: usize) -> Result<()> {
    fs::set_permissions(".", Permissions::from_mode(0o755))?;
    let sizes = SIZES.into_iter();
    let sizes: Vec<_> = sizes.filter(|&size| size <= 2 * files).collect();
    let mut made = 0;
    for &size in &sizes {
        grow(made..size)?;
        for (name, args) in [FIND, DU, FIND_LISTED] {
            if made == 0 {
                // This brings the program's pages in from the host.
                compare(&mut Report::default(), name, ROOT, args)?;
            }
            compare(report, &format!("auto-{name}-{size}"), ROOT, args)?;
        }
        made = size;
        if size == USERS_SIZE || (size < USERS_SIZE && sizes.ends_with(&[size])) {
            as_ordinary_user(report, size)?;
        }
    }
    Ok(())
}
