//! What a speculation barrier takes on this CPU.

use std::arch::asm;

use anyhow::Result;

use crate::clock::time;
use crate::report::{Samples, interleave, paired};

const PASSES: u32 = 20_000;

/// Stores to the stack and loads from there, with `$between`. That is where the verifier puts
/// a barrier against store bypass.
macro_rules! spill_and_fill {
    ($between:literal) => {
        // SAFETY: it touches only the word that it is given, and its own registers.
        unsafe {
            asm!(
                "2:",
                "mov [{word}], {left}",
                $between,
                "mov {loaded}, [{word}]",
                "dec {left}",
                "jnz 2b",
                word = in(reg) &mut 0_u64,
                left = inout(reg) u64::from(PASSES) => _,
                loaded = out(reg) _,
                options(nostack),
            )
        }
    };
}

/// The nanoseconds that an `lfence` adds to a pass, in each round. It waits for all that came
/// before it, so in real code it can take longer.
pub fn measure(rounds: usize) -> Result<Samples> {
    let [fenced, free] = interleave(rounds, &[true, false], |&fenced| {
        time(|| {
            if fenced {
                spill_and_fill!("lfence");
            } else {
                spill_and_fill!("");
            }
            Ok(())
        })
    })?;
    Ok(paired(&fenced, &free, |fenced, free| {
        (fenced - free) / f64::from(PASSES)
    }))
}
