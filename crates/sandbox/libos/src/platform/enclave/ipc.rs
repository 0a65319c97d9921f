//! An enclave is one process, so its IPC objects stay inside, where the host cannot read them.
//!
//! No page can appear at two addresses. So a segment has one mapping for all its attachments,
//! and while it has none its contents are kept aside.

use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use limen_ipc::{
    Answer, COOKIE, Call, Caller, Host, Level, Namespace, Notification, Request, WOULD_BLOCK,
};
use limen_protocol::call::{HERE, NO_HANDLE};
use limen_protocol::{join, request};
use linux_raw_sys::general::*;

use super::terms::config;
use crate::files::file::{File, Handle};
use crate::files::ready::{READABLE, WRITABLE};
use crate::files::virtual_file::VirtualFile;
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::sys::memory::{limited, munmap};
use crate::sys::sysv::{self, Attachment};
use crate::task::signal::{self, Info};
use crate::task::time;
use crate::task::timer::NEVER;
use crate::task::wait::{self, WaitToken};
use crate::user::{self, Buffers};
use crate::{Errno, PAGE, Result, platform, space, sys};

#[derive(Default)]
struct Segment {
    attachments: Cell<u64>,
    /// While it has any: where it is, and its protection.
    mapping: Cell<(usize, u32)>,
    len: usize,
    /// While it has none: its bytes, up to the last page that is not all zeroes.
    saved: RefCell<Vec<u8>>,
}

/// What the descriptors of a POSIX queue share.
struct Queue {
    number: u64,
    level: Cell<Level>,
    files: RefCell<Vec<Weak<File>>>,
}

struct QueueFile(Rc<Queue>);

impl VirtualFile for QueueFile {
    fn as_any(&self) -> &dyn core::any::Any {
        self
    }

    fn events(&self, _: &File) -> u32 {
        match self.0.level.get() {
            Level::Empty => WRITABLE,
            Level::Partial => READABLE | WRITABLE,
            Level::Full => READABLE,
        }
    }
}

enum Descriptor {
    File(Rc<File>),
    Segment(Rc<Segment>),
    Queue(Rc<Queue>),
}

#[derive(Default)]
struct Inside {
    /// How many queues and tickets there have been.
    issued: u64,
    /// What to send once the namespace is no longer borrowed, since sending can wait.
    cookies: Vec<(Rc<File>, [u8; COOKIE])>,
}

impl Host for Inside {
    type Memory = Rc<Segment>;
    type Pollable = Rc<Queue>;
    type Descriptor = Descriptor;

    fn now(&self) -> u64 {
        time::read(CLOCK_REALTIME as i32).unwrap_or(0) / time::SECOND
    }

    fn watch(&mut self, _pid: u32) {}

    fn allocate(&mut self, _key: u32, size: u64) -> Result<Rc<Segment>> {
        if size > config().size {
            return Err(Errno::ENOMEM);
        }
        Ok(Rc::new(Segment {
            len: size as usize,
            ..Segment::default()
        }))
    }

    fn attach(&mut self, memory: &Rc<Segment>, _writable: bool) -> Result<Descriptor> {
        Ok(Descriptor::Segment(memory.clone()))
    }

    fn is_attached(&self, memory: &Rc<Segment>) -> bool {
        memory.attachments.get() > 0
    }

    fn attachments(&self, memory: &Rc<Segment>) -> u64 {
        memory.attachments.get()
    }

    /// The host may page an enclave's memory out whenever it likes.
    fn set_locked(&mut self, _: &mut Rc<Segment>, is_locked: bool) -> Result<()> {
        if is_locked { Err(Errno::EPERM) } else { Ok(()) }
    }

    fn resident_pages(&self, memory: &Rc<Segment>) -> u64 {
        let len = if self.is_attached(memory) {
            memory.len
        } else {
            memory.saved.borrow().len()
        };
        (len / PAGE) as u64
    }

    fn create_pollable(&mut self) -> Result<(u64, Rc<Queue>)> {
        self.issued += 1;
        let queue = Queue {
            number: self.issued,
            level: Cell::new(Level::Empty),
            files: RefCell::default(),
        };
        Ok((self.issued, Rc::new(queue)))
    }

    fn open(&mut self, queue: &Rc<Queue>, _flags: u32) -> Result<Descriptor> {
        Ok(Descriptor::Queue(queue.clone()))
    }

    fn is_open(&self, queue: &Rc<Queue>) -> bool {
        Rc::strong_count(queue) > 1
    }

    fn identify(&self, descriptor: &Descriptor) -> Option<(u64, u32)> {
        let Descriptor::File(file) = descriptor else {
            return None;
        };
        Some((file.downcast::<QueueFile>()?.0.number, file.flags.get()))
    }

    fn set_level(&mut self, queue: &Rc<Queue>, level: Level) {
        queue.level.set(level);
        let mut files = queue.files.borrow_mut();
        files.retain(|file| file.upgrade().inspect(|file| file.notify()).is_some());
    }

    fn notify(&mut self, _pid: u32, how: Notification<Descriptor>, sender: Option<&Caller>) {
        match (how, sender) {
            (Notification::Cookie(Descriptor::File(socket), mut cookie), _) => {
                cookie[COOKIE - 1] = limen_ipc::cookie_status(sender);
                self.cookies.push((socket, cookie));
            }
            (Notification::Signal(signal @ 1.., value), Some(sender)) => {
                let info = Info::new(signal, SI_MESGQ, [join(sender.pid, sender.uid), value]);
                let _ = signal::send(info, None);
            }
            _ => {}
        }
    }
}

static NAMESPACE: Locked<Option<Namespace<Inside>>> = Locked::new(None);
/// The outcomes of calls that have waited, by ticket, until their threads take them.
static FINISHED: Locked<BTreeMap<u64, Result<Answer<Inside>>>> = Locked::new(BTreeMap::new());
static WAITERS: Locked<wait::Queue> = Locked::new(wait::Queue::new());
/// The segments that are attached, by id.
static MAPPED: Locked<BTreeMap<i32, Rc<Segment>>> = Locked::new(BTreeMap::new());

/// Uses the namespace, and passes on what that has caused.
fn with<T>(action: impl FnOnce(&mut Namespace<Inside>) -> T) -> T {
    let mut borrowed = NAMESPACE.borrow_mut();
    let namespace = borrowed.get_or_insert_with(|| Namespace::new(Inside::default()));
    let outcome = action(namespace);
    let (finished, cookies) = (
        namespace.take_finished(),
        core::mem::take(&mut namespace.host.cookies),
    );
    drop(borrowed);
    if !finished.is_empty() {
        FINISHED.borrow_mut().extend(finished);
        WAITERS.borrow().wake();
    }
    for (socket, cookie) in cookies {
        let _ =
            Buffers::one(cookie.as_ptr() as usize, COOKIE).and_then(|it| socket.write(&it, HERE));
    }
    outcome
}

fn request(call: Call, data: &[u8], files: &[&Rc<File>], deadline: u64) -> Result<Answer<Inside>> {
    let [[_, uid, _], [_, gid, _]] = sys::ids();
    let request = Request {
        caller: Caller {
            pid: link::pid(),
            uid,
            gid,
            groups: sys::credentials::groups(),
        },
        call,
        data: data.into(),
        descriptors: files
            .iter()
            .map(|&file| Descriptor::File(file.clone()))
            .collect(),
    };
    let (ticket, outcome) = with(|namespace| {
        namespace.host.issued += 1;
        let ticket = namespace.host.issued;
        (ticket, namespace.call(request, Some(ticket)))
    });
    if !matches!(outcome, Err(WOULD_BLOCK)) {
        return outcome;
    }
    let mut interruption = Errno::EINTR;
    loop {
        let token = WaitToken::take();
        WAITERS.borrow().join();
        let outcome = FINISHED.borrow_mut().remove(&ticket);
        match outcome {
            Some(Err(Errno::EINTR)) => return Err(interruption),
            Some(outcome) => return outcome,
            None => {}
        }
        if let Err(errno) = token.wait(deadline) {
            interruption = errno;
            with(|namespace| namespace.cancel(ticket));
        }
    }
}

/// Makes a call that gives no descriptor. Past the deadline, it fails with `ETIMEDOUT`.
pub fn call(
    call: Call,
    data: &[u8],
    files: &[&Rc<File>],
    deadline: u64,
) -> Result<(usize, Vec<u8>)> {
    request(call, data, files, deadline).map(|answer| (answer.value, answer.data))
}

/// `mq_open`.
pub fn open_queue(call: Call, name: &[u8], flags: u32) -> Result<Rc<File>> {
    // An idle eventfd gives it a handle, for `fstat` and the like.
    let handle = Handle::take()?;
    let shell = request::Eventfd {
        new: handle.as_new(),
        count: 0,
        flags: 0,
    };
    let file = File::new(handle, Slot::take().call(NO_HANDLE, shell)?, flags);
    let Some(Descriptor::Queue(queue)) = request(call, name, &[], NEVER)?.descriptor else {
        return Err(Errno::EINVAL);
    };
    file.flags.set(flags & (O_ACCMODE | O_NONBLOCK));
    queue.files.borrow_mut().push(Rc::downgrade(&file));
    file.make_virtual(QueueFile(queue));
    Ok(file)
}

/// Maps a segment as `mmap` would with these arguments.
pub fn attach(
    id: i32,
    access: u32,
    start: usize,
    protection: u32,
    flags: u32,
) -> Result<Range<usize>> {
    let answer = request(Call::ShmAttach { id, access }, &[], &[], NEVER)?;
    let Some(Descriptor::Segment(segment)) = answer.descriptor else {
        return Err(Errno::EINVAL);
    };
    let (start, protection) = if segment.attachments.get() == 0 {
        if flags & MAP_FIXED != 0 {
            sysv::before_unmap(start, segment.len);
        }
        let start = limited(space::map(
            start,
            segment.len,
            PROT_READ | PROT_WRITE,
            flags,
        ))?;
        user::write_all(start, &segment.saved.take())?;
        (start, protection)
    } else if start == 0 {
        let (start, others) = segment.mapping.get();
        (start, protection | others)
    } else {
        sys::warn(format_args!(
            "an enclave cannot attach a segment at a second address, so that fails with EINVAL"
        ));
        return Err(Errno::EINVAL);
    };
    platform::protect(start, segment.len, protection)?;
    segment.mapping.set((start, protection));
    segment.attachments.set(segment.attachments.get() + 1);
    let range = start..start + segment.len;
    MAPPED.borrow_mut().insert(id, segment);
    Ok(range)
}

/// Unmaps what is left of a segment, unless it has another attachment.
pub fn detach(Attachment { id, start, parts }: Attachment) {
    let Some(segment) = MAPPED.borrow().get(&id).cloned() else {
        return;
    };
    segment.attachments.set(segment.attachments.get() - 1);
    let _ = call(Call::ShmDetach { id }, &[], &[], NEVER);
    if segment.attachments.get() > 0 {
        return;
    }
    MAPPED.borrow_mut().remove(&id);
    // Ours is the last reference if the segment has been removed.
    let is_kept = Rc::strong_count(&segment) > 1;
    for part in parts {
        if is_kept && platform::protect(part.start, part.len(), PROT_READ).is_ok() {
            let mut saved = segment.saved.borrow_mut();
            for at in part.clone().step_by(PAGE) {
                let page = user::read_all::<u8>(at, PAGE).unwrap_or_default();
                if page.iter().any(|&byte| byte != 0) {
                    saved.resize(at - start, 0);
                    saved.extend(page);
                }
            }
        }
        let _ = munmap(part.start, part.len());
    }
}
