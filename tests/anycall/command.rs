//! Running a command, with fewer rights if need be, and judging what it did.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

pub use limen_test::text;
use rustix::process::{Resource, Rlimit, geteuid, setrlimit};

pub const LIMEN: &str = env!("CARGO_BIN_EXE_limen");

pub const CAP_DAC_OVERRIDE: u64 = 1;
pub const CAP_DAC_READ_SEARCH: u64 = 2;
pub const CAP_IPC_LOCK: u64 = 14;
pub const CAP_SYS_ADMIN: u64 = 21;
pub const CAP_BPF: u64 = 39;

pub fn host_engines() -> Vec<&'static str> {
    let mut engines = vec!["native", "auto"];
    if limen_test::has_uring() {
        engines.push("uring");
    }
    engines
}

pub fn in_guest() -> bool {
    std::env::var_os("LIMEN_VM").is_some()
}

/// A program that runs in `dir`, with its output captured.
pub fn command(program: impl AsRef<Path>, dir: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(program.as_ref());
    command
        .args(args)
        .current_dir(dir)
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    for variable in [
        "LIMEN_ENGINE",
        "BLOCK_SIZE",
        "BLOCKSIZE",
        "DU_BLOCK_SIZE",
        "POSIXLY_CORRECT",
    ] {
        command.env_remove(variable);
    }
    command
}

pub fn limen(dir: &Path, engine: &str, args: &[&str]) -> Command {
    let mut command = command(LIMEN, dir, args);
    command.args(["--engine", engine]);
    command
}

/// The JSON of `--stats`, which must be the last line.
#[track_caller]
pub fn stats(output: &Output) -> serde_json::Value {
    let stderr = text(&output.stderr);
    serde_json::from_str(stderr.lines().last().unwrap_or_default()).expect(&stderr)
}

/// The lines of `-0` output, in order of their bytes.
pub fn sorted(stdout: &[u8]) -> Vec<String> {
    let lines = stdout.split_inclusive(|&byte| byte == 0);
    let mut lines: Vec<_> = lines
        .map(|line| line.strip_suffix(b"\0").unwrap().escape_ascii().to_string())
        .collect();
    lines.sort();
    lines
}

pub trait Run {
    fn limit(&mut self, resource: Resource, value: u64) -> &mut Self;
    /// Root loses these capabilities at exec. Other users have none to lose.
    fn without(&mut self, capabilities: &'static [u64]) -> &mut Self;
    /// Starts under a seccomp filter that kills for these calls.
    fn killed_for(&mut self, calls: &[i64]) -> &mut Self;
    fn fed(&mut self, input: &[u8]) -> Output;
    fn exits(&mut self, status: i32) -> Output;
    /// Returns stderr, which must have each of `parts`.
    fn complains(&mut self, status: i32, parts: &[&str]) -> String;
}

fn check(result: i32) -> io::Result<()> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

impl Run for Command {
    fn limit(&mut self, resource: Resource, value: u64) -> &mut Self {
        let limit = Rlimit {
            current: Some(value),
            maximum: Some(value),
        };
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { self.pre_exec(move || Ok(setrlimit(resource, limit)?)) }
    }

    fn without(&mut self, capabilities: &'static [u64]) -> &mut Self {
        if !geteuid().is_root() {
            return self;
        }
        // SAFETY: the closure makes system calls that take no pointer, and allocates nothing.
        unsafe {
            self.pre_exec(move || {
                let drop =
                    |&capability: &u64| check(libc::prctl(libc::PR_CAPBSET_DROP, capability));
                capabilities.iter().try_for_each(drop)
            })
        }
    }

    fn killed_for(&mut self, calls: &[i64]) -> &mut Self {
        let filter = limen_test::seccomp::Filter::killing(calls);
        // SAFETY: the closure allocates nothing.
        unsafe { self.pre_exec(move || filter.install()) }
    }

    fn fed(&mut self, input: &[u8]) -> Output {
        let mut child = self.stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input).unwrap());
            child.wait_with_output().unwrap()
        })
    }

    #[track_caller]
    fn exits(&mut self, status: i32) -> Output {
        let output = self.output().unwrap();
        let stderr = text(&output.stderr);
        assert_eq!(
            output.status.code(),
            Some(status),
            "{self:?}: {}\n{stderr:.4000}",
            output.status
        );
        output
    }

    #[track_caller]
    fn complains(&mut self, status: i32, parts: &[&str]) -> String {
        let stderr = text(&self.exits(status).stderr);
        for part in parts {
            assert!(stderr.contains(part), "{self:?}: no {part:?} in:\n{stderr}");
        }
        stderr
    }
}
