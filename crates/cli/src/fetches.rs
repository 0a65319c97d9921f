//! `limen fetches`: what a workload fetches from user memory, and what it fetches twice.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use limen_safefetch::Tracer;

use crate::report::escaped;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  limen vm -- limen fetches -- ls /")]
pub struct Args {
    /// Print the profile as JSON
    #[arg(long)]
    json: bool,
    /// The size of the kernel's trace buffer, for each CPU
    #[arg(long, value_name = "KIB", default_value_t = 8192, value_parser = clap::value_parser!(u32).range(4..))]
    buffer: u32,
    /// The command and its arguments. Its output goes to stderr
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// A signal that is yet to be passed on to the command, or 0.
static PENDING: AtomicI32 = AtomicI32::new(0);

/// Outlive the command, so that the profile is printed and tracing ends.
fn catch_signals() {
    extern "C" fn note(signal: libc::c_int) {
        // Relaxed: the number is all that is handed over.
        PENDING.store(signal, Ordering::Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe {
            if libc::signal(signal, note as *const () as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

fn follow(tracer: &mut Tracer, child: &mut Child) -> Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let signal = PENDING.swap(0, Ordering::Relaxed);
        if signal != 0 {
            // SAFETY: no memory is involved, and the child keeps its ID until we reap it.
            unsafe { libc::kill(child.id().try_into()?, signal) };
        }
        if !tracer.read()? {
            thread::sleep(Duration::from_millis(20));
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    limen_safefetch::mode().map_err(|error| {
        anyhow!("{error:#}. To use the Limen kernel: limen vm -- limen fetches -- CMD")
    })?;
    catch_signals();
    let mut tracer = Tracer::new(true, args.buffer)?;
    let name = escaped(args.command[0].as_bytes());
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).stdout(io::stderr());
    let mut child = tracer
        .spawn(command)
        .with_context(|| format!("cannot run {name}"))?;
    let status = follow(&mut tracer, &mut child).inspect_err(|_| {
        // The error to report is the first one.
        let _ = child.kill().and_then(|()| child.wait());
    })?;
    let profile = tracer.finish()?;
    ensure!(
        profile.total.calls > 0,
        "no call was traced: tracefs knows only the process IDs of the first PID namespace"
    );

    let text = if args.json {
        profile.to_json().to_string()
    } else {
        profile.to_string()
    };
    writeln!(io::stdout(), "{text}").context("cannot write the profile")?;

    let mut pairs = profile.double_fetches.values();
    ensure!(status.success(), "{name} failed ({status})");
    ensure!(
        profile.lost == 0,
        "{} events were lost, so the counts are too low: raise --buffer",
        profile.lost
    );
    ensure!(
        pairs.all(|pair| pair.changed + pair.refused == 0),
        "a second fetch found changed bytes, or was refused"
    );
    Ok(ExitCode::SUCCESS)
}
