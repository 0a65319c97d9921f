//! The part of /proc that only the library OS knows, as [`limen_protocol::procfs`] describes.
//!
//! - This file finds what a path names.
//! - [`card`] says where this process's facts are, and reads those of any process.
//! - [`held`] does that for descriptors.
//! - [`text`] makes a file's text.
//! - [`open`] has the open files and folders.

pub mod card;
pub mod held;
mod open;
mod text;

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use limen_protocol::procfs::{IPC_FILES, STAND_INS};

pub use self::open::folder_path;
pub use self::text::path_of;
use crate::files::table;
use crate::task::thread;
use crate::{Errno, Result, link};

/// Linux's limit on the symbolic links in one path.
const MAX_LINKS: usize = 40;

/// A process, or one of its threads.
#[derive(Clone, Copy)]
pub struct Task {
    pid: u32,
    tid: Option<u32>,
}

impl Task {
    fn is_own(self) -> bool {
        self.pid == link::pid()
    }
}

/// A file whose text we make.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Text {
    Auxv,
    CommandLine,
    Name,
    Environment,
    Limits,
    Stat,
    Status,
    DescriptorInfo(i32),
    /// One of [`IPC_FILES`].
    Ipc(&'static str),
}

/// A folder that we list.
#[derive(Clone, Copy)]
pub enum Listing {
    Descriptors,
    DescriptorInfos,
    Threads,
}

#[derive(Clone)]
pub enum Link {
    Fixed(String),
    Descriptor(i32),
    Program,
    WorkingDirectory,
}

#[derive(Clone)]
pub enum Kind {
    Text(Text),
    /// The host lists it, unless we do.
    Folder(Option<Listing>),
    Link(Link),
}

/// Something in /proc.
#[derive(Clone)]
pub struct Node {
    task: Task,
    kind: Kind,
    /// Its own path, with no link in it.
    path: String,
}

/// Where a path leads.
pub enum Place {
    /// To this path of the host's, which stands in for the node if there is one.
    Path(Vec<u8>, Option<Node>),
    /// To this path from one of our descriptors. An empty one is the descriptor's own file.
    Descriptor(i32, Vec<u8>),
}

/// The number in a name, if it is written as the kernel writes it.
fn number(name: &str) -> Option<u32> {
    let number: u32 = name.parse().ok()?;
    (number.to_string() == name).then_some(number)
}

fn descriptor(task: Task, name: &str) -> Result<i32> {
    let fd = number(name).ok_or(Errno::ENOENT)? as i32;
    let is_open = match task.is_own() {
        true => table::get(fd).is_ok(),
        false => held::descriptors(task.pid)?.contains(&(fd as usize)),
    };
    is_open.then_some(fd).ok_or(Errno::ENOENT)
}

/// What the entry `names` of a task's folder is, and which entry of the host's stands in for it.
fn in_task<'a>(task: Task, names: &[&'a str]) -> Result<Option<(Kind, &'a str)>> {
    let kind = match *names {
        [] => return Ok(Some((Kind::Folder(None), ""))),
        ["fd", name] => {
            return Ok(Some((
                Kind::Link(Link::Descriptor(descriptor(task, name)?)),
                "exe",
            )));
        }
        ["fdinfo", name] => {
            return Ok(Some((
                Kind::Text(Text::DescriptorInfo(descriptor(task, name)?)),
                "limits",
            )));
        }
        ["auxv"] => Kind::Text(Text::Auxv),
        ["cmdline"] => Kind::Text(Text::CommandLine),
        ["comm"] => Kind::Text(Text::Name),
        ["environ"] => Kind::Text(Text::Environment),
        ["limits"] => Kind::Text(Text::Limits),
        ["stat"] => Kind::Text(Text::Stat),
        ["status"] => Kind::Text(Text::Status),
        ["fd"] => Kind::Folder(Some(Listing::Descriptors)),
        ["fdinfo"] => Kind::Folder(Some(Listing::DescriptorInfos)),
        ["task"] if task.tid.is_none() => Kind::Folder(Some(Listing::Threads)),
        ["exe"] => Kind::Link(Link::Program),
        ["cwd"] => Kind::Link(Link::WorkingDirectory),
        ["root"] => Kind::Link(Link::Fixed("/".into())),
        ["task", ..] => return Err(Errno::ENOENT),
        _ => return Ok(None),
    };
    Ok(Some((kind, names[0])))
}

/// The task whose folder `names` start in, and the rest of them.
fn task_of<'a, 'b>(names: &'a [&'b str]) -> Result<Option<(Task, &'a [&'b str])>> {
    let Some(id) = names.first().and_then(|name| number(name)) else {
        return Ok(None);
    };
    // As in Linux, each of our threads has a folder that no listing shows.
    let is_thread = id != link::pid() && thread::find(id).is_some();
    let pid = if is_thread { link::pid() } else { id };
    let (tid, rest) = match names {
        [_, "task", thread, rest @ ..] => (Some(number(thread).ok_or(Errno::ENOENT)?), rest),
        _ => (is_thread.then_some(id), &names[1..]),
    };
    if let Some(tid) = tid.filter(|&tid| tid != pid) {
        let threads = card::threads(pid).unwrap_or_default();
        threads
            .iter()
            .find(|it| it.tid == tid)
            .ok_or(Errno::ENOENT)?;
    }
    Ok(Some((Task { pid, tid }, rest)))
}

/// What these names in /proc are, if none but the last is a link, and the path to ask the host for.
fn look_up(names: &[&str]) -> Result<(String, Option<Node>)> {
    let (pid, path) = (link::pid(), names.join("/"));
    let node = |task, kind, stand_in: &str| {
        let path = format!("/proc/{path}");
        Ok((
            format!("/proc/{STAND_INS}/{stand_in}"),
            Some(Node { task, kind, path }),
        ))
    };
    if let Some((task, rest)) = task_of(names)? {
        let pid = task.pid;
        return match in_task(task, rest)? {
            Some((kind, "")) if task.tid.is_some() => {
                node(task, kind, &format!("{pid}/task/{pid}"))
            }
            Some((kind, name)) => node(task, kind, &format!("{pid}/{name}")),
            None => Ok((format!("/proc/{pid}/{}", rest.join("/")), None)),
        };
    }
    let (own, fixed) = (Task { pid, tid: None }, |text| {
        Kind::Link(Link::Fixed(text))
    });
    match (names, IPC_FILES.iter().find(|&&it| it == path)) {
        ([], _) => node(own, Kind::Folder(None), ""),
        (["self"], _) => node(own, fixed(pid.to_string()), &path),
        (["thread-self"], _) => node(
            own,
            fixed(format!("{pid}/task/{}", thread::current().tid.get())),
            &path,
        ),
        (["mounts" | "net"], _) => node(own, fixed(format!("self/{path}")), "self"),
        ([STAND_INS, ..], _) => Err(Errno::ENOENT),
        (_, Some(file)) => node(own, Kind::Text(Text::Ipc(file)), &path),
        _ => Ok((format!("/proc/{path}"), None)),
    }
}

/// Splits off the first name. The rest is empty or starts with a slash.
fn first_name(path: &[u8]) -> (&[u8], &[u8]) {
    let path = &path[path.iter().take_while(|&&byte| byte == b'/').count()..];
    path.split_at(path.iter().take_while(|&&byte| byte != b'/').count())
}

/// The links in /dev that lead into /proc, and what follows one in a path.
fn device_link(path: &[u8]) -> Option<(&'static str, &[u8])> {
    let (name, rest) = first_name(path.strip_prefix(b"/dev/")?);
    let text = match name {
        b"fd" => "/proc/self/fd",
        b"stdin" => "/proc/self/fd/0",
        b"stdout" => "/proc/self/fd/1",
        b"stderr" => "/proc/self/fd/2",
        _ => return None,
    };
    Some((text, rest))
}

/// Whether [`locate`] has anything to say about a path.
#[inline]
pub fn concerns(path: &[u8]) -> bool {
    matches!(path.strip_prefix(b"/proc"), Some([] | [b'/', ..])) || device_link(path).is_some()
}

/// Walks from /proc to the end of a path. If it meets a link to follow, gives the path that is left.
fn walk(mut path: &[u8], follows: bool) -> Result<core::result::Result<Place, Vec<u8>>> {
    let mut names = Vec::new();
    loop {
        let (name, rest) = first_name(path);
        match name {
            b"" | b"." => {}
            b".." if names.pop().is_none() => return Ok(Err([b"/", rest].concat())),
            b".." => {}
            _ => names.push(core::str::from_utf8(name).map_err(|_| Errno::ENOENT)?),
        }
        let (on_host, node) = look_up(&names)?;
        match node.as_ref().map(|node| (node, &node.kind)) {
            Some((node, Kind::Link(link))) if follows || !rest.is_empty() => {
                let (&Link::Descriptor(fd), true) = (link, node.task.is_own()) else {
                    let text = node.link_text()?;
                    let folder: &[u8] = if text.starts_with(b"/") {
                        b""
                    } else {
                        b"/proc/"
                    };
                    return Ok(Err([folder, &text, rest].concat()));
                };
                let rest = if rest.is_empty() {
                    Vec::new()
                } else {
                    [b".", rest].concat()
                };
                return Ok(Ok(Place::Descriptor(fd, rest)));
            }
            Some((_, Kind::Text(_))) if !rest.is_empty() => return Err(Errno::ENOTDIR),
            _ if rest.is_empty() => return Ok(Ok(Place::Path(on_host.into(), node))),
            _ => path = rest,
        }
    }
}

/// Resolves an absolute path for as long as it stays in /proc.
#[cold]
pub fn locate(mut path: Vec<u8>, follows: bool) -> Result<Place> {
    for _ in 0..MAX_LINKS {
        path = match device_link(&path) {
            Some((text, [])) if !follows => {
                let (stand_in, node) = look_up(&["self"])?;
                let kind = Kind::Link(Link::Fixed(text.into()));
                return Ok(Place::Path(
                    stand_in.into(),
                    node.map(|node| Node { kind, ..node }),
                ));
            }
            Some((text, rest)) => [text.as_bytes(), rest].concat(),
            None if !concerns(&path) => return Ok(Place::Path(path, None)),
            None => match walk(&path[b"/proc".len()..], follows)? {
                Ok(place) => return Ok(place),
                Err(rest) => rest,
            },
        };
    }
    Err(Errno::ELOOP)
}
