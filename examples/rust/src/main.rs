//! Copies stdin to stdout, in one crossing unless a signal comes.

use std::error::Error;
use std::io::ErrorKind;

use limen_anycall::{Stats, routine};

/// `struct pending` of `copy.c`.
#[repr(C)]
struct Pending {
    start: u64,
    end: u64,
    bytes: [u8; 4096],
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut pending = Pending {
        start: 0,
        end: 0,
        bytes: [0; 4096],
    };
    // One call does all the work, so `Engine::Auto` would have no later one at which to load.
    let (engine, _why) = routine!(copy).engine();
    let mut stats = Stats::default();
    loop {
        // SAFETY: copy() writes only to `pending`, and closes nothing.
        let run = unsafe { routine!(copy).call(engine, [0, 1, &raw mut pending as i64]) }?;
        stats += run.stats();
        match run.error() {
            _ if run.value == 0 => break,
            _ if run.stopped() => {}
            Some(error) if error.kind() == ErrorKind::Interrupted => {}
            Some(error) => return Err(error.into()),
            None => return Err("the routine could not map its buffer".into()),
        }
    }
    eprintln!(
        "system calls: {}, crossings: {} ({})",
        stats.syscalls,
        stats.crossings,
        stats.engine()
    );
    Ok(())
}
