//! The `limen` command. Each subcommand has a module with its `Args` and `run`.

mod vm;

use std::process::ExitCode;

use clap::Parser;

/// Cheap and safe crossings between a Linux program and the code beneath it.
#[derive(Parser)]
#[command(name = "limen", version)]
enum Command {
    /// Run a command as root under the Limen kernel, in a virtual machine
    Vm(vm::Args),
}

fn main() -> ExitCode {
    limen_vm::serve_if_init();
    match Command::parse() {
        Command::Vm(args) => vm::run(args),
    }
}
