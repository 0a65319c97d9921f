//! From what a trusted run in an enclave used to an `[enclave]` section that pins it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Manifest;
use super::learn::{MAX_SIBLINGS, Paths};
use super::write::Remarks;
use crate::{Used, default_environment};

/// No folder is pinned whole that holds more bytes than this, or more names.
const MAX_FOLDER: (u64, usize) = (128 << 20, 20_000);
/// What lies in these is no file that could be pinned.
const SPECIAL: [&str; 3] = ["/dev", "/proc", "/sys"];

/// A run in an enclave.
pub struct EnclaveRun {
    /// The program's absolute path.
    pub program: PathBuf,
    /// Its arguments.
    pub arguments: Vec<OsString>,
    /// Its working directory.
    pub directory: PathBuf,
    /// The enclave's size, if one was given.
    pub size: Option<u64>,
    /// When it began, by the clock that file systems use.
    pub start: SystemTime,
}

/// Whether a folder is never pinned whole for brevity's sake. No top-level one is.
fn is_common(folder: &Path) -> bool {
    folder.components().count() <= 2 || crate::breadth::is_common(folder)
}

fn has_changed(it: &Metadata, since: SystemTime) -> bool {
    let since = since
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default();
    i128::from(it.ctime()) * 1_000_000_000 + i128::from(it.ctime_nsec()) >= since.as_nanos() as i128
}

/// Whether a folder is small, and holds nothing that the run has changed.
fn can_be_pinned(folder: &Path, since: SystemTime) -> bool {
    let (mut pending, mut bytes, mut names) = (vec![folder.to_owned()], 0, 0);
    while let Some(path) = pending.pop() {
        let Ok(it) = path.symlink_metadata() else {
            return false;
        };
        (bytes, names) = (bytes + it.len(), names + 1);
        if bytes > MAX_FOLDER.0 || names > MAX_FOLDER.1 || has_changed(&it, since) {
            return false;
        }
        if it.is_dir() {
            let Ok(entries) = fs::read_dir(&path) else {
                return false;
            };
            pending.extend(entries.flatten().map(|entry| entry.path()));
        }
    }
    true
}

/// Without `..`, unless that follows a link and so means another folder than it seems to.
fn tidy(path: &Path) -> PathBuf {
    path.iter().fold(PathBuf::new(), |mut path, name| {
        if name == ".." && !path.is_symlink() && !path.ends_with("..") {
            path.pop();
        } else {
            path.push(name);
        }
        path
    })
}

impl EnclaveRun {
    /// The files that the run read or examined, and left as they were. A folder stands for many
    /// of them, or for itself. `kept_out` are the paths that no pinned folder may hold.
    fn pins(&self, used: &Used, kept_out: &Paths, remarks: &mut Remarks) -> Paths {
        let named = used.named.iter().map(|it| tidy(it));
        let named = named.filter(|it| !SPECIAL.iter().any(|special| it.starts_with(special)));
        let (folders, files): (Paths, Paths) = named.partition(|it| it.is_dir());
        let is_fixed = |it: &Metadata| it.is_file() && !has_changed(it, self.start);
        let is_fixed = |path: &PathBuf| {
            !used.write.contains(path) && path.metadata().is_ok_and(|it| is_fixed(&it))
        };
        let mut pins: Paths = files.into_iter().filter(is_fixed).collect();

        let mut entries = BTreeMap::<PathBuf, BTreeSet<PathBuf>>::new();
        for path in pins.iter().flat_map(|it| it.ancestors()) {
            let folder = path.parent().unwrap_or(path);
            entries
                .entry(folder.into())
                .or_default()
                .insert(path.into());
        }
        let has_file =
            |folder| (entries.get(folder)).is_some_and(|it| it.iter().any(|it| it.is_file()));
        let mut whole = Remarks::new();
        // A program may look for a folder of its own, and use nothing in it.
        for folder in folders.iter().filter(|it| !entries.contains_key(*it)) {
            let is_own = folder
                .parent()
                .is_some_and(|it| !is_common(it) && has_file(it));
            if is_own || used.read.contains(folder) {
                whole.insert(
                    folder.clone(),
                    "only examined or listed; try without it".into(),
                );
            }
        }
        for (folder, count) in entries.iter().map(|it| (it.0, it.1.len())) {
            if count > MAX_SIBLINGS {
                whole.insert(
                    folder.clone(),
                    format!("all of it, for the {count} entries that were used"),
                );
            }
        }
        whole.retain(|folder, _| {
            let real = folder.canonicalize().unwrap_or_default();
            !is_common(folder)
                && !kept_out.iter().any(|it| it.starts_with(&real))
                && can_be_pinned(&real, self.start)
        });
        pins.extend(whole.keys().cloned());
        remarks.extend(whole);
        let is_needed = |path: &&PathBuf| !path.ancestors().skip(1).any(|it| pins.contains(it));
        pins.iter().filter(is_needed).cloned().collect()
    }

    /// Fills in `[enclave]`, for a file in `folder`. Gives the arguments that TOML cannot spell.
    pub(super) fn fill(
        &self,
        manifest: &mut Manifest,
        used: &Used,
        folder: &Path,
        remarks: &mut Remarks,
    ) -> Vec<OsString> {
        let mut kept_out: Paths = (manifest.rw.iter())
            .flat_map(|it| it.canonicalize())
            .collect();
        kept_out.insert(folder.into());
        let mut pins = self.pins(used, &kept_out, remarks);
        pins.extend(manifest.enclave.pin.iter().cloned());
        pins.remove(&self.program);
        // A signed enclave has no variable but its manifest's.
        for (name, value) in default_environment() {
            manifest.environment.entry(name).or_insert(Some(value));
        }
        let enclave = &mut manifest.enclave;
        enclave.program = Some(self.program.clone());
        enclave.arguments = (self.arguments.iter().map(|it| it.to_string_lossy().into())).collect();
        enclave.pin = pins.into_iter().collect();
        enclave.directory = Some(self.directory.clone());
        enclave.size = self.size.or(enclave.size);
        (self
            .arguments
            .iter()
            .filter(|it| it.to_str().is_none())
            .cloned())
        .collect()
    }
}
