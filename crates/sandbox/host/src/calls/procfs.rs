//! What the library OS needs to serve /proc: the cards of the run's processes.

use std::os::fd::OwnedFd;
use std::thread::sleep;
use std::time::Duration;

use limen_policy::view::View;
use limen_policy::view::proc_text::{ProcFile, read_whole};
use limen_policy::view::walk::Entry;
use limen_protocol::call::PATH_MAX;
use limen_protocol::layout::BUFFER;
use limen_protocol::procfs::{Memory, Part, gather};
use limen_protocol::request::{self, Op};
use limen_protocol::size;
use rustix::io::{Errno, pread};

use super::Call;
use crate::fault::{Result, fail};
use crate::keeper::Inspected;
use crate::rpc::{self, Method};
use crate::sys::word;

const PAGE: usize = 4096;
/// How many milliseconds to wait for a process to finish its `fork` or `execve`. It may be stopped.
const PATIENCE: usize = 500;

/// A sandbox's memory, with the page that was read last. A thread's fields are close together.
pub(super) struct Sandbox {
    memory: OwnedFd,
    page: Option<(usize, Box<[u8; PAGE]>)>,
}

impl Memory for Sandbox {
    fn read(&mut self, mut address: usize, mut to: &mut [u8]) -> bool {
        while !to.is_empty() {
            let (start, skip) = (address - address % PAGE, address % PAGE);
            let page = match self.page.take() {
                Some((held, page)) if held == start => page,
                _ => {
                    let mut page = Box::new([0; PAGE]);
                    if pread(&self.memory, &mut page[..], start as u64) != Ok(PAGE) {
                        return false;
                    }
                    page
                }
            };
            let (part, rest) = to.split_at_mut(to.len().min(PAGE - skip));
            part.copy_from_slice(&page[skip..][..part.len()]);
            (address, to, self.page) = (start + PAGE, rest, Some((start, page)));
        }
        true
    }
}

/// A file of the sandbox of the process with this pid on the host, and where its host stack starts.
fn inspect(pid: i32, file: Inspected, fd: u32) -> Result<(OwnedFd, usize)> {
    let mut answer = rpc::call_with(
        Method::Inspect,
        &[word(pid), file as u64, fd.into()],
        &[],
        &[],
    )?;
    Ok((answer.fds.pop().ok_or(Errno::MFILE)?, size(answer.words[1])))
}

/// The arguments of a view's process, each ended by NUL. The program can change them.
pub fn arguments(view: &View) -> Option<Vec<u8>> {
    let (memory, stack) = inspect(view.ids.real(view.own_pid()), Inspected::Memory, 0).ok()?;
    arguments_in(memory, stack)
}

/// The same, from a sandbox's memory and the start of its host stack.
pub fn arguments_in(memory: OwnedFd, stack: usize) -> Option<Vec<u8>> {
    let (mut sandbox, mut bytes) = (Sandbox { memory, page: None }, Vec::new());
    let [card] = sandbox.words(stack)?;
    gather(&mut sandbox, card, Part::Arguments, &mut bytes)?;
    Some(bytes)
}

impl Call<'_> {
    /// Passes an entry on, unless it is one that the library OS must find by itself.
    pub(super) fn unless_redirected(&self, entry: Entry) -> Result<Entry> {
        let found = entry.found.as_ref();
        let Some(found) = found.filter(|it| it.synthetic == Some(ProcFile::LibraryOs)) else {
            return Ok(entry);
        };
        match self.request.op {
            Op::Open
            | Op::Stat
            | Op::Statx
            | Op::Statfs
            | Op::Access
            | Op::Readlink
            | Op::Chdir => {
                self.give(
                    &[found.text.as_deref().unwrap_or_default(), b"\0"].concat(),
                    BUFFER,
                );
                fail(Errno::REMOTE)
            }
            Op::GetXattr | Op::ListXattrs => fail(Errno::OPNOTSUPP),
            _ => fail(Errno::ACCESS),
        }
    }

    /// A file of one of the run's sandboxes, and where its host stack starts.
    pub(super) fn inspect(&self, pid: i32, file: Inspected, fd: u32) -> Result<(OwnedFd, usize)> {
        inspect(self.view().ids.real(pid), file, fd)
    }

    /// A process's memory, and the address of its card there.
    pub(super) fn card(&self, pid: i32) -> Result<(Sandbox, usize)> {
        // A page may have to come from a disk.
        self.offload_if(true)?;
        let (memory, stack) = self.inspect(pid, Inspected::Memory, 0)?;
        let mut sandbox = Sandbox { memory, page: None };
        let [card] = sandbox.words(stack).ok_or(Errno::SRCH)?;
        for _ in 0..PATIENCE {
            sandbox.page = None;
            if sandbox.words(card).ok_or(Errno::SRCH)? == [size(word(pid))] {
                break;
            }
            sleep(Duration::from_millis(1));
        }
        Ok((sandbox, card))
    }

    /// As in Linux, only root may look into another user's process.
    pub(super) fn need_same_user(sandbox: &mut Sandbox, card: usize) -> Result<()> {
        let (own, mut ids) = (rustix::process::geteuid().as_raw(), Vec::new());
        gather(sandbox, card, Part::Ids, &mut ids).ok_or(Errno::SRCH)?;
        if own != 0 && !ids.starts_with(&[own.to_ne_bytes(); 3].concat()) {
            return fail(Errno::ACCESS);
        }
        Ok(())
    }

    pub(super) fn read_card(&self, args: request::ReadCard) -> Result<usize> {
        let part = *Part::ALL.get(args.part).ok_or(Errno::INVAL)?;
        let ((mut sandbox, card), mut bytes) = (self.card(args.pid)?, Vec::new());
        if !part.is_public() {
            Self::need_same_user(&mut sandbox, card)?;
        }
        gather(&mut sandbox, card, part, &mut bytes).ok_or(Errno::SRCH)?;
        Ok(self.give(bytes.get(args.skip..).unwrap_or_default(), BUFFER))
    }

    pub(super) fn held_file(&self, args: request::HeldFile) -> Result<usize> {
        let (mut sandbox, card) = self.card(args.pid)?;
        Self::need_same_user(&mut sandbox, card)?;
        let open = |file| self.inspect(args.pid, file, args.fd).map(|it| it.0);
        let text = match args.wants_info {
            true => read_whole(open(Inspected::DescriptorInfo)?)?,
            false => self.view().path_of(&open(Inspected::Descriptor)?)?,
        };
        Ok(self.give(&text, PATH_MAX))
    }

    /// Linux lets a process read these even when it has changed its user, but not its delegate.
    pub(super) fn own_maps(&self) -> Result<OwnedFd> {
        Ok(self.inspect(self.view().own_pid(), Inspected::Maps, 0)?.0)
    }

    pub(super) fn mapped_path(&self, args: request::MappedPath) -> Result<usize> {
        if args.pid != self.view().own_pid() {
            let (mut sandbox, card) = self.card(args.pid)?;
            Self::need_same_user(&mut sandbox, card)?;
        }
        let maps = read_whole(self.inspect(args.pid, Inspected::Maps, 0)?.0)?;
        let maps = self.view().maps(&maps);
        let has_address = |line: &&[u8]| {
            let text = String::from_utf8_lossy(line);
            let mut ends = text
                .split(['-', ' '])
                .map(|it| usize::from_str_radix(it, 16));
            matches!((ends.next(), ends.next()), (Some(Ok(start)), Some(Ok(end)))
                if (start..end).contains(&args.address))
        };
        let line = maps.split(|&byte| byte == b'\n').find(has_address);
        let path = line.and_then(|line| Some(&line[line.iter().position(|&it| it == b'/')?..]));
        Ok(self.give(path.ok_or(Errno::NOENT)?, PATH_MAX))
    }
}
