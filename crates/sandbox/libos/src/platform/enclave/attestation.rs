//! /dev/attestation, through which the program gets reports and quotes for data of its own.
//! The files have the names and contents that Gramine's have.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use limen_attest::exchange::is_reserved;
use limen_protocol::call::{CWD, HERE};
use limen_protocol::request;
use linux_raw_sys::general::*;
use sgx_isa::Targetinfo;

use super::{keys, service};
use crate::files::file::{File, Handle};
use crate::files::table;
use crate::files::virtual_file::VirtualFile;
use crate::link::Slot;
use crate::lock::Locked;
use crate::sys::warn;
use crate::user::{self, Buffers};
use crate::{Errno, Result};

const FOLDER: &[u8] = b"/dev/attestation";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Node {
    Folder,
    Type,
    OwnTarget,
    Quote,
    Report,
    Target,
    Data,
}

const FILES: [(&str, Node); 6] = [
    ("attestation_type", Node::Type),
    ("my_target_info", Node::OwnTarget),
    ("quote", Node::Quote),
    ("report", Node::Report),
    ("target_info", Node::Target),
    ("user_report_data", Node::Data),
];

/// What the next report holds. It is never [reserved](is_reserved).
static DATA: Locked<[u8; 64]> = Locked::new([0; 64]);
/// Whom the next report is for.
static TARGET: Locked<[u8; 512]> = Locked::new([0; 512]);

/// One of them, open.
pub struct Open {
    node: Node,
    /// What it held when it was opened.
    bytes: Vec<u8>,
    /// In the folder, the number of the next entry.
    offset: Cell<u64>,
}

impl Node {
    fn contents(self) -> Result<Vec<u8>> {
        let data = *DATA.borrow();
        Ok(match self {
            Self::Folder => Vec::new(),
            Self::Type => b"dcap".into(),
            Self::OwnTarget => AsRef::<[u8]>::as_ref(&Targetinfo::from(keys::identity())).into(),
            Self::Quote => service::quote(&data).map_err(|why| {
                warn(format_args!("the enclave can get no quote: {why}"));
                Errno::EIO
            })?,
            Self::Report => {
                let target = Targetinfo::try_copy_from(&*TARGET.borrow()).ok_or(Errno::EINVAL)?;
                AsRef::<[u8]>::as_ref(&keys::report(&target, &data)).into()
            }
            Self::Target => TARGET.borrow().to_vec(),
            Self::Data => data.into(),
        })
    }

    /// Makes a file whose shell, which answers `fstat`, is one that the host has.
    fn file(self, flags: u32, bytes: Vec<u8>) -> Result<Rc<File>> {
        let (path, shell_flags): (&[u8], _) = match self {
            Self::Folder => (b"/dev", O_PATH),
            _ => (b"/dev/null", O_RDWR),
        };
        let handle = Handle::take()?;
        let request = request::Open {
            new: handle.as_new(),
            flags: shell_flags,
            mode: 0,
        };
        let opened = Slot::take().call_at(CWD, path, request)?;
        let file = File::new(handle, opened, 0);
        file.flags.set(flags & (O_ACCMODE | O_PATH));
        let (node, offset) = (self, Cell::new(0));
        file.make_virtual(Open {
            node,
            bytes,
            offset,
        });
        Ok(file)
    }
}

/// If a path from `dir` is below /dev/attestation: a file that stands for it in calls.
pub fn served_path(dir: i32, path: &[u8]) -> Result<Option<Rc<File>>> {
    let is_folder = |dir: Rc<File>| {
        dir.downcast()
            .is_some_and(|it: &Open| it.node == Node::Folder)
    };
    let rest = match path.strip_prefix(FOLDER) {
        Some(rest @ ([] | [b'/', ..])) => rest,
        _ if dir >= 0
            && !matches!(path, [] | [b'/', ..])
            && table::get(dir).is_ok_and(is_folder) =>
        {
            path
        }
        _ => return Ok(None),
    };
    let mut names = rest
        .split(|&it| it == b'/')
        .filter(|it| !matches!(it, [] | [b'.']));
    let node = match (names.next(), names.next()) {
        (None, _) => Node::Folder,
        (Some(name), None) => {
            FILES
                .iter()
                .find(|it| it.0.as_bytes() == name)
                .ok_or(Errno::ENOENT)?
                .1
        }
        _ => return Err(Errno::ENOENT),
    };
    node.file(O_PATH, Vec::new()).map(Some)
}

impl Open {
    /// Opens it again.
    pub fn reopen(&self, flags: u32) -> Result<Rc<File>> {
        let writes = flags & O_ACCMODE != O_RDONLY;
        match self.node {
            _ if flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL => Err(Errno::EEXIST),
            Node::Folder if writes => Err(Errno::EISDIR),
            node if node != Node::Folder && flags & O_DIRECTORY != 0 => Err(Errno::ENOTDIR),
            Node::Type | Node::OwnTarget | Node::Quote | Node::Report if writes => {
                Err(Errno::EACCES)
            }
            node if flags & O_PATH != 0 => node.file(flags, Vec::new()),
            node => node.file(flags, node.contents()?),
        }
    }

    /// Runs `transfer` at an offset, which may be [`HERE`].
    fn at(&self, offset: u64, transfer: impl FnOnce(usize) -> Result) -> Result {
        if offset != HERE {
            return transfer(offset as usize);
        }
        let start = self.offset.get();
        transfer(start as usize).inspect(|&count| self.offset.set(start + count as u64))
    }
}

/// `old` after a write. One at the start begins a new value, whose rest is zeroes.
fn written<const N: usize>(old: [u8; N], from: &Buffers, at: usize) -> Result<[u8; N]> {
    let mut new = if at == 0 { [0; N] } else { old };
    let place = new.get_mut(at..).and_then(|it| it.get_mut(..from.len()));
    from.load(0, place.ok_or(Errno::EFBIG)?).map(|()| new)
}

impl VirtualFile for Open {
    fn as_any(&self) -> &dyn core::any::Any {
        self
    }

    fn read(&self, _: &File, to: &Buffers, offset: u64) -> Result {
        if self.node == Node::Folder {
            return Err(Errno::EISDIR);
        }
        self.at(offset, |at| {
            let rest = self.bytes.get(at..).unwrap_or_default();
            let count = rest.len().min(to.len());
            to.store(&rest[..count], 0).map(|()| count)
        })
    }

    fn write(&self, _: &File, from: &Buffers, offset: u64) -> Result {
        self.at(offset, |at| {
            if self.node == Node::Target {
                let new = written(*TARGET.borrow(), from, at)?;
                TARGET.replace(new);
                return Ok(from.len());
            }
            let new = written(*DATA.borrow(), from, at)?;
            if is_reserved(&new) {
                warn(format_args!(
                    "refused report data that would pass for the exchange with the owner"
                ));
                return Err(Errno::EPERM);
            }
            DATA.replace(new);
            Ok(from.len())
        })
    }

    fn seek(&self, offset: i64, whence: u32) -> Result {
        let from = match whence {
            SEEK_SET => 0,
            SEEK_CUR => self.offset.get() as i64,
            SEEK_END => self.bytes.len() as i64,
            _ => return Err(Errno::EINVAL),
        };
        let to = from.checked_add(offset).filter(|&to| to >= 0);
        self.offset.set(to.ok_or(Errno::EINVAL)? as u64);
        Ok(self.offset.get() as usize)
    }

    /// Gives one entry at a time.
    fn list(&self, to: usize, room: usize) -> Result {
        if self.node != Node::Folder {
            return Err(Errno::ENOTDIR);
        }
        let Some((name, _)) = FILES.get(self.offset.get() as usize) else {
            return Ok(0);
        };
        let (next, len) = (self.offset.get() + 1, (20 + name.len()).next_multiple_of(8));
        let [number, size] = [next.to_ne_bytes(), (len as u64).to_le_bytes()];
        let mut record = [
            &number[..],
            &number,
            &size[..2],
            &[DT_CHR as u8],
            name.as_bytes(),
        ]
        .concat();
        record.resize(len, 0);
        user::write_all(
            to,
            record
                .get(..)
                .filter(|_| len <= room)
                .ok_or(Errno::EINVAL)?,
        )?;
        self.offset.set(next);
        Ok(len)
    }
}
