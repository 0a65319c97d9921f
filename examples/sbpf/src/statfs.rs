//! Prints the type and the size of file systems, through slots. This takes the Limen kernel.

use std::path::PathBuf;

use anyhow::{Context, Result};
use limen_sbpf::Slots;

fn main() -> Result<()> {
    let mut args = std::env::args_os().skip(1).map(PathBuf::from);
    let library = args.next().context("usage: sbpf-statfs LIBRARY PATH...")?;
    let slots = Slots::new(&library, 1)?;
    for path in args {
        // SAFETY: it is all integers.
        let mut result = unsafe { std::mem::zeroed() };
        slots
            .statfs(&path, &mut result)
            .with_context(|| format!("{path:?}"))?;
        println!("{:x} {}", result.f_type, result.f_blocks);
    }
    Ok(())
}
