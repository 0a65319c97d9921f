//! Noting what a trusted run uses, in a memory file to which all its delegates append.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Mutex;

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};

use crate::Used;
use crate::fs::file::FileRef;
use crate::lock;
use crate::say::{cause, say};
use crate::view::View;

/// Which of [`Used`]'s sets a note is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Examined,
    Read,
    Write,
    Listen,
    Connect,
    Unix,
    Named,
    Entry,
    TooWide,
}

pub struct Recorder {
    /// Each note is its length in four bytes, its [`Use`], and its text.
    pub file: File,
    pub noted: Mutex<HashSet<Vec<u8>>>,
}

impl Recorder {
    pub fn new() -> io::Result<Self> {
        let file = File::from(memfd_create("limen-learn", MemfdFlags::CLOEXEC)?);
        fcntl_setfl(&file, OFlags::APPEND)?;
        let noted = Mutex::default();
        Ok(Self { file, noted })
    }

    pub fn share(&self) -> io::Result<Self> {
        let (file, noted) = (self.file.try_clone()?, Mutex::default());
        Ok(Self { file, noted })
    }

    pub fn note(&self, what: Use, text: &[u8]) {
        let len = limen_protocol::split(1 + text.len() as u64).0.to_ne_bytes();
        let note = [&len[..], &[what as u8], text].concat();
        if lock(&self.noted).insert(note.clone()) {
            if let Err(error) = (&self.file).write_all(&note) {
                say(format_args!("cannot note what is used: {}", cause(error)));
            }
        }
    }

    pub fn used(mut self) -> io::Result<Used> {
        let (mut used, mut bytes) = (Used::default(), Vec::new());
        self.file.rewind()?;
        self.file.read_to_end(&mut bytes)?;
        let mut notes = &bytes[..];
        while let Some((&len, rest)) = notes.split_first_chunk() {
            let len = u32::from_ne_bytes(len) as usize;
            let Some(([what, text @ ..], rest)) = rest.split_at_checked(len) else {
                return Err(io::ErrorKind::UnexpectedEof.into());
            };
            let path = [PathBuf::from(OsStr::from_bytes(text))];
            let text = String::from_utf8_lossy(text);
            let address = text.parse::<std::net::SocketAddr>();
            match *what {
                what if what == Use::Examined as u8 => used.examined.extend(path),
                what if what == Use::Read as u8 => used.read.extend(path),
                what if what == Use::Write as u8 => used.write.extend(path),
                what if what == Use::Listen as u8 => used.listen.extend(address),
                what if what == Use::Named as u8 => used.named.extend(path),
                what if what == Use::Connect as u8 => match address {
                    Ok(address) => _ = used.connect.insert(address),
                    Err(_) => _ = used.hosts.insert(text.into()),
                },
                what if what == Use::Entry as u8 => used.entries.extend(path),
                what if what == Use::TooWide as u8 => used.too_wide.extend(path),
                _ => used.unix.extend(path),
            }
            notes = rest;
        }
        Ok(used)
    }
}

impl View {
    /// If the run learns, notes a path that starts at `folder`. An enclave must pin each one.
    pub(crate) fn note_named(&self, folder: &FileRef, path: &[u8]) {
        let Some(recorder) = &self.policy.recorder else {
            return;
        };
        if path.starts_with(b"/") {
            recorder.note(Use::Named, path);
        } else if let Ok(start) = self.path_of(folder) {
            recorder.note(Use::Named, &[&start, &b"/"[..], path].concat());
        }
    }
}
