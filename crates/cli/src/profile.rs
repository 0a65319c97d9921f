//! `limen profile`: show the manifests behind `limen run --profile`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use limen_policy::Profile;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  limen profile\n  limen profile node")]
pub struct Args {
    /// The profile to print. Without one, they are listed
    name: Option<Profile>,
}

fn summary(profile: &Profile) -> String {
    let comment = profile.text.lines().next().unwrap_or_default();
    format!("{:<8}{}\n", profile.name, comment.trim_start_matches("# "))
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let text = match args.name {
        Some(profile) => profile.text.into(),
        None => Profile::ALL.iter().map(summary).collect::<String>(),
    };
    io::stdout()
        .write_all(text.as_bytes())
        .context("cannot write")?;
    Ok(ExitCode::SUCCESS)
}
