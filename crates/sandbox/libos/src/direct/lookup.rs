//! Finding where the kernel can take a path over, from the map that the launcher has made.

use alloc::borrow::Cow;
use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::reply::Kind;
use limen_protocol::startup::Node;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::cwd::{self, Cwd};
use super::fd::{self, Fd};
use super::how::{self, Scope};
use super::layers::Layered;
use crate::files::file::File;
use crate::lock::{self, Locked};
use crate::{Errno, Result, platform};

pub const ROOT: usize = 0;
/// The most links that are followed here. The delegate counts up to Linux's limit.
const MAX_LINKS: usize = 8;
/// Any descriptor will do for an absolute path, but the filter takes no `AT_FDCWD`.
const NO_FOLDER: usize = 0;

/// What stands for "ask the delegate". It is never the program's to see.
pub const UNKNOWN: Errno = Errno::EXDEV;

struct Entry {
    parent: usize,
    name: &'static [u8],
    node: Node<'static>,
    children: Vec<usize>,
}

static MAP: Locked<Vec<Entry>> = Locked::new(Vec::new());
static GOES_UP: Locked<bool> = Locked::new(false);
/// The inodes of the folders that are not where the program sees them.
static MOVED: Locked<Vec<u64>> = Locked::new(Vec::new());

pub fn add(parent: usize, name: &'static [u8], node: Node<'static>) {
    let (mut map, children) = (MAP.borrow_mut(), Vec::new());
    let index = map.len();
    if let Some(parent) = map.get_mut(parent) {
        parent.children.push(index);
    }
    map.push(Entry {
        parent,
        name,
        node,
        children,
    });
}

pub fn note_moved(inode: u64) {
    MOVED.borrow_mut().push(inode);
}

pub fn allow_going_up() {
    GOES_UP.replace(true);
}

/// Where lookups can start for a folder that only the delegate has.
#[derive(Clone)]
pub enum Origin {
    Node(usize),
    Layered(Rc<Layered>),
}

impl Origin {
    /// That of the folder at a path, which the delegate has just opened or entered.
    pub fn of(start: Option<&Rc<File>>, path: &[u8]) -> Option<Self> {
        match find(start, if path.is_empty() { b"." } else { path }, false).ok()? {
            Place::Folder(index) => Some(Self::Node(index)),
            Place::Layered(folder) => Some(Self::Layered(folder)),
            _ => None,
        }
    }

    fn find(&self, path: &[u8], follows: bool) -> Result<Place> {
        match self {
            Self::Node(index) => from_node(*index, path, follows),
            Self::Layered(folder) => folder.find(path),
        }
    }
}

/// What keeps a folder's descriptor open.
pub(super) enum Folder {
    Anchor(usize),
    Shared(Rc<Fd>),
    Open(Rc<File>),
    Temporary(Fd),
}

/// A path that the kernel may look up from a folder.
pub struct Below {
    folder: Folder,
    /// It ends with a NUL.
    path: Vec<u8>,
    pub scope: Scope,
    /// The private folder that it starts in, whose node this is.
    private: Option<usize>,
    /// The file itself, if the way here has taken hold of it and it is no link.
    pub found: Option<Fd>,
}

/// Where a walk through the map ends.
pub enum Place {
    Below(Below),
    /// At a name in a folder of the host's, by its absolute path. One with a node has a known kind.
    Absolute(Below, Option<Kind>),
    /// At a folder that the map has, and has no descriptor for.
    Folder(usize),
    /// At a link that the map has, and that is not to be followed.
    Link(&'static [u8]),
    /// At a real folder of an overlay, other than its top.
    Layered(Rc<Layered>),
}

fn first_name(path: &[u8]) -> (&[u8], &[u8]) {
    let path = &path[path.iter().take_while(|&&byte| byte == b'/').count()..];
    path.split_at(path.iter().position(|&it| it == b'/').unwrap_or(path.len()))
}

pub(super) fn goes_up(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').any(|name| name == b"..")
}

/// The absolute path of a node, or nothing for the root.
pub fn path_of(index: usize) -> Vec<u8> {
    if index == ROOT {
        return Vec::new();
    }
    let (parent, name) = MAP
        .borrow()
        .get(index)
        .map_or((ROOT, &[][..]), |it| (it.parent, it.name));
    [&path_of(parent), name].join(&b'/')
}

impl Below {
    pub(super) fn new(folder: Folder, path: &[u8], scope: Scope) -> Self {
        let path = &path[path.iter().take_while(|&&byte| byte == b'/').count()..];
        let (name, mut path) = (
            if path.is_empty() { b"." } else { path },
            Vec::with_capacity(path.len() + 2),
        );
        path.extend_from_slice(name);
        path.push(0);
        Self {
            folder,
            path,
            scope,
            private: None,
            found: None,
        }
    }

    /// Keeps the file that it leads to, which has this kind.
    pub(super) fn with(self, (file, kind): (Fd, u32)) -> Self {
        let found = (kind != S_IFLNK).then_some(file);
        Self { found, ..self }
    }

    fn absolute(parent: usize, name: &[u8]) -> Self {
        Self {
            folder: Folder::Anchor(NO_FOLDER),
            path: [&path_of(parent)[..], b"/", name, b"\0"].concat(),
            scope: Scope::Anywhere,
            private: None,
            found: None,
        }
    }

    #[inline]
    pub fn folder(&self) -> usize {
        match &self.folder {
            Folder::Anchor(fd) => *fd,
            Folder::Open(file) => file.local().map_or(usize::MAX, |it| it.fd.raw()),
            Folder::Shared(fd) => fd.raw(),
            Folder::Temporary(fd) => fd.raw(),
        }
    }

    /// The folder that the lookup has opened for reading, if the path ends there.
    pub fn as_opened(&self) -> Option<&Fd> {
        match &self.folder {
            Folder::Temporary(fd) if self.path() == b"." => Some(fd),
            _ => None,
        }
    }

    /// The path, without its NUL.
    pub fn path(&self) -> &[u8] {
        &self.path[..self.path.len() - 1]
    }

    /// The arguments of `openat2`.
    #[inline]
    pub fn arguments(&self, flags: u32, mode: u32) -> Result<[usize; 4]> {
        let how = how::find(flags, mode, self.scope).ok_or(UNKNOWN)?;
        let path = self.path.as_ptr() as usize;
        Ok([self.folder(), path, how, size_of::<open_how>()])
    }

    /// Opens it, for a caller who knows that this cannot wait.
    #[inline]
    pub fn open(&self, flags: u32, mode: u32) -> Result<Fd> {
        // SAFETY: the kernel reads the path, which has its NUL, and an entry of the table.
        let opened = unsafe { super::call(Sysno::openat2, self.arguments(flags, mode)?) };
        opened.map(Fd::own).map_err(|errno| self.judge(errno))
    }

    /// `statx`, with `AT_SYMLINK_NOFOLLOW` and `AT_STATX_SYNC_TYPE` for flags. Its three calls
    /// give the lock up once, or threads that examine files would do little but pass it around.
    #[inline]
    pub fn status(&self, flags: u32, mask: u32) -> Result<statx> {
        let last = if flags & AT_SYMLINK_NOFOLLOW == 0 {
            0
        } else {
            O_NOFOLLOW
        };
        let path = self.arguments(O_PATH | last, 0)?;
        let status = lock::unlocked(|| {
            // SAFETY: it reads the path, which has its NUL, and an entry of the table.
            let file = Fd::own(unsafe { platform::host_call(Sysno::openat2, path) }?);
            fd::status_unlocked(file.raw(), flags & AT_STATX_SYNC_TYPE, mask)
        });
        status.map_err(|errno| self.judge(errno))
    }

    /// Keeps an error that the delegate would give too.
    pub fn judge(&self, errno: Errno) -> Errno {
        match (errno, self.private) {
            // The delegate has a hint for whoever looks for a file that a private folder hides.
            (Errno::ENOENT, Some(node)) => {
                let real = Self::absolute(node, first_name(self.path()).0);
                real.open(O_NONBLOCK, 0).err().unwrap_or(UNKNOWN)
            }
            (Errno::ENOTDIR | Errno::EISDIR | Errno::EEXIST | Errno::ENOTEMPTY, _)
                if self.scope == Scope::Anywhere =>
            {
                UNKNOWN
            }
            (Errno::ENOENT | Errno::ENOTDIR | Errno::EISDIR | Errno::EEXIST, _) => errno,
            (Errno::ENOTEMPTY | Errno::ERESTARTSYS, _) => errno,
            _ => UNKNOWN,
        }
    }

    /// The same place as one name in a folder, for the calls that cannot bound their own lookup.
    pub fn into_entry(mut self) -> Result<Self> {
        let path = self.path();
        let end = path.iter().rposition(|&byte| byte != b'/').ok_or(UNKNOWN)?;
        let start = path[..end].iter().rposition(|&byte| byte == b'/');
        if matches!(&path[start.map_or(0, |it| it + 1)..=end], b"." | b"..") {
            return Err(UNKNOWN);
        }
        let Some(start) = start else { return Ok(self) };
        let name = self.path.split_off(start + 1);
        self.path.push(0);
        let folder = Folder::Temporary(self.open(O_PATH | O_DIRECTORY, 0)?);
        Ok(Self::new(folder, &name[..name.len() - 1], self.scope))
    }
}

/// Fails for a folder whose names or whose parent may not be those that the program sees.
fn need_in_place(folder: usize) -> Result<()> {
    let inode = fd::status(folder, 0, STATX_INO)
        .map_err(|_| UNKNOWN)?
        .stx_ino;
    (!MOVED.borrow().contains(&inode))
        .then_some(())
        .ok_or(UNKNOWN)
}

fn from_folder(folder: &Rc<File>, path: &[u8]) -> Result<Place> {
    if folder.local().is_none() || folder.as_virtual().is_some() {
        return Err(UNKNOWN);
    }
    let (mut folder, mut rest) = (Folder::Open(folder.clone()), path);
    while let (b"..", after) = first_name(rest) {
        let step = Below::new(folder, b"..", Scope::Anywhere);
        if !*GOES_UP.borrow() {
            return Err(UNKNOWN);
        } else if rest.len() == path.len() {
            need_in_place(step.folder())?;
        }
        let above = step.open(O_DIRECTORY, 0).map_err(|_| UNKNOWN)?;
        need_in_place(above.raw())?;
        (folder, rest) = (Folder::Temporary(above), after);
    }
    Ok(Place::Below(Below::new(folder, rest, Scope::Beneath)))
}

/// Leaves the map at the folder `index`, where `path` starts with a name that has no node.
fn leave(index: usize, node: Node<'_>, has_children: bool, path: &[u8]) -> Result<Place> {
    let (name, rest) = first_name(path);
    match node {
        // A link or `..` could lead to a node, which the kernel would not find.
        Node::Private(_) if has_children && (name.is_empty() || goes_up(path)) => match name {
            b"" => Ok(Place::Folder(index)),
            _ => Err(UNKNOWN),
        },
        Node::Anchor(fd) | Node::Private(fd) => {
            let scope = if has_children {
                Scope::Plainly
            } else {
                Scope::Beneath
            };
            let mut below = Below::new(Folder::Anchor(fd as usize), path, scope);
            below.private = matches!(node, Node::Private(_)).then_some(index);
            Ok(Place::Below(below))
        }
        Node::Way | Node::Host | Node::Overlay(_) if name.is_empty() => Ok(Place::Folder(index)),
        Node::Overlay(layers) => Layered::top(layers).find(path),
        Node::Host if rest.is_empty() => Ok(Place::Absolute(Below::absolute(index, name), None)),
        Node::Host => {
            let folder = Below::absolute(index, name).open(O_DIRECTORY, 0)?;
            Ok(Place::Below(Below::new(
                Folder::Temporary(folder),
                rest,
                Scope::Beneath,
            )))
        }
        _ => Err(UNKNOWN),
    }
}

/// Walks from a node. `follows` is for a link at the very end.
pub fn from_node(mut index: usize, path: &[u8], follows: bool) -> Result<Place> {
    let (mut path, mut at, mut links) = (Cow::Borrowed(path), 0, 0);
    loop {
        let map = MAP.borrow();
        let here = map.get(index).ok_or(UNKNOWN)?;
        let (name, rest) = first_name(&path[at..]);
        let child = here.children.iter().find(|&&it| map[it].name == name);
        index = match (name, child.map(|&it| (it, map[it].node))) {
            (b".", _) if !rest.is_empty() || !here.children.is_empty() => index,
            (b"..", _) => here.parent,
            (_, Some((_, Node::Link(text)))) if rest.is_empty() && !follows => {
                return Ok(Place::Link(text));
            }
            (_, Some((_, Node::Link(text)))) if links < MAX_LINKS => {
                (path, at, links) = (Cow::Owned([text, rest].concat()), 0, links + 1);
                index = if text.starts_with(b"/") { ROOT } else { index };
                continue;
            }
            (_, Some((_, node @ (Node::File | Node::Device)))) if rest.is_empty() => {
                let kind = if node == Node::File {
                    Kind::File
                } else {
                    Kind::Plain
                };
                return Ok(Place::Absolute(Below::absolute(index, name), Some(kind)));
            }
            (_, Some((_, Node::Opaque | Node::File | Node::Device | Node::Link(_)))) => {
                return Err(UNKNOWN);
            }
            (_, Some((child, _))) => child,
            (_, None) => {
                let (node, has_children) = (here.node, !here.children.is_empty());
                drop(map);
                let path = if name == b"." { rest } else { &path[at..] };
                return leave(index, node, has_children, path);
            }
        };
        at = path.len() - rest.len();
    }
}

/// Finds a path that is not empty, from a folder or else from the working directory.
#[inline]
pub fn find(start: Option<&Rc<File>>, path: &[u8], follows: bool) -> Result<Place> {
    if MAP.borrow().is_empty() {
        return Err(UNKNOWN);
    }
    // This processor's thread of the host may have yet to change its user.
    crate::sys::apply_credentials();
    match (start, path.starts_with(b"/")) {
        (_, true) => from_node(ROOT, path, follows),
        (Some(folder), _) => match folder.origin.get() {
            Some(origin) => origin.find(path, follows),
            None => from_folder(folder, path),
        },
        (None, _) => match cwd::get() {
            Cwd::Local(folder) => from_folder(&folder, path),
            Cwd::Node(index) => from_node(index, path, follows),
            Cwd::Remote(Some(origin)) => origin.find(path, follows),
            Cwd::First | Cwd::Remote(None) => Err(UNKNOWN),
        },
    }
}

/// Whether an absolute path goes through one of the map's links.
pub fn has_link(path: &[u8]) -> bool {
    let (map, mut index) = (MAP.borrow(), ROOT);
    for name in path.split(|&byte| byte == b'/').filter(|it| !it.is_empty()) {
        match map[index].children.iter().find(|&&it| map[it].name == name) {
            Some(&child) => index = child,
            None => break,
        }
    }
    matches!(map[index].node, Node::Link(_))
}
