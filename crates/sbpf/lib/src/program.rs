//! A verified program, on its region.

use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use crate::fork::{Fd, NoFork};
use crate::mapping::Mapping;
use crate::region::{Access, Layout, MAX_SIZE, Region, Shape};
use crate::verify::{self, ENTRY_INDEX, Fds, IO_MAP, REGION_MAP, RESULT};
use crate::vm::{Loaded, Native, Vm};
use crate::{Code, Error, Insn, Kind, Result, bless, sys};

/// A program that the kernel has verified against a region and a size of `io`, and that the VM
/// has compiled. Any number of threads may run it at once.
pub struct Program {
    native: Native,
    region: Arc<Region>,
    io_size: usize,
    /// What stands for `io` in the kernel. Runs there take turns with it.
    io: Option<Mutex<Mapping>>,
    /// The kernel's copy. Only [`Program::own`] goes without.
    fd: Option<Fd>,
}

/// A program on its way to the verifier.
struct Unverified {
    insns: Vec<Insn>,
    with_caller: Vec<Insn>,
    io_size: usize,
    io_map: Option<Fd>,
}

impl Unverified {
    fn new(shape: Shape, code: &Code, io_size: usize) -> Result<Self> {
        let io_shape = (io_size > 0).then(|| Shape::of(Layout::Bytes(io_size)));
        let io_shape = io_shape.transpose().map_err(|_| {
            let message = format!("io has at most {MAX_SIZE} bytes, not {io_size}");
            Error::new(Kind::Invalid, message)
        })?;
        let insns = code.with_sizes(shape.value_size, io_shape.map_or(0, |io| io.value_size));
        Ok(Self {
            with_caller: verify::with_caller(&insns, shape.slots, io_size > 0)?,
            insns,
            io_size,
            io_map: io_shape.map(|io| io.create("sbpf_io")).transpose()?,
        })
    }

    fn raw_io_map(&self) -> Result<i32> {
        self.io_map.as_ref().map_or(Ok(-1), Fd::get)
    }

    fn verify(self, region: Arc<Region>) -> Result<Program> {
        let mut fds: Fds = [-1; 3];
        fds[IO_MAP] = self.raw_io_map()?;
        fds[REGION_MAP] = region.raw_map()?;
        // SAFETY: the instructions, the descriptors and the log outlive the call.
        let load = |attr: &mut sys::LoadAttr| unsafe { attr.load() };
        let fd = {
            let guard = NoFork::new();
            verify::load(&self.with_caller, &fds, load, verify::is_refusal)?
                .map(|fd| guard.own(fd))
                .map_err(|error| Error::bpf("cannot load the program", &error))?
        };
        self.compile(region, fd)
    }

    /// `fd` is the proof that the verifier has accepted this.
    fn compile(self, region: Arc<Region>, fd: Fd) -> Result<Program> {
        verify::check_loops(fd.get()?)?;
        let io = self.io_map.as_ref();
        let io = io.map(|map| Mapping::new(map, self.io_size, None));
        Ok(Program {
            native: region.vm.compile(&self.insns)?,
            region,
            io_size: self.io_size,
            io: io.transpose()?.map(Mutex::new),
            fd: Some(fd),
        })
    }
}

impl Program {
    /// Makes a region with its first program, which each run gives `io_size` bytes of the
    /// caller's.
    ///
    /// With [`Vm::Blessed`], this is the paper's `dlopen`: the kernel checks the capability,
    /// the library and the program before there is a region, and before any code of the library
    /// runs.
    pub fn open(vm: Vm, layout: Layout, code: &Code, io_size: usize) -> Result<Self> {
        let shape = Shape::of(layout)?;
        if let (Vm::BuiltIn, true) = (vm, shape.slots) {
            return Err(Error::new(Kind::Invalid, "slots take a blessed VM"));
        }
        let unverified = Unverified::new(shape, code, io_size)?;
        match vm {
            Vm::BuiltIn => {
                let map = shape.create("sbpf_region")?;
                let region = Region::new(map, None, shape, Access::ReadWrite, Loaded::built_in())?;
                unverified.verify(Arc::new(region))
            }
            Vm::Blessed(library) => {
                let given = bless::bless(
                    library,
                    shape,
                    &unverified.with_caller,
                    unverified.raw_io_map()?,
                )?;
                let region = Region::new(
                    given.map,
                    Some(given.handle),
                    shape,
                    Access::ReadWrite,
                    given.vm,
                )?;
                unverified.compile(Arc::new(region), given.program)
            }
        }
    }

    /// Verifies another program against `region`, for the same VM.
    pub fn load(region: &Arc<Region>, code: &Code, io_size: usize) -> Result<Self> {
        // The verifier would let the program write.
        region.check_writable()?;
        Unverified::new(region.shape, code, io_size)?.verify(Arc::clone(region))
    }

    /// One of this library's own programs. The kernel verifies it if this process has `CAP_BPF`.
    /// Otherwise it is trusted like the rest of the library, and cannot run in the kernel.
    ///
    /// # Safety
    ///
    /// The verifier must accept `code` for a region of this shape and for `io_size`.
    pub(crate) unsafe fn own(region: &Arc<Region>, code: &Code, io_size: usize) -> Result<Self> {
        let verified = Unverified::new(region.shape, code, io_size)
            .and_then(|unverified| unverified.verify(Arc::clone(region)));
        match verified {
            Err(error) if error.kind() == Kind::MissingCapability => {}
            other => return other,
        }
        let io_shape = Shape::of(Layout::Bytes(io_size))?;
        let insns = code.with_sizes(region.shape.value_size, io_shape.value_size);
        Ok(Self {
            native: region.vm.compile(&insns)?,
            region: Arc::clone(region),
            io_size,
            io: None,
            fd: None,
        })
    }

    /// The region that it runs on.
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    /// Where its machine code starts. With protection keys, reading that faults.
    pub fn code_address(&self) -> *const u8 {
        self.native.entry as *const u8
    }

    #[inline]
    fn check(&self, io: &[u8]) -> Result<()> {
        if io.len() >= self.io_size {
            return Ok(());
        }
        Err(short_io(self.io_size, io.len()))
    }

    /// The program's second argument.
    #[inline]
    fn argument(&self, io: &mut [u8]) -> Result<*mut u8> {
        self.check(io)?;
        Ok(match self.io_size {
            0 => ptr::null_mut(),
            _ => io.as_mut_ptr(),
        })
    }

    /// Runs it in the VM, without entering the kernel. `io` must be as long as was declared.
    #[inline]
    pub fn run(&self, io: &mut [u8]) -> Result<u64> {
        let io = self.argument(io)?;
        // SAFETY: `window` gives this thread's, and `argument` compared `io` with the declared size.
        Ok(unsafe { self.enter(self.region.window()?, io) })
    }

    /// Runs it in the VM on a snapshot, for a region that is not mapped.
    #[cold]
    pub(crate) fn run_on_copy(&self, io: &mut [u8]) -> Result<u64> {
        let (io, mut copy) = (self.argument(io)?, self.region.snapshot()?);
        // SAFETY: a snapshot has the size of a window, and `argument` has checked `io`.
        Ok(unsafe { self.enter(copy.as_mut_ptr(), io) })
    }

    /// # Safety
    ///
    /// `window` must be this thread's in our region, or a copy. `io` must have the declared size, and be
    /// null if that is zero.
    #[inline(always)]
    pub(crate) unsafe fn enter(&self, window: *mut u8, io: *mut u8) -> u64 {
        let entry = self.native.entry;
        // SAFETY: the verifier has shown that these instructions end, and that they touch only
        // their stack and as much of each argument as it has.
        self.region.opened(|| unsafe { entry(window, io) })
    }

    /// Runs the same instructions in the kernel, on the same region, with one system call.
    pub fn run_in_kernel(&self, io: &mut [u8]) -> Result<u64> {
        self.check(io)?;
        self.region.check_writable()?;
        let fd = self.fd.as_ref().ok_or_else(|| {
            Error::new(Kind::MissingCapability, "a run in the kernel needs CAP_BPF")
        })?;
        let (fd, mut context) = (fd.get()?, [0; 2]);
        context[ENTRY_INDEX] = self.region.entry()?.into();
        let guard = self.io.as_ref();
        let guard = guard.map(|io| io.lock().unwrap_or_else(PoisonError::into_inner));
        let (ours, theirs) = (io.as_mut_ptr(), guard.as_ref().map(|io| io.start()));

        if let Some(theirs) = theirs {
            // SAFETY: `check` found `io_size` bytes in `io`, the mapping has as many, and it is locked.
            unsafe { theirs.copy_from_nonoverlapping(ours, self.io_size) };
        }
        sys::run(fd, &mut context).map_err(|error| Error::bpf("cannot run the program", &error))?;
        if let Some(theirs) = theirs {
            // SAFETY: the same two ranges of `io_size` bytes, and the lock is still held.
            unsafe { ours.copy_from_nonoverlapping(theirs, self.io_size) };
        }
        Ok(context[RESULT])
    }
}

#[cold]
fn short_io(needed: usize, given: usize) -> Error {
    let message = format!("the program was verified for {needed} bytes of io, and got {given}");
    Error::new(Kind::Invalid, message)
}
