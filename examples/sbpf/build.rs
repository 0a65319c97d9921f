//! Builds the examples' BPF.

fn main() -> anyhow::Result<()> {
    limen_cc::build_sbpf("count.bpf.c", "../../include")
}
