//! The SGX back ends: the process back end's own cases and programs, and what only an enclave has.
//!
//! They run under the emulator. On a machine with SGX:
//! `LIMEN_TEST_BACKEND=sgx cargo test --release -p limen --test sgx`

#[path = "../libos/cases.rs"]
mod cases;
#[path = "../libos/compile.rs"]
mod compile;
#[path = "../libos/debian.rs"]
mod debian;
#[allow(dead_code, reason = "shared with the library OS's tests")]
#[path = "../libos/place.rs"]
mod place;
#[allow(dead_code, reason = "shared with the library OS's tests")]
#[path = "../libos/role.rs"]
mod role;
#[allow(dead_code, reason = "shared with the library OS's tests")]
#[path = "../libos/running.rs"]
mod running;

mod enclave;
mod hostile;
mod signing;

use place::Place;
use running::{Outcome, run};

fn inside(options: &[&str]) -> Place {
    Place::Inside(Vec::new()).with(options)
}

/// Runs a role of `c/enclave.c` to its end.
fn play(place: &Place, name: &str) -> Outcome {
    run(&mut role::Role::new(place, "enclave", name).command)
}
