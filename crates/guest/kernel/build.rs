//! Lists the files that building the kernel takes, for `src/sources.rs` to include.

use std::fmt::Write as _;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{env, fs, io};

const EMBEDDED: [&str; 10] = [
    "kernel/COPYING",
    "kernel/configs",
    "kernel/debian.sh",
    "kernel/kernel.sh",
    "kernel/overlay",
    "kernel/patches",
    "kernel/pinned.sh",
    "kernel/source.pin",
    "kernel/source.sh",
    "scripts/setup.sh",
];

fn list(root: &Path, name: &Path, table: &mut String) -> io::Result<()> {
    let path = root.join(name);
    let metadata = fs::metadata(&path)?;
    if metadata.is_file() {
        let is_program = metadata.permissions().mode() & 0o100 != 0;
        _ = writeln!(table, "({name:?}, {is_program}, include_bytes!({path:?})),");
        return Ok(());
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(name.join(entry?.file_name())));
    let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    entries.iter().try_for_each(|it| list(root, it, table))
}

fn main() -> io::Result<()> {
    let (root, mut table) = (fs::canonicalize("../../..")?, String::new());
    for name in EMBEDDED {
        println!("cargo::rerun-if-changed=../../../{name}");
        list(&root, name.as_ref(), &mut table)?;
    }
    let out = env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?;
    fs::write(Path::new(&out).join("files.rs"), format!("&[{table}]"))
}
