//! What `find` and `du` share: their engine options, their output and their complaints.

use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use limen_anycall::{Action, Engine, Stats, Step, Walker};
pub use limen_host::escaped;

const ENGINES: [Engine; 4] = [Engine::Auto, Engine::Kernel, Engine::Uring, Engine::Native];

fn engine_parser() -> impl TypedValueParser<Value = Engine> {
    PossibleValuesParser::new(["auto", "kernel", "uring", "native"]).map(|name| {
        ENGINES
            .into_iter()
            .find(|engine| engine.to_string() == name)
            .unwrap_or_default()
    })
}

#[derive(clap::Args)]
pub struct Options {
    /// End each output line with NUL, not newline
    #[arg(short = '0', long)]
    null: bool,
    /// Stay on the file system of each DIR
    #[arg(short = 'x', long)]
    pub one_file_system: bool,
    /// How to make the system calls. Any but auto fails where it is not to be had
    #[arg(long, default_value = "auto", value_parser = engine_parser())]
    pub engine: Engine,
    /// End stderr with a line of JSON that counts system calls and crossings
    #[arg(long)]
    stats: bool,
}

impl Options {
    pub fn walker(&self) -> Walker {
        Walker::new()
            .engine(self.engine)
            .one_file_system(self.one_file_system)
    }

    pub fn separator(&self) -> u8 {
        if self.null { 0 } else { b'\n' }
    }
}

pub struct Report<'a> {
    command: &'static str,
    options: &'a Options,
    out: BufWriter<StdoutLock<'static>>,
    terminal: bool,
    write_error: Option<io::Error>,
    failed: bool,
    pub stats: Stats,
}

impl<'a> Report<'a> {
    pub fn new(command: &'static str, options: &'a Options) -> Self {
        // End quietly when the reader does, as GNU's tools do.
        // SAFETY: this installs no handler, and no other thread exists.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        Self {
            command,
            options,
            out: BufWriter::with_capacity(1 << 16, io::stdout().lock()),
            terminal: io::stdout().is_terminal(),
            write_error: None,
            failed: false,
            stats: Stats::default(),
        }
    }

    /// Writes one result: the path's exact bytes, except to a terminal.
    pub fn line(&mut self, prefix: &str, path: &Path) {
        let bytes = path.as_os_str().as_bytes();
        let shown = self.terminal.then(|| escaped(bytes));
        let parts = [
            prefix.as_bytes(),
            shown.as_ref().map_or(bytes, String::as_bytes),
            &[self.options.separator()],
        ];
        let mut result = parts.iter().try_for_each(|part| self.out.write_all(part));
        if self.terminal {
            result = result.and_then(|()| self.out.flush());
        }
        self.write_error = self.write_error.take().or(result.err());
    }

    pub fn complain(&mut self, message: &str) {
        self.failed = true;
        // With stderr gone, the exit status still tells.
        let _ = io::stderr().write_all(format!("limen {}: {message}\n", self.command).as_bytes());
    }

    pub fn failure(&mut self, path: &Path, action: Action, error: &io::Error) {
        let name = escaped(path.as_os_str().as_bytes());
        let cause = error.to_string();
        let cause = cause.split(" (os error").next().unwrap_or_default();
        self.complain(&match action {
            Action::Stat => format!("cannot access '{name}': {cause}"),
            Action::Read => format!("cannot read '{name}': {cause}"),
            Action::Open if error.raw_os_error() == Some(libc::ELOOP) => {
                format!("'{name}' is mounted inside itself, and is not entered again")
            }
            _ => format!("cannot read directory '{name}': {cause}"),
        });
    }

    /// There is no point in going on once the results cannot be written.
    pub fn step(&self) -> Step {
        if self.write_error.is_some() {
            Step::Stop
        } else {
            Step::Continue
        }
    }

    pub fn finish(mut self) -> ExitCode {
        if let Some(error) = self.write_error.take().or_else(|| self.out.flush().err()) {
            self.complain(&format!("cannot write the results: {error}"));
        }
        if self.options.stats {
            let Stats {
                syscalls,
                crossings,
                ..
            } = self.stats;
            let engine = self.stats.engine().to_string();
            let line = serde_json::json!({ "engine": engine, "syscalls": syscalls, "crossings": crossings });
            self.failed |= io::stderr()
                .write_all(format!("{line}\n").as_bytes())
                .is_err();
        }
        if self.failed {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        }
    }
}
