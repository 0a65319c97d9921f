//! A descriptor together with what the policy says of it.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Stat, StatxFlags, fstatfs, makedev, openat, statx,
};
use rustix::io::Result;

pub use crate::dirs::proc_fd_path;
use crate::fault::{self, Fault};
use crate::lock;
use crate::overlay::Position;

/// What may be done to a file, or to all that is in a folder. Each level includes the lower ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// It seems missing.
    Hidden,
    None,
    Read,
    /// Write its contents, but change neither its names nor its attributes.
    Device,
    Write,
}

/// Where a file's changes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    Host,
    /// Nowhere: the user has taken access to it away.
    Restricted,
    /// To a folder that goes when the run ends.
    Private,
    /// To the store of the tree's overlay of this index.
    Overlay(usize),
}

/// What a file system is like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Local,
    /// Any call can wait for a server.
    Remote,
    /// Its files are made up as they are read.
    Synthetic,
    /// As `Synthetic`, and never walked: it leads into other processes.
    Proc,
}

impl Storage {
    pub fn of(file: impl AsFd) -> Result<Self> {
        Ok(match fstatfs(file)?.f_type {
            0x9fa0 => Self::Proc,
            // FUSE, NFS, SMB, CIFS, SMB2, 9P, Ceph, Coda, AFS, kAFS, Lustre, GFS2, OCFS2
            0x6573_5546 | 0x6969 | 0x517b | 0xff53_4d42 | 0xfe53_4d42 | 0x0102_1997
            | 0x00c3_6400 | 0x7375_7245 | 0x5346_414f | 0x6b41_4653 | 0x0bd0_0bd0 | 0x0116_1970
            | 0x7461_636f => Self::Remote,
            // sysfs, cgroup, cgroup2, debugfs, tracefs, securityfs, configfs, selinuxfs,
            // efivarfs, bpf, mqueue, binfmt_misc, nsfs
            0x6265_6572 | 0x0027_e0eb | 0x6367_7270 | 0x6462_6720 | 0x7472_6163 | 0x7363_6673
            | 0x6265_6570 | 0xf97c_ff8c | 0xde5e_81e4 | 0xcafe_4a11 | 0x1980_0202 | 0x4249_4e4d
            | 0x6e73_6673 => Self::Synthetic,
            _ => Self::Local,
        })
    }
}

/// Remembers which mounts are not remote, as asking one that is can wait.
#[derive(Default)]
pub struct Mounts(pub(crate) Mutex<HashSet<(u64, u64)>>);

impl Mounts {
    const REMEMBERED: usize = 4096;

    pub fn storage(
        &self,
        file: impl AsFd,
        id: Identity,
        may_block: bool,
    ) -> fault::Result<Storage> {
        let mount = (id.mount, id.device);
        if !may_block && !lock(&self.0).contains(&mount) {
            return Err(Fault::Blocks);
        }
        let storage = Storage::of(file)?;
        let mut known = lock(&self.0);
        if storage != Storage::Remote && known.len() < Self::REMEMBERED {
            known.insert(mount);
        }
        Ok(storage)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub mount: u64,
    pub device: u64,
    pub inode: u64,
}

/// What a walk needs to know of a file.
#[derive(Clone, Copy, Debug)]
pub struct Meta {
    pub kind: FileType,
    pub id: Identity,
    pub owner: u32,
    pub mode: Mode,
    /// Tells apart files that had the same inode number in turn.
    pub birth_time: (i64, u32),
    pub is_mount: bool,
    /// A device's major number.
    pub major: u32,
}

impl Meta {
    /// It asks no server.
    pub fn of(file: impl AsFd) -> Result<Self> {
        use StatxFlags as Want;
        let want = Want::TYPE | Want::MODE | Want::UID | Want::INO | Want::BTIME | Want::MNT_ID;
        let stat = statx(
            file,
            c"",
            AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
            want,
        )?;
        Ok(Self {
            kind: FileType::from_raw_mode(stat.stx_mode.into()),
            id: Identity {
                mount: stat.stx_mnt_id,
                device: makedev(stat.stx_dev_major, stat.stx_dev_minor),
                inode: stat.stx_ino,
            },
            owner: stat.stx_uid,
            mode: Mode::from_raw_mode(stat.stx_mode.into()),
            birth_time: (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec),
            is_mount: stat
                .stx_attributes
                .contains(rustix::fs::StatxAttributes::MOUNT_ROOT),
            major: stat.stx_rdev_major,
        })
    }

    /// Enough for the handle of a regular file. It lacks the mount and the time of birth.
    pub fn of_plain(status: &Stat) -> Self {
        Self {
            kind: FileType::RegularFile,
            id: Identity {
                mount: 0,
                device: status.st_dev,
                inode: status.st_ino,
            },
            owner: status.st_uid,
            mode: Mode::from_raw_mode(status.st_mode),
            birth_time: (0, 0),
            is_mount: false,
            major: 0,
        }
    }

    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }
}

/// Takes hold of one name in a folder, without opening or following it.
pub fn open_path(folder: impl AsFd, name: &[u8]) -> Result<(OwnedFd, Meta)> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let fd = openat(folder, name, flags, Mode::empty())?;
    let meta = Meta::of(&fd)?;
    Ok((fd, meta))
}

#[derive(Clone, Debug)]
pub struct FileRef {
    pub fd: Arc<OwnedFd>,
    pub access: Access,
    pub storage: Storage,
    /// Where it is in the policy's tree, if it is there.
    pub node: Option<usize>,
    pub area: Area,
    /// Set for an overlay's lower files and merged folders. Their access is `Read`.
    pub position: Option<Arc<Position>>,
}

impl FileRef {
    /// Something that is not in the tree.
    pub fn new(fd: OwnedFd, access: Access, storage: Storage) -> Self {
        Self {
            fd: Arc::new(fd),
            access,
            storage,
            node: None,
            area: Area::Host,
            position: None,
        }
    }

    /// Something in this folder, on the same mount.
    pub fn child(&self, fd: OwnedFd) -> Self {
        Self {
            area: self.area,
            ..Self::new(fd, self.access, self.storage)
        }
    }

    /// Whether it may be examined, and entered if it is a folder.
    pub fn is_visible(&self) -> bool {
        self.access >= Access::Read || self.node.is_some()
    }
}

impl AsFd for FileRef {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
