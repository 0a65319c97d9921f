//! `limen bench`: reproduce a paper's experiments.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use limen_bench::Report;
use limen_bench::anycall::{self, Files, Options};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// getpid, vector open and close, and file search, beside io_uring
    Anycall,
    /// The ring, the prediction service, and statfs through slots
    Sbpf,
    /// Latency, bandwidth, memory, scaling, Redis and nginx, with SafeFetch off and on
    Safefetch,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Only {
    /// What needs the Limen kernel: guest instructions, or time if this is that kernel
    Kernel,
    /// Time on this machine's own kernel
    Native,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  limen bench anycall --only native --tree /usr/share")]
pub struct Args {
    /// The part of Limen to measure
    part: Part,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Make only some of the measurements
    #[arg(long)]
    only: Option<Only>,
    /// The tree to search [default: the Linux source that `make` fetched]
    #[arg(long, value_name = "DIR")]
    tree: Option<PathBuf>,
    /// safefetch: only the cases whose names contain this
    #[arg(long, value_name = "TEXT")]
    case: Option<String>,
    /// safefetch: measure the running kernel, in its one mode, instead of two guests
    #[arg(long)]
    here: bool,
}

/// The cache has `work/debian/linux` beside `kernels/NAME/bzImage`.
fn fetched_linux() -> Result<PathBuf> {
    let kernel = limen_vm::find_kernel(false)?.canonicalize()?;
    let tree = kernel
        .ancestors()
        .nth(3)
        .unwrap_or(&kernel)
        .join("work/debian/linux");
    ensure!(tree.is_dir(), "{} is missing", tree.display());
    Ok(tree)
}

fn anycall(args: Args) -> Result<Report> {
    let files = match args.tree {
        // This is how the benchmark hands the tree to itself in a guest.
        Some(tree) if tree.as_os_str() == "-" => Files::Stdin,
        Some(tree) => {
            ensure!(tree.is_dir(), "--tree {} is not a folder", tree.display());
            Files::Tree(tree.canonicalize()?)
        }
        None => {
            Files::Tree(fetched_linux().context("no tree to search: run `make`, or give --tree")?)
        }
    };
    let options = Options {
        files,
        kernel: args.only != Some(Only::Native),
        native: args.only != Some(Only::Kernel),
    };
    anycall::run(&std::env::current_exe()?, &options)
}

fn safefetch(args: Args) -> Result<Report> {
    ensure!(
        args.only != Some(Only::Native),
        "all of SafeFetch's measurements need the Limen kernel"
    );
    let case = args.case.unwrap_or_default();
    if args.here {
        return limen_bench::safefetch::run_here(&case);
    }
    limen_bench::safefetch::run(&std::env::current_exe()?, &case)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let json = args.json;
    let report = match args.part {
        Part::Anycall => anycall(args)?,
        Part::Sbpf => limen_bench::sbpf::run(
            &std::env::current_exe()?,
            args.only != Some(Only::Kernel),
            args.only != Some(Only::Native),
        )?,
        Part::Safefetch => safefetch(args)?,
    };
    let text = if json {
        report.to_json().to_string()
    } else {
        report.to_string()
    };
    writeln!(io::stdout(), "{text}").context("cannot write the results")?;
    Ok(ExitCode::SUCCESS)
}
