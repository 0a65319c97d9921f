//! Opening the files whose bytes the host does not choose.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::*;

use super::inside::{self, Inside};
use super::view;
use crate::Result;
use crate::files::file::File;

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
    if let Some(again) = start
        .filter(|_| path.is_empty())
        .and_then(|it| view::reopen(it, flags))
    {
        return again;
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
    on_host()
}
