//! Building the programs in `tests/sandbox/c`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use tempfile::TempDir;

/// A way to compile and link.
#[derive(Clone, Copy)]
pub struct Build {
    suffix: &'static str,
    compiler: &'static str,
    flags: &'static [&'static str],
}

const fn build(
    suffix: &'static str,
    compiler: &'static str,
    flags: &'static [&'static str],
) -> Build {
    Build {
        suffix,
        compiler,
        flags,
    }
}

/// Debian's default: position-independent, with the shared glibc.
pub const GLIBC: Build = build("", "cc", &["-fPIE", "-pie"]);
/// At a fixed address.
pub const NO_PIE: Build = build("-no-pie", "cc", &["-fno-PIE", "-no-pie"]);
/// With glibc linked in.
pub const STATIC: Build = build("-static", "cc", &["-static"]);
/// The same, and position-independent.
pub const STATIC_PIE: Build = build("-static-pie", "cc", &["-fPIE", "-static-pie"]);
/// With the shared musl.
pub const MUSL: Build = build("-musl", "musl-gcc", &[]);
/// With musl linked in.
pub const MUSL_STATIC: Build = build("-musl-static", "musl-gcc", &["-static"]);

/// Where programs and scratch folders are.
pub fn home() -> PathBuf {
    crate::kept("libos")
}

/// A new folder beside the programs.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(home()).unwrap()
}

/// Whether a program was made after the last change to its sources, and to the flags in this file.
fn is_newer_than_all(program: &Path, sources: &Path) -> bool {
    let changed = |path: &Path| fs::metadata(path).and_then(|it| it.modified()).ok();
    let inputs = fs::read_dir(sources).unwrap().map(|it| it.unwrap().path());
    let inputs = inputs.chain([crate::root().join(file!())]);
    changed(program) > inputs.map(|it| changed(&it)).max().flatten()
}

impl Build {
    /// The program made from `c/TOPIC.c`, once for all tests.
    pub fn of(self, topic: &str) -> PathBuf {
        static MADE: LazyLock<Mutex<HashMap<PathBuf, Arc<OnceLock<()>>>>> =
            LazyLock::new(Mutex::default);
        let program = home().join(format!("{topic}{}", self.suffix));
        let made = Arc::clone(MADE.lock().unwrap().entry(program.clone()).or_default());
        made.get_or_init(|| self.compile(topic, &program));
        program
    }

    fn compile(self, topic: &str, program: &Path) {
        let sources = crate::root().join("tests/sandbox/c");
        if is_newer_than_all(program, &sources) {
            return;
        }
        // Another run of the suite may be executing the old file.
        let dir = scratch();
        let new = dir.path().join("new");
        let output = Command::new(self.compiler)
            .args(["-O1", "-g", "-Wall", "-Werror", "-pthread"])
            .args(["-U_FORTIFY_SOURCE", "-D_GNU_SOURCE"])
            .args(self.flags)
            .current_dir(sources)
            .args([&format!("{topic}.c"), "case.c", "-lm", "-o"])
            .arg(&new)
            .output()
            .unwrap_or_else(|error| panic!("{}: {error}; run `make setup`", self.compiler));
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{stderr}");
        fs::rename(new, program).unwrap();
    }
}
