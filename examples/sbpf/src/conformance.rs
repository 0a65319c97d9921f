//! A plugin for bpf_conformance: `bpf_conformance_runner --plugin_path sbpf-conformance`.
//!
//! The program comes on stdin or after `--program`, and its memory as an argument, both as hex
//! bytes. r1 is the memory and r2 its length. r0 goes to stdout in hex.
//!
//! The suite tests the instruction set with programs that Linux would not all accept, so this
//! runs them **unverified**. Give it only programs that you would run as native code.

use std::io::{self, BufRead};
use std::ptr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use limen_sbpf_vm::{Compiled, Insn};

fn bytes(hex: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for word in hex.trim_start_matches('\u{feff}').split_whitespace() {
        let is_hex = word.len() % 2 == 0 && word.bytes().all(|digit| digit.is_ascii_hexdigit());
        ensure!(is_hex, "{word:?} is not hex bytes");
        for at in (0..word.len()).step_by(2) {
            bytes.push(u8::from_str_radix(&word[at..at + 2], 16)?);
        }
    }
    Ok(bytes)
}

fn main() -> Result<()> {
    let (mut program, mut memory) = (None, Vec::new());
    let mut args = std::env::args().skip(1);
    while let Some(arg) = args.next() {
        match arg.as_str() {
            "--program" => program = Some(args.next().context("--program takes hex bytes")?),
            option if option.starts_with('-') => {
                bail!("usage: sbpf-conformance [MEMORY] [--program PROGRAM]; not {option:?}")
            }
            hex => memory.extend(bytes(hex)?),
        }
    }
    let program = match program {
        Some(program) => program,
        None => io::stdin().lock().lines().next().context("no program")??,
    };

    let insns = Insn::decode(&bytes(&program)?).context("an instruction has 8 bytes")?;
    let code = Compiled::new(&insns).map_err(|refusal| anyhow!(refusal.reason))?;
    let start = match memory.len() {
        0 => ptr::null_mut(),
        _ => memory.as_mut_ptr(),
    };
    // SAFETY: whoever runs this vouches for the program.
    let result = unsafe { code.entry()(start, ptr::without_provenance_mut(memory.len())) };
    println!("{result:x}");
    Ok(())
}
