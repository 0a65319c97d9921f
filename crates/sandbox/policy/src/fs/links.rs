//! The other names of files that a rule takes access from.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rustix::process::geteuid;
use walkdir::WalkDir;

use crate::quoted;

/// The names that these regular files have at or below the folders. Nothing is listed unless one of
/// the files has several names, and the search ends once all are found.
pub fn names_of<'a>(
    files: impl Iterator<Item = &'a PathBuf>,
    folders: impl Iterator<Item = &'a PathBuf>,
) -> Result<Vec<PathBuf>> {
    let linked = files.flat_map(fs::metadata);
    let linked = linked.filter(|it| it.is_file() && it.nlink() > 1);
    let mut missing: HashMap<_, _> = linked
        .map(|it| ((it.dev(), it.ino()), it.nlink()))
        .collect();
    let mut names = Vec::new();
    if missing.is_empty() {
        return Ok(names);
    }
    let mut folders: Vec<_> = folders.flat_map(fs::canonicalize).collect();
    folders.sort();
    folders.dedup_by(|inner, outer| inner.starts_with(outer));
    let is_virtual = |path: &Path| path == Path::new("/proc") || path == Path::new("/sys");
    let entries = folders.iter().flat_map(|folder| {
        let walk = WalkDir::new(folder).into_iter();
        walk.filter_entry(|it| !is_virtual(it.path()))
    });
    let mut unlisted = Vec::new();
    for entry in entries {
        let entry = match entry {
            Ok(entry) if entry.file_type().is_file() => entry,
            Ok(_) => continue,
            Err(error) => {
                unlisted.extend(error.path().map(Path::to_owned));
                continue;
            }
        };
        let Ok(id) = entry.metadata().map(|it| (it.dev(), it.ino())) else {
            unlisted.extend(entry.path().parent().map(Path::to_owned));
            continue;
        };
        if let Some(count) = missing.get_mut(&id) {
            *count = count.saturating_sub(1);
            names.push(entry.into_path());
            if missing.values().all(|&count| count == 0) {
                return Ok(names);
            }
        }
    }
    // An earlier run can have closed a folder of ours, and this one can open it again.
    let is_ours = |path: &&PathBuf| {
        path.metadata()
            .is_ok_and(|it| it.uid() == geteuid().as_raw())
    };
    if let Some(folder) = unlisted.iter().find(is_ours) {
        bail!(
            "a file that is hidden or read-only has other names, and {} cannot be searched for \
             them; make that folder readable",
            quoted(folder)
        );
    }
    Ok(names)
}
