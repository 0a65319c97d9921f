//! Making processes, for Table 1, and the five operations of OSBench.

use std::ffi::{CStr, CString};
use std::hint::black_box;
use std::path::Path;
use std::process::Command;
use std::{fs, ptr, thread};

use anyhow::{Context, Result, anyhow, ensure};

use super::checked;
use super::meter::Meter;

/// The programs run in a root of their own on tmpfs, where finding them costs no 9p request.
const ROOT: &CStr = c"root";

fn make_root() -> Result<()> {
    let root = Path::new(ROOT.to_str()?);
    if root.exists() {
        return Ok(());
    }
    for program in ["/bin/true", "/bin/sh"] {
        let ldd = Command::new("ldd").arg(program).output();
        let libraries = String::from_utf8(ldd.context("cannot run ldd")?.stdout)?;
        let words = libraries.split_whitespace().chain([program]);
        for file in words.filter(|word| word.starts_with('/') && !word.ends_with(':')) {
            let copy = root.join(&file[1..]);
            fs::create_dir_all(copy.parent().unwrap_or(root))?;
            fs::copy(file, copy).with_context(|| format!("cannot copy {file}"))?;
        }
    }
    Ok(())
}

/// Forks and waits. The child runs `argv`, or exits at once if that is empty.
fn launch(argv: &[&CStr], environment: &[CString]) -> Result<()> {
    let end = [ptr::null()];
    let argv: Vec<_> = argv.iter().map(|s| s.as_ptr()).chain(end).collect();
    let envp: Vec<_> = environment.iter().map(|s| s.as_ptr()).chain(end).collect();
    let mut status = 0;
    // SAFETY: the child makes only system calls, on lists that end in NULL, and never returns.
    unsafe {
        let child = checked(libc::fork())?;
        if child == 0 {
            if !argv[0].is_null() && libc::chroot(ROOT.as_ptr()) == 0 {
                libc::chdir(c"/".as_ptr());
                libc::execve(argv[0], argv.as_ptr(), envp.as_ptr());
            }
            libc::_exit(i32::from(!argv[0].is_null()));
        }
        checked(libc::waitpid(child, &mut status, 0))?;
    }
    ensure!(status == 0, "the child failed with wait status {status}");
    Ok(())
}

/// About what a login has: 24 variables in 1 KiB.
fn environment() -> Result<Vec<CString>> {
    let variable = |n| Ok(CString::new(format!("VARIABLE_{n}={}", "v".repeat(30)))?);
    (0..24).map(variable).collect()
}

pub fn latency(meter: &mut Meter) -> Result<()> {
    make_root()?;
    let environment = environment()?;
    meter.measure("fork-exit", 20, &mut || launch(&[], &[]))?;
    meter.measure("fork-execve", 10, &mut || launch(&[c"/bin/true"], &[]))?;
    meter.measure("fork-sh", 10, &mut || {
        launch(&[c"/bin/sh", c"-c", c"/bin/true"], &environment)
    })
}

pub fn osbench(meter: &mut Meter) -> Result<()> {
    make_root()?;
    let environment = environment()?;
    meter.measure("create-file", 200, &mut || {
        fs::write("created", [1; 32])?;
        Ok(fs::remove_file("created")?)
    })?;
    meter.measure("create-thread", 50, &mut || {
        let thread = thread::spawn(|| ());
        thread.join().map_err(|_| anyhow!("the thread panicked"))
    })?;
    meter.measure("create-process", 20, &mut || launch(&[], &[]))?;
    meter.measure("launch-program", 10, &mut || {
        launch(&[c"/bin/true"], &environment)
    })?;
    meter.measure("allocate-10000", 2, &mut || {
        let blocks = (0..10_000).map(|n| vec![1_u8; 4 + n % 125]);
        black_box(blocks.collect::<Vec<_>>());
        Ok(())
    })
}
