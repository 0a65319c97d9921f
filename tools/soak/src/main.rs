//! The soak test, which `tools/scripts/soak.sh` runs in a guest.
//!
//! Each part has a worker process that checks its results, round after round. Workers are killed at
//! random and started again, and every other attempt has allocations fail in the kernel. Such an
//! attempt may end in an error. None may see a wrong result, and at the end the kernel must hold
//! nothing.

mod kernel;
mod parts;
mod supervisor;

use std::io::{self, Write};
use std::process::{self, ExitCode};
use std::time::Duration;
use std::{env, panic};

use anyhow::{Result, bail, ensure};

fn run(args: &[&str]) -> Result<()> {
    ensure!(
        env::var_os("LIMEN_VM").is_some(),
        "this changes the kernel's settings, so it runs only in a guest: use tools/scripts/soak.sh"
    );
    match *args {
        ["work", part, seed, mode] => parts::work(part, seed.parse()?, mode == "failing"),
        [seconds, seed] => {
            let duration = Duration::from_secs(seconds.parse()?);
            supervisor::run(duration, seed.parse()?)
        }
        _ => bail!("usage: limen-soak SECONDS SEED"),
    }
}

fn main() -> ExitCode {
    // A panic is a wrong result in whatever attempt, unless it is the standard library's
    // answer to a refused system call.
    panic::set_hook(Box::new(|info| {
        _ = writeln!(io::stderr(), "soak: {info}");
        let is_refusal = info
            .location()
            .is_some_and(|at| at.file().contains("library/std/"));
        process::exit(if is_refusal { 1 } else { supervisor::WRONG })
    }));
    let args: Vec<_> = env::args().skip(1).collect();
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    match run(&args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) if args.contains(&"failing") => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("soak: {error:#}");
            ExitCode::FAILURE
        }
    }
}
