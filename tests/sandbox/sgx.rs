//! The SGX back ends: the process back end's own cases and programs, and what only an enclave has.
//!
//! They run under the emulator. On a machine with SGX:
//! `LIMEN_TEST_BACKEND=sgx cargo test --release -p limen --test sgx`

mod cases;
mod data;
mod debian;

mod sgx {
    mod app;
    mod attestation;
    mod enclave;
    mod encrypted;
    mod example;
    mod hardware;
    mod hostile;
    mod node;
    mod onlooker;
    mod signing;
    mod view;
}

use limen_test::place::Place;
use limen_test::role::Role;
use limen_test::running::{Outcome, run};

const LIMEN: &str = env!("CARGO_BIN_EXE_limen");

fn inside(options: &[&str]) -> Place {
    Place::Inside(Vec::new()).with(options)
}

/// Runs a role of `c/enclave.c` to its end.
fn play(place: &Place, name: &str) -> Outcome {
    run(&mut Role::new(place, "enclave", name).command)
}
