//! Resolving a path, one name at a time.

use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;

use limen_protocol::enclave::Term;
use limen_protocol::request;
use limen_volume::{Kind, MAX_NAME, ROOT};
use linux_raw_sys::general::{PATH_MAX, X_OK};

use super::open::{self, Open};
use super::table::{self, ATTESTATION, Node};
use super::{encrypted, terms};
use crate::files::file::File;
use crate::link::Slot;
use crate::lock::Locked;
use crate::sys::paths::PathRef;
use crate::{Errno, Result};

/// Linux's limit on links in one path.
const MAX_LINKS: u32 = 40;
/// With these the host could choose among the pinned libraries, so they exist only if pinned.
const LINKER_FILES: [&[u8]; 2] = [b"/etc/ld.so.cache", b"/etc/ld.so.preload"];

/// A node, and how it was reached.
#[derive(Clone)]
pub struct Place {
    /// Absolute, and empty for the root. In an encrypted folder it is the folder's own.
    pub path: Vec<u8>,
    pub node: Node,
    /// A link of the host's was on the way. So the host has chosen it, and it must hold no secret.
    pub via_host: bool,
}

static WORKING: Locked<Option<Place>> = Locked::new(None);
/// Where the host's open files are, by the address of each.
static HOST_FILES: Locked<BTreeMap<usize, (Weak<File>, Place)>> = Locked::new(BTreeMap::new());

/// What becomes of a link at a path's end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Last {
    Follow,
    /// It is followed only before a slash.
    Keep,
    /// It is followed, but not before a slash: the call makes a file.
    Create,
    /// It is never followed: the call makes or removes the name.
    Entry,
}

/// Where a path ends.
pub struct Found {
    /// The last name and its folder, unless the path ends in `.` or `..`, or is the root.
    pub entry: Option<(Place, Vec<u8>)>,
    /// What it leads to, if that exists. Below a grant, only the host knows.
    pub place: Option<Place>,
    pub ends_in_slash: bool,
}

pub fn init() {
    let path = terms::find(Term::Directory).next().unwrap_or_default();
    set_working(Place::at(path.strip_suffix(b"/").unwrap_or(path), false));
}

pub fn working() -> Place {
    WORKING.borrow().clone().expect("has a working directory")
}

pub fn set_working(place: Place) {
    WORKING.replace(Some(place));
}

/// Notes where a file is that the host has opened, for paths that start there.
pub fn remember(file: &Rc<File>, place: Place) {
    let mut files = HOST_FILES.borrow_mut();
    if files.len() > 2 * crate::files::table::size() {
        files.retain(|_, it| it.0.strong_count() > 0);
    }
    // The weak reference keeps the address from being used again.
    files.insert(Rc::as_ptr(file).addr(), (Rc::downgrade(file), place));
}

/// Follows a rename of the host's in all paths that are remembered.
pub fn note_rename(from: &[u8], to: &[u8], is_exchange: bool) {
    let (mut files, mut working) = (HOST_FILES.borrow_mut(), WORKING.borrow_mut());
    for place in files.values_mut().map(|it| &mut it.1).chain(&mut *working) {
        let moved = |from, to: &[u8]| Some([to, below(&place.path, from)?].concat());
        let moved = moved(from, to).or_else(|| moved(to, from).filter(|_| is_exchange));
        if let (Some(path), Node::Host { .. }) = (moved, place.node) {
            place.path = path;
        }
    }
}

/// The rest of a path that is `folder` or lies below it.
fn below<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(folder)?;
    matches!(rest, [] | [b'/', ..]).then_some(rest)
}

/// Where an open file is, unless it was inherited or has no path.
pub fn place_of(file: &Rc<File>) -> Option<Place> {
    let files = HOST_FILES.borrow();
    let on_host = || files.get(&Rc::as_ptr(file).addr()).map(|it| &it.1);
    let inside = file.downcast::<Open>().map(|it| &it.place);
    inside.or_else(on_host).cloned()
}

impl Place {
    /// For a path that is signed, or below a grant.
    fn at(path: &[u8], via_host: bool) -> Self {
        Self {
            path: path.into(),
            node: table::covering(path),
            via_host,
        }
    }

    pub fn is_folder(&self) -> Result<bool> {
        match self.node {
            Node::Folder | Node::Host { .. } => Ok(true),
            Node::Encrypted(folder, number) => Ok(folder.attributes(number)?.kind == Kind::Folder),
            _ => Ok(false),
        }
    }

    /// Fails unless it is a folder that may be entered.
    pub fn check_search(&self) -> Result<()> {
        match self.node {
            _ if !self.is_folder()? => Err(Errno::ENOTDIR),
            Node::Encrypted(folder, number) => folder.check_access(number, X_OK),
            _ => Ok(()),
        }
    }

    /// The folder above a folder.
    pub fn up(&self) -> Result<Self> {
        match self.node {
            Node::Encrypted(folder, number) if number != ROOT => {
                let above = folder.with(|it| Ok(it.catalog().parent(number)?))?;
                Ok(self.with_node(Node::Encrypted(folder, above)))
            }
            _ => Ok(Self::at(table::parent(&self.path), self.via_host)),
        }
    }

    pub fn with_node(&self, node: Node) -> Self {
        Self {
            node,
            ..self.clone()
        }
    }

    /// The path as the program knows it.
    pub fn full_path(&self) -> Result<Vec<u8>> {
        let rest = match self.node {
            Node::Encrypted(folder, number) => folder.with(|it| encrypted::path_in(it, number))?,
            _ if self.path.is_empty() => b"/".into(),
            _ => Vec::new(),
        };
        Ok([&self.path[..], &rest].concat())
    }

    /// Its target, if it is a link that is served here.
    pub fn target(&self) -> Result<Option<Vec<u8>>> {
        match self.node {
            Node::Link(target) => Ok(Some(target.into())),
            Node::Program => open::program().map(Some),
            Node::Encrypted(folder, number) => match folder.with(|it| it.read_link(number)) {
                Err(Errno::EINVAL) => Ok(None),
                target => target.map(Some),
            },
            _ => Ok(None),
        }
    }
}

impl Found {
    pub fn of(place: Place) -> Self {
        Self {
            entry: None,
            place: Some(place),
            ends_in_slash: false,
        }
    }

    pub fn existing(&self) -> Result<Place> {
        let place = self.place.clone().ok_or(Errno::ENOENT)?;
        if self.ends_in_slash && !place.is_folder()? {
            return Err(Errno::ENOTDIR);
        }
        Ok(place)
    }

    /// What to ask the host for, if it lies below a grant.
    pub fn host_path(&self) -> Option<Vec<u8>> {
        let place = self.place.as_ref()?;
        let ending: &[u8] = match self.entry {
            None => b"/.",
            Some(_) if self.ends_in_slash => b"/",
            Some(_) => b"",
        };
        matches!(place.node, Node::Host { .. }).then(|| [&place.path, ending].concat())
    }
}

/// One resolution.
#[derive(Default)]
pub struct Walk {
    /// Leave the host's links to the host.
    ignores_host: bool,
    via_host: bool,
    /// A name was looked up in an encrypted folder, so the path is a secret.
    pub is_secret: bool,
    /// A name was missing from a folder that has only its signed entries.
    pub has_left_view: bool,
}

impl Walk {
    /// One that makes no request about a path.
    pub fn without_host() -> Self {
        Self {
            ignores_host: true,
            ..Self::default()
        }
    }

    fn child(&mut self, at: &Place, name: &[u8]) -> Result<Option<Place>> {
        if name.len() > MAX_NAME {
            return Err(Errno::ENAMETOOLONG);
        }
        let mut path = [&at.path, &b"/"[..], name].concat();
        let is_deep = matches!(at.node, Node::Encrypted(_, number) if number != ROOT);
        let node = match (table::get(&path).filter(|_| !is_deep), at.node) {
            (Some(signed), _) => signed,
            (None, Node::Encrypted(..)) if self.via_host => return Err(Errno::EACCES),
            (None, Node::Encrypted(folder, number)) => {
                self.is_secret = true;
                path.truncate(at.path.len());
                match folder.lookup(number, name)? {
                    Some(number) => Node::Encrypted(folder, number),
                    None => return Ok(None),
                }
            }
            (None, host @ Node::Host { .. }) if !LINKER_FILES.contains(&&path[..]) => host,
            (None, _) => {
                self.has_left_view = true;
                return Ok(None);
            }
        };
        let via_host = self.via_host;
        Ok(Some(Place {
            path,
            node,
            via_host,
        }))
    }

    /// A link of the host's is followed here too, so that one to a pinned file gets it checked.
    fn target(&mut self, place: &Place, is_last: bool) -> Result<Option<Vec<u8>>> {
        let Node::Host { .. } = place.node else {
            return place.target();
        };
        let is_special = [ATTESTATION, b"/proc"].map(|it| below(&place.path, it).is_some());
        if self.ignores_host || is_special.contains(&true) || table::get(&place.path).is_some() {
            return Ok(None);
        }
        let (mut slot, room) = (Slot::take(), PATH_MAX as usize);
        match PathRef::within(None, &place.path).call_in(&mut slot, request::Readlink { room }) {
            Ok(len) => {
                self.via_host = true;
                let target = Some(slot.get(len)).filter(|it| !it.is_empty() && !it.contains(&0));
                target.ok_or(Errno::ENOENT).map(Some)
            }
            Err(errno) if errno == Errno::EINVAL || is_last => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// A relative path starts at `start`, or else in the working directory.
    pub fn resolve(&mut self, start: Option<&Rc<File>>, path: &[u8], last: Last) -> Result<Found> {
        // Before a `..`, a link of the host's could turn the rest of a secret path to the host.
        if !self.ignores_host && path.split(|&byte| byte == b'/').any(|name| name == b"..") {
            let mut trial = Self::without_host();
            _ = trial.resolve(start, path, last);
            self.ignores_host = trial.is_secret;
        }
        let at = match (path, start) {
            ([], _) => return Err(Errno::ENOENT),
            ([b'/', ..], _) => Place::at(b"", false),
            (_, Some(file)) => place_of(file).ok_or(Errno::ENOTDIR)?,
            (_, None) => working(),
        };
        self.via_host = at.via_host;
        let mut found = self.walk(at, path, last)?;
        if let Some(place) = &mut found.place {
            place.via_host = self.via_host;
            let is_guarded = matches!(place.node, Node::Encrypted(..))
                || below(&place.path, ATTESTATION).is_some();
            if self.via_host && is_guarded {
                return Err(Errno::EACCES);
            }
        }
        Ok(found)
    }

    fn walk(&mut self, mut at: Place, path: &[u8], last: Last) -> Result<Found> {
        let reversed = |path: &[u8]| -> Vec<Vec<u8>> {
            let names = path.rsplit(|&byte| byte == b'/');
            names.filter(|it| !it.is_empty()).map(Vec::from).collect()
        };
        let (mut names, mut ends_in_slash, mut links) = (reversed(path), path.ends_with(b"/"), 0);
        while let Some(name) = names.pop() {
            at.check_search()?;
            if name == b".." {
                at = at.up()?;
            }
            if name == b"." || name == b".." {
                continue;
            }
            let (place, is_last) = (self.child(&at, &name)?, names.is_empty());
            let follows = match last {
                _ if !is_last => true,
                Last::Follow => true,
                Last::Keep => ends_in_slash,
                Last::Create => !ends_in_slash,
                Last::Entry => false,
            };
            let target = match place.as_ref().filter(|_| follows) {
                Some(place) => self.target(place, is_last)?,
                None => None,
            };
            if let Some(target) = target {
                links += 1;
                if links > MAX_LINKS {
                    return Err(Errno::ELOOP);
                }
                if target.starts_with(b"/") {
                    at = Place::at(b"", self.via_host);
                }
                ends_in_slash |= is_last && target.ends_with(b"/");
                names.extend(reversed(&target));
            } else if is_last {
                return Ok(Found {
                    entry: Some((at, name)),
                    place,
                    ends_in_slash,
                });
            } else {
                at = place.ok_or(Errno::ENOENT)?;
            }
        }
        Ok(Found::of(at))
    }
}
