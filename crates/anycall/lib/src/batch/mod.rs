//! Vector calls: one operation on many files, with a result for each.

mod cached;
mod calibration;
mod item;
mod queue;
mod request;
mod uring;

use std::ffi::CStr;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::time::Instant;

pub(crate) use calibration::CALLS_BEFORE as CALLS_BEFORE_RACE;
use calibration::Calibration;
use item::{Item, Items, Operation};
use uring::Ring;
pub use uring::uring_support;

use crate::routine::Resumer;
use crate::{Engine, Error, Routine, Stats};

/// The most items or entries in one run of a twin under [`Engine::Auto`]. The routine is loaded
/// only between two runs.
pub(crate) const TWIN_STEPS: u16 = 4096;

pub(crate) fn routine() -> &'static Routine {
    crate::routine!(limen_vector)
}

/// A path, and the folder that it starts from if it is relative.
#[derive(Debug, Clone, Copy)]
pub struct Target<'a> {
    folder: RawFd,
    path: &'a CStr,
    regular: bool,
    borrow: PhantomData<BorrowedFd<'a>>,
}

impl<'a> Target<'a> {
    /// A path from the working directory.
    pub fn new(path: &'a CStr) -> Self {
        Self::at_raw(libc::AT_FDCWD, path)
    }

    /// A path from `folder`.
    pub fn at(folder: BorrowedFd<'a>, path: &'a CStr) -> Self {
        Self::at_raw(folder.as_raw_fd(), path)
    }

    /// A path from the descriptor `folder`. One that is not open gives `EBADF`.
    pub fn at_raw(folder: RawFd, path: &'a CStr) -> Self {
        Self {
            folder,
            path,
            regular: false,
            borrow: PhantomData,
        }
    }

    /// The same, for a file that has just been seen to be a regular one.
    pub(crate) fn regular(self) -> Self {
        Self {
            regular: true,
            ..self
        }
    }

    fn item(&self, flags: i32) -> Item {
        Item {
            fd: self.folder,
            path: self.path.as_ptr(),
            flags,
            regular: self.regular,
            ..Item::EMPTY
        }
    }
}

/// Makes vector calls. Keep one for many calls: it learns which engine is faster.
///
/// A signal does not end a vector call. Its handler runs, and the call goes on.
///
/// ```
/// use limen_anycall::{Batch, Engine, Target};
///
/// let files = [Target::new(c"Cargo.toml"), Target::new(c"missing")];
/// let stats = Batch::new(Engine::Auto)?.stat(&files, 0);
/// assert!(stats[0].is_ok() && stats[1].is_err());
/// # Ok::<(), limen_anycall::Error>(())
/// ```
#[derive(Debug)]
pub struct Batch {
    /// With `Auto`, io_uring is timed against the routine's twin, and the faster is kept.
    engine: Engine,
    /// What the routine is called with.
    resumer: Resumer,
    /// Whether its latest run was in the kernel.
    in_kernel: bool,
    /// How many system calls are made before io_uring is tried.
    calls_before_race: u64,
    ring: Option<Ring>,
    /// For each [`Operation`].
    calibrations: [Calibration; 4],
    items: Items,
    stats: Stats,
}

/// The engine that a request for `engine` leads to. `Auto` loads nothing here.
pub(crate) fn resolve(engine: Engine, routine: &'static Routine) -> Result<Engine, Error> {
    match engine {
        Engine::Auto if std::env::var_os("LIMEN_ENGINE").is_some_and(|name| name == "native") => {
            Ok(Engine::Native)
        }
        Engine::Kernel => routine.load(None).map(|_| engine),
        _ => Ok(engine),
    }
}

/// What the routine is called with under `engine`.
pub(crate) fn routines_engine(engine: Engine) -> Engine {
    match engine {
        Engine::Uring => Engine::Native,
        _ => engine,
    }
}

impl Batch {
    /// # Errors
    ///
    /// The engine is not to be had. That cannot happen with `Auto` or `Native`.
    pub fn new(engine: Engine) -> Result<Self, Error> {
        let engine = resolve(engine, routine())?;
        Ok(Self {
            engine,
            resumer: Resumer::new(routines_engine(engine)),
            in_kernel: false,
            calls_before_race: CALLS_BEFORE_RACE,
            ring: (engine == Engine::Uring).then(Ring::new).transpose()?,
            calibrations: Default::default(),
            items: Items::default(),
            stats: Stats::default(),
        })
    }

    /// Has a batch of plain calls time io_uring against them from now on.
    pub(crate) fn start_race(&mut self) {
        (self.engine, self.calls_before_race) = (Engine::Auto, 0);
    }

    /// Whether io_uring has lost the race for reading, or is not to be had.
    pub(crate) fn reads_plainly(&self) -> bool {
        self.engine == Engine::Native
            || self.calibrations[Operation::Read as usize].verdict == Some(false)
    }

    /// The cost of all calls so far.
    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// `openat` for each target. `O_CLOEXEC` is up to the caller.
    pub fn open(&mut self, targets: &[Target], flags: i32, mode: u32) -> Vec<io::Result<OwnedFd>> {
        let items = targets.iter().map(|target| Item {
            size: mode.into(),
            ..target.item(flags)
        });
        // SAFETY: the paths are borrowed for the call.
        let items = unsafe { self.run(Operation::Open, items) };
        let own = |fd: usize| {
            // SAFETY: the descriptor is new, and nobody else has seen it.
            unsafe { OwnedFd::from_raw_fd(fd.try_into().expect("a descriptor is an int")) }
        };
        items.iter().map(|item| item.outcome().map(own)).collect()
    }

    /// `close` for each descriptor.
    pub fn close(&mut self, fds: Vec<OwnedFd>) -> Vec<io::Result<()>> {
        let fds: Vec<_> = fds.into_iter().map(IntoRawFd::into_raw_fd).collect();
        // SAFETY: the descriptors were ours.
        unsafe { self.close_raw(&fds) }
    }

    /// `close` for each descriptor. One that is not open gives `EBADF`.
    ///
    /// # Safety
    ///
    /// Nothing else may own the descriptors.
    pub unsafe fn close_raw(&mut self, fds: &[RawFd]) -> Vec<io::Result<()>> {
        let items = fds.iter().map(|&fd| Item { fd, ..Item::EMPTY });
        // SAFETY: the items hold no pointers, and the caller gives up the descriptors.
        let items = unsafe { self.run(Operation::Close, items) };
        items.iter().map(|item| item.outcome().map(drop)).collect()
    }

    /// `fstatat` for each target, with flags such as `AT_SYMLINK_NOFOLLOW`.
    pub fn stat(&mut self, targets: &[Target], flags: i32) -> Vec<io::Result<libc::stat>> {
        // SAFETY: all zeros are a valid stat.
        let mut stats = vec![unsafe { std::mem::zeroed::<libc::stat>() }; targets.len()];
        let items = targets.iter().zip(&mut stats);
        let items = items.map(|(target, stat)| Item {
            buffer: (&raw mut *stat).cast(),
            ..target.item(flags)
        });
        // SAFETY: the paths and `stats` outlive the call.
        let items = unsafe { self.run(Operation::Stat, items) };
        items
            .iter()
            .zip(stats)
            .map(|(item, stat)| item.outcome().map(|_| stat))
            .collect()
    }

    /// Opens each target, reads into its buffer with one `pread` at `offset`, and closes it.
    ///
    /// The result is the number of bytes read. The files are opened with `O_RDONLY`,
    /// `O_NONBLOCK` and `flags`, so a FIFO gives `ESPIPE` at once.
    ///
    /// # Panics
    ///
    /// There are not as many buffers as targets.
    pub fn read<'b>(
        &mut self,
        targets: &[Target],
        flags: i32,
        offset: u64,
        buffers: impl ExactSizeIterator<Item = &'b mut [u8]>,
    ) -> Vec<io::Result<usize>> {
        let buffers: Vec<_> = buffers.collect();
        assert_eq!(targets.len(), buffers.len(), "each target needs a buffer");
        let Ok(offset) = i64::try_from(offset) else {
            return targets
                .iter()
                .map(|_| Err(io::Error::from_raw_os_error(libc::EINVAL)))
                .collect();
        };
        let flags = flags | libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK | libc::O_NOCTTY;
        let items = targets.iter().zip(buffers).map(|(target, buffer)| Item {
            buffer: buffer.as_mut_ptr().cast(),
            size: buffer.len() as u64,
            offset,
            ..target.item(flags)
        });
        // SAFETY: the paths and the buffers are borrowed for the call, the buffers mutably.
        let items = unsafe { self.run(Operation::Read, items) };
        items.iter().map(Item::outcome).collect()
    }

    /// # Safety
    ///
    /// The items' pointers must be valid for `operation` until this returns.
    unsafe fn run(
        &mut self,
        operation: Operation,
        items: impl ExactSizeIterator<Item = Item>,
    ) -> &[Item] {
        let count = items.len();
        self.items.fill(items);
        if count > 0
            && self
                .ring
                .as_ref()
                .is_some_and(|ring| !ring.is_usable(&mut self.stats))
        {
            self.ring = None;
        }

        let mut next = 0;
        while next < count {
            let left = count - next;
            let calibration = &self.calibrations[operation as usize];
            let (uring, timed) = match (self.engine, calibration.verdict) {
                (Engine::Uring, _) => (true, false),
                _ if self.in_kernel || self.stats.syscalls < self.calls_before_race => {
                    (false, false)
                }
                // io_uring opens a FIFO without waiting for its other end.
                (Engine::Auto, _) if operation == Operation::Open => (false, false),
                (Engine::Auto, Some(verdict)) => (verdict, false),
                (Engine::Auto, None) if left >= calibration::MIN_ITEMS => {
                    (calibration.wants_uring(), true)
                }
                _ => (false, false),
            };
            let capacity = if uring {
                self.ring().map(|ring| ring.capacity())
            } else {
                None
            };
            let plain = match self.resumer.engine {
                _ if timed => calibration::MAX_ITEMS,
                Engine::Auto if !self.in_kernel => TWIN_STEPS.into(),
                _ => left,
            };
            let range = next..next + left.min(capacity.unwrap_or(plain));
            next = range.end;

            let start = timed.then(Instant::now);
            // SAFETY: by this function's contract, the items' pointers are valid for `operation`.
            unsafe {
                if capacity.is_none() || !self.run_uring(operation, range.clone()) {
                    self.run_routine(operation, range.clone());
                }
            }
            if let Some(start) = start {
                self.calibrations[operation as usize].record(uring, range.len(), start.elapsed());
            }
        }
        self.items.as_mut_slice()
    }

    /// This thread's ring. Without one, plain calls take over for good.
    fn ring(&mut self) -> Option<&mut Ring> {
        if self.ring.is_none() {
            self.ring = Ring::new()
                .inspect_err(|_| self.engine = Engine::Native)
                .ok();
        }
        self.ring.as_mut()
    }

    /// Returns false if nothing was done.
    ///
    /// # Safety
    ///
    /// As for `run`.
    unsafe fn run_uring(&mut self, operation: Operation, range: Range<usize>) -> bool {
        let items = &mut self.items.as_mut_slice()[range.clone()];
        let ran = self.ring.as_mut().is_some_and(|ring| {
            // SAFETY: by this function's contract, the items' pointers are valid for `operation`.
            unsafe { ring.run(operation, items, &mut self.stats) }.is_ok()
        });
        if !ran {
            (self.ring, self.engine) = (None, Engine::Native);
            return false;
        }

        // With O_NONBLOCK, io_uring does not wait for a disk as pread() does.
        for index in range {
            let result = self.items.as_mut_slice()[index].result;
            if operation != Operation::Close
                && [libc::EAGAIN, libc::EINTR]
                    .map(i64::from)
                    .contains(&-result)
            {
                // SAFETY: by this function's contract, the items' pointers are valid for
                // `operation`.
                unsafe { self.run_routine(operation, index..index + 1) };
            }
        }
        true
    }

    /// # Safety
    ///
    /// As for `run`.
    unsafe fn run_routine(&mut self, operation: Operation, mut range: Range<usize>) {
        while !range.is_empty() {
            let args = [
                operation as i64,
                self.items.address(),
                range.start as i64,
                range.end as i64,
            ];
            // SAFETY: by this function's contract, the items' pointers are valid for `operation`,
            // and `range` lies within them.
            let run = unsafe { routine().call(self.resumer.engine, args) };
            let step = run.and_then(|run| {
                self.stats += run.stats();
                self.in_kernel = run.engine() == Engine::Kernel;
                let Ok(next) = usize::try_from(run.value) else {
                    return self.resumer.unmapped();
                };
                self.resumer
                    .returned(next > std::mem::replace(&mut range.start, next))
            });
            match step {
                Ok(()) => {}
                // The caller has given these descriptors up, so they must not stay open.
                Err(_)
                    if operation == Operation::Close && self.resumer.engine != Engine::Native =>
                {
                    self.resumer.engine = Engine::Native;
                }
                Err(error) => {
                    let items = &mut self.items.as_mut_slice()[range];
                    return items
                        .iter_mut()
                        .for_each(|item| item.result = -i64::from(error.errno()));
                }
            }
        }
    }
}
