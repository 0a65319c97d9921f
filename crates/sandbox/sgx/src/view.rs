//! The files that a signed enclave has, as its signer finds them: what is pinned, what is
//! encrypted, what is granted, and the folders and links on the way to those.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use limen_policy::quoted;
use limen_protocol::view::Contents;
use sha2::{Digest, Sha256};

/// What a path is.
pub type Entry = limen_protocol::view::Entry<Vec<u8>>;

/// Linux's limit on links in one path.
const MAX_LINKS: u32 = 40;
/// The second day of 1980, since which every archive's format can hold a time.
const EPOCH: u64 = 315_619_200;
/// Where Python keeps the compiled copies of a folder's modules.
const PYTHON_CACHE: &str = "__pycache__";

/// All that exists for the program.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// By real path. Each folder above an entry has one too.
    pub entries: BTreeMap<PathBuf, Entry>,
    /// The working directory.
    pub directory: PathBuf,
}

/// A path's names, the last first.
fn reversed(path: &Path) -> impl Iterator<Item = OsString> {
    let names = path
        .iter()
        .rev()
        .filter(|name| *name != "/" && *name != ".");
    names.map(OsStr::to_owned)
}

fn is_python(file: &Path) -> bool {
    file.extension().is_some_and(|it| it == "py")
}

fn contents(file: &Path, metadata: &Metadata) -> Result<Contents> {
    let mut hasher = Sha256::new();
    let size = io::copy(&mut File::open(file)?, &mut hasher)?;
    let hash: [u8; 32] = hasher.finalize().into();
    // A true time would give each copy of the files another measurement. This one still changes
    // with the contents, as caches expect. But Python's compiled modules record the true one.
    let modified = if is_python(file) && file.with_file_name(PYTHON_CACHE).is_dir() {
        metadata.mtime().try_into().unwrap_or(0)
    } else {
        EPOCH + u64::from(u32::from_le_bytes([hash[0], hash[1], hash[2], 0]))
    };
    Ok(Contents {
        hash,
        size,
        modified,
        is_executable: metadata.mode() & 0o111 != 0,
    })
}

impl View {
    /// How many files are pinned.
    pub fn count_pinned(&self) -> usize {
        self.pinned().count()
    }

    pub(crate) fn pinned(&self) -> impl Iterator<Item = &Path> {
        let files = self
            .entries
            .iter()
            .filter(|it| matches!(it.1, Entry::File(_)));
        files.map(|it| it.0.as_path())
    }

    /// The entry that decides what a real path is: its own, or the nearest above.
    pub(crate) fn covering(&self, path: &Path) -> Option<&Entry> {
        let mut entries = path.ancestors().filter_map(|it| self.entries.get(it));
        entries.find(|it| **it != Entry::Parent)
    }

    /// Whether the host chooses what is at a real path.
    pub(crate) fn is_hosts(&self, path: &Path) -> bool {
        matches!(
            self.covering(path),
            Some(Entry::ReadOnly | Entry::ReadWrite)
        )
    }

    /// Adds the folders and links on the way along an absolute path, and gives the real one.
    /// What is missing is taken for a folder: the host may have it, though the signer has not.
    pub(crate) fn add_way(&mut self, path: &Path) -> Result<PathBuf> {
        let (mut at, mut links) = (PathBuf::from("/"), 0);
        let mut names: Vec<_> = reversed(path).collect();
        while let Some(name) = names.pop() {
            if name == ".." {
                at.pop();
                continue;
            }
            if self.entries.get(&at) == Some(&Entry::Encrypted) {
                bail!("it lies in the encrypted folder {}", quoted(&at));
            }
            at.push(name);
            // The links of /proc are those of the process that asks.
            let target = fs::read_link(&at).ok().filter(|_| !at.starts_with("/proc"));
            let Some(target) = target else {
                self.entries.entry(at.clone()).or_insert(Entry::Parent);
                continue;
            };
            links += 1;
            ensure!(
                links <= MAX_LINKS,
                "it has too many levels of symbolic links"
            );
            let link = Entry::Link(target.clone().into_os_string().into_vec());
            self.entries.insert(at.clone(), link);
            at.pop();
            if target.is_absolute() {
                at = "/".into();
            }
            names.extend(reversed(&target));
        }
        Ok(at)
    }

    /// Adds a grant or an encrypted folder, in place of what the same path was before.
    pub(crate) fn grant(&mut self, path: &Path, entry: Entry) -> Result<()> {
        let real = self.add_way(path)?;
        if entry == Entry::Encrypted {
            ensure!(real.is_dir() || !real.exists(), "it is not a folder");
            let is_inside = |it: &&PathBuf| it.starts_with(&real) && **it != real;
            if let Some(inner) = self.entries.keys().rfind(is_inside) {
                bail!(
                    "{} lies in it, and the manifest names that too",
                    quoted(inner)
                );
            }
            let mut namesakes = self
                .entries
                .iter()
                .filter(|it| *it.1 == entry && *it.0 != real);
            if let Some((other, _)) = namesakes.find(|it| it.0.file_name() == real.file_name()) {
                bail!(
                    "{} has the same name, so the host could swap the two",
                    quoted(other)
                );
            }
        }
        self.entries.insert(real, entry);
        Ok(())
    }

    /// Pins a file, or a folder with all below it but `except`. Gives the real path.
    pub(crate) fn pin(&mut self, path: &Path, except: &[PathBuf]) -> Result<PathBuf> {
        let context = |path: &Path| format!("cannot pin {}", quoted(path));
        let real = self.add_way(path).with_context(|| context(path))?;
        let mut pending = self.pin_one(&real).with_context(|| context(path))?;
        while let Some(path) = pending.pop() {
            if !except.contains(&path) {
                pending.extend(self.pin_found(&path).with_context(|| context(&path))?);
            }
        }
        Ok(real)
    }

    /// As [`Self::pin_one`], for what a pinned folder holds.
    fn pin_found(&mut self, path: &Path) -> Result<Vec<PathBuf>> {
        // A dangling link or a socket stays out, and so does not exist for the program.
        let Some(real) = (path.canonicalize().ok()).filter(|it| it.is_file() || it.is_dir()) else {
            return Ok(Vec::new());
        };
        self.add_way(path)?;
        match self.entries.get(&real) {
            Some(Entry::ReadWrite | Entry::Encrypted) => Ok(Vec::new()),
            _ => self.pin_one(&real),
        }
    }

    /// Pins a real path, and gives what it holds, unless that has been done.
    fn pin_one(&mut self, path: &Path) -> Result<Vec<PathBuf>> {
        match self.entries.get(path) {
            Some(Entry::Folder | Entry::File(_)) => return Ok(Vec::new()),
            Some(Entry::Encrypted) => bail!("it is in enclave.encrypted too"),
            _ => {}
        }
        let metadata = fs::metadata(path)?;
        if metadata.is_dir() {
            self.entries.insert(path.into(), Entry::Folder);
            return fs::read_dir(path)?.map(|it| Ok(it?.path())).collect();
        }
        ensure!(metadata.is_file(), "it is not a regular file");
        (self.entries).insert(path.into(), Entry::File(contents(path, &metadata)?));
        Ok(Vec::new())
    }

    /// Python prefers a module's compiled copy, so the host must not be able to supply one.
    pub(crate) fn close_python_caches(&mut self) {
        let modules = self.pinned().filter(|it| is_python(it));
        let caches = modules.map(|it| it.with_file_name(PYTHON_CACHE));
        for cache in caches.filter(|it| self.is_hosts(it)).collect::<Vec<_>>() {
            self.entries.insert(cache, Entry::Folder);
        }
    }

    /// A `.pins` file has a line for each entry, which is split at its first spaces.
    pub(crate) fn check_names(&self) -> Result<()> {
        let has_break =
            |path: &&PathBuf| (path.as_os_str().as_bytes().iter()).any(|it| b"\r\n".contains(it));
        match self.entries.keys().find(has_break) {
            Some(path) => bail!("cannot pin {}: its name has a line break", quoted(path)),
            None => Ok(()),
        }
    }
}
