//! `limen completions` and `limen man`: the help, in the forms that other programs read.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  limen completions bash >~/.local/share/bash-completion/completions/limen"
)]
pub struct Completions {
    /// The shell that will read them
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  limen man ~/.local/share/man/man1")]
pub struct Man {
    /// The folder for the pages. It is made if it is missing
    dir: PathBuf,
}

pub fn completions(args: &Completions) -> Result<ExitCode> {
    // The generator would panic if it could not write.
    let mut text = Vec::new();
    clap_complete::generate(
        args.shell,
        &mut crate::Command::command(),
        "limen",
        &mut text,
    );
    io::stdout()
        .write_all(&text)
        .context("cannot write the completions")?;
    Ok(ExitCode::SUCCESS)
}

fn write_pages(command: &clap::Command, dir: &Path) -> io::Result<()> {
    let source = concat!("Limen ", env!("CARGO_PKG_VERSION"));
    let page = clap_mangen::Man::new(command.clone()).source(source);
    let mut text = Vec::new();
    page.render(&mut text)?;
    // The text after the options has no better heading there.
    let text = String::from_utf8_lossy(&text).replace("\n.SH EXTRA\n", "\n.SH USAGE\n");
    fs::write(dir.join(page.get_filename()), text)?;
    let mut commands = command.get_subcommands();
    commands.try_for_each(|command| write_pages(command, dir))
}

pub fn man(args: &Man) -> Result<ExitCode> {
    let mut command = crate::Command::command().disable_help_subcommand(true);
    command.build();
    fs::create_dir_all(&args.dir)
        .and_then(|()| write_pages(&command, &args.dir))
        .with_context(|| format!("cannot write the pages to {:?}", args.dir))?;
    Ok(ExitCode::SUCCESS)
}
