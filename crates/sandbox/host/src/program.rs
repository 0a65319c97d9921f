//! Finding the program as a shell does.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use limen_policy::overlay::Store;
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

use crate::say::{cause, quoted};
use crate::sys::errno;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Why a program cannot be run, and the status that a shell would give.
pub struct Unusable {
    /// 126 or 127.
    pub status: u8,
    /// For the user.
    pub message: String,
}

fn executable(file: &Path) -> Result<PathBuf, Errno> {
    let metadata = fs::metadata(file).map_err(|error| errno(&error))?;
    if metadata.is_dir() {
        return Err(Errno::ISDIR);
    }
    if !metadata.is_file() {
        return Err(Errno::ACCESS);
    }
    // The library OS loads it, so it must be readable too.
    accessat(
        CWD,
        file,
        Access::EXEC_OK | Access::READ_OK,
        AtFlags::empty(),
    )?;
    path::absolute(file).map_err(|error| errno(&error))
}

/// The program's absolute path. It may be one that an earlier run left in a store of `changes`.
pub fn find(
    name: &OsStr,
    search: Option<&OsStr>,
    changes: Option<&Path>,
) -> Result<PathBuf, Unusable> {
    let store = changes.and_then(|path| Store::open(path).ok());
    let executable = |file: &Path| match (&store, path::absolute(file)) {
        (Some(store), Ok(path)) if store.has_file(&path) => Ok(path),
        _ => executable(file),
    };
    let unusable = |file: &Path, error| Unusable {
        status: if error == Errno::NOENT { 127 } else { 126 },
        message: format!("cannot run {}: {}", quoted(file), cause(error)),
    };
    if name.as_bytes().contains(&b'/') {
        return executable(name.as_ref()).map_err(|error| unusable(name.as_ref(), error));
    }
    let mut refused = None;
    for folder in env::split_paths(search.unwrap_or(DEFAULT_PATH.as_ref())) {
        let file = folder.join(name);
        match executable(&file) {
            Ok(found) => return Ok(found),
            Err(error) if refused.is_none() && file.is_file() => {
                refused = Some(unusable(&file, error));
            }
            Err(_) => {}
        }
    }
    Err(refused.unwrap_or_else(|| Unusable {
        status: 127,
        message: format!("{}: command not found", quoted(name)),
    }))
}
