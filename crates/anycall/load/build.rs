//! Builds the loader that every routine carries.

fn main() -> anyhow::Result<()> {
    limen_cc::link_loader_into_crate()
}
