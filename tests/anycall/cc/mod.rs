//! `limen cc`. The routines and the programs that call them are in `c/`.

mod load;
mod programs;
mod rules;
mod sources;

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::command::{LIMEN, Run, command, text};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/anycall/cc/c");
const INCLUDE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../include");

fn fixture(name: &str) -> String {
    format!("{FIXTURES}/{name}")
}

/// A folder to build in, which a guest can see.
struct Workshop(TempDir);

impl Workshop {
    fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn command(&self, program: &str, args: &[&str]) -> Command {
        command(program, self.path(), args)
    }

    /// `limen cc`, without the boot that verifying would take.
    fn cc(&self, args: &[&str]) -> Command {
        self.command(LIMEN, &[&["cc", "--verify", "never"], args].concat())
    }

    /// Builds a routine, which must draw no warning.
    #[track_caller]
    fn routine(&self, args: &[&str]) {
        assert_eq!(text(&self.cc(args).exits(0).stderr), "");
    }

    #[track_caller]
    fn gcc(&self, args: &[&str]) {
        let flags = [
            "-O1",
            "-D_GNU_SOURCE",
            "-Wall",
            "-Werror",
            "-Wl,--fatal-warnings",
        ];
        self.command("gcc", &flags)
            .args(["-I", INCLUDE])
            .args(args)
            .exits(0);
    }

    /// Runs a script under the Limen kernel, and returns its stdout.
    #[track_caller]
    fn in_guest(&self, script: &str) -> String {
        self.in_guest_with(&[], script)
    }

    /// The same, with options for `limen vm`.
    #[track_caller]
    fn in_guest_with(&self, options: &[&str], script: &str) -> String {
        let mut vm = self.command(LIMEN, &["vm", "--timeout", "1800"]);
        vm.args(options);
        if std::env::var_os("LIMEN_TEST_DEBUG").is_some_and(|value| value == "1") {
            vm.arg("--debug");
        }
        text(&vm.args(["--", "sh", "-euxc", script]).exits(0).stdout)
    }
}
