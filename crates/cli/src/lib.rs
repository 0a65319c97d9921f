//! The `limen` command. Each subcommand has a module with its `Args` and `run`.

/// Stands in for the standard macro in all modules below. That one panics if stderr is full or
/// closed, and the exit status must stand even then.
macro_rules! eprintln {
    ($($text:tt)+) => {
        limen_policy::say::write((format!($($text)+) + "\n").as_bytes())
    };
}

mod attest;
mod audit;
mod bench;
mod cc;
mod changes;
mod doctor;
mod du;
mod enclave;
mod encrypt;
mod fetches;
mod find;
mod kernel;
mod load;
mod manual;
mod profile;
mod report;
pub mod run;
mod sbpf;
mod sign;
mod vm;

use std::process::ExitCode;

use clap::Parser;

/// Cheap and safe crossings between a Linux program and the code beneath it.
#[derive(Parser)]
#[command(name = "limen", version)]
#[command(after_help = "Examples:
  limen doctor
  limen run --ro /etc/fstab -- wc -l /etc/fstab
  limen kernel build && limen vm -- limen find /usr/sbin --magic '#!/bin/sh' --stats")]
enum Command {
    /// Say what this machine offers, and how to get the rest
    Doctor(doctor::Args),
    /// Run a command as root under the Limen kernel, in a virtual machine
    Vm(vm::Args),
    /// Build the Limen kernel, or export its patches
    Kernel(kernel::Args),
    /// Build a routine as BPF and as its native twin, behind one C function
    Cc(cc::Args),
    /// Load routines once, so that every user can run them in the kernel
    Load(load::Args),
    /// List the files that have given bytes at a given offset
    Find(find::Args),
    /// Add up the space that trees take
    Du(du::Args),
    /// Run an unmodified program in a sandbox
    Run(Box<run::Args>),
    /// Review, apply or discard what a run with --overlay has changed
    Changes(changes::Args),
    /// List the profiles of `limen run`, or print one
    Profile(profile::Args),
    /// Measure and sign a program as an SGX enclave
    Sign(sign::Args),
    /// Verify an SGX enclave's quote, and hand the enclave its owner's secrets
    Attest(Box<attest::Args>),
    /// Make an encrypted folder for an enclave
    Encrypt(encrypt::Encrypt),
    /// Copy the files out of an enclave's encrypted folder
    Decrypt(encrypt::Decrypt),
    /// Sign and trust SBPF's VM library, or manage the predictor's named models
    Sbpf(sbpf::Args),
    /// Load BPF objects with the Spectre defences off and on, and show their barriers
    Audit(audit::Args),
    /// Show what a command's system calls fetch from its memory, and what they fetch twice
    Fetches(fetches::Args),
    /// Reproduce a paper's experiments
    Bench(bench::Args),
    /// Print the completions for a shell
    Completions(manual::Completions),
    /// Write a man page for each command
    Man(manual::Man),
}

/// Does what the command line says.
pub fn main() -> ExitCode {
    limen_vm::serve_if_init();
    let (name, result) = match Command::parse() {
        Command::Vm(args) => return vm::run(args),
        Command::Run(args) => return run::run(*args),
        Command::Attest(args) => ("attest", attest::run(*args)),
        Command::Audit(args) => ("audit", audit::run(args)),
        Command::Cc(args) => ("cc", cc::run(args)),
        Command::Changes(args) => ("changes", changes::run(args)),
        Command::Doctor(args) => ("doctor", doctor::run(args)),
        Command::Bench(args) => ("bench", bench::run(args)),
        Command::Fetches(args) => ("fetches", fetches::run(args)),
        Command::Find(args) => ("find", find::run(args)),
        Command::Load(args) => ("load", load::run(&args)),
        Command::Profile(args) => ("profile", profile::run(&args)),
        Command::Sbpf(args) => ("sbpf", sbpf::run(args)),
        Command::Sign(args) => ("sign", sign::run(args)),
        Command::Encrypt(args) => ("encrypt", encrypt::encrypt(&args)),
        Command::Decrypt(args) => ("decrypt", encrypt::decrypt(&args)),
        Command::Du(args) => ("du", du::run(args)),
        Command::Kernel(args) => ("kernel", kernel::run(args)),
        Command::Completions(args) => ("completions", manual::completions(&args)),
        Command::Man(args) => ("man", manual::man(&args)),
    };
    result.unwrap_or_else(|error| {
        eprintln!("limen {name}: {error:#}");
        ExitCode::FAILURE
    })
}
