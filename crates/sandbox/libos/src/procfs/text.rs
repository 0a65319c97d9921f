//! The text of each file and link. Where the host has figures, its own text is the start.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use limen_ipc::{Call, Kind as IpcKind};
use limen_protocol::procfs::Part;
use limen_protocol::request;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::card::{self, ThreadFacts, take_word};
use super::{Kind, Link, Node, Task, Text, held};
use crate::files::file::File;
use crate::files::table;
use crate::link::Slot;
use crate::task::signal::{DEFAULT, IGNORE};
use crate::task::timer::NEVER;
use crate::task::{thread, time};
use crate::{Errno, Result, platform, sys};

/// Room for `status` of a user in thousands of groups.
const HOST_TEXT: usize = 64 << 10;
/// The unit of the times in `stat`.
const TICK: u64 = time::SECOND / 100;

/// The numbers of the fields of `stat`, as proc(5) has them.
mod field {
    pub const STATE: usize = 3;
    pub const USER_TIME: usize = 14;
    pub const SYSTEM_TIME: usize = 15;
    pub const THREADS: usize = 20;
    pub const STACK: usize = 28;
    pub const PENDING: usize = 31;
    pub const ARGUMENTS: usize = 48;
}

/// The rows of `limits`, by resource.
const LIMITS: [(&str, &str); RLIM_NLIMITS as usize] = [
    ("cpu time", "seconds"),
    ("file size", "bytes"),
    ("data size", "bytes"),
    ("stack size", "bytes"),
    ("core file size", "bytes"),
    ("resident set", "bytes"),
    ("processes", "processes"),
    ("open files", "files"),
    ("locked memory", "bytes"),
    ("address space", "bytes"),
    ("file locks", "locks"),
    ("pending signals", "signals"),
    ("msgqueue size", "bytes"),
    ("nice priority", ""),
    ("realtime priority", ""),
    ("realtime timeout", "us"),
];

/// What a process's card says of one task.
struct Facts {
    thread: ThreadFacts,
    count: usize,
    /// Whether the task, or for a process any thread, wants to run.
    is_runnable: bool,
    /// The signals that are pending for the process, ignored and caught.
    signals: [u64; 3],
}

impl Facts {
    /// Gives `None` for a zombie, of which the host's text is all that is left.
    fn of(task: Task) -> Result<Option<Self>> {
        let threads = card::threads(task.pid).unwrap_or_default();
        let thread = match task.tid.filter(|&tid| tid != task.pid) {
            Some(tid) => Some(
                threads
                    .iter()
                    .find(|it| it.tid == tid)
                    .ok_or(Errno::ESRCH)?,
            ),
            None => threads.first(),
        };
        Ok(thread.map(|&thread| Self {
            thread,
            count: threads.len(),
            is_runnable: !thread.is_blocked,
            signals: signals(task.pid).unwrap_or_default(),
        }))
    }

    fn name(&self) -> &[u8] {
        let name = self.thread.name.split(|&byte| byte == 0).next();
        name.unwrap_or_default()
    }

    /// A lone thread may wait in a call of the host's, so there the host knows better.
    fn state<'a>(&self, task: Task, on_host: &'a str) -> &'a str {
        let is_reader = task.is_own() && self.thread.tid == thread::current().tid.get();
        match on_host.as_bytes().first() {
            _ if is_reader => "R (running)",
            Some(b'R' | b'S') if self.count > 1 && self.is_runnable => "R (running)",
            Some(b'R' | b'S') if self.count > 1 => "S (sleeping)",
            Some(b'S') if card::waits_briefly(task.pid) => "D (disk sleep)",
            _ => on_host,
        }
    }
}

fn signals(pid: u32) -> Option<[u64; 3]> {
    let bytes = card::read(pid, Part::Signals).ok()?;
    let mut rest = &bytes[..];
    let [pending, mut ignored, mut caught] = [take_word(&mut rest)?, 0, 0];
    for (index, mut action) in rest
        .chunks(size_of::<kernel_sigaction>())
        .enumerate()
        .take(64)
    {
        match take_word(&mut action)? as usize {
            DEFAULT => {}
            IGNORE => ignored |= 1 << index,
            _ => caught |= 1 << index,
        }
    }
    Some([pending, ignored, caught])
}

fn umask(pid: u32) -> Option<u32> {
    card::take(&mut &card::read(pid, Part::Umask).ok()?[..]).map(u32::from_ne_bytes)
}

/// The text of the host's file that stands in for ours.
fn host_text(file: &File) -> Result<String> {
    let (mut slot, len) = (Slot::take(), HOST_TEXT);
    let len = slot.call(file.handle, request::Read { len, offset: 0 })?;
    Ok(String::from_utf8_lossy(&slot.get(len)).into())
}

fn stat(task: Task, on_host: &str) -> Result<Vec<u8>> {
    let (Some(facts), Some((_, rest))) = (Facts::of(task)?, on_host.rsplit_once(") ")) else {
        return Ok(on_host.into());
    };
    let mut fields: Vec<_> = rest.split_whitespace().map(String::from).collect();
    let time_at = |number: usize| fields.get(number - field::STATE)?.parse::<u64>().ok();
    let [user, system] = [field::USER_TIME, field::SYSTEM_TIME].map(|it| time_at(it).unwrap_or(0));
    let mut set = |first: usize, values: &[u64]| {
        let pairs = fields.iter_mut().skip(first - field::STATE).zip(values);
        pairs.for_each(|(field, value)| *field = value.to_string());
    };
    if task.tid.is_some() && facts.count > 1 {
        let own = time::of_cycles(facts.thread.cycles) / TICK;
        set(field::USER_TIME, &[own.min(user.saturating_add(system)), 0]);
    }
    set(field::THREADS, &[facts.count as u64]);
    let ([_, ignored, caught], thread) = (facts.signals, &facts.thread);
    let masks = [
        thread.pending_signals,
        thread.blocked_signals,
        ignored,
        caught,
    ];
    set(field::PENDING, &masks.map(|mask| mask & i32::MAX as u64));
    let layout = card::layout(task.pid).unwrap_or_default();
    let [arguments, environment, end] = layout.strings.map(|it| it as u64);
    set(field::STACK, &[layout.stack as u64]);
    set(
        field::ARGUMENTS,
        &[arguments, environment, environment, end],
    );
    if let Some(state) = fields.first_mut() {
        *state = facts.state(task, state).chars().take(1).collect();
    }
    let (id, rest) = (task.tid.unwrap_or(task.pid), fields.join(" "));
    Ok([
        format!("{id} (").as_bytes(),
        facts.name(),
        format!(") {rest}\n").as_bytes(),
    ]
    .concat())
}

fn status(task: Task, on_host: &str) -> Result<Vec<u8>> {
    let Some(facts) = Facts::of(task)? else {
        return Ok(on_host.into());
    };
    let ([pending, ignored, caught], mask) = (facts.signals, |mask: u64| format!("{mask:016x}"));
    let mut text = String::new();
    for (key, value) in on_host.lines().filter_map(|line| line.split_once(":\t")) {
        let value = match key {
            "Name" => String::from_utf8_lossy(facts.name())
                .replace('\\', "\\\\")
                .replace('\n', "\\n"),
            "Umask" => umask(task.pid).map_or(value.into(), |mask| format!("{mask:04o}")),
            "State" => facts.state(task, value).into(),
            "Pid" | "NSpid" => task.tid.unwrap_or(task.pid).to_string(),
            "Threads" => facts.count.to_string(),
            "SigPnd" => mask(facts.thread.pending_signals),
            "ShdPnd" => mask(pending),
            "SigBlk" => mask(facts.thread.blocked_signals),
            "SigIgn" => mask(ignored),
            "SigCgt" => mask(caught),
            "FDSize" if task.is_own() => table::size().next_power_of_two().max(64).to_string(),
            _ => value.into(),
        };
        text += &format!("{key}:\t{value}\n");
    }
    Ok(text.into())
}

fn name(task: Task, on_host: &str) -> Result<Vec<u8>> {
    let facts = Facts::of(task)?;
    Ok(facts.map_or(on_host.into(), |facts| [facts.name(), b"\n"].concat()))
}

fn limits(pid: u32) -> Result<Vec<u8>> {
    let row = |name: &str, soft: &str, hard: &str, unit: &str| {
        let width = if unit.is_empty() { 0 } else { 10 };
        format!("{name:25} {soft:20} {hard:20} {unit:width$}\n")
    };
    let mut text = row("Limit", "Soft Limit", "Hard Limit", "Units");
    for (resource, (name, unit)) in LIMITS.into_iter().enumerate() {
        let mut limit = [0u64; 2];
        sys::call(
            Sysno::prlimit64,
            &[pid as usize, resource, 0, &raw mut limit as usize],
        )?;
        let [soft, hard] = limit.map(|it| match it {
            u64::MAX => "unlimited".into(),
            _ => it.to_string(),
        });
        text += &row(&format!("Max {name}"), &soft, &hard, unit);
    }
    Ok(text.into())
}

fn descriptor_info(fd: i32) -> Result<Vec<u8>> {
    let closes = table::close_on_exec(fd, None).map_err(|_| Errno::ENOENT)?;
    let (fd, mut status) = (fd as usize, [0u64; size_of::<statx>() / 8]);
    let flags = sys::call(Sysno::fcntl, &[fd, F_GETFL as usize])?;
    let flags = flags | if closes { O_CLOEXEC as usize } else { 0 };
    let offset = sys::call(Sysno::lseek, &[fd, 0, SEEK_CUR as usize]).unwrap_or(0);
    let (empty, wanted) = (c"".as_ptr() as usize, (STATX_INO | STATX_MNT_ID) as usize);
    let to = &raw mut status as usize;
    sys::call(
        Sysno::statx,
        &[fd, empty, AT_EMPTY_PATH as usize, wanted, to],
    )?;
    let mount = status[core::mem::offset_of!(statx, stx_mnt_id) / 8];
    let inode = status[core::mem::offset_of!(statx, stx_ino) / 8];
    let common = format!("pos:\t{offset}\nflags:\t0{flags:o}\nmnt_id:\t{mount}\nino:\t{inode}\n");
    let (file, mut slot) = (table::get(fd as i32)?, Slot::take());
    let has_more = file.is_pollable() && file.as_virtual().is_none();
    let len = has_more.then(|| slot.call(file.handle, request::Particulars {}).unwrap_or(0));
    Ok([common.into(), slot.get(len.unwrap_or(0))].concat())
}

fn ipc_file(path: &str) -> Result<Vec<u8>> {
    let kind = match path {
        "sysvipc/shm" => IpcKind::Shm,
        "sysvipc/sem" => IpcKind::Sem,
        "sysvipc/msg" => IpcKind::Msg,
        _ => {
            let limit = path.strip_prefix("sys/").and_then(limen_ipc::sysctl);
            return limit.map(String::into_bytes).ok_or(Errno::ENOENT);
        }
    };
    Ok(platform::ipc::call(Call::List { kind }, &[], &[], NEVER)?.1)
}

/// The whole text of a file, as it is now. `file` is the host's that stands in for it.
pub fn make(task: Task, text: Text, file: &File) -> Result<Vec<u8>> {
    // A zombie has no memory, and Linux shows nothing.
    let part = |part| match card::read(task.pid, part) {
        Err(Errno::ESRCH) => Ok(Vec::new()),
        outcome => outcome,
    };
    match text {
        Text::Auxv => part(Part::Auxv),
        Text::CommandLine => part(Part::Arguments),
        Text::Environment => part(Part::Environment),
        Text::Name => name(task, &host_text(file)?),
        Text::Stat => stat(task, &host_text(file)?),
        Text::Status => status(task, &host_text(file)?),
        Text::Limits => limits(task.pid),
        Text::DescriptorInfo(fd) if !task.is_own() => held::info(task.pid, fd),
        Text::DescriptorInfo(fd) => descriptor_info(fd),
        Text::Ipc(path) => ipc_file(path),
    }
}

/// Where an open file is now.
pub fn path_of(file: &File) -> Result<Vec<u8>> {
    if let Some(path) = super::open::own_path(file) {
        return Ok(path.into());
    }
    let (mut slot, room) = (Slot::take(), PATH_MAX as usize);
    let len = slot.call(file.handle, request::PathOf { room })?;
    Ok(slot.get(len))
}

impl Node {
    /// What `readlink` gives.
    pub fn link_text(&self) -> Result<Vec<u8>> {
        match &self.kind {
            Kind::Link(Link::Fixed(text)) => Ok(text.clone().into()),
            Kind::Link(Link::Descriptor(fd)) if !self.task.is_own() => {
                held::path(self.task.pid, Some(*fd))
            }
            Kind::Link(Link::WorkingDirectory) if !self.task.is_own() => {
                held::path(self.task.pid, None)
            }
            Kind::Link(Link::Descriptor(fd)) => path_of(&*table::get(*fd)?),
            Kind::Link(Link::Program) => {
                card::program(self.task.pid).map_err(|errno| match errno {
                    Errno::ESRCH => Errno::ENOENT,
                    _ => errno,
                })
            }
            Kind::Link(Link::WorkingDirectory) => {
                let mut path = alloc::vec![0; PATH_MAX as usize];
                let len = sys::call(Sysno::getcwd, &[path.as_mut_ptr() as usize, path.len()])?;
                path.truncate(len - 1);
                Ok(path)
            }
            _ => Err(Errno::EINVAL),
        }
    }
}
