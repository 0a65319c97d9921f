//! Links libbpf's libelf and zlib statically where their archives can be linked, so that
//! `limen` starts on a machine that has only libc.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn output(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|out| out.status.success())?;
    String::from_utf8(output.stdout).ok()
}

fn archive(name: &str) -> Option<String> {
    let path = output(Command::new("cc").arg(format!("-print-file-name=lib{name}.a")))?;
    let path = path.trim();
    Path::new(path).is_absolute().then(|| format!("\"{path}\""))
}

/// libelf, and the compressors that it was built with.
fn archives() -> Option<Vec<String>> {
    let flags = output(Command::new("pkg-config").args(["--static", "--libs-only-l", "libelf"]))?;
    let names = flags
        .split_whitespace()
        .filter_map(|f| f.strip_prefix("-l"));
    let names = names.filter(|&name| name != "pthread");
    names.chain(["z"]).map(archive).collect()
}

/// Debian 13's libelf.a calls functions that no archive has.
fn is_complete(script: &Path) -> bool {
    let mut link = Command::new("cc");
    link.args(["-nostartfiles", "-Wl,-u,elf_begin", "-o"]);
    output(link.arg(script.with_extension("out")).arg(script)).is_some()
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let (Some(archives), Some(out)) = (archives(), env::var_os("OUT_DIR").map(PathBuf::from))
    else {
        return Ok(());
    };
    // libbpf-sys asks for -lelf and -lz. The linker finds these scripts before the system's files.
    for name in ["libelf.a", "libz.a"] {
        fs::write(out.join(name), format!("GROUP({})\n", archives.join(" ")))?;
    }
    if is_complete(&out.join("libelf.a")) {
        println!("cargo::rustc-link-search=native={}", out.display());
    }
    Ok(())
}
