//! Fuzz targets. Each gives bytes to a parser, and panics if what comes out is wrong.
//!
//! `tools/scripts/fuzz.sh` runs them under libFuzzer. `tests/seeds.rs` runs their seeds and some mutants.

extern crate alloc;

// The library OS is a freestanding image and no library, so its parsers come in as files.
#[path = "../../../crates/sandbox/libos/src/elf.rs"]
mod elf;
#[path = "../../../crates/sandbox/libos/src/trampoline.rs"]
#[expect(clippy::cast_possible_truncation, reason = "as in the library OS")]
mod trampoline;

mod attestation;
mod enclave_files;
mod input;
mod manifest;
mod program;
mod rewrite;
mod ring;
mod sbpf;

/// One parser under test.
pub struct Target {
    /// What `tools/scripts/fuzz.sh` calls it.
    pub name: &'static str,
    /// Checks one input, and says whether the parser accepted it.
    pub run: fn(&[u8]) -> bool,
    /// Inputs to start from, which it accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

const fn target(name: &'static str, run: fn(&[u8]) -> bool, seeds: fn() -> Vec<Vec<u8>>) -> Target {
    Target { name, run, seeds }
}

/// All of them.
pub const TARGETS: [Target; 13] = [
    target("program", program::run, program::seeds),
    target("rewrite", rewrite::run, rewrite::seeds),
    target("manifest", manifest::run, manifest::seeds),
    target("ring", ring::run, ring::seeds),
    target("quote", attestation::quote, attestation::quote_seeds),
    target(
        "collateral",
        attestation::collateral,
        attestation::collateral_seeds,
    ),
    target(
        "exchange",
        attestation::exchange,
        attestation::exchange_seeds,
    ),
    target("aesm", attestation::aesm, attestation::aesm_seeds),
    target("volume", enclave_files::volume, enclave_files::volume_seeds),
    target(
        "catalog",
        enclave_files::catalog,
        enclave_files::catalog_seeds,
    ),
    target("pins", enclave_files::pins, enclave_files::pins_seeds),
    target("model", sbpf::model, sbpf::model_seeds),
    target("bpf-object", sbpf::object, sbpf::object_seeds),
];
