//! A tracefs instance of our own, which leaves other users of tracing alone.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::mem;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command};

use anyhow::{Context, Result, anyhow, ensure};

use crate::event::{Call, Event};
use crate::profile::Profile;

const MODE: &str = "/proc/sys/kernel/safefetch/mode";
const INSTANCES: &str = "/sys/kernel/tracing/instances";
const PREFIX: &str = "limen-fetches-";

/// `on`, `off` or `detect`, as this kernel was booted.
///
/// # Errors
///
/// The kernel has no SafeFetch.
pub fn mode() -> Result<String> {
    match fs::read_to_string(MODE) {
        Ok(mode) => Ok(mode.trim().to_owned()),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(anyhow!("this kernel lacks CONFIG_SAFEFETCH"))
        }
        Err(error) => Err(error).context(format!("cannot read {MODE}")),
    }
}

/// Removes the instances that killed runs have left, which keep every system call on the slow path.
pub fn remove_abandoned_tracers() {
    for entry in fs::read_dir(INSTANCES).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let pid = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
        if pid.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
            // The kernel refuses to remove one whose files are open.
            let _ = fs::remove_dir(entry.path());
        }
    }
}

struct Instance(PathBuf);

impl Instance {
    fn new() -> Result<Self> {
        remove_abandoned_tracers();
        let dir = Path::new(INSTANCES).join(format!("{PREFIX}{}", process::id()));
        fs::create_dir(&dir).with_context(|| {
            format!("cannot trace, which takes root and a mounted tracefs: {INSTANCES}")
        })?;
        Ok(Self(dir))
    }

    fn open(&self, file: &str) -> Result<File> {
        let opened = File::options().write(true).open(self.0.join(file));
        opened.with_context(|| format!("cannot open tracefs's {file}"))
    }

    fn set(&self, file: &str, value: &str) -> Result<()> {
        let written = self.open(file)?.write_all(value.as_bytes());
        written.with_context(|| format!("cannot set tracefs's {file} to {value}"))
    }

    fn lost(&self) -> Result<u64> {
        let mut lost = 0;
        for cpu in fs::read_dir(self.0.join("per_cpu"))? {
            // A CPU that has never been online has no buffer.
            let stats = fs::read_to_string(cpu?.path().join("stats")).unwrap_or_default();
            let counts = stats.lines().filter_map(|line| line.split_once(": "));
            lost += counts
                .filter(|(name, _)| name.ends_with("overrun") || *name == "dropped events")
                .filter_map(|(_, count)| count.parse::<u64>().ok())
                .sum::<u64>();
        }
        Ok(lost)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // If this fails, the next run tries again.
        let _ = fs::remove_dir(&self.0);
    }
}

/// Collects SafeFetch's events. While it exists, every system call on the machine is slower.
#[must_use]
pub struct Tracer {
    // These files must close before the instance can go.
    pipe: BufReader<File>,
    switch: File,
    instance: Instance,
    line: Vec<u8>,
    /// Whether the event of the write that switched tracing on has been read.
    started: bool,
    profile: Profile,
}

impl Tracer {
    /// Prepares to trace into `buffer_kib` for each CPU. `sites` adds the double fetches'
    /// sites, for which the kernel unwinds its stack at every fetch.
    ///
    /// # Errors
    ///
    /// SafeFetch is missing or off, or the caller may not trace.
    pub fn new(sites: bool, buffer_kib: u32) -> Result<Self> {
        ensure!(
            mode()? != "off",
            "this kernel was booted with safefetch=off"
        );
        let instance = Instance::new()?;
        instance.set("tracing_on", "0")?;
        instance.set("buffer_size_kb", &buffer_kib.to_string())?;
        // The context has the task's name, with which a workload could forge lines.
        instance.set("options/context-info", "0")?;
        instance.set("options/event-fork", "1")?;
        let events = if sites { "" } else { "safefetch_scope/" };
        instance.set(&format!("events/safefetch/{events}enable"), "1")?;
        let pipe = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(instance.0.join("trace_pipe"))
            .context("cannot open tracefs's trace_pipe")?;
        Ok(Self {
            pipe: BufReader::new(pipe),
            switch: instance.open("tracing_on")?,
            instance,
            line: Vec::new(),
            started: false,
            profile: Profile::default(),
        })
    }

    /// Traces only the main thread, and the threads and processes that it makes from now on.
    ///
    /// # Errors
    ///
    /// tracefs refused.
    pub fn follow_self(&mut self) -> Result<()> {
        self.instance
            .set("set_event_pid", &process::id().to_string())
    }

    /// Returns what the followed tasks fetched during `work`.
    ///
    /// # Errors
    ///
    /// `work` failed, the caller is in a PID namespace of its own, or as for [`read`](Self::read).
    pub fn trace(&mut self, work: impl FnOnce() -> Result<()>) -> Result<Profile> {
        self.started = false;
        self.switch
            .write_all(b"1")
            .context("cannot start tracing")?;
        let result = work();
        self.switch.write_all(b"0").context("cannot stop tracing")?;
        let profile = result.and(self.take_profile())?;
        ensure!(
            self.started || profile.lost > 0,
            "nothing was traced: tracefs knows only the pids of the first PID namespace"
        );
        Ok(profile)
    }

    /// Starts `command`, and traces it and its descendants from its exec on.
    ///
    /// # Errors
    ///
    /// The command could not be started.
    pub fn spawn(&mut self, mut command: Command) -> Result<Child> {
        let mut pids = self.instance.open("set_event_pid")?;
        let mut switch = self.switch.try_clone()?;
        let start = move || {
            let mut text = io::Cursor::new([0; 16]);
            write!(text, "{:>15} ", process::id())?;
            pids.write_all(text.get_ref())?;
            switch.write_all(b"1")
        };
        // SAFETY: `start` formats on the stack and calls getpid() and write(). It takes no
        // lock and does not allocate.
        unsafe { command.pre_exec(start) };
        Ok(command.spawn()?)
    }

    /// Takes in some of the events that are waiting, and says whether there are more.
    ///
    /// # Errors
    ///
    /// An event is not of the form that this version knows.
    pub fn read(&mut self) -> Result<bool> {
        for _ in 0..1024 {
            match self.pipe.read_until(b'\n', &mut self.line) {
                Ok(_) if self.line.ends_with(b"\n") => self.take_line()?,
                Ok(_) => return Ok(false),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error).context("cannot read the trace"),
            }
        }
        Ok(true)
    }

    fn take_line(&mut self) -> Result<()> {
        let line = String::from_utf8_lossy(&self.line);
        let line = line.trim_end();
        // Losses are counted at the end.
        if !line.starts_with("CPU:") {
            let event = line.parse::<Event>();
            match event.with_context(|| format!("cannot read the event {line:?}"))? {
                // The write that started the trace. Another task's call may end before it does.
                Event::Scope(it) if !self.started && (it.call, it.bytes) == (Call::WRITE, 1) => {
                    self.started = true;
                }
                event => self.profile.add(event),
            }
        }
        self.line.clear();
        Ok(())
    }

    /// Stops tracing, and returns all that was seen.
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read).
    pub fn finish(mut self) -> Result<Profile> {
        self.switch.write_all(b"0").context("cannot stop tracing")?;
        // Reading is a system call too, and need not take the slow path.
        self.instance.set("events/safefetch/enable", "0")?;
        self.take_profile()
    }

    fn take_profile(&mut self) -> Result<Profile> {
        while self.read()? {}
        self.profile.lost = self.instance.lost()?;
        Ok(mem::take(&mut self.profile))
    }
}
