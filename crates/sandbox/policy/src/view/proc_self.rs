//! The files of /proc/self that say who a process is. The sandbox's figures
//! are the program's, but its name and its ids are not.

use std::os::fd::AsFd;

use limen_protocol::call::HERE;
use limen_protocol::size;
use rustix::io::{Errno, Result, pread};

use super::View;
use crate::lock;

/// Room for the longest of them, but for a user in thousands of groups.
const ROOM: usize = 16 << 10;

#[derive(Clone, Copy)]
pub enum ProcSelfFile {
    CommandLine,
    Comm,
    Stat,
    Status,
}

impl ProcSelfFile {
    pub fn named(file: &str) -> Option<Self> {
        match file {
            "cmdline" => Some(Self::CommandLine),
            "comm" => Some(Self::Comm),
            "stat" => Some(Self::Stat),
            "status" => Some(Self::Status),
            _ => None,
        }
    }

    fn rewrite(self, view: &View, text: &str) -> Vec<u8> {
        let (image, [pid, parent, group, session]) = (lock(&view.image), view.ids.own());
        let name = &image.name;
        let text = match self {
            Self::CommandLine => return image.command_line.clone(),
            Self::Comm => format!("{name}\n"),
            Self::Stat => {
                let after_name = text.rsplit_once(") ").map_or("", |(_, rest)| rest);
                let rest = after_name.splitn(5, ' ').nth(4).unwrap_or_default();
                format!("{pid} ({name}) R {parent} {group} {session} {rest}")
            }
            Self::Status => {
                // The credentials are the delegate's.
                let own = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
                let rewrite = |line: &str| {
                    let key = line.split(':').next().unwrap_or_default();
                    let value: &dyn std::fmt::Display = match key {
                        "Name" => name,
                        "State" => &"R (running)",
                        "Tgid" | "Pid" | "NStgid" | "NSpid" => &pid,
                        "PPid" => &parent,
                        "NSpgid" => &group,
                        "NSsid" => &session,
                        "Uid" | "Gid" | "Groups" => {
                            let own = own.lines().find(|it| it.split(':').next() == Some(key));
                            return format!("{}\n", own.unwrap_or(line));
                        }
                        _ => return format!("{line}\n"),
                    };
                    format!("{key}:\t{value}\n")
                };
                text.lines().map(rewrite).collect()
            }
        };
        text.into()
    }
}

/// One of those files, opened.
#[derive(Clone)]
pub struct SyntheticFile {
    kind: ProcSelfFile,
    text: Vec<u8>,
    position: usize,
}

impl SyntheticFile {
    pub fn new(kind: ProcSelfFile) -> Self {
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
            let mut text = vec![0; ROOM];
            let len = pread(file, &mut text[..], 0)?;
            self.text = self
                .kind
                .rewrite(view, &String::from_utf8_lossy(&text[..len]));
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
