//! Builds the BPF object that fuzzing starts from.

fn main() -> anyhow::Result<()> {
    limen_cc::build_sbpf("../sbpf/programs/ring.bpf.c", "../../include")
}
