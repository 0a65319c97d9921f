//! /proc, which is served from lists and never walked.

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use super::View;
use super::proc_self::ProcSelfFile;
use super::walk::{Entry, Found, Last, first_name};
use crate::defaults::{PROC, PROC_SELF};
use crate::fault::{Result, fail};
use crate::fs::file::{Access, FileRef, Meta, Storage};
use crate::lock;

/// How a walk up to the next link ends.
pub enum Progress {
    End(Entry),
    /// Go on with this path.
    Link(Vec<u8>),
}

/// Whether `path` is a folder on the way to a file of the list.
fn leads_to(list: &[&str], path: &str) -> bool {
    let below = |file: &&str| {
        file.strip_prefix(path)
            .is_some_and(|rest| rest.starts_with('/'))
    };
    path.is_empty() || list.iter().any(below)
}

impl View {
    /// Resolves `path` from a folder of a proc file system.
    pub(super) fn walk_proc(
        &self,
        folder: &FileRef,
        mut path: &[u8],
        last: Last,
    ) -> Result<Progress> {
        let proc = &self.policy.tree.proc().file;
        if folder.node != proc.node {
            return fail(Errno::ACCESS);
        }
        let pid = self
            .ids
            .shown(rustix::process::getpid().as_raw_nonzero().get())
            .to_string();
        let is_own = |name: &str| ["self", "thread-self", &pid].contains(&name);
        let follows = last == Last::Follow || path.ends_with(b"/");
        let mut names = Vec::new();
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
        }

        let own = |rest: &[&str]| format!("{}/{}", self.sandbox_pid, rest.join("/"));
        let (host_path, listed, visible, text) = match names[..] {
            ["self"] if !follows => ("self".into(), false, true, Some(pid.as_bytes().to_vec())),
            ["mounts"] => (own(&["mounts"]), true, true, None),
            [process, "exe"] if is_own(process) => {
                let program = lock(&self.image).program.clone();
                if follows {
                    return Ok(Progress::Link([&program, path].concat()));
                }
                (own(&["exe"]), false, true, Some(program))
            }
            [process, ref rest @ ..] if is_own(process) => {
                let listed = matches!(rest, [file] if PROC_SELF.contains(file));
                (own(rest), listed, rest.is_empty(), None)
            }
            // Not even whether another process exists is told.
            [process, ..] if process.parse::<u32>().is_ok() => return fail(Errno::ACCESS),
            _ => {
                let path = names.join("/");
                let (listed, visible) = (PROC.contains(&&*path), leads_to(PROC, &path));
                (format!("./{path}"), listed, visible, None)
            }
        };

        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let plainly = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let fd = match openat2(proc, host_path, flags, Mode::empty(), plainly) {
            Err(Errno::NOENT) => return fail(Errno::NOENT),
            _ if !listed && !visible => return fail(Errno::ACCESS),
            result => result?,
        };
        let meta = Meta::of(&fd)?;
        // A folder counts as readable so that it can be examined, but `Open` lists none in /proc.
        let file = if names.is_empty() {
            proc.clone()
        } else {
            FileRef::new(fd, Access::Read, Storage::Proc)
        };
        let synthetic = match names[..] {
            [process, file] if is_own(process) => ProcSelfFile::named(file),
            _ => None,
        };
        Ok(Progress::End(Entry {
            folder: proc.clone(),
            name: b".".into(),
            slash: false,
            found: Some(Found {
                file,
                meta,
                text,
                synthetic,
            }),
        }))
    }
}
