//! How the library OS and the delegate share the work of /proc.
//!
//! The host's kernel knows a sandbox's memory and CPU time. Only the library OS knows the
//! program's name, arguments, threads and descriptors, so it makes the files that show those. It
//! keeps a [`Card`] that says where they are in its memory, and the delegate reads that for the
//! run's other processes. So `fork` and `execve` tell nobody, and a stopped process can be listed.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Release;

/// The entries of a process's folder that the library OS serves.
pub const PROCESS_ENTRIES: &[&str] = &[
    "auxv", "cmdline", "comm", "cwd", "environ", "exe", "fd", "fdinfo", "limits", "root", "stat",
    "status", "task",
];

/// The other files that it serves, which are about the run's IPC objects.
pub const IPC_FILES: &[&str] = &[
    "sys/fs/mqueue/msg_default",
    "sys/fs/mqueue/msg_max",
    "sys/fs/mqueue/msgsize_default",
    "sys/fs/mqueue/msgsize_max",
    "sys/fs/mqueue/queues_max",
    "sys/kernel/msgmax",
    "sys/kernel/msgmnb",
    "sys/kernel/msgmni",
    "sys/kernel/sem",
    "sys/kernel/shmall",
    "sys/kernel/shmmax",
    "sys/kernel/shmmni",
    "sysvipc/msg",
    "sysvipc/sem",
    "sysvipc/shm",
];

/// The folder of /proc in which it finds the host's entry for each of those, to answer `stat`.
/// For any other path to one of them, the delegate fails with `EREMOTE` and leaves the direct
/// path in the buffer, ended by NUL.
pub const STAND_INS: &str = ".host";

/// Linux's limit on a program's arguments and environment, and so on any part of a card.
const MAX_PART: usize = 6 << 20;
/// The most of a title that a program has written over its arguments.
const MAX_TITLE: usize = 4096;

/// What a card describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// A record for each thread.
    Threads,
    /// The real, effective and saved user, and then group.
    Ids,
    /// The arguments, each ended by NUL.
    Arguments,
    /// Likewise the variables.
    Environment,
    /// The auxiliary vector.
    Auxv,
    /// Addresses in the program.
    Layout,
    /// The signals that are pending for the process, and the action for each signal.
    Signals,
    /// What stands behind each descriptor.
    Descriptors,
    /// Likewise behind the working directory.
    Folder,
    /// The umask.
    Umask,
    /// A byte each: whether it may be dumped, whether it has started a program since its `fork`,
    /// and how many of its threads wait briefly for the delegate.
    Flags,
}

impl Part {
    /// Each of them, at its number.
    pub const ALL: [Self; 11] = [
        Self::Threads,
        Self::Ids,
        Self::Arguments,
        Self::Environment,
        Self::Auxv,
        Self::Layout,
        Self::Signals,
        Self::Descriptors,
        Self::Folder,
        Self::Umask,
        Self::Flags,
    ];

    /// Whether Linux shows it to other users.
    pub fn is_public(self) -> bool {
        matches!(
            self,
            Self::Threads | Self::Ids | Self::Arguments | Self::Umask | Self::Flags
        )
    }
}

/// Some bytes of a part. None is ever freed, so a reader needs no lock.
#[repr(C)]
#[derive(Default)]
pub struct Span {
    /// The address of the part's next span, or 0.
    pub next: AtomicUsize,
    start: AtomicUsize,
    len: AtomicUsize,
}

impl Span {
    const fn empty() -> Self {
        Self {
            next: AtomicUsize::new(0),
            start: AtomicUsize::new(0),
            len: AtomicUsize::new(0),
        }
    }

    /// Has it stand for these bytes.
    pub fn set(&self, start: usize, len: usize) {
        // Release, for a reader in another process: the bytes are there before it finds them.
        self.start.store(start, Release);
        self.len.store(len, Release);
    }
}

/// Where a sandbox keeps what /proc shows. The first word of its host stack has the address.
#[repr(C)]
pub struct Card {
    /// The process that it describes. During a `fork` or an `execve` it has another value.
    pub owner: AtomicUsize,
    /// The first span of each [`Part`].
    pub parts: [Span; Part::ALL.len()],
}

impl Card {
    /// That of no process.
    pub const fn blank() -> Self {
        Self {
            owner: AtomicUsize::new(0),
            parts: [const { Span::empty() }; Part::ALL.len()],
        }
    }
}

/// A sandbox's memory, which may hold anything.
pub trait Memory {
    /// Fills `to`, or says that it cannot.
    fn read(&mut self, address: usize, to: &mut [u8]) -> bool;

    /// The words at an address.
    fn words<const N: usize>(&mut self, address: usize) -> Option<[usize; N]> {
        let mut words = [[0; 8]; N];
        self.read(address, words.as_flattened_mut())
            .then(|| words.map(usize::from_ne_bytes))
    }
}

fn first_span(card: usize, part: Part) -> usize {
    card.wrapping_add(core::mem::offset_of!(Card, parts) + part as usize * size_of::<Span>())
}

/// Copies up to `len` bytes, or as far as the first NUL.
fn copy(
    memory: &mut impl Memory,
    [start, len]: [usize; 2],
    ends_at_nul: bool,
    to: &mut impl Extend<u8>,
) -> Option<()> {
    let mut room = [0; 512];
    for done in (0..len).step_by(room.len()) {
        let chunk = &mut room[..(len - done).min(512)];
        memory.read(start.wrapping_add(done), chunk).then_some(())?;
        let nul = chunk.iter().position(|&byte| ends_at_nul && byte == 0);
        to.extend(
            chunk[..nul.map_or(chunk.len(), |at| at + 1)]
                .iter()
                .copied(),
        );
        if nul.is_some() {
            break;
        }
    }
    Some(())
}

/// Where the title is, if the program has written one that goes on past its arguments.
fn title(memory: &mut impl Memory, card: usize) -> Option<[usize; 2]> {
    let [_, start, len] = memory.words(first_span(card, Part::Arguments))?;
    let [_, _, more] = memory.words(first_span(card, Part::Environment))?;
    let mut last = [0];
    memory.read(start.wrapping_add(len.checked_sub(1)?), &mut last);
    (last != [0]).then_some([start, len.saturating_add(more).min(MAX_TITLE)])
}

/// Copies a part of the card at an address. Gives `None` if some of it cannot be read.
pub fn gather(
    memory: &mut impl Memory,
    card: usize,
    part: Part,
    to: &mut impl Extend<u8>,
) -> Option<()> {
    if let Some(title) = (part == Part::Arguments)
        .then(|| title(memory, card))
        .flatten()
    {
        return copy(memory, title, true, to);
    }
    let (mut span, mut room) = (first_span(card, part), MAX_PART);
    while span != 0 {
        let [next, start, len] = memory.words(span)?;
        // An empty span counts too, so a list that loops ends.
        room = room.checked_sub(len.max(8))?;
        copy(memory, [start, len], false, to)?;
        span = next;
    }
    Some(())
}
