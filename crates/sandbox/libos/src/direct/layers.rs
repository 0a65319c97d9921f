//! Looking a path up in an overlay's layers, in the order that the delegate does.
//!
//! Each lookup asks the kernel afresh, so there is nothing to go out of date. Landlock keeps the
//! lower layer read-only: a change there is refused, and the delegate copies the file up. The
//! delegate also serves links, names that have been removed, and real folders, whose listing is
//! of both layers.

use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::startup::Layers;
use linux_raw_sys::general::*;

use super::fd::{self, Fd};
use super::how::Scope;
use super::lookup::{Below, Folder, Place, UNKNOWN, goes_up};
use crate::{Errno, Result};

/// A folder of an overlay that the lower layer has.
#[derive(Clone)]
pub struct Layered {
    layers: Layers,
    /// From the top of the layers, with a slash after each name.
    path: Vec<u8>,
    /// Its copy, if it had one when it was found. Unlike the path, that follows a rename, after
    /// which the base covers all that the lower layer has at the path.
    upper: Option<Rc<Fd>>,
}

/// What a layer has at a path, and its kind.
fn probe(place: &Below) -> Result<Option<(Fd, u32)>> {
    match place.open(O_PATH | O_NOFOLLOW, 0) {
        Ok(file) => {
            let mode = fd::status(file.raw(), 0, STATX_TYPE)
                .map_err(|_| UNKNOWN)?
                .stx_mode;
            Ok(Some((file, u32::from(mode) & S_IFMT)))
        }
        Err(Errno::ENOENT) => Ok(None),
        Err(_) => Err(UNKNOWN),
    }
}

impl Layered {
    pub fn top(layers: Layers) -> Self {
        let (path, upper) = (Vec::new(), None);
        Self {
            layers,
            path,
            upper,
        }
    }

    fn within(&self, layer: i32, path: &[u8]) -> Below {
        let path = [&self.path, path].concat();
        Below::new(Folder::Anchor(layer as usize), &path, Scope::Plainly)
    }

    fn in_upper(&self, path: &[u8]) -> Below {
        match &self.upper {
            Some(upper) => Below::new(Folder::Shared(upper.clone()), path, Scope::Plainly),
            None => self.within(self.layers.upper, path),
        }
    }

    fn subfolder(&self, path: &[u8], upper: Option<Fd>) -> Place {
        Place::Layered(Rc::new(Self {
            layers: self.layers,
            path: [&self.path, path, b"/"].concat(),
            upper: upper.map(Rc::new),
        }))
    }

    /// Finds a path from this folder, whatever slashes it starts with.
    pub fn find(&self, path: &[u8]) -> Result<Place> {
        if goes_up(path) {
            return Err(UNKNOWN);
        }
        if path
            .split(|&byte| byte == b'/')
            .all(|name| matches!(name, b"" | b"."))
        {
            return Ok(Place::Layered(Rc::new(self.clone())));
        }
        let (upper, lower) = (self.in_upper(path), || self.within(self.layers.lower, path));
        match probe(&upper)? {
            Some((copy, S_IFDIR)) if probe(&lower())?.is_some() => {
                return Ok(self.subfolder(path, Some(copy)));
            }
            Some(found) => return Ok(Place::Below(upper.with(found))),
            None => {}
        }
        if probe(&self.within(self.layers.base, path))?.is_some() {
            return Err(UNKNOWN);
        }
        let lower = lower();
        match probe(&lower)? {
            Some((_, S_IFDIR)) => Ok(self.subfolder(path, None)),
            Some(found @ (_, S_IFREG | S_IFLNK)) => Ok(Place::Below(lower.with(found))),
            // Both ends of a FIFO must be the copy's.
            Some(_) => Err(UNKNOWN),
            None if self.has_upper_folder_of(path)? => Ok(Place::Below(upper)),
            None => Ok(Place::Below(lower)),
        }
    }

    /// Whether a new file at this path can be made without copying a folder up.
    fn has_upper_folder_of(&self, path: &[u8]) -> Result<bool> {
        let folder = match path.iter().rposition(|&byte| byte == b'/') {
            Some(slash) if slash + 1 == path.len() => {
                return self.has_upper_folder_of(&path[..slash]);
            }
            Some(slash) => &path[..slash],
            None if self.upper.is_some() || self.path.is_empty() => return Ok(true),
            None => b".",
        };
        Ok(probe(&self.in_upper(folder))?.is_some())
    }
}
