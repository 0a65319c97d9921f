//! Builds the routines of the AnyCall paper's experiments, and the program of SBPF's.

fn main() -> anyhow::Result<()> {
    for source in [
        "routines/getpid.c",
        "routines/open.c",
        "routines/close.c",
        "routines/search.c",
    ] {
        limen_cc::Build::new(source)
            .deny_warnings()
            .link_into_crate()?;
    }
    limen_cc::build_sbpf("programs/sum.bpf.c", "../../include")
}
