//! The files of /proc whose text the delegate changes: ids and paths become the program's, and
//! what is the host's alone is left out.

use std::fs;
use std::os::fd::AsFd;

use limen_protocol::call::HERE;
use limen_protocol::size;
use rustix::io::{Errno, Result, pread};

use super::View;
use crate::ids::Status;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProcFile {
    /// Not a file: the library OS must resolve the path that is given as its text.
    LibraryOs,
    /// It stands in for one of the library OS's.
    Empty,
    /// These two are of the program's process with that pid.
    Stat(i32),
    Status(i32),
    Maps,
    /// The `maps` of the process that reads it.
    OwnMaps,
    /// Of a run whose memory is limited.
    MemInfo,
    MountInfo,
    Mounts,
    /// A table with a line for each interface, address or route.
    Network(&'static str),
}

/// The fields of a `stat` file that follow the name.
fn stat_fields(text: &str) -> Vec<&str> {
    let rest = text.rsplit_once(") ").map_or("", |(_, rest)| rest);
    rest.split(' ').collect()
}

impl ProcFile {
    /// The host's text. Where that has secrets, no handle is of the file itself.
    fn source(self, file: impl AsFd) -> Result<Vec<u8>> {
        let path = match self {
            Self::LibraryOs | Self::Empty => return Ok(Vec::new()),
            Self::Stat(_) | Self::Status(_) | Self::Maps | Self::OwnMaps | Self::MemInfo => {
                return read_whole(file);
            }
            Self::MountInfo => "/proc/self/mountinfo".into(),
            Self::Mounts => "/proc/self/mounts".into(),
            Self::Network(name) => format!("/proc/self/net/{name}"),
        };
        fs::read(path).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }

    fn rewrite(self, view: &View, bytes: &[u8]) -> Result<Vec<u8>> {
        let text = String::from_utf8_lossy(bytes);
        let lines = |keep: &dyn Fn(&str) -> Option<String>| {
            let kept = text.lines().filter_map(keep);
            kept.map(|line| line + "\n").collect::<String>().into()
        };
        Ok(match self {
            Self::LibraryOs | Self::Empty => Vec::new(),
            Self::Stat(pid) => view.stat(pid, &text)?.into(),
            Self::Status(pid) => view.status(pid, &text)?.into(),
            Self::Maps | Self::OwnMaps => view.maps(bytes),
            Self::MemInfo => crate::budget::meminfo(&text).into(),
            Self::MountInfo => lines(&|line| view.mount_info(line)),
            Self::Mounts => lines(&|line| view.mount(line)),
            Self::Network(_) if view.policy.network.all => bytes.into(),
            Self::Network(_) => lines(&|line| {
                let is_heading = line.contains('|') || line.starts_with("Iface\t");
                let is_loopback = line.split([' ', '\t', ':']).any(|word| word == "lo");
                (is_heading || is_loopback).then(|| line.into())
            }),
        })
    }
}

impl View {
    /// A process's parent, group and session, its terminal, and the group in the foreground.
    fn relatives(&self, pid: i32) -> Result<[i32; 5]> {
        let real = self.ids.real(pid);
        let status = Status::of(real).ok_or(Errno::SRCH)?;
        let [_, parent, group, session] = self.ids.of(real, &status);
        Ok([
            parent,
            group,
            session,
            status.terminal,
            self.ids.shown(status.foreground),
        ])
    }

    fn stat(&self, pid: i32, text: &str) -> Result<String> {
        let name = text
            .split_once('(')
            .and_then(|(_, rest)| rest.rsplit_once(')'));
        let relatives = self.relatives(pid)?.map(|id| id.to_string());
        let mut fields = stat_fields(text);
        let pairs = fields.iter_mut().skip(1).zip(&relatives);
        pairs.for_each(|(field, id)| *field = id);
        Ok(format!(
            "{pid} ({}) {}",
            name.unwrap_or_default().0,
            fields.join(" ")
        ))
    }

    fn status(&self, pid: i32, text: &str) -> Result<String> {
        let [parent, group, session, ..] = self.relatives(pid)?;
        let key = |line: &str| line.split(':').next().unwrap_or_default().to_owned();
        let rewrite = |line: &str| {
            let value = match &*key(line) {
                "Tgid" | "Pid" | "NStgid" | "NSpid" => pid,
                "PPid" => parent,
                "NSpgid" => group,
                "NSsid" => session,
                _ => return format!("{line}\n"),
            };
            format!("{}:\t{value}\n", key(line))
        };
        Ok(text.lines().map(rewrite).collect())
    }

    /// A list of mappings, with the paths that the program knows.
    pub fn maps(&self, text: &[u8]) -> Vec<u8> {
        let rewrite = |line: &[u8]| {
            let line = line.strip_suffix(b"\n").unwrap_or(line);
            let path = line.iter().position(|&byte| byte == b'/');
            let (fields, path) = line.split_at(path.unwrap_or(line.len()));
            [fields, &self.policy.tree.program_path(path.into()), b"\n"].concat()
        };
        text.split_inclusive(|&byte| byte == b'\n')
            .flat_map(rewrite)
            .collect()
    }
}

/// All of a file of /proc, whatever its descriptor's offset is.
pub fn read_whole(file: impl AsFd) -> Result<Vec<u8>> {
    let (mut text, mut room) = (Vec::new(), vec![0; 16 << 10]);
    loop {
        match pread(&file, &mut room[..], text.len() as u64)? {
            0 => return Ok(text),
            len => text.extend(&room[..len]),
        }
    }
}

/// One of those files, opened.
#[derive(Clone)]
pub struct SyntheticFile {
    pub kind: ProcFile,
    text: Vec<u8>,
    position: usize,
}

impl SyntheticFile {
    pub fn new(kind: ProcFile) -> Self {
        Self {
            kind,
            text: Vec::new(),
            position: 0,
        }
    }

    /// As in /proc, a read from the start makes the text anew.
    pub fn read(&mut self, view: &View, file: impl AsFd, len: usize, offset: u64) -> Result<&[u8]> {
        let start = if offset == HERE {
            self.position
        } else {
            size(offset)
        };
        if start == 0 || self.text.is_empty() {
            self.text = self.kind.rewrite(view, &self.kind.source(file)?)?;
        }
        let rest = self.text.get(start..).unwrap_or_default();
        let bytes = &rest[..len.min(rest.len())];
        if offset == HERE {
            self.position += bytes.len();
        }
        Ok(bytes)
    }

    pub fn seek(&mut self, offset: i64, whence: i32) -> Result<u64> {
        let position = match whence {
            libc::SEEK_SET => Some(offset),
            libc::SEEK_CUR => offset.checked_add(self.position as i64),
            _ => None,
        };
        self.position = position
            .and_then(|at| at.try_into().ok())
            .ok_or(Errno::INVAL)?;
        Ok(self.position as u64)
    }
}
