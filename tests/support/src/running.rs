//! Talking to a program and waiting for it, never without a deadline.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// How long a step may take: `LIMEN_TEST_TIMEOUT` seconds, or a minute.
pub fn timeout() -> Duration {
    let seconds = env::var("LIMEN_TEST_TIMEOUT").map_or(60, |text| text.parse().unwrap());
    Duration::from_secs(seconds)
}

/// Tries until there is an answer, or the time is up.
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let answer = attempt();
        if answer.is_some() || start.elapsed() > timeout() {
            return answer;
        }
        thread::sleep((start.elapsed() / 8).min(Duration::from_millis(20)));
    }
}

/// How a program ended.
pub struct Outcome {
    command: String,
    /// As a shell gives it. `None` if the time ran out.
    pub status: Option<i32>,
    /// All that it wrote there.
    pub stdout: Vec<u8>,
    /// The same, as text.
    pub stderr: String,
    /// What a run in an enclave has listed as insecure, which is not in `stderr`.
    pub weaknesses: Vec<String>,
}

impl Outcome {
    /// Its stdout.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    /// Demands this status.
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert!(self.status == Some(status), "not status {status}: {self}");
        self
    }

    /// Demands each of `parts` on stderr.
    #[track_caller]
    pub fn complains(self, parts: &[&str]) -> Self {
        for part in parts {
            assert!(self.stderr.contains(part), "no {part:?}: {self}");
        }
        self
    }

    /// Describes how this differs from the native run, if it does.
    pub fn differs_from(&self, native: &Self) -> Option<String> {
        if (self.status, &self.stdout) == (native.status, &native.stdout) {
            return None;
        }
        let (ours, theirs) = (self.text(), native.text());
        let pairs = theirs.lines().zip(ours.lines().chain(["(nothing)"]));
        let lines = pairs.filter(|(linux, limen)| linux != limen).take(8);
        let lines =
            lines.map(|(linux, limen)| format!("  linux: {linux:.200}\n  limen: {limen:.200}\n"));
        Some(format!("{self}{}", lines.collect::<String>()))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.command)?;
        match self.status {
            Some(status) => writeln!(f, "  status {status}, {} bytes out", self.stdout.len())?,
            None => writeln!(f, "  timed out")?,
        }
        let mut lines = self.stderr.lines().take(12);
        lines.try_for_each(|line| writeln!(f, "  stderr: {line:.300}"))
    }
}

/// What a pipe has given so far.
struct Capture {
    pieces: Receiver<Vec<u8>>,
    bytes: Vec<u8>,
}

impl Capture {
    fn new(pipe: Option<impl Read + Send + 'static>) -> Self {
        let (sender, pieces) = channel();
        if let Some(mut pipe) = pipe {
            thread::spawn(move || {
                let mut piece = vec![0; 1 << 16];
                while let Ok(len @ 1..) = pipe.read(&mut piece) {
                    let _ = sender.send(piece[..len].to_vec());
                }
            });
        }
        let bytes = Vec::new();
        Self { pieces, bytes }
    }

    fn more(&mut self) -> Result<(), RecvTimeoutError> {
        self.bytes.extend(self.pieces.recv_timeout(timeout())?);
        Ok(())
    }

    /// All the rest, and whether the pipe was closed in time.
    fn rest(&mut self) -> (Vec<u8>, bool) {
        loop {
            if let Err(error) = self.more() {
                let closed = error == RecvTimeoutError::Disconnected;
                return (std::mem::take(&mut self.bytes), closed);
            }
        }
    }
}

/// A program that leads a process group. Dropping it kills the group.
pub struct Running {
    command: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    /// Starts it, and collects its output from then on.
    pub fn start(command: &mut Command) -> Self {
        let words = [command.get_program()]
            .into_iter()
            .chain(command.get_args());
        let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
        let line = words.join(" ");
        // A file that was just written is busy while another thread's child has yet to exec.
        let busy = |error: &std::io::Error| error.raw_os_error() == Some(libc::ETXTBSY);
        let child = eventually(|| Some(command.spawn()).filter(|c| !c.as_ref().is_err_and(busy)));
        let mut child = child.unwrap().expect(&line);
        Self {
            command: line,
            stdout: Capture::new(child.stdout.take()),
            stderr: Capture::new(child.stderr.take()),
            child,
        }
    }

    /// The leader's id.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Signals the leader alone.
    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Takes the next line of stdout.
    #[track_caller]
    pub fn line(&mut self) -> String {
        loop {
            if let Some(end) = self.stdout.bytes.iter().position(|&byte| byte == b'\n') {
                let line: Vec<_> = self.stdout.bytes.drain(..=end).collect();
                return String::from_utf8_lossy(&line[..end]).into();
            }
            if let Err(error) = self.stdout.more() {
                self.kill();
                panic!("no line ({error}): {}", self.finish());
            }
        }
    }

    /// Demands this as the next line of stdout.
    #[track_caller]
    pub fn says(&mut self, line: &str) {
        assert_eq!(self.line(), line, "{}", self.command);
    }

    /// Writes to its stdin.
    pub fn tell(&mut self, text: &str) {
        let stdin = self.child.stdin.as_mut().unwrap();
        stdin.write_all(text.as_bytes()).expect(&self.command);
    }

    /// Closes stdin and waits.
    pub fn finish(&mut self) -> Outcome {
        drop(self.child.stdin.take());
        let status = eventually(|| self.child.try_wait().unwrap());
        self.kill();
        let (stdout, closed) = self.stdout.rest();
        let status = status.filter(|_| closed);
        let stderr = String::from_utf8_lossy(&self.stderr.rest().0).into_owned();
        let lines = stderr.split_inclusive('\n').map(String::from);
        let (weaknesses, others): (Vec<_>, _) =
            lines.partition(|line| line.starts_with("limen run: insecure: "));
        Outcome {
            command: self.command.clone(),
            status: status.and_then(|s| s.code().or(s.signal().map(|signal| 128 + signal))),
            stdout,
            stderr: others.concat(),
            weaknesses,
        }
    }

    fn kill(&mut self) {
        // Until the leader is reaped, the group's id cannot be another's.
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(self.pid(), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs a command to its end, or to the deadline.
pub fn run(command: &mut Command) -> Outcome {
    Running::start(command).finish()
}
