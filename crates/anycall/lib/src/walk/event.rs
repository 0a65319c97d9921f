//! What a walk tells its visitor, and what the visitor answers.

use std::io;
use std::path::Path;

/// The type of a file. A symbolic link is never followed. The values are `DT_*`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum FileType {
    Unknown = 0,
    Fifo = 1,
    CharacterDevice = 2,
    Directory = 4,
    BlockDevice = 6,
    Regular = 8,
    Symlink = 10,
    Socket = 12,
}

impl FileType {
    pub(super) fn from_dirent(value: u8) -> Self {
        use FileType::{
            BlockDevice, CharacterDevice, Directory, Fifo, Regular, Socket, Symlink, Unknown,
        };
        let known = [
            Regular,
            Directory,
            Symlink,
            Fifo,
            CharacterDevice,
            BlockDevice,
            Socket,
        ];
        known
            .into_iter()
            .find(|&known| known as u8 == value)
            .unwrap_or(Unknown)
    }

    /// The type in a `stat`.
    pub fn of(stat: &libc::stat) -> Self {
        Self::from_dirent(u8::try_from((stat.st_mode & libc::S_IFMT) >> 12).unwrap_or(0))
    }
}

/// A file in the tree.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Entry<'a> {
    /// The root as it was given, and the names below it. It can be longer than `PATH_MAX`.
    pub path: &'a Path,
    /// 0 for the root.
    pub depth: usize,
    /// Its type.
    pub file_type: FileType,
    /// Its `lstat`: always for a folder, and otherwise with [`Walker::stat`](super::Walker::stat).
    pub stat: Option<&'a libc::stat>,
}

/// What failed. The values are those of `routines/walk.c`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Getting a file's attributes.
    Stat = 1,
    /// Opening a folder. `ELOOP` means that it is its own ancestor, by a bind mount.
    Open = 2,
    /// Reading a folder's entries, or finding it again after it was moved.
    List = 3,
    /// Opening or reading a file.
    Read = 4,
}

/// One step of a walk.
#[derive(Debug)]
pub enum Event<'a> {
    /// A folder, before its entries.
    Enter(Entry<'a>),
    /// A folder, after its entries. Every `Enter` gets one, unless the walk is stopped.
    Leave(Entry<'a>),
    /// Anything but a folder, or a folder beyond the walk's depth or file system.
    Other(Entry<'a>),
    /// A failure. The walk goes on. It stands in place of the entry's `Enter` or `Other`,
    /// or for [`Action::List`] before its `Leave`.
    Failed(Entry<'a>, Action, io::Error),
}

/// How to go on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// With the next event.
    Continue,
    /// After [`Event::Enter`], with that folder's `Leave`. The routine runs ahead of the
    /// visitor, so it may have opened some of what is pruned.
    Prune,
    /// Not at all.
    Stop,
}
