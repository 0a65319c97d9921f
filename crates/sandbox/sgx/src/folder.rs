//! An encrypted folder outside an enclave: on its owner's machine, and before a run.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{
    DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink,
};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use limen_policy::quoted;
use limen_volume::{
    Attributes, Errno, Error, FILE_NAME, Host, Kind, NEW_FILE_NAME, Options, OwnerKey, ROOT,
    label_of,
};
use rustix::fs::{AtFlags, CWD, FlockOperation, Timespec, Timestamps};

/// The most bytes that are copied at once.
const CHUNK: usize = 64 << 10;
/// The most decrypted blocks in memory.
const CACHE: usize = 4 << 10;
const SECOND: i64 = 1_000_000_000;

type Volume = limen_volume::Volume<VolumeFile>;

struct VolumeFile(File);

fn errno(error: io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::new)
}

impl Host for VolumeFile {
    fn read(&mut self, offset: u64, to: &mut [u8]) -> Result<usize, Errno> {
        let mut done = 0;
        while done < to.len() {
            match self
                .0
                .read_at(&mut to[done..], offset + done as u64)
                .map_err(errno)?
            {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
    }

    fn write(&mut self, offset: u64, from: &[u8]) -> Result<(), Errno> {
        self.0.write_all_at(from, offset).map_err(errno)
    }

    fn size(&mut self) -> Result<u64, Errno> {
        Ok(self.0.metadata().map_err(errno)?.len())
    }

    /// No space is set aside, since here any failure ends the work.
    fn grow(&mut self, offset: u64, len: u64) -> Result<(), Errno> {
        self.shrink(offset + len)
    }

    fn shrink(&mut self, size: u64) -> Result<(), Errno> {
        self.0.set_len(size).map_err(errno)
    }

    fn sync(&mut self) -> Result<(), Errno> {
        self.0.sync_data().map_err(errno)
    }

    fn random(&mut self) -> [u8; 32] {
        let mut bytes = [0; 32];
        crate::owner::entropy(&mut bytes);
        bytes
    }

    fn now(&mut self) -> i64 {
        let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        since.as_nanos().try_into().unwrap_or(i64::MAX)
    }
}

/// Takes the lock that an enclave takes, until the result is dropped.
fn lock(folder: &Path, operation: FlockOperation) -> Result<File> {
    let locked = File::open(folder)?;
    match rustix::fs::flock(&locked, operation) {
        Err(rustix::io::Errno::WOULDBLOCK) => bail!("it is locked, since a run is using it"),
        result => result
            .map(|()| locked)
            .map_err(|it| io::Error::from(it).into()),
    }
}

/// A name in a folder that is yet to have a volume, other than those that hold nothing of a user's.
fn stray_name(folder: &Path) -> io::Result<Option<PathBuf>> {
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        if ![NEW_FILE_NAME, "lost+found", ".gitkeep", ".keep"]
            .iter()
            .any(|it| name == *it)
        {
            return Ok(Some(name.into()));
        }
    }
    Ok(None)
}

/// Before a run: makes a folder that is missing, and refuses one that has plain files in place of
/// a volume. The program would not see those, and their owner might take them for encrypted.
pub fn prepare_folder(folder: &Path) -> Result<()> {
    let prepare = || {
        DirBuilder::new().recursive(true).create(folder)?;
        match stray_name(folder)? {
            Some(name) if !folder.join(FILE_NAME).exists() => bail!(
                "it holds {}, which is not encrypted; start with an empty folder, or with one that `limen encrypt` has made",
                quoted(name)
            ),
            _ => Ok(()),
        }
    };
    prepare().with_context(|| format!("cannot use the encrypted folder {}", quoted(folder)))
}

/// Copies files into a volume.
struct Encryption {
    volume: Volume,
    /// The inodes of files that have more names, by their device and inode outside.
    linked: HashMap<(u64, u64), u64>,
    /// The folders that have been made, each with its inode.
    folders: Vec<(PathBuf, u64, Metadata)>,
}

impl Encryption {
    fn set_times(&mut self, number: u64, it: &Metadata) -> Result<()> {
        let times = [(it.atime(), it.atime_nsec()), (it.mtime(), it.mtime_nsec())];
        let times =
            times.map(|(seconds, part)| Some(seconds.saturating_mul(SECOND).saturating_add(part)));
        Ok(self.volume.set_times(number, times)?)
    }

    fn copy_contents(&mut self, path: &Path, number: u64) -> Result<()> {
        let (mut file, mut chunk, mut size) = (File::open(path)?, vec![0; CHUNK], 0);
        loop {
            let count = file.read(&mut chunk)?;
            if count == 0 {
                return Ok(self.volume.resize(number, size)?);
            } else if chunk[..count].iter().any(|&byte| byte != 0) {
                self.volume.write(number, size, &chunk[..count])?;
            }
            size += count as u64;
        }
    }

    fn add(&mut self, path: &Path, it: Metadata, folder: u64) -> Result<()> {
        let name = path.file_name().unwrap_or_default().as_bytes();
        if let Some(&number) = self.linked.get(&(it.dev(), it.ino())) {
            return Ok(self.volume.link(number, folder, name)?);
        } else if it.is_dir() {
            let number = self.volume.make(folder, name, Kind::Folder, it.mode())?;
            self.folders.push((path.into(), number, it));
            return Ok(());
        }
        let number = if it.is_symlink() {
            let target = fs::read_link(path)?;
            (self.volume).symlink(folder, name, target.as_os_str().as_bytes())?
        } else {
            ensure!(
                it.is_file(),
                "it is not a regular file, a folder or a symbolic link"
            );
            let number = self.volume.make(folder, name, Kind::File, it.mode())?;
            self.copy_contents(path, number).map(|()| number)?
        };
        if it.nlink() > 1 {
            self.linked.insert((it.dev(), it.ino()), number);
        }
        self.set_times(number, &it)
    }

    fn add_all(&mut self, from: &Path, it: Metadata) -> Result<()> {
        let context = |path: &Path| format!("cannot copy {}", quoted(path));
        if !it.is_dir() {
            return self.add(from, it, ROOT).with_context(|| context(from));
        }
        self.folders.push((from.into(), ROOT, it));
        while let Some((folder, number, it)) = self.folders.pop() {
            for entry in fs::read_dir(&folder).with_context(|| context(&folder))? {
                let path = entry.with_context(|| context(&folder))?.path();
                let found = path.symlink_metadata().with_context(|| context(&path))?;
                self.add(&path, found, number)
                    .with_context(|| context(&path))?;
            }
            self.set_times(number, &it)?;
        }
        Ok(())
    }
}

fn fill(key: &OwnerKey, from: &Path, it: Metadata, file: &Path) -> Result<()> {
    let folder = file.with_file_name("").canonicalize()?;
    let label = label_of(folder.file_name().unwrap_or_default().as_bytes());
    let mut options = OpenOptions::new();
    let file = options
        .read(true)
        .write(true)
        .create(true)
        .truncate(true)
        .open(file)?;
    let options = Options {
        cache: CACHE,
        is_writable: true,
    };
    let mut encryption = Encryption {
        volume: Volume::create(VolumeFile(file), key, options)?,
        linked: HashMap::new(),
        folders: Vec::new(),
    };
    encryption.volume.set_label(label)?;
    encryption.add_all(from, it)?;
    Ok(encryption.volume.finish()?)
}

/// Makes `to`, which is missing or empty, an encrypted folder that holds what the folder `from`
/// does, or the one file `from`. After a failure it has no volume.
pub fn encrypt(key: [u8; 32], from: &Path, to: &Path) -> Result<()> {
    let it = fs::metadata(from).with_context(|| format!("cannot read {}", quoted(from)))?;
    let is_new = !to.exists();
    let make = || {
        fs::create_dir_all(to)?;
        let is_inside = to.canonicalize()?.starts_with(from.canonicalize()?);
        ensure!(
            !is_inside,
            "it lies in {}, which is to be encrypted",
            quoted(from)
        );
        let folder = lock(to, FlockOperation::NonBlockingLockExclusive)?;
        if let Some(name) = stray_name(to)? {
            bail!("it is not empty: it holds {}", quoted(name));
        }
        let new = to.join(NEW_FILE_NAME);
        fill(&OwnerKey(key), from, it, &new).inspect_err(|_| _ = fs::remove_file(&new))?;
        fs::rename(&new, to.join(FILE_NAME))?;
        Ok(folder.sync_all()?)
    };
    let made = make().inspect_err(|_| _ = is_new.then(|| fs::remove_dir(to)));
    made.with_context(|| format!("cannot make the encrypted folder {}", quoted(to)))
}

/// Copies files out of a volume. Each is new, so no link that the volume holds is ever followed.
struct Decryption {
    volume: Volume,
    /// The first paths of inodes that have more names.
    linked: HashMap<u64, PathBuf>,
    /// The folders that have been made, each after the one that it is in.
    folders: Vec<(PathBuf, u64)>,
}

fn set_attributes(path: &Path, it: &Attributes) -> Result<()> {
    let [last_access, last_modification, _] = it.times.map(|time| Timespec {
        tv_sec: time.div_euclid(SECOND),
        tv_nsec: time.rem_euclid(SECOND),
    });
    let times = Timestamps {
        last_access,
        last_modification,
    };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).map_err(io::Error::from)?;
    if it.kind != Kind::Link {
        // What a program elsewhere has written must not become set-user-ID here.
        fs::set_permissions(path, Permissions::from_mode(it.permissions & 0o1777))?;
    }
    Ok(())
}

impl Decryption {
    fn attributes(&self, number: u64) -> Result<Attributes, Error> {
        Ok(self.volume.catalog().attributes(number)?)
    }

    fn copy_contents(&mut self, number: u64, size: u64, path: &Path) -> Result<()> {
        let file = (OpenOptions::new().write(true).create_new(true).mode(0o600)).open(path)?;
        let (mut chunk, mut offset) = (vec![0; CHUNK], 0);
        while let Some(start) = self.volume.next_data(number, offset)? {
            let count = self.volume.read(number, start, &mut chunk)?;
            file.write_all_at(&chunk[..count], start)?;
            offset = start + count as u64;
        }
        Ok(file.set_len(size)?)
    }

    fn add(&mut self, number: u64, path: &Path) -> Result<()> {
        let it = self.attributes(number)?;
        if let Some(first) = self.linked.get(&number) {
            return Ok(fs::hard_link(first, path)?);
        }
        match it.kind {
            Kind::Folder => {
                self.folders.push((path.into(), number));
                return Ok(DirBuilder::new().mode(0o700).create(path)?);
            }
            Kind::Link => symlink(OsStr::from_bytes(&self.volume.read_link(number)?), path)?,
            Kind::File => self.copy_contents(number, it.size, path)?,
        }
        if it.links > 1 {
            self.linked.insert(number, path.into());
        }
        set_attributes(path, &it)
    }

    fn add_all(&mut self, to: &Path) -> Result<()> {
        self.folders.push((to.into(), ROOT));
        let mut done = 0;
        while let Some((folder, number)) = self.folders.get(done).cloned() {
            let entries = self
                .volume
                .catalog()
                .entries(number)
                .map_err(Error::Errno)?;
            let entries =
                entries.map(|(name, number)| (folder.join(OsStr::from_bytes(name)), number));
            for (path, number) in entries.collect::<Vec<_>>() {
                let name = path.strip_prefix(to)?;
                (self.add(number, &path))
                    .with_context(|| format!("cannot copy {}", quoted(name)))?;
            }
            done += 1;
        }
        // Inner ones first, since a folder's mode may shut us out. The top one stays private.
        for (folder, number) in self.folders[1..].iter().rev() {
            set_attributes(folder, &self.attributes(*number)?)?;
        }
        Ok(())
    }
}

/// Makes `to`, which is missing or empty, a plain copy of the encrypted folder `from`, whole or
/// not at all. Says whether changes after the last sync were incomplete, and so are not in it.
pub fn decrypt(key: [u8; 32], from: &Path, to: &Path) -> Result<bool> {
    let open = || -> Result<_> {
        let locked = lock(from, FlockOperation::NonBlockingLockShared)?;
        let file = match File::open(from.join(FILE_NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => bail!("it has no {FILE_NAME}"),
            file => file?,
        };
        let options = Options {
            cache: CACHE,
            is_writable: false,
        };
        Ok((
            locked,
            Volume::open(VolumeFile(file), &OwnerKey(key), options)?,
        ))
    };
    let (_locked, volume) =
        open().with_context(|| format!("cannot open the encrypted folder {}", quoted(from)))?;
    let has_lost_commit = volume.has_lost_commit();
    let copy = || {
        let to = to.canonicalize().or_else(|_| std::path::absolute(to))?;
        let is_free = !to.exists() || fs::read_dir(&to)?.next().is_none();
        ensure!(is_free, "it is not empty");
        let is_inside = to
            .ancestors()
            .find_map(|it| it.canonicalize().ok())
            .unwrap_or_default()
            .starts_with(from.canonicalize()?);
        ensure!(!is_inside, "it lies in the encrypted folder");
        // An empty folder may be a mount point or someone's working directory, so it is kept.
        let (existed, above) = (to.exists(), to.parent().unwrap_or(&to));
        fs::create_dir_all(above)?;
        let mut new = tempfile::Builder::new();
        let new = new
            .prefix(".limen-decrypt-")
            .permissions(Permissions::from_mode(0o700));
        let new = new.tempdir_in(if existed { &to } else { above })?;
        let mut decryption = Decryption {
            volume,
            linked: HashMap::new(),
            folders: Vec::new(),
        };
        decryption.add_all(new.path())?;
        if !existed {
            return Ok(fs::rename(new.keep(), &to)?);
        }
        for entry in fs::read_dir(new.path())?.collect::<io::Result<Vec<_>>>()? {
            move_out(&entry.path(), &to.join(entry.file_name()))?;
        }
        Ok(())
    };
    copy().with_context(|| format!("cannot decrypt into {}", quoted(to)))?;
    Ok(has_lost_commit)
}

/// `rename`. A folder needs write permission for that, since its `..` changes.
fn move_out(from: &Path, to: &Path) -> io::Result<()> {
    let it = from.symlink_metadata()?;
    if !it.is_dir() {
        return fs::rename(from, to);
    }
    fs::set_permissions(from, Permissions::from_mode(0o700))?;
    fs::rename(from, to)?;
    fs::set_permissions(to, it.permissions())
}
