//! Builds the enclave's image and its runner.

#[path = "../host/freestanding.rs"]
mod freestanding;

use anyhow::Result;

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=../sgx-runner");
    freestanding::build("enclave", "limen-libos", "enclave", "image")?;
    freestanding::build("enclave", "limen-sgx-runner", "image", "runner")
}
