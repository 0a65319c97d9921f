//! Sends each line of stdin to the kernel, which counts them.

use std::io::{self, BufRead};

use anyhow::{Result, ensure};
use limen_sbpf::{Code, Kind, Program, Ring, Vm};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/count.bpf.o"));

fn main() -> Result<()> {
    let mut ring = Ring::new(Vm::BuiltIn, 1 << 16)?;
    let mut totals = [0; 16];
    let count = Program::load(
        ring.region(),
        &Code::from_elf(OBJECT, "count")?,
        totals.len(),
    )?;
    let mut drain = || {
        let taken = count.run_in_kernel(&mut totals)?;
        ensure!(i64::try_from(taken).is_ok(), "the ring is damaged");
        Ok(taken)
    };

    for line in io::stdin().lock().split(b'\n') {
        let line = line?;
        while let Err(error) = ring.push(&line) {
            ensure!(error.kind() == Kind::Full, error);
            drain()?;
        }
    }
    while drain()? > 0 {}

    let (lines, bytes) = totals.split_at(8);
    let [lines, bytes] = [lines.try_into()?, bytes.try_into()?].map(u64::from_ne_bytes);
    println!("{lines} lines, {bytes} bytes");
    Ok(())
}
