//! Builds the routines, programs and workloads of the papers' experiments.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};

fn main() -> anyhow::Result<()> {
    for source in [
        "../../examples/backup/copy_files.c",
        "../../examples/event_loop/echo.c",
        "routines/pread.c",
        "routines/getpid.c",
        "routines/open.c",
        "routines/close.c",
        "routines/search.c",
    ] {
        limen_cc::Build::new(source)
            .deny_warnings()
            .link_into_crate()?;
    }
    limen_cc::build_sbpf("programs/sum.bpf.c", "../../include")?;
    for name in ["filter", "balancer", "tracer", "fields"] {
        build_bpf(name)?;
    }
    build_workloads()
}

fn build_bpf(name: &str) -> anyhow::Result<()> {
    const FOLDER: &str = "programs/verifence";
    println!("cargo::rerun-if-changed={FOLDER}");
    let status = Command::new(limen_cc::find_clang()?)
        .args([
            "--target=bpfel",
            "-mcpu=v3",
            "-O2",
            "-g",
            "-Wall",
            "-Werror",
        ])
        .args(["-idirafter", "/usr/include/x86_64-linux-gnu", "-c"])
        .arg(format!("{FOLDER}/{name}.bpf.c"))
        .arg("-o")
        .arg(Path::new(&env::var("OUT_DIR")?).join(format!("{name}.bpf.o")))
        .status()
        .context("cannot run clang")?;
    ensure!(status.success(), "cannot compile {FOLDER}/{name}.bpf.c");
    Ok(())
}

fn build_workloads() -> anyhow::Result<()> {
    const SOURCE: &str = "workloads/libos.c";
    println!("cargo::rerun-if-changed={SOURCE}");
    let status = Command::new("cc")
        .args(["-O2", "-Wall", "-pthread", "-s", SOURCE, "-o"])
        .arg(Path::new(&env::var("OUT_DIR")?).join("workloads"))
        .status()
        .context("cannot run cc")?;
    ensure!(status.success(), "cannot compile {SOURCE}");
    Ok(())
}
