//! Learns to guess the next bit of a pattern from the last ones, and keeps its model in a file.

use std::path::PathBuf;

use anyhow::{Context, Result};
use limen_sbpf::{Kind, Predictor, Vm};

fn main() -> Result<()> {
    let file = std::env::args_os().nth(1).map(PathBuf::from);
    let file = file.context("usage: sbpf-predictor MODEL")?;
    let model = Predictor::new(Vm::BuiltIn)?;
    match model.load(&file) {
        Err(error) if error.kind() == Kind::Os(libc::ENOENT) => {}
        other => other?,
    }

    let (mut history, mut wrong) = (0_u64, 0);
    for step in 0..1000 {
        let (features, bit) = ([history & 0xf, history & 0xff], step % 7 < 3);
        wrong += u32::from((model.predict(&features)? >= 0) != bit);
        model.update(&features, bit)?;
        history = (history << 1) | u64::from(bit);
    }
    println!("{wrong} wrong of 1000");
    Ok(model.save(&file)?)
}
