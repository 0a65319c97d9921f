//! From instructions to execute-only machine code.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::{io, mem, ptr};

use libubpf_sys as ubpf;

use crate::{Entry, Insn, Refusal, calls, check};

const PAGE: usize = 4096;

/// uBPF ends its output with data that the code reads: the address of the dispatcher, and a
/// table of 64 helpers that we leave empty.
const TABLE: usize = 8 + 64 * 8;

/// A generous bound on the machine code for one instruction.
const BYTES_PER_INSN: usize = 128;

/// A program's machine code.
#[derive(Debug)]
pub struct Compiled {
    pages: *mut c_void,
    len: usize,
    entry: Entry,
}

struct Ubpf(*mut ubpf::ubpf_vm);

impl Drop for Ubpf {
    fn drop(&mut self) {
        // SAFETY: it came from ubpf_create(), and nothing else has it.
        unsafe { ubpf::ubpf_destroy(self.0) };
    }
}

unsafe extern "C" fn helper_exists(number: c_uint, _: *const ubpf::ubpf_vm) -> bool {
    calls::exists(number)
}

/// The most that `limen-sbpf` has the verifier allow. uBPF's default is half of that.
unsafe extern "C" fn frame_size(_: *const ubpf::ubpf_vm, _: u16, _: *mut c_void) -> c_int {
    512
}

fn os_error(what: &str) -> Refusal {
    let error = io::Error::last_os_error();
    Refusal {
        errno: error.raw_os_error().unwrap_or(libc::ENOMEM),
        reason: format!("cannot {what}: {error}"),
    }
}

fn translate(insns: &[Insn]) -> Result<Vec<u8>, Refusal> {
    let bytes = u32::try_from(size_of_val(insns)).map_err(|_| Refusal::lacks("too long"))?;
    let mut code = vec![0; PAGE + insns.len() * BYTES_PER_INSN];
    let (mut len, mut message) = (code.len(), ptr::null_mut::<c_char>());
    // SAFETY: each buffer comes with its length. uBPF's message is a C string from malloc().
    unsafe {
        let vm = ubpf::ubpf_create();
        if vm.is_null() {
            return Err(os_error("make a VM"));
        }
        let vm = Ubpf(vm);
        ubpf::ubpf_register_external_dispatcher(vm.0, Some(calls::dispatch), Some(helper_exists));
        ubpf::ubpf_register_stack_usage_calculator(vm.0, Some(frame_size), ptr::null_mut());
        if ubpf::ubpf_load(vm.0, insns.as_ptr().cast(), bytes, &mut message) != 0
            || ubpf::ubpf_translate(vm.0, code.as_mut_ptr(), &mut len, &mut message) != 0
        {
            let mut reason = String::from("uBPF refuses the program");
            if !message.is_null() {
                reason = format!("{reason}: {}", CStr::from_ptr(message).to_string_lossy());
                libc::free(message.cast());
            }
            return Err(Refusal::lacks(reason));
        }
    }
    code.truncate(len);

    let dispatcher = (calls::dispatch as *const ()).addr().to_ne_bytes();
    if !code[len.saturating_sub(TABLE)..].starts_with(&dispatcher) {
        return Err(Refusal::lacks("this uBPF has its helper table elsewhere"));
    }
    Ok(code)
}

impl Compiled {
    /// Compiles exactly these instructions. Nothing here verifies them.
    pub fn new(insns: &[Insn]) -> Result<Self, Refusal> {
        check::check(insns)?;
        let code = translate(insns)?;

        // The code is placed to end with a page, so that only the table's page is readable.
        let text = code.len() - TABLE;
        let text_pages = text.next_multiple_of(PAGE);
        let len = text_pages + PAGE;
        let writable = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the mapping is new, and all of this stays within its `len` bytes. uBPF's
        // code is position-independent, and starts with a function of `Entry`'s type.
        unsafe {
            let pages = libc::mmap(ptr::null_mut(), len, writable, flags, -1, 0);
            if pages == libc::MAP_FAILED {
                return Err(os_error("map the code"));
            }
            let start = pages.cast::<u8>().add(text_pages - text);
            start.copy_from_nonoverlapping(code.as_ptr(), code.len());
            let entry = mem::transmute::<*mut u8, Entry>(start);
            let compiled = Self { pages, len, entry };
            // With protection keys, Linux makes a page that has only PROT_EXEC unreadable.
            if libc::mprotect(pages, text_pages, libc::PROT_EXEC) != 0
                || libc::mprotect(pages.byte_add(text_pages), PAGE, libc::PROT_READ) != 0
            {
                return Err(os_error("protect the code"));
            }
            Ok(compiled)
        }
    }

    /// The code, which lives as long as this does. It is as safe to call as the program is.
    pub fn entry(&self) -> Entry {
        self.entry
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        // SAFETY: `new` mapped exactly this range, and only this drop unmaps it.
        unsafe { libc::munmap(self.pages, self.len) };
    }
}
