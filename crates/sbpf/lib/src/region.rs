//! Memory that a process shares with the kernel.

use std::cell::Cell;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::fork::{Fd, NoFork};
use crate::key::Key;
use crate::mapping::Mapping;
use crate::vm::Loaded;
use crate::{Error, Kind, Result, btf, sys};

/// The most bytes that a region, or a program's `io`, can have.
pub const MAX_SIZE: usize = 256 << 20;
/// The size of each of a thread's two slots.
pub const SLOT_SIZE: usize = 4096;

const CLAIM_RELEASE: i32 = 1;

/// What a region holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// This many bytes, zero at first, laid out as its programs like.
    Bytes(usize),
    /// Two slots for each of this many threads at a time. A program sees only those of the
    /// thread that runs it. This takes a blessed VM.
    Slots(usize),
}

/// What a process may do with a named model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Predict and save. This takes the permission to read its file. Each prediction is then a
    /// system call, which copies the model.
    Read,
    /// Also change it. This takes the permissions to read and to write.
    ReadWrite,
}

/// A layout, as an array map has it.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub value_size: u32,
    pub entries: u32,
    pub slots: bool,
}

impl Shape {
    pub fn of(layout: Layout) -> Result<Self> {
        let (value_size, entries, most, unit) = match layout {
            Layout::Bytes(size) => (size, 1, MAX_SIZE, "bytes"),
            Layout::Slots(threads) => (
                2 * SLOT_SIZE,
                threads,
                MAX_SIZE / (2 * SLOT_SIZE),
                "threads",
            ),
        };
        let (Layout::Bytes(asked) | Layout::Slots(asked)) = layout;
        match (value_size.try_into(), entries.try_into()) {
            (Ok(value_size), Ok(entries)) if (1..=most).contains(&asked) => Ok(Self {
                value_size,
                entries,
                slots: matches!(layout, Layout::Slots(_)),
            }),
            _ => Err(Error::new(
                Kind::Invalid,
                format!("a region is for 1 to {most} {unit}, not {asked}"),
            )),
        }
    }

    pub fn create(self, name: &str) -> Result<Fd> {
        let guard = NoFork::new();
        sys::create_array(name, self.value_size, self.entries)
            .map(|fd| guard.own(fd))
            .map_err(|error| Error::bpf("cannot make a region", &error))
    }
}

/// Memory that this process shares with the kernel. [`crate::Program::open`] makes one, and it
/// lasts as long as its programs do.
pub struct Region {
    /// Linux cannot map an array through a descriptor that is open only for reading.
    mapping: Option<Mapping>,
    key: Option<Key>,
    /// No other region of this process has had it.
    id: u64,
    map: Fd,
    /// What the kernel gave for a blessing.
    handle: Option<Fd>,
    pub(crate) shape: Shape,
    pub(crate) vm: Loaded,
}

thread_local! {
    /// The region in which the kernel has given this thread slots, and their address. The kernel
    /// takes them back when the thread ends.
    static CLAIM: Cell<(u64, *mut u8)> = const { Cell::new((0, ptr::null_mut())) };
}

impl Region {
    pub(crate) fn new(
        map: Fd,
        handle: Option<Fd>,
        shape: Shape,
        access: Access,
        vm: Loaded,
    ) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (len, key) = (
            shape.value_size as usize * shape.entries as usize,
            Key::get(),
        );
        Ok(Self {
            mapping: match access {
                Access::Read => None,
                Access::ReadWrite => Some(Mapping::new(&map, len, key)?),
            },
            key,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            map,
            handle,
            shape,
            vm,
        })
    }

    /// The bytes that a program sees: the whole region, or one thread's two slots.
    pub fn size(&self) -> usize {
        self.shape.value_size as usize
    }

    /// Where the region starts. With a protection key, touching it from outside the VM faults.
    /// A model that is open only for reading has no address, and this is null.
    pub fn address(&self) -> *const u8 {
        self.mapping
            .as_ref()
            .map_or(ptr::null(), |mapping| mapping.start().cast_const())
    }

    /// Whether the kernel has blessed the VM.
    pub fn is_blessed(&self) -> bool {
        self.handle.is_some()
    }

    /// The array map, for other BPF programs, as with libbpf's `bpf_map__reuse_fd()`.
    pub fn map(&self) -> Result<BorrowedFd<'_>> {
        // SAFETY: `get` fails in a forked child. Otherwise only dropping `self.map` closes it.
        Ok(unsafe { BorrowedFd::borrow_raw(self.map.get()?) })
    }

    /// Has the kernel copy out what a program sees. Others may be writing meanwhile.
    pub fn snapshot(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.size()];
        // SAFETY: that is the size of the map's values.
        unsafe { sys::lookup(self.map.get()?, self.entry()?, &mut bytes) }
            .map_err(|error| Error::bpf("cannot read the region", &error))?;
        Ok(bytes)
    }

    /// Has the kernel overwrite what a program sees. Others may be reading meanwhile.
    pub fn restore(&self, bytes: &[u8]) -> Result<()> {
        self.check_writable()?;
        if bytes.len() != self.size() {
            let message = format!("the region has {} bytes, not {}", self.size(), bytes.len());
            return Err(Error::new(Kind::Invalid, message));
        }
        // SAFETY: that is the size of the map's values.
        unsafe { sys::update(self.map.get()?, self.entry()?, bytes) }
            .map_err(|error| Error::bpf("cannot write the region", &error))
    }

    #[inline]
    fn mapping(&self) -> Result<&Mapping> {
        let read_only = || Error::new(Kind::ReadOnly, "the model is open only for reading");
        self.mapping.as_ref().ok_or_else(read_only)
    }

    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.mapping.is_some()
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        self.mapping().map(drop)
    }

    pub(crate) fn raw_map(&self) -> Result<RawFd> {
        self.map.get()
    }

    /// The first argument of a program that this thread runs.
    #[inline]
    pub(crate) fn window(&self) -> Result<*mut u8> {
        let mapping = self.mapping()?;
        mapping.check()?;
        if !self.shape.slots {
            return Ok(mapping.start());
        }
        match CLAIM.get() {
            (id, slots) if id == self.id => Ok(slots),
            _ => self.claim(),
        }
    }

    /// The index of [`Self::window`] in the map.
    pub(crate) fn entry(&self) -> Result<u32> {
        if !self.shape.slots {
            return Ok(0);
        }
        let offset = self.window()?.addr() - self.address().addr();
        Ok((offset / self.size()).try_into().unwrap_or(u32::MAX))
    }

    /// Runs `work` with the protection key open, if there is one.
    #[inline(always)]
    pub(crate) fn opened<T>(&self, work: impl FnOnce() -> T) -> T {
        match self.key {
            Some(key) => key.opened(work),
            None => work(),
        }
    }

    fn ask_for_slots(&self, flags: i32) -> Result<usize> {
        let handle = self.handle.as_ref().ok_or_else(btf::no_blessing)?.get()?;
        // SAFETY: BPF_SBPF_CLAIM's attributes are these two numbers, and neither is a pointer.
        match unsafe { limen_bpf::bpf(btf::commands()?.claim, &mut [handle, flags]) } {
            Ok(index) => Ok(index.unsigned_abs() as usize),
            Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => Err(Error::new(
                Kind::NoSlots,
                format!("{} threads have all the slots", self.shape.entries),
            )),
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Err(btf::no_blessing()),
            Err(error) => Err(Error::os("cannot claim slots", &error)),
        }
    }

    #[cold]
    fn claim(&self) -> Result<*mut u8> {
        let offset = self.ask_for_slots(0)? * self.size();
        let slots = self.mapping()?.start().wrapping_add(offset);
        CLAIM.set((self.id, slots));
        Ok(slots)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if CLAIM.get().0 == self.id {
            // If this fails, the claim ends with the thread, as those of other threads do.
            let _ = self.ask_for_slots(CLAIM_RELEASE);
        }
    }
}
