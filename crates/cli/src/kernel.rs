//! `limen kernel`: get the kernel, or its patches, without a checkout.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use limen_kernel::Series;

#[derive(clap::Args)]
#[command(
    after_help = "The source is a pinned release of Debian's Linux 7.3, or the tree or tarball \
                  that $LINUX names. On Debian, missing tools are installed first, with sudo \
                  if need be.\n\n\
                  Example:\n  limen kernel build && limen vm -- uname -r"
)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Build the kernel that `limen vm` boots, into ~/.cache/limen
    #[command(after_help = "Example:\n  limen kernel build && limen vm -- uname -r")]
    Build {
        /// Build the one with KASAN and lockdep, for `limen vm --debug`
        #[arg(long)]
        debug: bool,
    },
    /// Write a patch series for each feature, and one for all
    #[command(
        after_help = "Example:\n  limen kernel export patches --series safefetch\n  \
                      git -C linux am \"$PWD\"/patches/safefetch/*.patch"
    )]
    Export {
        /// Where each series gets a folder
        #[arg(default_value = "limen-patches")]
        dir: PathBuf,
        /// Write only these
        #[arg(long, value_name = "LIST", value_delimiter = ',')]
        #[arg(value_parser = PossibleValuesParser::new(Series::ALL.map(|series| series.name)))]
        series: Vec<String>,
    },
    /// Build Debian packages of a kernel for real machines. It installs none of them
    #[command(
        after_help = "Example:\n  limen kernel package debs --config /boot/config-$(uname -r)"
    )]
    Package {
        /// Where the packages go
        dir: PathBuf,
        /// Add Limen's options to this configuration [default: Debian's for amd64]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Build { debug } => limen_kernel::build(debug)?,
        Action::Package { dir, config } => limen_kernel::package(&dir, config.as_deref())?,
        Action::Export { dir, series: names } => {
            let is_chosen =
                |it: &&Series| names.is_empty() || names.iter().any(|name| name == it.name);
            let chosen: Vec<_> = Series::ALL.iter().filter(is_chosen).collect();
            for (series, count) in chosen.iter().zip(limen_kernel::export(&dir, &chosen)?) {
                let folder = dir.join(series.name);
                writeln!(io::stdout(), "{}: {count} patches", folder.display())
                    .context("cannot write the list")?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}
