//! An encrypted folder: a small copy-on-write file system in one file of the host's, called its
//! volume. The enclave and `limen encrypt` share this code. `docs/design/encrypted-folders.md` has the format.
//!
//! 1. The host is hostile. A block is used only after it has matched the nonce and the tag in the
//!    pointer that led to it, so one superblock authenticates a whole state of the folder.
//! 2. No block is overwritten while the last committed state or the last synced one uses it.
//! 3. Space is reserved when the program writes, so that writing back cannot run out of it. After
//!    any other failure of the host's, the volume is never written again.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod bytes;
mod catalog;
mod files;
mod space;
mod store;
mod superblock;
mod tree;
mod volume;

use core::fmt;

pub use catalog::{Attributes, Catalog, Kind, ROOT};
pub use files::Rename;
pub use superblock::{KeySource, Keys, OwnerKey};
pub use syscalls::Errno;
pub use volume::{Options, Volume};

/// The volume's name in its folder.
pub const FILE_NAME: &str = "limen.volume";
/// Its name until it is whole.
pub const NEW_FILE_NAME: &str = "limen.volume.new";
/// The newest format.
pub const VERSION: u32 = 1;
/// The unit of encryption and of allocation.
pub const BLOCK: usize = 4096;
/// The largest file, and the largest volume.
pub const MAX_SIZE: u64 = (u32::MAX as u64) * BLOCK as u64;
/// The longest name.
pub const MAX_NAME: usize = 255;
/// The most files, folders and links in a volume.
pub const MAX_FILES: usize = 1 << 22;

/// The [label](Volume::label) of a volume whose folder has this name.
pub fn label_of(name: &[u8]) -> [u8; 32] {
    <sha2::Sha256 as sha2::Digest>::digest(name).into()
}

/// The volume's file, and what else the code needs from its surroundings.
pub trait Host {
    /// Fills `to`, or as much of it as lies before the file's end. Gives that count.
    fn read(&mut self, offset: u64, to: &mut [u8]) -> Result<usize, Errno>;
    /// Writes all of `from`.
    fn write(&mut self, offset: u64, from: &[u8]) -> Result<(), Errno>;
    /// The file's size.
    fn size(&mut self) -> Result<u64, Errno>;
    /// Adds `len` bytes at `offset`, the file's end, so that writing them cannot fail for space.
    fn grow(&mut self, offset: u64, len: u64) -> Result<(), Errno>;
    /// Cuts the file to this size.
    fn shrink(&mut self, size: u64) -> Result<(), Errno>;
    /// `fdatasync`.
    fn sync(&mut self) -> Result<(), Errno>;
    /// Secret random bytes. In an enclave they must not be the host's.
    fn random(&mut self) -> [u8; 32];
    /// Nanoseconds since 1970.
    fn now(&mut self) -> i64;
}

/// Why something cannot be done. No variant holds a name or data of the folder's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// What Linux would say to this call. The volume is as it was.
    Errno(Errno),
    /// The host failed to read or write the volume.
    Host(Errno),
    /// The volume is not what was written.
    Damaged(&'static str),
    /// The key does not open it.
    WrongKey,
    /// Its key cannot be had.
    Key(&'static str),
    /// It has this format, which is newer than [`VERSION`].
    Version(u32),
}

/// A result whose error is by default an [`Error`].
pub type Result<T, E = Error> = core::result::Result<T, E>;

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |errno: &Errno| errno.description().unwrap_or("Unknown error");
        match self {
            Self::Errno(errno) | Self::Host(errno) => f.write_str(text(errno)),
            Self::Damaged(what) => write!(f, "it is damaged or has been tampered with: {what}"),
            Self::WrongKey => f.write_str("the key is not the one that it was encrypted with"),
            Self::Key(why) => f.write_str(why),
            Self::Version(version) => write!(
                f,
                "its format, {version}, needs a newer limen; this one reads up to {VERSION}"
            ),
        }
    }
}

impl core::error::Error for Error {}
