//! Builds the enclave's image and its runner.

use anyhow::Result;

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=../sgx-runner");
    limen_image_build::build("enclave", "limen-libos", "enclave", "image")?;
    limen_image_build::build("enclave", "limen-sgx-runner", "image", "runner")
}
