//! SBPF programs, which need only clang.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::clang;

/// In a build script, compiles `NAME.bpf.c` to `NAME.bpf.o` in `OUT_DIR`. Warnings are errors.
/// `include` is the folder that has `limen/sbpf/program.h`.
pub fn build_sbpf(source: impl AsRef<Path>, include: impl AsRef<Path>) -> Result<()> {
    let (source, include) = (source.as_ref(), include.as_ref());
    let out = PathBuf::from(std::env::var_os("OUT_DIR").context("OUT_DIR is not set")?);
    let name = source.file_name().context("the source has no name")?;
    println!("cargo::rerun-if-env-changed={}", clang::VARIABLE);
    for input in [source, &include.join("limen/sbpf")] {
        println!("cargo::rerun-if-changed={}", input.display());
    }
    clang::run(
        Command::new(clang::find_clang()?)
            .args(["--target=bpfel", "-mcpu=v3", "-O2", "-ffreestanding"])
            .args(["-Wall", "-Werror", "-I"])
            .arg(include)
            .arg("-c")
            .arg(source)
            .arg("-o")
            .arg(out.join(name).with_extension("o")),
    )
}
