//! Copying real files into the upper layer, and entering them in the base.
//!
//! A copy is on disk before it gets its name. Otherwise a power cut could leave an empty copy of a
//! file that was only opened or moved, and applying the store would empty the real one.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{
    FileType, FlockOperation, Mode, OFlags, Stat, fdatasync, flock, fstat, mkdirat, openat,
    renameat, symlinkat, syncfs,
};
use rustix::io::{Errno, Result, retry_on_intr};

use super::layers::Overlay;
use super::stamp::Stamp;
use super::{TOP, copy, join, split};
use crate::dirs::{self, Name, despite_mode, is_dir, open_beneath, open_folder, status};

/// The most copies that are synced one by one. For more, the whole file system is synced once.
const FEW: usize = 16;

/// Proves that the overlay is locked.
pub(super) struct Lock(OwnedFd);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not do if another thread has forked meanwhile.
        _ = flock(&self.0, FlockOperation::Unlock);
    }
}

/// The name that a copy has in the store until it gets its own.
fn partial_name(index: usize) -> Vec<u8> {
    format!("copy-{index}").into()
}

impl Overlay {
    /// Each holder has a description of its own, so this keeps out threads as well as processes.
    pub(super) fn lock(&self) -> Result<Lock> {
        let lock = openat(&self.layers.folder, c".", OFlags::CLOEXEC, Mode::empty())?;
        retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
        Ok(Lock(lock))
    }

    /// The upper file for a path, copied up first if need be. Without `has_data` a copy is empty.
    pub fn copy_up(&self, path: &[u8], has_data: bool) -> Result<OwnedFd> {
        self.upper(&self.lock()?, path, has_data)
    }

    pub(super) fn upper(&self, lock: &Lock, path: &[u8], has_data: bool) -> Result<OwnedFd> {
        let layers = &self.layers;
        match open_beneath(&layers.upper, path, OFlags::empty()) {
            Err(Errno::NOENT) if !self.is_covered(path)? => {}
            result => return result,
        }
        let lower = fstat(open_beneath(&layers.lower, path, OFlags::empty())?)?;
        if is_dir(&lower) {
            self.add_name(lock, path, |folder, name| mkdirat(folder, name, Mode::RWXU))?;
            self.count_copied_folder();
            layers.copy_folder_attributes(path, &lower, &open_folder(&layers.upper, path)?)?;
        } else {
            self.copy_files(lock, &[path.into()], has_data)?;
        }
        open_beneath(&layers.upper, path, OFlags::empty())
    }

    /// Has `add` make an entry of the upper layer. To the program, its folder has not changed.
    fn add_name(
        &self,
        lock: &Lock,
        path: &[u8],
        add: impl Fn(&OwnedFd, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (above, name) = split(path);
        let folder = self.upper(lock, above, true)?;
        let before = fstat(&folder)?;
        despite_mode(&folder, || add(&folder, name))?;
        _ = copy::times(&before, &folder);
        Ok(())
    }

    /// Copies lower files that are not folders, and that the upper layer lacks.
    fn copy_files(&self, lock: &Lock, paths: &[Vec<u8>], has_data: bool) -> Result<()> {
        let (store, is_few) = (&self.layers.folder, paths.len() <= FEW);
        let mut originals = Vec::new();
        let mut copy_all = || {
            for (index, path) in paths.iter().enumerate() {
                let lower = open_beneath(&self.layers.lower, path, OFlags::empty())?;
                let (status, name) = (fstat(&lower)?, partial_name(index));
                dirs::remove(store, &name)?;
                let copy = copy::file(lower.as_fd(), &status, store.as_fd(), &name, has_data)?;
                copy::owner(&status, &copy);
                if is_few && has_data && dirs::kind(&status) == FileType::RegularFile {
                    fdatasync(&copy)?;
                }
                originals.push(status);
            }
            if is_few { Ok(()) } else { syncfs(&lock.0) }
        };
        if let Err(error) = copy_all() {
            (0..=originals.len()).for_each(|index| _ = dirs::remove(store, &partial_name(index)));
            return Err(error);
        }
        for (index, (path, status)) in paths.iter().zip(&originals).enumerate() {
            self.add_name(lock, path, |folder, name| {
                renameat(store, partial_name(index), folder, name)
            })?;
            self.cover(lock, path, status)?;
        }
        Ok(())
    }

    /// Makes a file, or a whole tree, independent of the lower layer.
    pub(super) fn copy_tree(&self, lock: &Lock, top: &[u8]) -> Result<()> {
        let upper = fstat(self.upper(lock, top, true)?)?;
        let Some(lower_top) = self.lower_folder(top).filter(|_| is_dir(&upper)) else {
            return Ok(());
        };
        let (mut pending, mut merged, mut files) = (vec![top.to_vec()], Vec::new(), Vec::new());
        while let Some(folder) = pending.pop() {
            for Name { name, .. } in self.lower_names(&folder)? {
                let path = join(&folder, &name);
                match (status(&self.layers.upper, &path)?, self.lower_folder(&path)) {
                    (None, _) if self.is_covered(&path)? => {}
                    (None, None) => files.push(path),
                    (Some(upper), lower) if lower.is_none() || !is_dir(&upper) => {}
                    // What is mounted there may be /proc, which no program reads in full.
                    (_, Some(lower)) if lower.st_dev != lower_top.st_dev => {
                        return Err(Errno::XDEV);
                    }
                    _ => {
                        self.upper(lock, &path, true)?;
                        pending.push(path);
                    }
                }
            }
            merged.push(folder);
        }
        self.copy_files(lock, &files, true)?;
        merged.iter().try_for_each(|it| self.cover_folder(lock, it))
    }

    /// Enters a lower file in the base.
    pub(super) fn cover(&self, lock: &Lock, path: &[u8], lower: &Stat) -> Result<()> {
        if is_dir(lower) {
            return self.cover_folder(lock, path);
        }
        self.cover_folder(lock, split(path).0)?;
        symlinkat(Stamp::of(lower).to_string(), &self.layers.base, path)
    }

    pub(super) fn cover_folder(&self, _lock: &Lock, path: &[u8]) -> Result<()> {
        if path == TOP || self.is_covered(path)? {
            return Ok(());
        }
        self.cover_folder(_lock, split(path).0)?;
        mkdirat(&self.layers.base, path, Mode::RWXU)?;
        dirs::set_mode(open_folder(&self.layers.base, path)?, 0o777)
    }
}
