//! A home and a working directory for one test's scripts.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use limen_test::running::{Outcome, run};
use limen_test::{built, root, scratch};
use tempfile::TempDir;

/// Scripts start in `work`, beside `home`.
pub struct Site(TempDir);

impl Site {
    pub fn new() -> Self {
        let site = Self(scratch());
        for folder in ["home", "work"] {
            fs::create_dir(site.0.path().join(folder)).unwrap();
        }
        site
    }

    /// A path from the working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("work").join(name)
    }

    pub fn write(&self, name: &str, content: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Text with `SITE` in place of the site's own path.
    pub fn portable(&self, text: &str) -> String {
        text.replace(self.0.path().to_str().unwrap(), "SITE")
    }

    fn run_through(&self, words: &[&str], script: &str) -> Outcome {
        let limen = built("limen");
        let path = format!("{}:/usr/bin:/bin", limen.parent().unwrap().display());
        let mut command = Command::new("env");
        command
            .args(words)
            .args(["bash", "-eu", "-c", script])
            .current_dir(self.path(""))
            .env_clear()
            .envs([("PATH", &*path), ("LC_ALL", "C")])
            .env("HOME", self.0.path().join("home"))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        let mut outcome = run(&mut command);
        outcome.stderr = self.portable(&outcome.stderr);
        outcome
    }

    /// Runs a script of bash, which stops at its first failure.
    pub fn run(&self, script: &str) -> Outcome {
        self.run_through(&[], script)
    }

    /// The same, on the network that `network.py` sets up. `None` if the test is skipped.
    pub fn run_online(&self, script: &str) -> Option<Outcome> {
        const UNSHARE: [&str; 4] = ["unshare", "--map-root-user", "--mount", "--net"];
        let probe = self.run_through(&UNSHARE, ":");
        if probe.status != Some(0) {
            limen_test::skip::whole(format_args!("no namespaces: {}", probe.stderr));
            return None;
        }
        let network = root().join("tests/sandbox/flags/network.py");
        let words = [&UNSHARE[..], &["python3", network.to_str().unwrap()]].concat();
        Some(self.run_through(&words, script))
    }
}
