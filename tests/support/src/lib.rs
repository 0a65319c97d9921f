//! What Limen's tests share: paths, scripts, deadlines, skips, and running a program on Linux
//! and in the sandbox.

pub mod compile;
pub mod place;
pub mod role;
pub mod running;
pub mod seccomp;
pub mod shell;
pub mod skip;

use std::path::{Path, PathBuf};
use std::{env, fs};

use tempfile::TempDir;

/// The top of the checkout.
pub fn root() -> &'static Path {
    let support = Path::new(env!("CARGO_MANIFEST_DIR"));
    support.ancestors().nth(2).unwrap()
}

/// A path in the folder where Cargo puts programs, such as `target/release`.
pub fn built(name: &str) -> PathBuf {
    let test = env::current_exe().unwrap();
    test.ancestors().nth(2).unwrap().join(name)
}

/// A folder in `target/tmp`, which stays after the tests.
pub fn kept(name: &str) -> PathBuf {
    let folder = built("../tmp").join(name);
    fs::create_dir_all(&folder).unwrap();
    folder.canonicalize().unwrap()
}

/// The folder with the source of a dependency.
pub fn package(name: &str) -> PathBuf {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version=1", "--locked"]);
    let all = shell::stdout(cargo.arg("--filter-platform=x86_64-unknown-linux-gnu"));
    let all: serde_json::Value = serde_json::from_str(&all).unwrap();
    let mut packages = all["packages"].as_array().unwrap().iter();
    let manifest = &packages.find(|it| it["name"] == name).unwrap()["manifest_path"];
    Path::new(manifest.as_str().unwrap()).with_file_name("")
}

/// A new folder in `target/tmp`.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(kept("")).unwrap()
}

/// A program's output as text.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// Whether io_uring works here. If not, that part of the calling test is reported as skipped.
pub fn has_uring() -> bool {
    let support = limen_anycall::uring_support();
    support.map_err(|why| skip::part("io_uring", why)).is_ok()
}
