//! `limen vm`: run a host command under the Limen kernel.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::error::ErrorKind;
use limen_vm::{Guest, MAX_CPUS, MIN_MEMORY_MIB};

/// The status for a failure of the guest or its launcher, as `env` and `timeout` use it.
const OWN_FAILURE: u8 = 125;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  limen vm -- uname -r\n  limen vm --rw . -- sh -c 'dmesg >log'"
)]
pub struct Args {
    /// Boot the kernel with KASAN and lockdep, and scan for leaks at the end
    #[arg(long)]
    debug: bool,
    /// Count instructions: one CPU, on which a nanosecond is one instruction
    #[arg(long)]
    icount: bool,
    /// Number of CPUs [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_CPUS)))]
    cpus: Option<u32>,
    /// Memory, such as 512M or 4G [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    memory: Option<u64>,
    /// Add to the kernel's command line
    #[arg(long, value_name = "ARGS")]
    append: Vec<String>,
    /// Let the guest write to this host folder
    #[arg(long, value_name = "DIR")]
    rw: Vec<PathBuf>,
    /// Fail after this many seconds of host time, boot included
    #[arg(long, value_name = "S", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// Boot this bzImage
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Load this uncompressed kernel module first. Name those that it depends on before it
    #[arg(long, value_name = "FILE", requires = "kernel")]
    module: Vec<PathBuf>,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> ExitCode {
    if args.icount && args.cpus.is_some_and(|cpus| cpus > 1) {
        let message = "--icount runs on one CPU, so --cpus cannot ask for more\n";
        clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
    }
    let mut guest = Guest::new().debug(args.debug).icount(args.icount);
    guest = args.cpus.into_iter().fold(guest, Guest::cpus);
    guest = args.memory.into_iter().fold(guest, Guest::memory_mib);
    guest = args.append.into_iter().fold(guest, Guest::append);
    guest = args.rw.into_iter().fold(guest, Guest::rw);
    guest = args.timeout.into_iter().fold(guest, Guest::timeout);
    guest = args.kernel.into_iter().fold(guest, Guest::kernel);
    guest = args.module.into_iter().fold(guest, Guest::module);
    match guest.run(args.command) {
        Ok(status) => ExitCode::from(u8::try_from(status).unwrap_or(OWN_FAILURE)),
        Err(error) => {
            // The status must stand even when stderr is what failed.
            let _ = writeln!(io::stderr(), "limen vm: {error:#}");
            ExitCode::from(OWN_FAILURE)
        }
    }
}

fn parse_mib(text: &str) -> Result<u64, String> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[digits.len()..].to_ascii_uppercase().as_str() {
        "" | "M" | "MB" | "MIB" => Some(1),
        "G" | "GB" | "GIB" => Some(1024),
        _ => None,
    };
    match unit.and_then(|unit| digits.parse::<u64>().ok()?.checked_mul(unit)) {
        Some(mib) if mib >= MIN_MEMORY_MIB => Ok(mib),
        Some(_) => Err(format!("the guest needs at least {MIN_MEMORY_MIB}M")),
        None => Err("expected a size such as 512M or 4G".into()),
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a positive number of seconds")
}
