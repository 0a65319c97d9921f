//! What a real file was like when the program first changed it.

use std::fmt;

use rustix::fs::Stat;

/// The text of a symbolic link in the base: five decimal numbers, in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    mode: i128,
    inode: i128,
    size: i128,
    /// In nanoseconds.
    modified: i128,
    /// Likewise. It is 0 for a file with several names, since removing one moves it for all.
    changed: i128,
}

fn nanoseconds(seconds: i64, rest: u64) -> i128 {
    i128::from(seconds) * 1_000_000_000 + i128::from(rest)
}

impl Stamp {
    pub fn of(file: &Stat) -> Self {
        Self {
            mode: file.st_mode.into(),
            inode: file.st_ino.into(),
            size: file.st_size.into(),
            modified: nanoseconds(file.st_mtime, file.st_mtime_nsec),
            changed: match file.st_nlink {
                1 => nanoseconds(file.st_ctime, file.st_ctime_nsec),
                _ => 0,
            },
        }
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        let words = std::str::from_utf8(text).ok()?.split(' ');
        let numbers: Option<Vec<i128>> = words.map(|word| word.parse().ok()).collect();
        let [mode, inode, size, modified, changed] = numbers?.try_into().ok()?;
        Some(Self {
            mode,
            inode,
            size,
            modified,
            changed,
        })
    }

    /// Whether the file is still as it was.
    pub fn matches(&self, file: &Stat) -> bool {
        let mut now = Self::of(file);
        if self.changed == 0 || now.changed == 0 {
            now.changed = self.changed;
        }
        *self == now
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            mode,
            inode,
            size,
            modified,
            changed,
        } = self;
        write!(f, "{mode} {inode} {size} {modified} {changed}")
    }
}
