//! The `limen` command.

fn main() -> std::process::ExitCode {
    limen_cli::main()
}
