//! `limen bench`: reproduce a paper's experiments.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use limen_bench::anycall::{self, Files, Options};
use limen_bench::{delegates, libos, safefetch, sbpf, summary, uses, verifence};

#[derive(clap::Subcommand)]
enum Part {
    /// getpid, vector open and close, and file search, beside io_uring
    #[command(after_help = "Example:\n  limen bench anycall --only native --tree /usr/share")]
    Anycall(AnycallArgs),
    /// Everyday jobs, system calls and servers in `limen run`, beside Linux and other sandboxes
    #[command(
        after_help = "Examples:\n  limen bench libos --only redis --variants native,limen\n  \
                            limen bench libos --only everyday --jobs build,git --rounds 5"
    )]
    Libos(libos::Options),
    /// Redis in `limen run` under the Limen kernel, with each of its ways to batch calls
    #[command(after_help = "Example:\n  limen bench delegates")]
    Delegates,
    /// AnyCall in a backup of small files and in an event loop
    #[command(after_help = "Example:\n  limen bench uses")]
    Uses,
    /// A model of AnyCall's time on this machine, checked against io_uring's
    #[command(after_help = "Example:\n  limen bench projection")]
    Projection,
    /// Print one HTML page that plots results beside the papers' and the peers'
    #[command(
        after_help = "Example:\n  limen bench sbpf --json >sbpf.json && limen bench report . >report.html"
    )]
    Report {
        /// A folder with a file PART.json for each part that was measured
        dir: PathBuf,
        /// Print only the picture of the everyday jobs, in SVG
        #[arg(long)]
        picture: bool,
    },
    /// The ring, the prediction service, PyPy tuned by it, and statfs through slots
    #[command(after_help = "Example:\n  limen bench sbpf --only pypy")]
    Sbpf {
        /// Make only some of the measurements
        #[arg(long)]
        only: Option<sbpf::Group>,
    },
    /// Latency, bandwidth, memory, scaling, Redis and nginx, with SafeFetch off and on
    #[command(after_help = "Example:\n  limen bench safefetch --case select")]
    Safefetch {
        /// Run only the cases whose names contain this
        #[arg(
            long,
            value_name = "TEXT",
            default_value = "",
            hide_default_value = true
        )]
        case: String,
        /// Measure the running kernel, in its one mode, instead of two guests
        #[arg(long)]
        here: bool,
    },
    /// Refusals and barriers over a corpus of BPF objects and under memcached, beside plain Linux 7.3's defences
    #[command(after_help = "Example:\n  limen bench verifence --only corpus --files xdp-tools/")]
    Verifence(verifence::Options),
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Only {
    /// What needs the Limen kernel: guest instructions, or time if this is that kernel
    Kernel,
    /// Time on this machine's own kernel
    Native,
}

#[derive(clap::Args)]
#[command(subcommand_value_name = "PART", subcommand_help_heading = "Parts")]
#[command(after_help = "Example:\n  limen bench sbpf --only kernel --json")]
pub struct Args {
    #[command(subcommand)]
    part: Part,
    /// Print the results as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Args)]
struct Selection {
    /// Make only some of the measurements
    #[arg(long)]
    only: Option<Only>,
}

impl Selection {
    fn has(&self, part: Only) -> bool {
        self.only.is_none_or(|only| only == part)
    }
}

#[derive(clap::Args)]
struct AnycallArgs {
    #[command(flatten)]
    selection: Selection,
    /// The tree to search [default: the Linux source that the kernel was built from]
    #[arg(long, value_name = "DIR")]
    tree: Option<PathBuf>,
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

fn anycall_options(args: AnycallArgs) -> Result<Options> {
    let files = match args.tree {
        // This is how the benchmark hands the tree to itself in a guest.
        Some(tree) if tree.as_os_str() == "-" => Files::Stdin,
        Some(tree) => {
            ensure!(tree.is_dir(), "--tree {} is not a folder", tree.display());
            Files::Tree(tree.canonicalize()?)
        }
        None => Files::Tree(
            fetched_linux()
                .context("no tree to search: run `limen kernel build`, or give --tree")?,
        ),
    };
    Ok(Options {
        files,
        kernel: args.selection.has(Only::Kernel),
        native: args.selection.has(Only::Native),
    })
}

pub fn run(args: Args) -> Result<ExitCode> {
    let limen = std::env::current_exe()?;
    let report = match args.part {
        Part::Anycall(args) => anycall::run(&limen, &anycall_options(args)?)?,
        Part::Libos(options) => libos::run(&limen, &options)?,
        Part::Delegates => delegates::run(&limen)?,
        Part::Uses => uses::run(&limen)?,
        Part::Projection => uses::projection::run(&limen)?,
        Part::Report { dir, picture } => {
            ensure!(!args.json, "the report is HTML, so --json has no meaning");
            let draw = if picture {
                summary::picture
            } else {
                summary::page
            };
            write!(io::stdout(), "{}", draw(&dir)?).context("cannot write the report")?;
            return Ok(ExitCode::SUCCESS);
        }
        Part::Sbpf { only } => sbpf::run(&limen, only)?,
        Part::Safefetch { case, here: true } => safefetch::run_here(&case)?,
        Part::Safefetch { case, here: false } => safefetch::run(&limen, &case)?,
        Part::Verifence(options) => {
            let results = verifence::run(&limen, &limen_vm::find_kernel(false)?, &options)?;
            print(args.json, &results.to_json(), &results)?;
            return Ok(ExitCode::from(u8::from(!results.is_complete())));
        }
    };
    print(args.json, &report.to_json(), &report)?;
    Ok(ExitCode::SUCCESS)
}

fn print(as_json: bool, json: &dyn Display, text: &dyn Display) -> Result<()> {
    let shown = if as_json { json } else { text };
    writeln!(io::stdout(), "{shown}").context("cannot write the results")
}
