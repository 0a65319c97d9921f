//! Writes a file so that a failure or a crash leaves the old one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::{Error, Result};

fn try_write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A symbolic link stays, and its target changes.
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let old = fs::metadata(&path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    // Opening it ourselves keeps the errno, and gives the usual permissions.
    let mut file = tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), |name| {
        File::create_new(name)
    })?;
    if let Some(old) = old {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    try_write(path, bytes).map_err(|error| Error::os(format!("cannot write {path:?}"), &error))
}
