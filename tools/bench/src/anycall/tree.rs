//! A copy of a tree for tmpfs, with each file cut short.
//!
//! The searches read only a file's first bytes, so they do the same work on the copy.
//! The whole Linux source would take minutes to bring into an emulated guest.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use limen_anycall::{Event, FileType, Step, Walker};

const HEAD: u64 = 64;

/// The folder that `unpack` makes in the working directory.
pub const ROOT: &str = "tree";

/// The regular files of a tree, each as its path, NUL, a length byte and its first bytes.
pub fn pack(root: &Path) -> Result<Vec<u8>> {
    let mut packed = Vec::new();
    let mut add = |path: &Path| -> Result<()> {
        let mut head = Vec::new();
        File::open(path)?.take(HEAD).read_to_end(&mut head)?;
        packed.extend(path.strip_prefix(root)?.as_os_str().as_bytes());
        packed.extend([0, head.len().try_into()?]);
        packed.extend(head);
        Ok(())
    };
    let mut result = Ok(());
    Walker::new().walk(root.join(""), |event| {
        result = match event {
            Event::Other(file) if file.file_type == FileType::Regular => {
                add(file.path).with_context(|| format!("cannot read {:?}", file.path))
            }
            Event::Failed(entry, _, error) => {
                Err(error).with_context(|| format!("cannot read {:?}", entry.path))
            }
            _ => Ok(()),
        };
        if result.is_ok() {
            Step::Continue
        } else {
            Step::Stop
        }
    })?;
    result?;
    ensure!(!packed.is_empty(), "{root:?} has no files to search");
    Ok(packed)
}

/// Makes the files under [`ROOT`], and returns their paths from the working directory.
pub fn unpack(mut packed: &[u8]) -> Result<Vec<CString>> {
    let mut paths = Vec::new();
    while !packed.is_empty() {
        let mut next = || {
            let (name, rest) = packed.split_at(packed.iter().position(|&byte| byte == 0)?);
            let head;
            (head, packed) = rest.get(2..)?.split_at_checked(rest[1].into())?;
            let name = Path::new(OsStr::from_bytes(name));
            name.components()
                .all(|part| matches!(part, Component::Normal(_)))
                .then_some((name, head))
        };
        let (name, head) = next().context("stdin is not a tree as `limen bench` sends it")?;
        let path = Path::new(ROOT).join(name);
        match fs::write(&path, head) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                fs::create_dir_all(path.parent().unwrap_or(&path))
                    .and_then(|()| fs::write(&path, head))
            }
            result => result,
        }
        .with_context(|| format!("cannot write {path:?} to tmpfs"))?;
        paths.push(CString::new(path.as_os_str().as_bytes())?);
    }
    ensure!(!paths.is_empty(), "there are no files to search");
    Ok(paths)
}
