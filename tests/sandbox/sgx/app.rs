//! A manifest in a folder of its own, to be signed and run.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use limen_test::compile::{home, scratch};
use limen_test::place::{Place, enclave};
use limen_test::running::{Outcome, run};
use tempfile::TempDir;

use crate::LIMEN;

pub fn make_key(file: &Path, options: &[&str]) {
    let mut openssl = Command::new("openssl");
    let made = openssl
        .args(["genrsa", "-out"])
        .arg(file)
        .args(options)
        .output();
    assert!(made.unwrap().status.success());
}

pub static KEY: LazyLock<PathBuf> = LazyLock::new(|| {
    let key = home().join("enclave-key.pem");
    make_key(&key, &["-3", "3072"]);
    key
});

/// A folder with `app.toml`.
pub struct App(pub TempDir);

impl App {
    /// `rest` goes on under `[enclave]`.
    pub fn new(program: impl AsRef<Path>, rest: &str) -> Self {
        let (app, program) = (Self(scratch()), program.as_ref().display());
        let start = format!("version = 1\n[enclave]\nsize = '64M'\nprogram = '{program}'\n");
        app.write("app.toml", start + rest);
        app
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Runs `check` while a file is changed.
    pub fn with_change(&self, name: &str, change: impl Fn(&mut Vec<u8>), check: impl Fn()) {
        let before = fs::read(self.path(name)).unwrap();
        let mut after = before.clone();
        change(&mut after);
        self.write(name, after);
        check();
        self.write(name, before);
    }

    pub fn sign_with(&self, key: &Path) -> Outcome {
        let args = ["sign", "--manifest", "app.toml", "--key"];
        run(Place::Linux.command(self.0.path(), LIMEN, &args).arg(key))
    }

    pub fn signed(self) -> Self {
        self.sign_with(&KEY).exits(0);
        self
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let start = [
            "run",
            "--backend",
            &enclave().unwrap(),
            "--manifest",
            "app.toml",
        ];
        Place::Linux.command(self.0.path(), LIMEN, &[&start, args].concat())
    }

    /// As [`Self::command`], from a folder that is directly in the manifest's.
    pub fn command_in(&self, folder: &str, args: &[&str]) -> Command {
        let backend = enclave().unwrap();
        let start = ["run", "--backend", &backend, "--manifest", "../app.toml"];
        Place::Linux.command(&self.path(folder), LIMEN, &[&start, args].concat())
    }

    pub fn run(&self, args: &[&str]) -> Outcome {
        run(&mut self.command(args))
    }
}
