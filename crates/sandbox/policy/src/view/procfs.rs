//! /proc, which is served from lists and never walked. It has the run's processes and no other.

use limen_protocol::procfs::{IPC_FILES, PROCESS_ENTRIES, STAND_INS};
use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags, SeekFrom, openat2, seek};
use rustix::io::Errno;

use super::View;
use super::proc_text::ProcFile;
use super::walk::{Entry, Found, first_name};
use crate::defaults::{PROC, PROC_NET, PROC_PROCESS};
use crate::fault::{Result, fail};
use crate::fs::file::{Access, FileRef, Meta, Storage};

/// A listing's offsets: below this the places of names, and from it on pids.
const FIRST_PID_OFFSET: u64 = 1 << 12;

/// How a walk up to the next link ends.
#[allow(
    clippy::large_enum_variant,
    reason = "a box would cost each walk an allocation"
)]
pub enum Progress {
    End(Entry),
    /// Go on with this path.
    Link(Vec<u8>),
}

/// What a path in /proc leads to.
enum Target {
    /// This path in the host's /proc, and how to change its text.
    Host(String, Option<ProcFile>),
    /// Only the library OS can tell.
    LibraryOs,
}

/// Whether `path` is a file of the list, or a folder on the way to one.
fn leads_to(list: &[&str], path: &str) -> bool {
    let below = |file: &&str| {
        file.strip_prefix(path)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    path.is_empty() || list.iter().any(below)
}

/// The number in a name, if it is written as the kernel writes it.
fn number(name: &str) -> Option<i32> {
    name.parse()
        .ok()
        .filter(|_| !name.starts_with(['0', '+', '-']))
}

fn is_process(name: &str) -> bool {
    matches!(name, "self" | "thread-self") || number(name).is_some()
}

impl View {
    /// The entry `names` of a process's folder. The flag says that the library OS asks for itself.
    fn process_target(&self, process: &str, names: &[&str], stands_in: bool) -> Result<Target> {
        let pid = number(process).unwrap_or_else(|| self.own_pid());
        let sandbox = self.sandbox_of(pid).ok_or(Errno::NOENT)?;
        let path = names.join("/");
        let of_sandbox = |text| Ok(Target::Host(format!("{sandbox}/{path}"), text));
        match *names {
            [] if !stands_in => Ok(Target::LibraryOs),
            [first, ..] if !stands_in && PROCESS_ENTRIES.contains(&first) => Ok(Target::LibraryOs),
            // A folder's path is what later walks start from, so it has the program's pid.
            [] | ["fd" | "fdinfo" | "task" | "net" | "attr"] => {
                Ok(Target::Host(format!("{pid}/{path}"), None))
            }
            ["task", thread] if number(thread) == Some(pid) => {
                Ok(Target::Host(format!("{pid}/{path}"), None))
            }
            ["stat"] => of_sandbox(Some(ProcFile::Stat(pid))),
            ["status"] => of_sandbox(Some(ProcFile::Status(pid))),
            ["comm"] => of_sandbox(None),
            [name] if PROCESS_ENTRIES.contains(&name) => of_sandbox(Some(ProcFile::Empty)),
            ["mountinfo"] => self.guarded(&format!("{sandbox}/{path}"), ProcFile::MountInfo),
            ["mounts"] => self.guarded(&format!("{sandbox}/{path}"), ProcFile::Mounts),
            ["maps"] if sandbox == self.sandbox_pid => of_sandbox(Some(ProcFile::OwnMaps)),
            ["maps" | "smaps"] => of_sandbox(Some(ProcFile::Maps)),
            // Root would read physical addresses there.
            ["pagemap"] if !rustix::process::geteuid().is_root() => of_sandbox(None),
            ["net", name] => match PROC_NET.iter().find(|&&it| it == name) {
                Some(name) => self.guarded(&format!("{sandbox}/{path}"), ProcFile::Network(name)),
                None => self.unlisted(&format!("{sandbox}/{path}")),
            },
            _ if PROC_PROCESS.contains(&&*path) => of_sandbox(None),
            _ => self.unlisted(&format!("{sandbox}/{path}")),
        }
    }

    fn target(&self, names: &[&str], stands_in: bool) -> Result<Target> {
        let path = names.join("/");
        match *names {
            ["self" | "thread-self"] if stands_in => Ok(Target::Host(path, None)),
            ["mounts" | "net", ..] => self.process_target("self", names, stands_in),
            [process, ref rest @ ..] if is_process(process) => {
                self.process_target(process, rest, stands_in)
            }
            _ if IPC_FILES.contains(&&*path) => match stands_in {
                true => self.guarded(&path, ProcFile::Empty),
                false => Ok(Target::LibraryOs),
            },
            ["meminfo"] if crate::budget::is_set() => {
                Ok(Target::Host(path, Some(ProcFile::MemInfo)))
            }
            _ if leads_to(PROC, &path) || leads_to(IPC_FILES, &path) => {
                Ok(Target::Host(format!("./{path}"), None))
            }
            _ => self.unlisted(&path),
        }
    }

    /// A file whose own text has the host's secrets. Its handles are of a harmless file, so no
    /// way round the change of its text leads to them.
    fn guarded(&self, path: &str, text: ProcFile) -> Result<Target> {
        self.open_in_proc(path)?;
        Ok(Target::Host("version".into(), Some(text)))
    }

    fn unlisted(&self, path: &str) -> Result<Target> {
        match self.open_in_proc(path) {
            Err(Errno::NOENT) => fail(Errno::NOENT),
            _ => fail(Errno::ACCESS),
        }
    }

    fn open_in_proc(&self, path: &str) -> rustix::io::Result<std::os::fd::OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let plainly = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let (proc, path) = (&self.policy.tree.proc().file, path.trim_end_matches('/'));
        openat2(proc, path, flags, Mode::empty(), plainly)
    }

    /// The path of a folder from /proc, unless it is in another proc file system.
    fn path_in_proc(&self, folder: &FileRef) -> Result<String> {
        let proc = self.policy.tree.proc();
        if folder.node == proc.file.node {
            return Ok(String::new());
        }
        let meta = Meta::of(folder)?;
        if !meta.is_dir() {
            return fail(Errno::NOTDIR);
        }
        let is_ours = meta.id.mount == proc.meta.id.mount;
        let path = String::from_utf8(self.path_of(folder)?).ok();
        let path = path.and_then(|path| Some(path.strip_prefix("/proc/")?.to_owned()));
        Ok(path.filter(|_| is_ours).ok_or(Errno::ACCESS)?)
    }

    /// Resolves `path` from a folder of a proc file system.
    pub(super) fn walk_proc(&self, folder: &FileRef, mut path: &[u8]) -> Result<Progress> {
        let (proc, start) = (self.policy.tree.proc(), self.path_in_proc(folder)?);
        let whole = [format!("/proc/{start}/").as_bytes(), path].concat();
        let mut names: Vec<_> = start.split_terminator('/').collect();
        loop {
            let (name, rest) = first_name(path);
            match name {
                b"" => break,
                b"." => {}
                b".." if names.pop().is_none() => return Ok(Progress::Link([b"/", rest].concat())),
                b".." => {}
                _ => names.push(std::str::from_utf8(name).map_err(|_| Errno::NOENT)?),
            }
            path = rest;
            // What follows one of a process's links is a path somewhere else.
            if let [process, "cwd" | "root"] | [process, "fd", _] = names[..] {
                if is_process(process) {
                    break;
                }
            }
        }
        let stands_in = names.first() == Some(&STAND_INS);
        let target =
            self.target(&names[stands_in.into()..], stands_in)
                .map_err(|fault| match fault == Errno::ACCESS.into() {
                    true => self.decline("reading", &proc.file, Some(names.join("/").as_bytes())),
                    false => fault,
                });
        let found = match target? {
            Target::LibraryOs => Found {
                text: Some(whole),
                synthetic: Some(ProcFile::LibraryOs),
                ..proc.into()
            },
            Target::Host(path, synthetic) => {
                let fd = self.open_in_proc(&path)?;
                let meta = Meta::of(&fd)?;
                let mut file = FileRef::new(fd, Access::Read, Storage::Proc);
                file.node = proc.file.node.filter(|_| path == "./");
                Found {
                    // The host's links say where the sandbox is, and lead nowhere.
                    text: (meta.kind == FileType::Symlink).then(Vec::new),
                    synthetic,
                    ..Found::new(file, meta)
                }
            }
        };
        Ok(Progress::End(Entry {
            folder: proc.file.clone(),
            name: b".".into(),
            slash: false,
            found: Some(found),
        }))
    }

    /// The entries of a folder of /proc, each with its offset, inode number and type.
    fn proc_entries(&self, folder: &FileRef) -> Result<Vec<(u64, u64, FileType, String)>> {
        let path = self.path_in_proc(folder)?;
        let mut names: Vec<_> = path.split_terminator('/').collect();
        if let [process, "task", _] = names[..] {
            names = vec![process];
        }
        let (mut entries, is_root) = (Vec::new(), names.is_empty());
        for (entry, offset) in Dir::read_from(folder)?.zip(0..) {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy();
            // Pids come last. Those of the host are not even counted.
            if number(&name).is_some() {
                break;
            }
            let is_shown = || self.target(&[&names[..], &[&name]].concat(), false).is_ok();
            if matches!(&*name, "." | "..") || is_shown() {
                entries.push((offset, entry.ino(), entry.file_type(), name.into_owned()));
            }
        }
        let mut pids = if is_root {
            self.processes()
        } else {
            Vec::new()
        };
        pids.sort_unstable();
        entries.extend(pids.into_iter().map(|pid| {
            let offset = FIRST_PID_OFFSET + u64::from(pid.unsigned_abs());
            (offset, offset, FileType::Directory, pid.to_string())
        }));
        Ok(entries)
    }

    /// What `getdents64` gives for a folder of /proc. Its descriptor keeps the offset.
    pub fn list_proc(&self, folder: &FileRef, room: usize) -> Result<Vec<u8>> {
        /// The size of a `struct linux_dirent64` without its name.
        const HEADER: usize = 19;
        let (first, mut records) = (seek(folder, SeekFrom::Current(0))?, Vec::new());
        let mut next = first;
        for (offset, inode, kind, name) in self.proc_entries(folder)? {
            let (start, len) = (records.len(), (HEADER + name.len() + 1).next_multiple_of(8));
            match start + len > room {
                _ if offset < first => continue,
                true if start == 0 => return fail(Errno::INVAL),
                true => break,
                false => next = offset + 1,
            }
            records.extend([inode, next].map(u64::to_le_bytes).as_flattened());
            records.extend(&len.to_le_bytes()[..2]);
            records.push((kind.as_raw_mode() >> 12).to_le_bytes()[0]);
            records.extend(name.as_bytes());
            records.resize(start + len, 0);
        }
        seek(folder, SeekFrom::Start(next))?;
        Ok(records)
    }
}
