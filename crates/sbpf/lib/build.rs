//! Builds the programs of the ring, the predictor and the slots, and those of the tests.

fn main() -> anyhow::Result<()> {
    for name in [
        "programs/ring",
        "programs/predictor",
        "programs/slots",
        "tests/sbpf/cases",
    ] {
        limen_cc::build_sbpf(format!("{name}.bpf.c"), "../../../include")?;
    }
    Ok(())
}
