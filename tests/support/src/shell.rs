//! Commands and scripts that must succeed.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::{built, root, text};

/// A script that runs in `dir` and stops at its first failure. `$ROOT` is the checkout, and
/// `$BUILT`, which comes first on its path, holds `limen`.
pub fn bash(dir: impl AsRef<Path>, script: &str) -> Command {
    let mut bash = Command::new("bash");
    bash.args(["-euo", "pipefail", "-c"])
        .arg(format!("PATH=$BUILT:$PATH\n{script}"))
        .env("ROOT", root())
        .env("BUILT", built("limen").parent().unwrap())
        .current_dir(dir);
    bash
}

/// Runs a command that must succeed, and gives its stdout.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
    assert!(output.status.success(), "{command:?}\n{stdout}\n{stderr}");
    stdout
}
