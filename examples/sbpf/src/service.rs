//! Guesses the next bit of a pattern with a model that other processes train too.

use anyhow::{Context, Result};
use limen_sbpf::{Access, Kind, Predictor};

fn main() -> Result<()> {
    let name = std::env::args_os().nth(1);
    let name = name.context("usage: sbpf-service NAME")?;
    // Who may not teach the model may still be allowed to ask it.
    let (model, teaches) = match Predictor::open_or_create(&name, 0o600) {
        Err(error) if error.kind() == Kind::Os(libc::EACCES) => {
            (Predictor::open(&name, Access::Read)?, false)
        }
        other => (other?, true),
    };

    let (mut history, mut wrong) = (0_u64, 0);
    for step in 0..1000 {
        let (features, bit) = ([history & 0xf, history & 0xff], step % 7 < 3);
        wrong += u32::from((model.predict(&features)? >= 0) != bit);
        if teaches {
            model.update(&features, bit)?;
        }
        history = (history << 1) | u64::from(bit);
    }
    println!("{wrong} wrong of 1000");
    Ok(())
}
