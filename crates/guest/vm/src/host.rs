//! What the host offers: a kernel image, QEMU and KVM.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Access, access};

/// Finds the fast or the debug kernel: the one built in the checkout that this
/// program came from, or else the one that this user built last.
pub fn find_kernel(debug: bool) -> Result<PathBuf> {
    let (flavour, option, target) = if debug {
        ("debug", " --debug", "kernel-debug")
    } else {
        ("fast", "", "kernel")
    };
    let checkout = env::current_exe()
        .ok()
        .and_then(|exe| Some(exe.parent()?.parent()?.join("kernel")));
    let folder = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let cache = folder("XDG_CACHE_HOME")
        .or_else(|| Some(folder("HOME")?.join(".cache")))
        .map(|cache| cache.join("limen/kernels"));
    let images: Vec<_> = checkout
        .iter()
        .chain(&cache)
        .map(|dir| dir.join(flavour).join("bzImage"))
        .collect();
    images
        .iter()
        .find(|image| image.is_file())
        .cloned()
        .with_context(|| {
            let tried: Vec<_> = images.iter().map(|image| image.to_string_lossy()).collect();
            format!(
                "no {flavour} kernel at {}: run `limen kernel build{option}`, or in a checkout run `make {target}`",
                tried.join(" or ")
            )
        })
}

/// Finds QEMU on `PATH`.
pub fn find_qemu() -> Result<PathBuf> {
    find_on_path("qemu-system-x86_64".as_ref()).context(
        "qemu-system-x86_64 is not on PATH: install it (on Debian, the package qemu-system-x86)",
    )
}

/// Whether the CPU shows hardware virtualization and this user may open `/dev/kvm`.
pub fn kvm_usable() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let flags = cpuinfo
        .lines()
        .find(|line| line.starts_with("flags"))
        .unwrap_or_default();
    flags
        .split_whitespace()
        .any(|flag| flag == "vmx" || flag == "svm")
        && File::options()
            .read(true)
            .write(true)
            .open("/dev/kvm")
            .is_ok()
}

pub(crate) fn find_on_path(name: &OsStr) -> Option<PathBuf> {
    let runnable = |file: &Path| file.is_file() && access(file, Access::EXEC_OK).is_ok();
    env::split_paths(&env::var_os("PATH")?)
        .map(|dir| dir.join(name))
        .find(|file| runnable(file))
}
