//! System calls whose arguments and results are in the calling thread's slots.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use crate::region::SLOT_SIZE;
use crate::{Code, Error, Kind, Layout, Program, Region, Result, Vm, btf};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/slots.bpf.o"));

/// `struct argument` of the programs.
#[repr(C)]
struct Argument {
    len: usize,
    bytes: MaybeUninit<[u8; SLOT_SIZE]>,
}

/// `SBPF_REF()` of `<linux/sbpf.h>`: what a system call takes in place of a pointer, for `len`
/// bytes at `offset` in the calling thread's slot.
pub const fn reference(offset: u16, len: u16) -> usize {
    (0xbf5b_bf5b << 32) | ((offset as usize) << 16) | len as usize
}

/// A region of slots, with the programs that fill and empty them.
///
/// A thread gets its two at its first call, and the kernel takes them back when it ends.
pub struct Slots {
    put_argument: Program,
    get_statfs: Program,
}

impl Slots {
    /// Makes slots for `threads` threads at a time. `library` is as for [`Vm::Blessed`].
    pub fn new(library: &Path, threads: usize) -> Result<Self> {
        let code = |name| Code::from_elf(OBJECT, name);
        let (vm, layout) = (Vm::Blessed(library), Layout::Slots(threads));
        let put_argument =
            Program::open(vm, layout, &code("put_argument")?, size_of::<Argument>())?;
        let region = put_argument.region();
        Ok(Self {
            get_statfs: Program::load(region, &code("get_statfs")?, size_of::<libc::statfs>())?,
            put_argument,
        })
    }

    /// The region, to load other programs against.
    pub fn region(&self) -> &Arc<Region> {
        self.put_argument.region()
    }

    /// statfs(2), whose own errors are [`Kind::Os`]. As in C, a NUL ends the path.
    ///
    /// A signal handler must not call this: it would share the slots of the code it interrupts.
    #[inline]
    pub fn statfs(&self, path: &Path, result: &mut libc::statfs) -> Result<()> {
        let path = path.as_os_str().as_bytes();
        let len = match u16::try_from(path.len()) {
            Ok(len) if path.len() < SLOT_SIZE => len,
            _ => return Err(failed(&io::Error::from_raw_os_error(libc::ENAMETOOLONG))),
        };
        let window = self.region().window()?;
        let mut argument = MaybeUninit::<Argument>::uninit();
        let argument = argument.as_mut_ptr();
        // SAFETY: the path fits, the window is this thread's, and each `io` has its declared
        // size. The program copies some bytes after the path, which nothing then looks at. The
        // kernel takes the two references for what they are, and libc only passes them on.
        unsafe {
            (&raw mut (*argument).len).write(path.len());
            let bytes = (&raw mut (*argument).bytes).cast::<u8>();
            bytes.copy_from_nonoverlapping(path.as_ptr(), path.len());
            self.put_argument.enter(window, argument.cast());

            let path = ptr::without_provenance(reference(0, len));
            if libc::statfs(path, ptr::without_provenance_mut(reference(0, u16::MAX))) != 0 {
                return Err(failed(&io::Error::last_os_error()));
            }
            self.get_statfs.enter(window, ptr::from_mut(result).cast());
        }
        Ok(())
    }
}

#[cold]
fn failed(error: &io::Error) -> Error {
    let errno = error.raw_os_error().unwrap_or(libc::EIO);
    if errno == libc::EOPNOTSUPP && btf::is_switched_off() {
        return btf::no_blessing();
    }
    Error::new(Kind::Os(errno), error.to_string())
}
