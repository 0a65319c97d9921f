//! For build scripts: builds an image that needs a profile and link arguments of its own.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// Without these flags the ciphers would ask CPUID, which is the host's word. Every CPU with SGX
/// has the two features, and the exchange with the owner is too short to need more than plain code.
const ENCLAVE_FLAGS: &str = "-C target-feature=+aes,+pclmulqdq --cfg curve25519_dalek_backend=\"serial\" \
                             --cfg chacha20_force_soft --cfg poly1305_force_soft";

/// What the outer build passes down that is not meant for a freestanding image.
fn is_outer(variable: &str) -> bool {
    let prefixes = [
        "CARGO_BUILD_RUST",
        "CARGO_CFG_",
        "CARGO_ENCODED_RUSTFLAGS",
        "CARGO_FEATURE_",
        "CLIPPY_",
        "RUSTC_WORKSPACE_WRAPPER",
        "RUSTC_WRAPPER",
        "RUSTFLAGS",
    ];
    prefixes.iter().any(|prefix| variable.starts_with(prefix))
}

fn out_dir() -> Result<PathBuf> {
    Ok(env::var_os("OUT_DIR").context("OUT_DIR is not set")?.into())
}

/// Copies an image to `OUT_DIR/name`.
pub fn install(image: &Path, name: &str) -> Result<()> {
    fs::copy(image, out_dir()?.join(name))
        .with_context(|| format!("cannot copy {}", image.display()))?;
    Ok(())
}

/// Builds a package's program in `TARGET/folder`, and installs it.
pub fn build(folder: &str, package: &str, feature: &str, name: &str) -> Result<()> {
    for input in [
        "../attest/src",
        "../ipc/src",
        "../libos",
        "../protocol/src",
        "../volume/src",
        "../../../Cargo.toml",
        "../../../Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed={input}");
    }
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. All profiles share one image.
    let out = out_dir()?;
    let folder = out.ancestors().nth(4).unwrap_or(&out).join(folder);
    let mut cargo = Command::new(env::var_os("CARGO").context("CARGO is not set")?);
    cargo
        .args(["rustc", "-p", package, "--bin", package])
        .args(["--features", feature, "--profile", "image", "--locked"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&folder);
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(is_outer) {
            cargo.env_remove(name);
        }
    }
    if folder.ends_with("enclave") {
        cargo.env("RUSTFLAGS", ENCLAVE_FLAGS);
    }
    let status = cargo.status().context("cannot run cargo")?;
    ensure!(status.success(), "cannot build {package}");
    install(&folder.join(TARGET).join("image").join(package), name)
}
