//! Running a benchmark under the Limen kernel, which counts its instructions.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// `limen bench PART --json` in a guest with these kernel parameters. Add the part's own arguments.
pub fn command(limen: &Path, parameters: &str, part: &str) -> Command {
    let mut guest = Command::new(limen);
    guest
        .args(["vm", "--icount", "--append", parameters, "--"])
        .arg(limen)
        .args(["bench", part, "--json"]);
    guest
}

/// Runs a [`command`] with this input, and gives its JSON.
pub fn results(guest: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    let mut guest = guest.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    // The guest reads all of this before it writes anything. If it fails, its status says so.
    let _ = guest
        .stdin
        .take()
        .context("no pipe to the guest")?
        .write_all(input);
    let output = guest.wait_with_output()?;
    ensure!(
        output.status.success(),
        "the benchmarks failed in the guest ({})",
        output.status
    );
    Ok(output.stdout)
}
