//! `limen cc`: build a routine, and have a kernel verify it.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use limen_cc::{Build, Compiled};

/// How the checker from [`Compiled::checker`] exits.
const ACCEPTED: i32 = 0;
const REFUSED: i32 = 1;

/// An emulated verifier takes a minute to reach its limit, and runs twice to explain it.
const GUEST_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Verify {
    /// With the running kernel if it can, or else in a guest if there is a kernel for one
    Auto,
    /// The same, but fail if there is neither
    Always,
    /// Leave it to run time, where a refusal means that the twin runs
    Never,
}

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  limen cc total_size.c -o total_size.o && cc main.c total_size.o"
)]
pub struct Args {
    /// A C file whose one public function is the routine
    #[arg(value_name = "ROUTINE.c")]
    source: PathBuf,
    /// The object file to write
    #[arg(short, value_name = "OUT.o")]
    output: PathBuf,
    /// Search this folder for headers
    #[arg(short = 'I', value_name = "DIR")]
    include: Vec<PathBuf>,
    /// Define a macro
    #[arg(short = 'D', value_name = "NAME[=VALUE]")]
    define: Vec<OsString>,
    /// Whether to have the BPF verifier check the routine now
    #[arg(long, value_enum, default_value_t = Verify::Auto)]
    verify: Verify,
}

/// Returns whether the routine may be written. The checker has explained a refusal.
fn verify(compiled: &Compiled, mode: Verify) -> Result<bool> {
    let checker = compiled.checker()?;
    // A temporary folder that forbids execution is no reason not to try a guest.
    let mut status = Command::new(&checker)
        .status()
        .ok()
        .and_then(|status| status.code());
    if !matches!(status, Some(ACCEPTED | REFUSED)) {
        status = match limen_vm::find_kernel(false).and(limen_vm::find_qemu()) {
            Ok(_) => Some(
                limen_vm::Guest::new()
                    .cpus(1)
                    .timeout(GUEST_TIMEOUT)
                    .run([&checker])?,
            ),
            Err(why) if mode == Verify::Always => {
                return Err(why.context("cannot verify the routine"));
            }
            Err(why) => {
                eprintln!("limen cc: {}() is not verified yet: {why}", compiled.name());
                return Ok(true);
            }
        };
    }
    match status {
        Some(ACCEPTED) => Ok(true),
        Some(REFUSED) => Ok(false),
        _ => bail!("the guest's kernel could not verify the routine; --verify never skips this"),
    }
}

fn same_file(a: &Path, b: &Path) -> bool {
    matches!((a.canonicalize(), b.canonicalize()), (Ok(a), Ok(b)) if a == b)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let output = args.output.display();
    ensure!(
        !same_file(&args.source, &args.output),
        "-o {output} would overwrite the source"
    );

    let mut build = Build::new(args.source);
    for dir in args.include {
        build.include(dir);
    }
    for definition in args.define {
        build.define(definition);
    }
    let compiled = build.compile()?;
    if args.verify != Verify::Never && !verify(&compiled, args.verify)? {
        return Ok(ExitCode::FAILURE);
    }
    fs::write(&args.output, fs::read(compiled.object())?)
        .with_context(|| format!("cannot write {output}"))?;
    Ok(ExitCode::SUCCESS)
}
