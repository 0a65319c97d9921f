//! A folder of the test's own, and runs that start there.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex};

use limen_test::running::eventually;
use rustix::process::Pid;
use tempfile::TempDir;

pub const LIMEN: &str = env!("CARGO_BIN_EXE_limen");

fn home() -> PathBuf {
    limen_test::kept("sandbox")
}

/// The static program made from `c/NAME.c`.
pub fn program(name: &'static str) -> PathBuf {
    static MADE: LazyLock<Mutex<HashMap<&str, PathBuf>>> = LazyLock::new(Mutex::default);
    let compile = || {
        let source = format!(
            "{}/tests/sandbox/isolation/c/{name}.c",
            limen_test::root().display()
        );
        // Another run of the suite may be executing the old file.
        let folder = tempfile::tempdir_in(home()).unwrap();
        let (new, program) = (folder.path().join(name), home().join(name));
        let mut cc = Command::new("cc");
        cc.args(["-O1", "-Wall", "-Werror", "-static", &source, "-o"]);
        assert!(cc.arg(&new).status().unwrap().success(), "{source}");
        fs::rename(new, &program).unwrap();
        program
    };
    MADE.lock()
        .unwrap()
        .entry(name)
        .or_insert_with(compile)
        .clone()
}

/// The working directory of a run. `ro`, `rw` and `secret` each hold `file`, which
/// holds the folder's name, and `sub`. The private folders are made in `temp`.
pub struct Site(TempDir);

impl Site {
    pub fn new() -> Self {
        Self::under(&home())
    }

    pub fn under(parent: &Path) -> Self {
        let site = Self(tempfile::tempdir_in(parent).unwrap());
        for folder in ["ro", "rw", "secret"] {
            fs::create_dir_all(site.path(folder).join("sub")).unwrap();
            fs::write(site.path(folder).join("file"), folder).unwrap();
        }
        fs::create_dir(site.path("temp")).unwrap();
        site
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn absolute(&self, name: &str) -> String {
        self.path(name).into_os_string().into_string().unwrap()
    }

    /// Anything that runs here, in a process group of its own.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(self.root())
            .env_clear()
            .envs([("PATH", "/usr/bin:/bin"), ("LC_ALL", "C")])
            .env("TMPDIR", self.path("temp"))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        command
    }

    /// `limen run` with these words.
    pub fn run(&self, words: &[&str]) -> Command {
        let mut command = self.command(LIMEN);
        command.arg("run").args(words);
        command
    }

    /// Changes if anything in `ro` or `secret` does.
    pub fn fingerprint(&self) -> Vec<String> {
        let (mut lines, mut paths) = (Vec::new(), vec![self.path("ro"), self.path("secret")]);
        while let Some(path) = paths.pop() {
            let meta = path.symlink_metadata().unwrap();
            let (mode, owner, links) = (meta.mode(), meta.uid(), meta.nlink());
            let changed = (meta.ctime(), meta.ctime_nsec(), meta.mtime());
            let bytes = meta.is_file().then(|| fs::read(&path).unwrap());
            lines.push(format!(
                "{path:?} {mode:o} {owner} {links} {changed:?} {bytes:?}"
            ));
            if meta.is_dir() {
                paths.extend(
                    fs::read_dir(path)
                        .unwrap()
                        .map(|entry| entry.unwrap().path()),
                );
            }
        }
        lines.sort();
        lines
    }

    pub fn is_cleaned_up(&self) -> bool {
        fs::read_dir(self.path("temp")).unwrap().next().is_none()
    }
}

pub fn children(parent: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{}/task", parent.as_raw_nonzero()));
    let threads = threads.into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    let pid = |word: &str| Pid::from_raw(word.parse().ok()?);
    lists
        .collect::<String>()
        .split(' ')
        .filter_map(pid)
        .collect()
}

pub fn is_sandbox(pid: Pid) -> bool {
    let image = fs::read_link(format!("/proc/{}/exe", pid.as_raw_nonzero()));
    image.is_ok_and(|image| image.to_string_lossy().contains("limen-libos"))
}

/// A run's first sandbox, once it has executed its image.
pub fn first_sandbox(supervisor: Pid) -> Pid {
    let find = || {
        children(*children(supervisor).first()?)
            .into_iter()
            .find(|&it| is_sandbox(it))
    };
    eventually(find).expect("the sandbox did not start")
}

/// A run's first delegate, which is a child of the zygote, and its first sandbox.
pub fn family(supervisor: Pid) -> (Pid, Pid) {
    let sandbox = first_sandbox(supervisor);
    let zygote = children(children(supervisor)[0])[0];
    let delegate = eventually(|| children(zygote).first().copied());
    (delegate.expect("the sandbox has no delegate"), sandbox)
}

/// A line of /proc/PID/status.
pub fn status(pid: Pid, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    Some(value?.trim().into())
}
