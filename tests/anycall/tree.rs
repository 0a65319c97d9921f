//! Trees to search. A regular file starts with [`MAGIC`] just if its name ends in `.hit`.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, mkdirat, mknodat, openat};

use crate::command::{command, in_guest};

pub const MAGIC: &str = "#!/bin/sh";

pub struct Tree(PathBuf);

impl Tree {
    /// A temporary folder with these files, and folders for the names that end in a slash.
    pub fn new(paths: &[&str]) -> Self {
        let tree = Self(tempfile::tempdir().unwrap().keep());
        for path in paths {
            match path.strip_suffix('/') {
                Some(folder) => fs::create_dir_all(tree.join(folder)).unwrap(),
                None => tree.file(path),
            }
        }
        tree
    }

    pub fn file(&self, path: impl AsRef<Path>) {
        let is_hit = path.as_ref().as_os_str().as_bytes().ends_with(b".hit");
        self.write(path, if is_hit { MAGIC } else { "#!/bin/sx" });
    }

    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
        let path = self.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    pub fn link(&self, path: &str, target: &str) {
        symlink(target, self.join(path)).unwrap();
    }

    pub fn hard_link(&self, path: &str, target: &str) {
        fs::hard_link(self.join(target), self.join(path)).unwrap();
    }

    pub fn fifo(&self, path: impl AsRef<Path>) {
        mknodat(CWD, self.join(path), FileType::Fifo, Mode::RWXU, 0).unwrap();
    }

    pub fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.join(path), Permissions::from_mode(mode)).unwrap();
    }

    /// Folders named `name`, one inside the other. Each has a hit made before the next
    /// folder and one made after it, so that there is something to come back for.
    pub fn chain(&self, name: &str, levels: usize) {
        let mut folder = OwnedFd::from(File::open(&self.0).unwrap());
        // Other tests start programs meanwhile, and some leave those no descriptor to spare.
        let open = |folder: &OwnedFd, name: &str, flags| {
            openat(folder, name, flags | OFlags::CLOEXEC, Mode::RWXU).unwrap()
        };
        for _ in 0..levels {
            let hit = |name| {
                let fd = open(&folder, name, OFlags::CREATE | OFlags::WRONLY);
                File::from(fd).write_all(MAGIC.as_bytes()).unwrap();
            };
            hit("a.hit");
            mkdirat(&folder, name, Mode::RWXU).unwrap();
            hit("z.hit");
            folder = open(&folder, name, OFlags::DIRECTORY);
        }
    }

    /// Entries of all kinds, with any bytes in their names.
    pub fn random(seed: u64, entries: usize) -> Self {
        let tree = Self::new(&[]);
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut folders, mut files) = (vec![tree.0.clone()], Vec::<PathBuf>::new());
        for index in 0..entries {
            let length = if rng.u8(..10) == 0 {
                230
            } else {
                rng.usize(..12)
            };
            let mut name: Vec<_> = (0..length).map(|_| rng.u8(1..)).collect();
            name.retain(|&byte| byte != b'/');
            name.extend(format!("-{index}").bytes());
            let path = rng.choice(&folders).unwrap().join(OsStr::from_bytes(&name));
            let hit = path.with_extension(format!("{index}.hit"));
            match (rng.u8(..12), rng.choice(&files)) {
                (0..3, _) if path.as_os_str().len() < 3000 => {
                    fs::create_dir(&path).unwrap();
                    folders.push(path);
                }
                (3, Some(file)) => fs::hard_link(file, hit).unwrap(),
                (4, Some(file)) => symlink(file, hit).unwrap(),
                (5, _) => symlink(rng.choice(&folders).unwrap(), path).unwrap(),
                (6, _) => tree.fifo(hit),
                (7..9, _) => tree.write(path, &MAGIC[..rng.usize(..MAGIC.len())]),
                _ => {
                    tree.write(&hit, MAGIC.repeat(rng.usize(1..2000)));
                    files.push(hit);
                }
            }
        }
        tree
    }
}

impl Deref for Tree {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for Tree {
    /// std's removal needs a descriptor for each level. A guest's files end with it.
    fn drop(&mut self) {
        if !in_guest() {
            let script = r#"rm -rf "$0" || { chmod -R u+rwx "$0"; rm -rf "$0"; }"#;
            let _ = command("sh", Path::new("/"), &["-c", script])
                .arg(&self.0)
                .output();
        }
    }
}
