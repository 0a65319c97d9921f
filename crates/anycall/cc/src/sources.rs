//! The headers and the run-time code that every build needs, carried in the binary.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

macro_rules! files {
    ($from:literal => $to:literal: $($name:literal),+) => {
        &[$((concat!($to, $name), include_str!(concat!($from, $name)))),+]
    };
}

const FILES: &[&[(&str, &str)]] = &[
    files!("../../../../include/limen/" => "include/limen/":
        "anycall.h", "routine.h", "routine/bpf.h", "routine/calls.h", "routine/context.h",
        "routine/numbers.h", "routine/twin.h"),
    files!("../../../../kernel/overlay/include/uapi/" => "include/": "linux/bpf_anycall.h"),
    files!("../../../../kernel/overlay/arch/x86/include/uapi/" => "include/": "asm/bpf_anycall_calls.h"),
    files!("../runtime/" => "runtime/":
        "btf.h", "check.c", "explain.h", "image.h", "load.h", "loader.c", "preloaded.h", "probe.h",
        "routine.c", "scratch.h"),
];

/// Writes them under `dir`, in `include` and `runtime`.
pub fn write_to(dir: &Path) -> Result<()> {
    for (name, text) in FILES.iter().copied().flatten() {
        let path = dir.join(name);
        fs::create_dir_all(path.parent().unwrap_or(dir))
            .and_then(|()| fs::write(&path, text))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
