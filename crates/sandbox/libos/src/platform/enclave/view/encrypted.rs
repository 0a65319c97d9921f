//! The encrypted folders: opening their volumes with the right key, and taking turns at them.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::{Cell, OnceCell, RefCell};

use limen_protocol::call::CWD;
use limen_protocol::request::{self, OtherHandle};
use limen_volume::{
    Attributes, BLOCK, Error, FILE_NAME, KeySource, Keys, Kind, NEW_FILE_NAME, Options, OwnerKey,
    ROOT,
};
use linux_raw_sys::general::*;

use super::locks::Locks;
use super::mappings::Mapping;
use super::volume_file::{self, VolumeFile};
use super::{table, terms};
use crate::files::file::File;
use crate::link::Slot;
use crate::platform::enclave::keys::{self, Refusal, Versions};
use crate::runtime::{OWN_FAILURE, fatal};
use crate::sys::paths::PathRef;
use crate::sys::{self, warn};
use crate::task::wait::Mutex;
use crate::task::{time, timer};
use crate::{Errno, Result};

pub type Volume = limen_volume::Volume<VolumeFile>;

/// A folder's cache gets this share of the enclave, within these counts of blocks.
const CACHE: (usize, usize, usize) = (16, 64, 64 << 10);
/// How long to wait for another run to let go of a folder, and between two tries, in nanoseconds.
const LOCK_WAIT: (u64, u64) = (10_000_000_000, 10_000_000);

#[derive(Default)]
pub struct Folder {
    path: &'static [u8],
    /// It has a key that nobody keeps, and a file with no name.
    is_temporary: bool,
    /// Held across each use of `volume`, which may wait for the host.
    mutex: Mutex,
    volume: RefCell<Option<Volume>>,
    /// The host's folder, whose `flock` keeps other runs out.
    locked: OnceCell<Rc<File>>,
    /// Inodes whose open files went where waiting was not possible.
    pub released: RefCell<Vec<u64>>,
    pub locks: Locks,
    pub mappings: RefCell<Vec<Mapping>>,
    /// Held while one of those is made.
    pub mapping_mutex: Mutex,
    /// How often the contents of a file have changed.
    pub changes: Cell<u64>,
    /// A kill now would lose something.
    is_uncommitted: Cell<bool>,
}

/// The CPU's keys for this signer and product.
struct SealingKeys;

impl Keys for SealingKeys {
    fn current(&self) -> KeySource {
        let Versions { cpu, enclave } = keys::versions();
        KeySource::Sealed { cpu, enclave }
    }

    fn secret(&self, source: KeySource, salt: &[u8; 32]) -> Result<Vec<u8>, Error> {
        let KeySource::Sealed { cpu, enclave } = source else {
            return Err(Error::Key(
                "it needs its owner's key, and the manifest has no enclave.owner",
            ));
        };
        let key = keys::sealing_key(Versions { cpu, enclave }, salt);
        key.map(Vec::from).map_err(|refusal| {
            Error::Key(match refusal {
                Refusal::NewerEnclave => {
                    "an enclave with a higher enclave.security_version has sealed it"
                }
                Refusal::NewerCpu => "it was sealed on a CPU with newer microcode",
            })
        })
    }
}

fn options() -> Options {
    Options {
        cache: (terms::config().size as usize / BLOCK / CACHE.0).clamp(CACHE.1, CACHE.2),
        is_writable: true,
    }
}

fn open_on_host(path: &[u8], flags: u32) -> Result<Rc<File>, Error> {
    loop {
        match PathRef::within(None, path).open(flags, 0o600) {
            Err(Errno::ERESTARTSYS) => {}
            result => return result.map_err(Error::Host),
        }
    }
}

impl Folder {
    pub fn new(path: &'static [u8]) -> Self {
        Self {
            path,
            ..Self::default()
        }
    }

    pub fn temporary(path: &'static [u8]) -> Self {
        Self {
            is_temporary: true,
            ..Self::new(path)
        }
    }

    fn name(&self) -> String {
        String::from_utf8_lossy(self.path).into()
    }

    /// Its `st_dev`.
    pub fn device(&self) -> u32 {
        table::number(self.path) as u32
    }

    fn lock_on_host(&self) -> Result<&Rc<File>, Error> {
        if let Some(folder) = self.locked.get() {
            return Ok(folder);
        }
        let folder = open_on_host(self.path, O_RDONLY | O_DIRECTORY)?;
        let (deadline, operation) = (time::after(LOCK_WAIT.0), LOCK_EX | LOCK_NB);
        loop {
            match folder.call(request::Flock { operation }) {
                Ok(()) => return Ok(self.locked.get_or_init(|| folder)),
                Err(Errno::EAGAIN) if time::has_passed(deadline) => {
                    return Err(Error::Key("it is locked, since another run is using it"));
                }
                Err(Errno::EAGAIN) => timer::block_until(time::after(LOCK_WAIT.1)),
                Err(errno) => return Err(Error::Host(errno)),
            }
        }
    }

    /// Opens its volume, or makes one that gets its name when it is whole.
    fn open(&self, keys: &dyn Keys) -> Result<Volume, Error> {
        let folder = self.lock_on_host()?;
        let [path, new] =
            [FILE_NAME, NEW_FILE_NAME].map(|it| [self.path, b"/", it.as_bytes()].concat());
        let is_temporary = false;
        match open_on_host(&path, O_RDWR) {
            // An empty folder is a state that the owner may never have meant the program to see.
            Err(Error::Host(Errno::ENOENT)) if keys.current() == KeySource::Owner => {
                return Err(Error::Key(
                    "it has no volume; make one with `limen encrypt`, from an empty folder if need be",
                ));
            }
            Err(Error::Host(Errno::ENOENT)) => {}
            file => {
                let file = file?;
                let mut volume = Volume::open(VolumeFile { file, is_temporary }, keys, options())?;
                return self.check_label(&mut volume, false).map(|()| volume);
            }
        }
        let file = open_on_host(&new, O_RDWR | O_CREAT | O_TRUNC)?;
        let mut volume = Volume::create(VolumeFile { file, is_temporary }, keys, options())?;
        self.check_label(&mut volume, true)?;
        let mut slot = Slot::take();
        slot.put(new.len(), &path);
        let (to_len, to_dir, flags) = (path.len(), OtherHandle(CWD), 0);
        (PathRef::within(None, &new).call_in(
            &mut slot,
            request::Rename {
                to_len,
                to_dir,
                flags,
            },
        ))
        .and_then(|()| folder.call(request::Fsync { data_only: false }))
        .map_err(Error::Host)?;
        let name = self.name();
        warn(format_args!("the encrypted folder {name} is new and empty"));
        Ok(volume)
    }

    /// All of an enclave's volumes have the same key, so only their labels keep the host from
    /// swapping them. A lone one can be renamed.
    fn check_label(&self, volume: &mut Volume, is_new: bool) -> Result<(), Error> {
        let name = self.path.rsplit(|&byte| byte == b'/').next();
        let label = limen_volume::label_of(name.unwrap_or_default());
        if volume.label() == label {
            return Ok(());
        } else if !is_new && kept().count() > 1 {
            return Err(Error::Key(
                "it was made under another name, and an enclave with several folders tells them apart by their names",
            ));
        }
        volume.set_label(label)?;
        volume.sync()
    }

    fn open_temporary(&self) -> Result<Volume, Error> {
        let (file, is_temporary) = (open_on_host(self.path, O_RDWR | O_TMPFILE)?, true);
        let key = OwnerKey(volume_file::random());
        let mut volume = Volume::create(VolumeFile { file, is_temporary }, &key, options())?;
        volume.set_permissions(ROOT, 0o1777).map(|()| volume)
    }

    /// Uses its volume. If that is damaged the run ends: a program could take an error for an
    /// absence, and the host could then choose what it does without.
    pub fn with<T>(&self, work: impl FnOnce(&mut Volume) -> Result<T, Error>) -> Result<T> {
        let _turn = self.mutex.lock();
        self.with_turn(work).map_err(|error| self.errno(error))
    }

    /// The caller has the mutex.
    fn with_turn<T>(&self, work: impl FnOnce(&mut Volume) -> Result<T, Error>) -> Result<T, Error> {
        let mut volume = self.volume.borrow_mut();
        if volume.is_none() && self.is_temporary {
            *volume = Some(self.open_temporary()?);
        }
        let volume = volume.as_mut().ok_or(Errno::ENOKEY)?;
        for number in self.released.take() {
            volume.release(number)?;
        }
        let result = work(volume);
        (self.is_uncommitted).set(!self.is_temporary && volume.has_changes());
        result
    }

    fn errno(&self, error: Error) -> Errno {
        let Error::Errno(errno) = error else {
            let name = self.name();
            fatal(
                OWN_FAILURE,
                format_args!("cannot use the encrypted folder {name}: {error}"),
            )
        };
        errno
    }

    /// As [`Self::with`], for a change that is to survive a kill.
    pub fn change<T>(&self, work: impl FnOnce(&mut Volume) -> Result<T, Error>) -> Result<T> {
        self.with(|volume| {
            let result = work(volume)?;
            if !self.is_temporary {
                volume.commit()?;
            }
            Ok(result)
        })
    }

    /// `fsync` of one inode, or `syncfs`.
    pub fn sync(&self, inode: Option<u64>) -> Result<()> {
        if self.is_temporary {
            return Ok(());
        }
        self.with(|volume| {
            self.store_mappings(volume, inode)
                .and_then(|()| volume.sync())
        })
    }

    /// Whether it is a temporary folder that nothing has been put in. Paths that only lead through
    /// one do not have it made.
    fn is_unused(&self) -> bool {
        self.is_temporary && !self.mutex.is_held() && self.volume.borrow().is_none()
    }

    pub fn attributes(&self, number: u64) -> Result<Attributes> {
        if self.is_unused() {
            return Ok(Attributes {
                kind: Kind::Folder,
                permissions: 0o1777,
                links: 2,
                size: 0,
                times: [0; 3],
            });
        }
        self.with(|it| Ok(it.catalog().attributes(number)?))
    }

    pub fn lookup(&self, folder: u64, name: &[u8]) -> Result<Option<u64>> {
        if self.is_unused() {
            return Ok(None);
        }
        self.with(|it| match it.catalog().lookup(folder, name) {
            Err(Errno::ENOENT) => Ok(None),
            found => Ok(Some(found?)),
        })
    }

    /// The program owns all inodes, so the owner's bits count. `wanted` is as for `access`.
    pub fn check_access(&self, number: u64, wanted: u32) -> Result<()> {
        let it = self.attributes(number)?;
        let allowed = match sys::ids()[0][1] {
            0 if it.kind == Kind::Folder || it.permissions & 0o111 != 0 => R_OK | W_OK | X_OK,
            0 => R_OK | W_OK,
            _ => it.permissions >> 6,
        };
        (wanted & !allowed == 0).then_some(()).ok_or(Errno::EACCES)
    }
}

/// A folder's path within its volume.
pub fn path_in(volume: &Volume, mut number: u64) -> Result<Vec<u8>, Error> {
    let (catalog, mut names) = (volume.catalog(), Vec::new());
    while number != ROOT {
        let parent = catalog.parent(number)?;
        let entry = catalog.entries(parent)?.find(|it| it.1 == number);
        names.extend([entry.ok_or(Errno::ENOENT)?.0, b"/"]);
        number = parent;
    }
    names.reverse();
    Ok(names.concat())
}

/// Opens the manifest's folders with their owner's key, or without one with the sealing key.
/// It runs before the program does, and may be tried again.
pub fn unlock(key: Option<&[u8; 32]>) -> Result<(), String> {
    if !super::is_signed() {
        return Ok(());
    }
    let owner = key.map(|&key| OwnerKey(key));
    let keys = owner.as_ref().map_or(&SealingKeys as &dyn Keys, |it| it);
    for folder in kept() {
        let (name, opened) = (folder.name(), folder.open(keys));
        let volume = opened.map_err(|error| {
            let why = match error {
                Error::WrongKey if key.is_none() => {
                    "it was sealed on another CPU, or for another signer, enclave.product or debug setting".into()
                }
                _ => format!("{error}"),
            };
            format!("cannot open the encrypted folder {name}: {why}")
        })?;
        if volume.has_lost_commit() {
            warn(format_args!(
                "the last changes in the encrypted folder {name} were not synced and are incomplete, so it is as of its last sync"
            ));
        }
        folder.volume.replace(Some(volume));
    }
    Ok(())
}

/// The manifest's folders.
fn kept() -> impl Iterator<Item = &'static Folder> {
    table::folders().filter(|it| !it.is_temporary)
}

/// Whether the manifest has any.
pub fn are_any() -> bool {
    super::is_signed() && kept().next().is_some()
}

/// Whether [`commit_all`] has anything to do.
#[inline]
pub fn are_uncommitted() -> bool {
    table::folders().any(|it| it.is_uncommitted.get())
}

/// Hands the host all that the program has written, so that it survives a kill.
pub fn commit_all() {
    for folder in kept().filter(|it| it.is_uncommitted.get()) {
        // The space was reserved, and any other failure ends the run.
        _ = folder.with(Volume::commit);
    }
}

/// `sync`, which reports no error.
pub fn sync_all() {
    kept().for_each(|folder| _ = folder.sync(None));
}

/// Syncs all at the program's end. Its other threads get no further turn, so none can be told of
/// a change that is then lost.
pub fn finish_all() {
    for folder in kept() {
        core::mem::forget(folder.mutex.lock());
        let finished = folder.with_turn(|volume| {
            let stored = folder.store_mappings(volume, None);
            volume.finish().and(stored)
        });
        if let Err(error) = finished {
            let name = folder.name();
            fatal(
                OWN_FAILURE,
                format_args!("cannot write the encrypted folder {name}: {error}"),
            );
        }
    }
}
