//! The part of libbpf that an audit needs, with its messages captured.

use std::ffi::{CStr, CString, c_char, c_int};
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, iter, mem};

use anyhow::{Result, anyhow};
use libbpf_sys as sys;

use crate::btf::Btf;
use crate::explain;

const LOG_SIZE: usize = 1 << 20;
const MAX_WARNINGS: usize = 256;

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn warnings() -> MutexGuard<'static, Vec<String>> {
    WARNINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" fn collect(
    level: sys::libbpf_print_level,
    format: *const c_char,
    arguments: *mut sys::__va_list_tag,
) -> c_int {
    unsafe extern "C" {
        fn vsnprintf(
            to: *mut u8,
            size: usize,
            format: *const c_char,
            arguments: *mut sys::__va_list_tag,
        ) -> c_int;
    }
    let mut all = warnings();
    if level == sys::LIBBPF_WARN && all.len() < MAX_WARNINGS {
        let mut text = [0; 1024];
        // SAFETY: libbpf's arguments match its format, and the size is the buffer's.
        unsafe { vsnprintf(text.as_mut_ptr(), text.len(), format, arguments) };
        let text = until_nul(&text);
        all.push(text.trim_start_matches("libbpf: ").trim_end().into());
    }
    0
}

fn until_nul(bytes: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes);
    String::from_utf8_lossy(text).into()
}

/// Keeps libbpf's messages from stderr.
pub fn capture_messages() {
    // SAFETY: `collect` has the type that libbpf calls.
    unsafe { sys::libbpf_set_print(Some(collect)) };
    warnings().clear();
}

/// A call of libbpf that failed.
pub struct Failure {
    pub errno: i32,
    pub warnings: Vec<String>,
    /// The verifier's, if it ran.
    pub log: String,
}

/// Makes a call that returns a negative errno.
fn attempt(call: impl FnOnce() -> c_int) -> Result<(), Failure> {
    capture_messages();
    match call() {
        0.. => Ok(()),
        error => Err(Failure {
            errno: -error,
            warnings: mem::take(&mut warnings()),
            log: String::new(),
        }),
    }
}

/// # Safety
///
/// `text` is NULL or a C string.
unsafe fn owned(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

/// An opened object. It owns its programs, maps and types.
pub struct Object<'a> {
    raw: NonNull<sys::bpf_object>,
    log: Vec<u8>,
    bytes: PhantomData<&'a [u8]>,
}

/// A program of a live [`Object`].
#[derive(Clone, Copy)]
pub struct Program<'a>(*mut sys::bpf_program, PhantomData<&'a ()>);

/// A map of a live [`Object`].
#[derive(Clone, Copy)]
pub struct Map<'a>(*mut sys::bpf_map, PhantomData<&'a ()>);

impl<'a> Object<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let (mut log, mut raw) = (vec![0; LOG_SIZE], ptr::null_mut());
        let options = sys::bpf_object_open_opts {
            sz: size_of::<sys::bpf_object_open_opts>() as u64,
            object_name: c"audit".as_ptr(),
            // A token would lend capabilities that were not chosen.
            bpf_token_path: c"".as_ptr(),
            kernel_log_buf: log.as_mut_ptr().cast(),
            kernel_log_size: LOG_SIZE as u64,
            ..Default::default()
        };
        let opened = attempt(|| {
            // SAFETY: the bytes and the log outlive the object, and the strings are static.
            raw = unsafe {
                sys::bpf_object__open_mem(bytes.as_ptr().cast(), bytes.len() as u64, &options)
            };
            let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
            if raw.is_null() { -errno.max(1) } else { 0 }
        });
        opened.map_err(|failure| anyhow!("libbpf cannot open it: {}", explain::cause(&failure)))?;
        Ok(Self {
            raw: NonNull::new(raw).ok_or_else(|| anyhow!("libbpf cannot open it"))?,
            log,
            bytes: PhantomData,
        })
    }

    pub fn programs(&self) -> impl Iterator<Item = Program<'_>> {
        let mut at = ptr::null_mut();
        iter::from_fn(move || {
            // SAFETY: `at` is NULL or one of this object's programs.
            at = unsafe { sys::bpf_object__next_program(self.raw.as_ptr(), at) };
            (!at.is_null()).then_some(Program(at, PhantomData))
        })
    }

    pub fn maps(&self) -> impl Iterator<Item = Map<'_>> {
        let mut at = ptr::null_mut();
        iter::from_fn(move || {
            // SAFETY: `at` is NULL or one of this object's maps.
            at = unsafe { sys::bpf_object__next_map(self.raw.as_ptr(), at) };
            (!at.is_null()).then_some(Map(at, PhantomData))
        })
    }

    pub fn btf(&self) -> Option<Btf<'_>> {
        // SAFETY: it is NULL, or lives with the object.
        unsafe { sys::bpf_object__btf(self.raw.as_ptr()).as_ref() }.map(Btf)
    }

    /// The initial contents of a section of global variables.
    pub fn data(&mut self, section: &[u8]) -> Option<&mut [u8]> {
        let (name, mut size) = (CString::new(section).ok()?, 0);
        // SAFETY: each result is checked for NULL. The contents have the size that libbpf gives,
        // and nothing else reaches them while `self` is borrowed.
        unsafe {
            let map = sys::bpf_object__find_map_by_name(self.raw.as_ptr(), name.as_ptr());
            let data = sys::bpf_map__initial_value(NonNull::new(map)?.as_ptr(), &mut size);
            let data = NonNull::new(data)?.as_ptr().cast();
            Some(std::slice::from_raw_parts_mut(data, size.try_into().ok()?))
        }
    }

    /// Relocates the chosen programs against the kernel, and makes the maps.
    pub fn prepare(&mut self) -> Result<(), Failure> {
        // SAFETY: the object is live, and no view of its types is.
        attempt(|| unsafe { sys::bpf_object__prepare(self.raw.as_ptr()) })
    }

    /// Loads the chosen programs. It works once.
    pub fn load(&mut self) -> Result<(), Failure> {
        self.log[0] = 0;
        // SAFETY: the object is live, and no view of its types or its log is.
        attempt(|| unsafe { sys::bpf_object__load(self.raw.as_ptr()) }).map_err(|failure| Failure {
            log: until_nul(&self.log),
            ..failure
        })
    }
}

impl Drop for Object<'_> {
    fn drop(&mut self) {
        // SAFETY: we own it, and all that refers to it borrows `self`.
        unsafe { sys::bpf_object__close(self.raw.as_ptr()) }
    }
}

fn borrowed<'a>(fd: c_int) -> Option<BorrowedFd<'a>> {
    // SAFETY: the callers tie it to the object, which closes it only when it is dropped.
    (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
}

/// The verifier's log with only its verdict and its figures, which costs no time.
pub const LOG_STATS: u32 = 4;
/// The verifier's log with the path that failed.
pub const LOG_PATH: u32 = LOG_STATS | 1;

impl<'a> Program<'a> {
    pub fn name(self) -> String {
        // SAFETY: the program is live, and its name is a C string.
        unsafe { owned(sys::bpf_program__name(self.0)) }
    }

    pub fn section(self) -> String {
        // SAFETY: the program is live, and its section's name is a C string.
        unsafe { owned(sys::bpf_program__section_name(self.0)) }
    }

    pub fn kind(self) -> sys::bpf_prog_type {
        // SAFETY: the program is live.
        unsafe { sys::bpf_program__type(self.0) }
    }

    pub fn set_kind(self, kind: sys::bpf_prog_type) {
        // SAFETY: the program is live.
        unsafe { sys::bpf_program__set_type(self.0, kind) };
    }

    pub fn choose(self, chosen: bool) {
        // SAFETY: the program is live.
        unsafe { sys::bpf_program__set_autoload(self.0, chosen) };
    }

    pub fn configure(self, more_flags: u32, log_level: u32) {
        // SAFETY: the program is live.
        unsafe {
            sys::bpf_program__set_flags(self.0, sys::bpf_program__flags(self.0) | more_flags);
            sys::bpf_program__set_log_level(self.0, log_level);
        }
    }

    pub fn fd(self) -> Option<BorrowedFd<'a>> {
        // SAFETY: the program is live.
        borrowed(unsafe { sys::bpf_program__fd(self.0) })
    }
}

impl Map<'_> {
    pub fn name(self) -> String {
        // SAFETY: the map is live, and its name is a C string.
        unsafe { owned(sys::bpf_map__name(self.0)) }
    }

    pub fn kind(self) -> sys::bpf_map_type {
        // SAFETY: the map is live.
        unsafe { sys::bpf_map__type(self.0) }
    }

    pub fn entries(self) -> u32 {
        // SAFETY: the map is live.
        unsafe { sys::bpf_map__max_entries(self.0) }
    }

    pub fn set_entries(self, entries: u32) {
        // SAFETY: the map is live.
        unsafe { sys::bpf_map__set_max_entries(self.0, entries) };
    }

    pub fn value_size(self) -> u32 {
        // SAFETY: the map is live.
        unsafe { sys::bpf_map__value_size(self.0) }
    }

    /// Not for global variables, whose types libbpf would rewrite.
    pub fn set_value_size(self, size: u32) {
        // SAFETY: the map is live.
        unsafe { sys::bpf_map__set_value_size(self.0, size) };
    }

    /// Neither pins this map nor reuses a pinned one.
    pub fn keep_private(self) {
        // SAFETY: the map is live, and NULL means no path.
        unsafe { sys::bpf_map__set_pin_path(self.0, ptr::null()) };
    }

    /// Does not make this map. A program that reaches it then fails to load.
    pub fn leave_out(self) {
        // SAFETY: the map is live.
        unsafe { sys::bpf_map__set_autocreate(self.0, false) };
    }
}
