//! How much the private folders and the overlays hold.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Stat, fstatfs, fstatvfs};
use rustix::io::Result;

use crate::dirs::{self, is_dir, proc_fd_path};

/// What an entry counts for at least, so that empty files cannot use up the inodes.
const LEAST: u64 = 4096;

/// The folders whose contents count.
#[derive(Default)]
pub struct Usage {
    folders: Vec<OwnedFd>,
}

/// The room that a file takes.
fn bytes_of(file: &Stat) -> u64 {
    (file.st_blocks.unsigned_abs() * 512).max(LEAST)
}

impl Usage {
    pub fn add(&mut self, folder: BorrowedFd) -> Result<()> {
        // Opened anew, so that it shares no lock.
        self.folders.push(dirs::open_folder(folder, b".")?);
        Ok(())
    }

    /// Whether a path of the host is in one of the folders.
    pub fn has_path(&self, path: &Path) -> bool {
        let mut paths = self
            .folders
            .iter()
            .flat_map(|it| std::fs::read_link(proc_fd_path(it)));
        paths.any(|folder| path.starts_with(folder))
    }

    /// The free space of their file systems, of which one may count several times.
    pub fn free_bytes(&self) -> u64 {
        let systems = self.folders.iter().flat_map(fstatvfs);
        systems.fold(0, |sum, it| {
            it.f_bfree.saturating_mul(it.f_frsize).saturating_add(sum)
        })
    }

    /// Goes through all of them. It fails with `ELOOP` if they are too deep to measure.
    pub fn bytes(&self) -> Result<u64> {
        self.folders.iter().map(bytes_below).sum()
    }

    /// As [`Self::bytes`], for those that are on a tmpfs.
    pub fn bytes_in_memory(&self) -> Result<u64> {
        let is_in_memory =
            |it: &&OwnedFd| fstatfs(it).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC);
        self.folders
            .iter()
            .filter(is_in_memory)
            .map(bytes_below)
            .sum()
    }
}

fn bytes_below(folder: &OwnedFd) -> Result<u64> {
    let (mut total, mut linked) = (0, HashSet::new());
    dirs::walk(folder.as_fd(), &mut |_, _, file, _| {
        let is_counted = file.st_nlink > 1 && !is_dir(file) && !linked.insert(file.st_ino);
        total += if is_counted { 0 } else { bytes_of(file) };
        Ok(true)
    })?;
    Ok(total)
}
