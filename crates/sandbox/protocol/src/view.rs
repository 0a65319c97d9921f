//! The files of a signed enclave, as its signer lists them and as it reads them.
//!
//! Each entry has an absolute path with no link, `.` or `..` in it, and so has each folder above
//! it. A path that no entry covers does not exist for the program.

/// What is known of a pinned file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contents {
    /// Its SHA-256.
    pub hash: [u8; 32],
    /// In bytes.
    pub size: u64,
    /// Its time of modification, in seconds since 1970.
    pub modified: u64,
    /// Whether it may be run.
    pub is_executable: bool,
}

/// What a path is. `T` holds a link's target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry<T> {
    /// A folder on the way to other entries. Below a grant it is the host's, and else it has only those.
    Parent,
    /// A pinned folder, which has only its entries.
    Folder,
    /// A pinned file.
    File(Contents),
    /// A symbolic link.
    Link(T),
    /// A grant to read a file or folder of the host's.
    ReadOnly,
    /// A grant to read and change one.
    ReadWrite,
    /// An encrypted folder.
    Encrypted,
}

impl<T: AsRef<[u8]>> Entry<T> {
    /// Gives `put` the parts of its record: the path, a NUL, a letter, and what follows from that.
    pub fn encode(&self, path: &[u8], mut put: impl FnMut(&[u8])) {
        put(path);
        match self {
            Self::Parent => put(b"\0p"),
            Self::Folder => put(b"\0d"),
            Self::ReadOnly => put(b"\0r"),
            Self::ReadWrite => put(b"\0w"),
            Self::Encrypted => put(b"\0e"),
            Self::Link(target) => [b"\0l", target.as_ref()].into_iter().for_each(put),
            Self::File(it) => {
                put(if it.is_executable { b"\0x" } else { b"\0f" });
                put(&it.hash);
                put([it.size, it.modified].map(u64::to_le_bytes).as_flattened());
            }
        }
    }
}

impl<'a> Entry<&'a [u8]> {
    /// The inverse of [`Self::encode`].
    pub fn decode(record: &'a [u8]) -> Option<(&'a [u8], Self)> {
        let (path, rest) = record.split_at(record.iter().position(|&byte| byte == 0)?);
        let entry = match rest {
            b"\0p" => Self::Parent,
            b"\0d" => Self::Folder,
            b"\0r" => Self::ReadOnly,
            b"\0w" => Self::ReadWrite,
            b"\0e" => Self::Encrypted,
            [0, b'l', target @ ..] => Self::Link(target),
            [0, letter @ (b'f' | b'x'), rest @ ..] => {
                let (&hash, rest) = rest.split_first_chunk()?;
                let (&size, modified) = rest.split_first_chunk()?;
                Self::File(Contents {
                    hash,
                    size: u64::from_le_bytes(size),
                    modified: u64::from_le_bytes(modified.try_into().ok()?),
                    is_executable: *letter == b'x',
                })
            }
            _ => return None,
        };
        Some((path, entry))
    }
}
