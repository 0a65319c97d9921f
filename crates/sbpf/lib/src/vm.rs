//! Which copy of the VM compiles a region's programs.

use std::ffi::{CStr, CString, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use limen_sbpf_vm::{Entry, Interface, LIMEN_SBPF_VM, Output, VERSION};

use crate::fork::NoFork;
use crate::{Error, Insn, Kind, Result};

/// Where the VM comes from.
#[derive(Debug, Clone, Copy)]
pub enum Vm<'a> {
    /// The copy that is linked in. This works on a stock kernel.
    BuiltIn,
    /// `liblimen_sbpf_vm.so` at this path, once the Limen kernel has blessed it. Its signature
    /// is in the file of the same name plus `.sig`.
    Blessed(&'a Path),
}

/// A copy of the VM, which stays until the process ends.
#[derive(Clone, Copy)]
pub struct Loaded(&'static Interface);

/// The libraries that were loaded, by their contents. Each keeps its descriptor: the dynamic
/// loader knows it by that number, and would take a new file with that number for the old one.
static LIBRARIES: Mutex<Vec<(Vec<u8>, File, Loaded)>> = Mutex::new(Vec::new());

fn not_a_vm(why: impl std::fmt::Display) -> Error {
    Error::new(
        Kind::Os(libc::ELIBBAD),
        format!("the signed library is not this version's SBPF VM: {why}"),
    )
}

impl Loaded {
    pub fn built_in() -> Self {
        Self(&LIMEN_SBPF_VM)
    }

    /// Loads the sealed file that the kernel has just blessed, which holds `bytes`.
    pub fn blessed(file: File, bytes: Vec<u8>) -> Result<Self> {
        // A child must not inherit the lock below while it is held.
        let _guard = NoFork::new();
        let mut libraries = LIBRARIES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., loaded)) = libraries.iter().find(|(known, ..)| *known == bytes) {
            return Ok(*loaded);
        }
        let path = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
        let path = CString::new(path).map_err(not_a_vm)?;
        // SAFETY: the kernel trusts whoever signed this code. Every version of the interface
        // starts with its number, and a library that passes is never closed.
        let loaded = unsafe {
            let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if handle.is_null() {
                return Err(not_a_vm(CStr::from_ptr(libc::dlerror()).to_string_lossy()));
            }
            let interface = libc::dlsym(handle, c"LIMEN_SBPF_VM".as_ptr());
            if interface.is_null() || *interface.cast::<u64>() != VERSION {
                libc::dlclose(handle);
                return Err(not_a_vm(format!("it lacks interface {VERSION}")));
            }
            Self(&*interface.cast())
        };
        libraries.push((bytes, file, loaded));
        Ok(loaded)
    }

    pub fn compile(self, insns: &[Insn]) -> Result<Native> {
        let mut output = Output {
            handle: ptr::null_mut(),
            entry: None,
            reason: [0; 256],
        };
        // SAFETY: the instructions come with their count.
        let errno = unsafe { (self.0.compile)(insns.as_ptr(), insns.len(), &mut output) };
        if let (0, Some(entry)) = (errno, output.entry) {
            let (vm, handle) = (self, output.handle);
            return Ok(Native { vm, handle, entry });
        }
        let kind = match errno {
            libc::EOPNOTSUPP => Kind::Unsupported,
            errno => Kind::Os(errno),
        };
        let reason = String::from_utf8_lossy(&output.reason);
        Err(Error::new(kind, reason.trim_end_matches('\0')))
    }
}

/// A program's machine code.
pub struct Native {
    vm: Loaded,
    handle: *mut c_void,
    pub entry: Entry,
}

// SAFETY: the code never changes, and any thread may free it.
unsafe impl Send for Native {}
// SAFETY: the code is mapped read-only, and keeps its state on the stack of its caller.
unsafe impl Sync for Native {}

impl Drop for Native {
    fn drop(&mut self) {
        // SAFETY: this VM made the handle, and a run borrows us.
        unsafe { (self.vm.0.release)(self.handle) };
    }
}
