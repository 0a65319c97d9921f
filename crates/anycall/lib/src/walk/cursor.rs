//! The folders from the root to where the walk is: it turns records into events.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, SeekFrom};

use super::event::{Action, Entry, Event, FileType, Step};
use super::state::{ENTER, LEAVE, Record};
use crate::Stats;

struct Folder {
    /// Where its name starts and ends in the path.
    name: std::ops::Range<usize>,
    stat: libc::stat,
    /// Where to read on, once it has been closed.
    resume: i64,
}

pub struct Cursor<V> {
    visitor: V,
    path: Vec<u8>,
    folders: Vec<Folder>,
    /// The device and inode of each folder.
    ancestors: HashSet<(u64, u64)>,
    /// The depth of a folder whose contents the visitor is not to see, and whether it
    /// has seen that folder's `Enter`.
    pruned: Option<(usize, bool)>,
    pub stopped: bool,
}

pub fn open_folder(from: BorrowedFd, name: &[u8], stats: &mut Stats) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::io::retry_on_intr(|| {
        stats.plain(rustix::fs::openat(from, name, flags, Mode::empty()))
    })?)
}

impl<V: FnMut(Event) -> Step> Cursor<V> {
    pub fn new(visitor: V) -> Self {
        Self {
            visitor,
            path: Vec::new(),
            folders: Vec::new(),
            ancestors: HashSet::new(),
            pruned: None,
            stopped: false,
        }
    }

    /// The depth to which the routine should back out, if it is inside a pruned folder.
    pub fn pruned_depth(&self) -> Option<usize> {
        self.pruned.map(|(depth, _)| depth)
    }

    /// Appends a name to the innermost folder's path, and returns where it starts.
    fn name(&mut self, name: &[u8]) -> usize {
        self.path
            .truncate(self.folders.last().map_or(0, |folder| folder.name.end));
        if self.path.last().is_some_and(|&last| last != b'/') {
            self.path.push(b'/');
        }
        self.path.extend(name);
        self.path.len() - name.len()
    }

    /// Shows the visitor an event about the file at `path`, and returns whether to prune it.
    fn emit(
        &mut self,
        file_type: FileType,
        stat: Option<&libc::stat>,
        event: impl FnOnce(Entry) -> Event,
    ) -> bool {
        if self.stopped || self.pruned.is_some() {
            return false;
        }
        let path = Path::new(OsStr::from_bytes(&self.path));
        let step = (self.visitor)(event(Entry {
            path,
            depth: self.folders.len(),
            file_type,
            stat,
        }));
        self.stopped = step == Step::Stop;
        step == Step::Prune
    }

    /// Something that is not entered.
    pub fn other(
        &mut self,
        name: &[u8],
        file_type: FileType,
        stat: Option<&libc::stat>,
        failure: Option<(Action, io::Error)>,
    ) {
        self.name(name);
        self.emit(file_type, stat, |entry| match failure {
            Some((action, error)) => Event::Failed(entry, action, error),
            None => Event::Other(entry),
        });
    }

    // `Event::Enter` as a function would take one lifetime only.
    #[allow(clippy::redundant_closure)]
    pub fn enter(&mut self, name: &[u8], stat: &libc::stat) {
        let start = self.name(name);
        let depth = self.folders.len();
        if self.pruned.is_none() {
            if self.ancestors.insert((stat.st_dev, stat.st_ino)) {
                if self.emit(FileType::Directory, Some(stat), |entry| Event::Enter(entry)) {
                    self.pruned = Some((depth, true));
                }
            } else {
                let error = io::Error::from_raw_os_error(libc::ELOOP);
                self.emit(FileType::Directory, Some(stat), |entry| {
                    Event::Failed(entry, Action::Open, error)
                });
                self.pruned = Some((depth, false));
            }
        }
        self.folders.push(Folder {
            name: start..self.path.len(),
            stat: *stat,
            resume: 0,
        });
    }

    pub fn leave(&mut self, failure: Option<io::Error>) {
        let Folder { name, stat, .. } = self.folders.pop().expect("each Leave has its Enter");
        self.path.truncate(name.end);
        if let Some(error) = failure {
            self.emit(FileType::Directory, Some(&stat), |entry| {
                Event::Failed(entry, Action::List, error)
            });
        }
        let announced = match self
            .pruned
            .take_if(|(depth, _)| *depth == self.folders.len())
        {
            Some((_, announced)) => announced,
            None => self.pruned.is_none(),
        };
        if announced {
            self.ancestors.remove(&(stat.st_dev, stat.st_ino));
            self.emit(FileType::Directory, Some(&stat), |entry| {
                Event::Leave(entry)
            });
        }
    }

    pub fn take(&mut self, Record { header, name }: &Record) {
        let action = [Action::Stat, Action::Open, Action::List, Action::Read]
            .into_iter()
            .find(|&action| action as u8 == header.failed);
        let failure = action.map(|action| (action, io::Error::from_raw_os_error(header.error)));
        match header.kind {
            ENTER => self.enter(name.to_bytes(), &header.stat),
            LEAVE => self.leave(failure.map(|(_, error)| error)),
            _ => {
                let stat = (header.has_stat != 0).then_some(&header.stat);
                self.other(
                    name.to_bytes(),
                    FileType::from_dirent(header.file_type),
                    stat,
                    failure,
                );
            }
        }
    }

    /// Notes where to read on in the folder at `depth`, which is being closed.
    pub fn closing(&mut self, depth: usize, resume: i64) {
        self.folders[depth].resume = resume;
    }

    /// Opens the innermost folder again, at the entry after the subfolder `child`.
    pub fn reopen(&self, child: Option<OwnedFd>, stats: &mut Stats) -> io::Result<OwnedFd> {
        let wanted = self.folders.last().expect("a folder to reopen");
        let checked = |fd: OwnedFd, stats: &mut Stats| {
            let stat = stats.plain(rustix::fs::fstat(&fd))?;
            if (stat.st_dev, stat.st_ino) != (wanted.stat.st_dev, wanted.stat.st_ino) {
                return Err(io::Error::from_raw_os_error(libc::ESTALE));
            }
            // A cookie is opaque: the kernel wants the same 64 bits back.
            let cookie = u64::from_ne_bytes(wanted.resume.to_ne_bytes());
            stats.plain(rustix::fs::seek(&fd, SeekFrom::Start(cookie)))?;
            Ok(fd)
        };

        let parent = child.and_then(|child| {
            let parent = open_folder(child.as_fd(), b"..", stats);
            stats.close(child);
            checked(parent.ok()?, stats).ok()
        });
        if let Some(parent) = parent {
            return Ok(parent);
        }

        // The child was moved, or cannot be searched. Come down from the root instead.
        let mut names = self
            .folders
            .iter()
            .map(|folder| &self.path[folder.name.clone()]);
        let mut fd = open_folder(CWD, names.next().unwrap_or_default(), stats)?;
        for name in names {
            let next = open_folder(fd.as_fd(), name, stats)?;
            stats.close(std::mem::replace(&mut fd, next));
        }
        checked(fd, stats)
    }
}
