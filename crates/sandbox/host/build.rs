//! Builds the library OS's image, and the delegate's routine.

use std::env;
use std::path::PathBuf;

use anyhow::Result;

fn main() -> Result<()> {
    limen_cc::Build::new("routines/transfer.c")
        .deny_warnings()
        .link_into_crate()?;
    println!("cargo::rerun-if-env-changed=LIMEN_LIBOS_IMAGE");
    match env::var_os("LIMEN_LIBOS_IMAGE").map(PathBuf::from) {
        Some(ready) => {
            println!("cargo::rerun-if-changed={}", ready.display());
            limen_image_build::install(&ready, "image")
        }
        None => limen_image_build::build("libos", "limen-libos", "image", "image"),
    }
}
