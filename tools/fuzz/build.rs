//! Builds the BPF object that fuzzing starts from.

fn main() -> anyhow::Result<()> {
    limen_cc::build_sbpf("../../crates/sbpf/lib/programs/ring.bpf.c", "../../include")
}
