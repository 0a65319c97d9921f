//! Builds the routines, programs and workloads of the papers' experiments.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};

fn main() -> anyhow::Result<()> {
    for source in [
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
    build_workloads()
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
