//! Opening the files whose bytes the host does not choose: pinned ones, and the random devices.

use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;

use limen_protocol::enclave::Term;
use limen_protocol::request;
use linux_raw_sys::general::*;
use sha2::{Digest, Sha256};

use super::inside::{self, Inside};
use super::terms;
use crate::files::file::File;
use crate::runtime::{OWN_FAILURE, fatal};
use crate::sys::{describe, warn};
use crate::user::Buffers;
use crate::{Errno, Result};

/// An absolute path without `.`, `..` and double slashes; nothing for a relative one.
fn normal(path: &[u8]) -> Vec<u8> {
    let mut parts = Vec::new();
    for part in path
        .split(|&it| it == b'/')
        .filter(|_| path.starts_with(b"/"))
    {
        match part {
            b"" | b"." => {}
            b".." => _ = parts.pop(),
            name => parts.push(name),
        }
    }
    parts
        .into_iter()
        .flat_map(|part| b"/".iter().chain(part))
        .copied()
        .collect()
}

/// Reads a whole file, once, and ends the run unless it is the one that was signed.
fn load(file: &Rc<File>, path: &[u8], hash: &[u8]) -> Result<Rc<Vec<u8>>> {
    let size = file.call(request::Seek {
        offset: 0,
        whence: SEEK_END,
    })?;
    // A false size gives a false hash.
    let mut bytes = alloc::vec![0; size.min(terms::config().size as usize)];
    file.read(&Buffers::one(bytes.as_mut_ptr() as usize, bytes.len())?, 0)?;
    if Sha256::digest(&bytes)[..] != *hash {
        let path = String::from_utf8_lossy(path);
        fatal(
            OWN_FAILURE,
            format_args!("the pinned file {path} has changed since it was signed"),
        );
    }
    Ok(Rc::new(bytes))
}

/// Opens `path`, or for an empty one `start` again.
pub fn open(
    start: Option<&Rc<File>>,
    path: &[u8],
    flags: u32,
    on_host: impl FnOnce() -> Result<Rc<File>>,
) -> Result<Rc<File>> {
    let keep = |file: Rc<File>, inside| {
        inside::keep(&file, inside, flags);
        file
    };
    if let Some(served) = start.and_then(|it| it.downcast::<super::attestation::Open>()) {
        return served.reopen(flags);
    }
    if flags & O_PATH != 0 {
        return on_host();
    }
    if let Some(inside) = start
        .and_then(|it| it.downcast::<Inside>())
        .filter(|_| path.is_empty())
    {
        let file = on_host()?;
        let again = inside.again(&file)?;
        return Ok(keep(file, again));
    }
    let path = normal(path);
    if path == b"/dev/urandom" || path == b"/dev/random" {
        return Ok(keep(on_host()?, Inside::Random));
    }
    if let Some(pin) = terms::find(Term::Pin).find(|pin| pin[32..] == path) {
        if flags & (O_ACCMODE | O_TRUNC) != O_RDONLY {
            let path = String::from_utf8_lossy(&path);
            warn(format_args!("refused to change the pinned file {path}"));
            return Err(Errno::EROFS);
        }
        let loaded = on_host().and_then(|file| Ok((load(&file, &path, &pin[..32])?, file)));
        let (bytes, file) = loaded.inspect_err(|&errno| {
            // Or the host could make a program do without its configuration.
            if errno != Errno::ERESTARTSYS && flags & (O_DIRECTORY | O_NOFOLLOW | O_EXCL) == 0 {
                let (path, why) = (String::from_utf8_lossy(&path), describe(errno));
                fatal(
                    OWN_FAILURE,
                    format_args!("cannot read the pinned file {path}: {why}"),
                );
            }
        })?;
        return Ok(keep(file, Inside::Pinned(bytes, Cell::new(0))));
    }
    let is_sealed = terms::find(Term::Folder).any(|folder| path.starts_with(folder));
    // These two would let the host choose among the pinned libraries.
    let steers = path == b"/etc/ld.so.cache" || path == b"/etc/ld.so.preload";
    if (is_sealed && flags & O_DIRECTORY == 0)
        || (steers && terms::find(Term::Pin).next().is_some())
    {
        return Err(Errno::ENOENT);
    }
    on_host()
}

/// A pinned file's size is that of the bytes that were signed.
pub fn true_size(file: &File) -> Option<usize> {
    match file.downcast()? {
        Inside::Pinned(bytes, _) => Some(bytes.len()),
        _ => None,
    }
}
