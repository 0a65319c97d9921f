//! Builds the ready-made routines.

fn main() -> anyhow::Result<()> {
    for source in ["routines/vector.c", "routines/walk.c"] {
        limen_cc::Build::new(source)
            .deny_warnings()
            .link_into_crate()?;
    }
    Ok(())
}
