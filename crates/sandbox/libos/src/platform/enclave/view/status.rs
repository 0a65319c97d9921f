//! `stat` and its kin, for what is served here.

use limen_protocol::join;
use limen_volume::{BLOCK, Kind, MAX_NAME};
use linux_raw_sys::general::*;

use super::table::{self, Node};
use super::walk::Place;
use crate::sys::{self, paths};
use crate::{Errno, Result, user};

/// The major device numbers of what is signed, and of the encrypted folders. Both are for local use.
const MAJOR: [u32; 2] = [240, 241];
/// That of /dev/null and its kin.
const MEMORY_DEVICES: u32 = 1;
/// The type of file system that what is signed claims to be on.
const ROMFS_MAGIC: u64 = 0x7275;
const SECOND: i64 = 1_000_000_000;

#[derive(Default)]
pub struct Status {
    pub mode: u32,
    pub size: u64,
    /// Major and minor.
    device: [u32; 2],
    special_device: [u32; 2],
    pub inode: u64,
    links: u32,
    owner: [u32; 2],
    /// Of access, modification and change.
    times: [i64; 3],
}

/// The type's bits of a mode.
pub fn file_type(node: Node) -> u32 {
    match node {
        Node::Folder | Node::Host { .. } | Node::Encrypted(..) => S_IFDIR,
        Node::Pinned(_) => S_IFREG,
        Node::Link(_) | Node::Program => S_IFLNK,
        Node::Device(_) => S_IFCHR,
    }
}

/// The program's effective user and group, which own all that is encrypted.
pub fn owner() -> [u32; 2] {
    sys::ids().map(|[_, effective, _]| effective)
}

impl Status {
    pub fn of(place: &Place) -> Result<Self> {
        let mut it = Self {
            mode: file_type(place.node),
            device: [MAJOR[0], 0],
            inode: table::number(&place.path),
            links: 1,
            ..Self::default()
        };
        match place.node {
            Node::Folder | Node::Host { .. } => it.mode |= 0o555,
            Node::Pinned(contents) => {
                it.mode |= if contents.is_executable { 0o555 } else { 0o444 };
                it.size = contents.size;
                it.times = [(contents.modified as i64).saturating_mul(SECOND); 3];
            }
            Node::Link(_) | Node::Program => {
                it.mode |= 0o777;
                it.size = place.target()?.map_or(0, |target| target.len() as u64);
            }
            Node::Device(device) => {
                it.mode |= 0o666;
                it.special_device = [MEMORY_DEVICES, device as u32];
            }
            Node::Encrypted(folder, number) => {
                let found = folder.attributes(number)?;
                it.mode = found.kind as u32 | found.permissions;
                it.size = if found.kind == Kind::Folder {
                    BLOCK as u64
                } else {
                    found.size
                };
                (it.device, it.inode) = ([MAJOR[1], folder.device()], number);
                (it.links, it.owner, it.times) = (found.links, owner(), found.times);
            }
        }
        Ok(it)
    }

    pub fn file_type(&self) -> u32 {
        self.mode & S_IFMT
    }

    /// Its device and its inode, as `stat` gives them.
    pub fn key(&self) -> (u64, u64) {
        (encode_device(self.device), self.inode)
    }

    fn sectors(&self) -> u64 {
        self.size.next_multiple_of(BLOCK as u64) / 512
    }

    fn timespecs(&self) -> [[u64; 2]; 3] {
        (self.times).map(|it| [it.div_euclid(SECOND) as u64, it.rem_euclid(SECOND) as u64])
    }

    pub fn store_stat(&self, to: usize) -> Result {
        let mut words = [0; size_of::<stat>() / 8];
        words[..9].copy_from_slice(&[
            encode_device(self.device),
            self.inode,
            self.links.into(),
            join(self.mode, self.owner[0]),
            self.owner[1].into(),
            encode_device(self.special_device),
            self.size,
            BLOCK as u64,
            self.sectors(),
        ]);
        words[9..15].copy_from_slice(self.timespecs().as_flattened());
        user::write_all(to, &words).map(|()| 0)
    }

    pub fn store_statx(&self, to: usize) -> Result {
        let [accessed, modified, changed] = self.timespecs();
        let mut words = [0; size_of::<statx>() / 8];
        words[..7].copy_from_slice(&[
            join(STATX_BASIC_STATS, BLOCK as u32),
            0,
            join(self.links, self.owner[0]),
            join(self.owner[1], self.mode),
            self.inode,
            self.size,
            self.sectors(),
        ]);
        let devices = [self.special_device, self.device].map(|[major, minor]| join(major, minor));
        words[8..18].copy_from_slice([accessed, [0; 2], changed, modified, devices].as_flattened());
        user::write_all(to, &words).map(|()| 0)
    }
}

fn encode_device([major, minor]: [u32; 2]) -> u64 {
    let (major, minor) = (u64::from(major), u64::from(minor));
    (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12)
}

/// An encrypted folder has the room that the host says it has.
pub fn store_statfs(place: &Place, to: usize) -> Result {
    const READ_ONLY: u64 = 1;
    const FLAGS_ARE_VALID: u64 = 0x20;
    if let Node::Encrypted(..) = place.node {
        return paths::statfs(paths::PathRef::within(None, &place.path), to);
    }
    let mut words = [0; size_of::<statfs>() / 8];
    words[..2].copy_from_slice(&[ROMFS_MAGIC, BLOCK as u64]);
    words[8..11].copy_from_slice(&[MAX_NAME as u64, BLOCK as u64, READ_ONLY | FLAGS_ARE_VALID]);
    user::write_all(to, &words).map(|()| 0)
}

/// `access`.
pub fn check_access(place: &Place, wanted: u32) -> Result<()> {
    match place.node {
        _ if wanted & !(R_OK | W_OK | X_OK) != 0 => Err(Errno::EINVAL),
        Node::Encrypted(folder, number) => folder.check_access(number, wanted),
        Node::Folder | Node::Pinned(_) if wanted & W_OK != 0 => Err(Errno::EROFS),
        _ if wanted & !Status::of(place)?.mode != 0 => Err(Errno::EACCES),
        _ => Ok(()),
    }
}
