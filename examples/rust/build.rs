//! Builds the routine as BPF and as its twin, and links it into this crate.

fn main() -> anyhow::Result<()> {
    limen_cc::Build::new("src/copy.c").link_into_crate()
}
