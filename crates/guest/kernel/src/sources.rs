//! The files that the binary carries, and running the scripts among them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

/// Each file's path in the repository, whether it is a program, and its bytes.
const FILES: &[(&str, bool, &[u8])] = include!(concat!(env!("OUT_DIR"), "/files.rs"));

/// The new kernel files, by their paths in the kernel.
pub fn overlay() -> impl Iterator<Item = (&'static str, bool, &'static [u8])> {
    FILES.iter().filter_map(|&(name, is_program, bytes)| {
        Some((name.strip_prefix("kernel/overlay/")?, is_program, bytes))
    })
}

pub fn write(path: &Path, is_program: bool, bytes: &[u8]) -> Result<()> {
    let mut options = File::options();
    options.write(true).create(true).truncate(true);
    options.mode(if is_program { 0o777 } else { 0o666 });
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| options.open(path)?.write_all(bytes))
        .with_context(|| format!("cannot write {path:?}"))
}

/// The files, in a folder that lasts as long as this does.
pub struct Sources(TempDir);

impl Sources {
    pub fn unpack() -> Result<Self> {
        let dir = tempfile::tempdir().context("cannot make a temporary folder")?;
        for &(name, is_program, bytes) in FILES {
            write(&dir.path().join(name), is_program, bytes)?;
        }
        Ok(Self(dir))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Installs what this machine lacks for one of the purposes that `setup.sh` knows.
    pub fn install_tools(&self, purpose: &str) -> Result<()> {
        self.run("scripts/setup.sh", [purpose])
    }

    pub fn kernel_sh(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        self.run("kernel/kernel.sh", args)
    }

    fn run(&self, script: &str, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        // Through bash, so that a temporary folder may forbid execution.
        let mut bash = Command::new("bash");
        bash.arg(self.path(script)).args(args);
        let status = bash.stdout(std::io::stderr()).status();
        let status = status.context("cannot run bash")?;
        ensure!(status.success(), "{script} failed ({status})");
        Ok(())
    }
}
