//! A [`View`] as the lines of a `.pins` file. Each has a word, two spaces and a path.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hex::FromHex;
use limen_protocol::view::Contents;

use crate::view::{Entry, View};

const DIRECTORY: &str = "directory";
const WORDS: [(&str, Entry); 5] = [
    ("parent", Entry::Parent),
    ("folder", Entry::Folder),
    ("ro", Entry::ReadOnly),
    ("rw", Entry::ReadWrite),
    ("encrypted", Entry::Encrypted),
];

fn word(entry: &Entry) -> String {
    match entry {
        Entry::File(it) => {
            let mode = if it.is_executable { 'x' } else { '-' };
            format!(
                "{},{},{},{mode}",
                hex::encode(it.hash),
                it.size,
                it.modified
            )
        }
        Entry::Link(target) => format!("link,{}", hex::encode(target)),
        _ => (WORDS.iter().filter(|it| it.1 == *entry).map(|it| it.0)).collect(),
    }
}

fn entry(word: &str) -> Option<Entry> {
    match word.split(',').collect::<Vec<_>>()[..] {
        [hash, size, modified, mode @ ("x" | "-")] => Some(Entry::File(Contents {
            hash: FromHex::from_hex(hash).ok()?,
            size: size.parse().ok()?,
            modified: modified.parse().ok()?,
            is_executable: mode == "x",
        })),
        ["link", target] => hex::decode(target).ok().map(Entry::Link),
        _ => WORDS.into_iter().find(|it| it.0 == word).map(|it| it.1),
    }
}

impl View {
    /// Its lines.
    pub fn list(&self) -> Vec<u8> {
        let line = |word: &str, path: &Path| {
            [word.as_bytes(), b"  ", path.as_os_str().as_bytes(), b"\n"].concat()
        };
        let entries = (self.entries.iter()).flat_map(|(path, entry)| line(&word(entry), path));
        entries.chain(line(DIRECTORY, &self.directory)).collect()
    }

    /// The inverse of [`Self::list`].
    pub fn parse<'a>(lines: impl IntoIterator<Item = &'a [u8]>) -> Option<Self> {
        let mut view = Self::default();
        for line in lines {
            let (word, rest) = line.split_at(line.iter().position(|&byte| byte == b' ')?);
            let path = Path::new(OsStr::from_bytes(rest.trim_ascii_start()));
            match std::str::from_utf8(word)
                .ok()
                .filter(|_| path.is_absolute())?
            {
                DIRECTORY => view.directory = path.into(),
                word => _ = view.entries.insert(path.into(), entry(word)?),
            }
        }
        view.directory.is_absolute().then_some(view)
    }
}
