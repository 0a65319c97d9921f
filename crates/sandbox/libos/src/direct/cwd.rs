//! The working directory and the umask. The delegate has a copy of both from when it starts.

use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::call::CWD;
use limen_protocol::layout::Setting;
use limen_protocol::procfs::Part;
use limen_protocol::reply::Kind;
use limen_protocol::request;
use linux_raw_sys::general::*;

use super::fd::{self, Fd};
use super::how::Scope;
use super::lookup::{self, Origin, Place, ROOT};
use super::{paths, shortcut};
use crate::files::file::File;
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::procfs::{card, held};
use crate::sys::paths::PathRef;
use crate::{Errno, Result};

#[derive(Clone)]
pub enum Cwd {
    /// Where the run began, and so where every new delegate does.
    First,
    /// A folder of the map.
    Node(usize),
    Local(Rc<File>),
    /// Only the delegate has it, so a child needs a copy of that delegate.
    Remote(Option<Origin>),
}

static CURRENT: Locked<Cwd> = Locked::new(Cwd::First);
/// Whether it differs from that of a new delegate.
static HAS_MOVED: Locked<bool> = Locked::new(false);
/// Its path, unless that is unknown or the folder has been moved.
static GUESS: Locked<Option<Vec<u8>>> = Locked::new(None);
/// The program's umask, and the sandbox's own, which never changes.
static UMASKS: Locked<[u32; 2]> = Locked::new([0; 2]);

fn of(place: Result<Place>) -> Result<Cwd> {
    match place? {
        Place::Folder(index) => Ok(Cwd::Node(index)),
        Place::Below(below) => {
            let fd = below.open(O_PATH | O_DIRECTORY, 0)?;
            paths::check_access(&fd, X_OK, AT_EACCESS)?;
            Ok(Cwd::Local(File::direct(
                fd,
                Kind::Plain,
                O_PATH | O_DIRECTORY,
            )?))
        }
        Place::Absolute(..) | Place::Link(_) | Place::Layered(_) => Err(lookup::UNKNOWN),
    }
}

/// Tells those who look without the lock.
fn publish(cwd: &Cwd) {
    held::set_working_directory(cwd);
    shortcut::set_working_directory(match cwd {
        Cwd::Local(folder) => Some(folder),
        _ => None,
    });
}

pub fn init(path: Option<&[u8]>) {
    UMASKS.replace([link::setting(Setting::Umask) as u32 & 0o777; 2]);
    card::add(Part::Umask, &[card::extent(UMASKS.as_ptr())]);
    held::set_working_directory(&Cwd::First);
    if let Some(Ok(cwd)) = path.map(|path| of(lookup::from_node(ROOT, path, true))) {
        publish(&cwd);
        CURRENT.replace(cwd);
        GUESS.replace(path.map(Vec::from));
    }
}

#[inline]
pub fn get() -> Cwd {
    CURRENT.borrow().clone()
}

/// Its file, if it is local.
pub fn file() -> Option<Rc<File>> {
    match get() {
        Cwd::Local(folder) => Some(folder),
        _ => None,
    }
}

pub fn is_remote() -> bool {
    matches!(*CURRENT.borrow(), Cwd::Remote(_))
}

/// In a child: puts the file's copy in its place.
pub fn after_fork(copy: impl Fn(&File) -> Option<Rc<File>>) {
    if let Some(folder) = file().and_then(|it| copy(&it)) {
        core::mem::forget(CURRENT.replace(Cwd::Local(folder)));
    }
}

/// Brings a delegate that the zygote has just made up to date.
pub fn tell_delegate() {
    let [mask, first] = *UMASKS.borrow();
    if mask != first {
        let _ = link::call(request::Umask { mask });
    }
    let _ = match get() {
        _ if !*HAS_MOVED.borrow() => Ok(()),
        Cwd::Local(folder) => folder.call(request::Chdir {}),
        Cwd::Node(index) => {
            let path = [&lookup::path_of(index)[..], b"/"].concat();
            Slot::take().call_at(CWD, &path, request::Chdir {})
        }
        Cwd::First | Cwd::Remote(_) => Ok(()),
    };
}

/// `chdir`, or without a path `fchdir`.
pub fn change(place: &PathRef) -> Result {
    let (start, path) = place.parts();
    let found = of(lookup::find(
        start,
        if path.is_empty() { b"." } else { path },
        true,
    ));
    let cwd = match found {
        Ok(cwd) if !link::is_connected() => cwd,
        // A later delegate takes it from us, but this one must be told.
        found => {
            place.call(request::Chdir {})?;
            let local = || PathRef::within(None, b".").open_on_host(O_PATH | O_DIRECTORY, 0);
            match found {
                Ok(cwd) => cwd,
                Err(_) => (link::is_direct().then(local))
                    .and_then(|it| it.ok().filter(|it| it.local().is_some()))
                    .map_or_else(|| Cwd::Remote(Origin::of(start, path)), Cwd::Local),
            }
        }
    };
    let guess = match (start, GUESS.take()) {
        _ if path.starts_with(b"/") => Some(normal(Vec::new(), path)),
        (None, Some(old)) => Some(normal(old, path)),
        _ => None,
    };
    GUESS.replace(guess);
    publish(&cwd);
    CURRENT.replace(cwd);
    HAS_MOVED.replace(true);
    Ok(0)
}

/// Where a path would lead from `base` if it had no link in it.
fn normal(mut base: Vec<u8>, path: &[u8]) -> Vec<u8> {
    base.truncate(base.len() - usize::from(base.ends_with(b"/")));
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => base.truncate(base.iter().rposition(|&byte| byte == b'/').unwrap_or(0)),
            name => base.extend(b"/".iter().chain(name)),
        }
    }
    base
}

/// Its path, if that can be told without the delegate.
pub fn path() -> Option<Vec<u8>> {
    let folder = match get() {
        Cwd::Node(ROOT) => return Some(b"/".into()),
        Cwd::Node(index) => return Some(lookup::path_of(index)),
        Cwd::Local(folder) => folder,
        Cwd::First | Cwd::Remote(_) => return None,
    };
    let guess = GUESS
        .borrow()
        .clone()
        .filter(|it| it.len() < PATH_MAX as usize)?;
    let Ok(Place::Below(mut below)) = lookup::from_node(ROOT, &guess, true) else {
        return None;
    };
    below.scope = Scope::Plainly;
    let identity = |fd: &Fd| {
        let it = fd::status(fd.raw(), 0, STATX_INO | STATX_MNT_ID).ok()?;
        Some((
            it.stx_ino,
            it.stx_dev_major,
            it.stx_dev_minor,
            it.stx_mnt_id,
        ))
    };
    let is_there = identity(&below.open(O_PATH, 0).ok()?)? == identity(&folder.local()?.fd)?;
    (is_there && !lookup::has_link(&guess)).then_some(guess)
}

pub fn umask(mask: u32) -> Result {
    let mask = mask & 0o777;
    if link::is_connected() {
        link::call(request::Umask { mask })?;
    }
    Ok(core::mem::replace(&mut UMASKS.borrow_mut()[0], mask) as usize)
}

/// Fails unless the sandbox's own umask does to a mode what the program's would.
#[inline]
pub fn check_mode(mode: u32) -> Result<()> {
    let [program, own] = *UMASKS.borrow();
    (mode & (program ^ own) == 0)
        .then_some(())
        .ok_or::<Errno>(lookup::UNKNOWN)
}
