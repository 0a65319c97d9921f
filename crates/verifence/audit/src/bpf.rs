//! An object in libbpf's hands, with its messages captured.
//!
//! libbpf-rs has the programs, the maps and the types. It cannot prepare an object apart from
//! loading it, nor take a buffer for the verifier's log, so those calls are made here.

use std::ffi::{CStr, CString, c_int};
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, mem};

use anyhow::{Context, Result, anyhow};
use libbpf_rs::btf::types::{DataSec, Var};
use libbpf_rs::{
    AsRawLibbpf, Btf, OpenMapMut, OpenObject, OpenProgram, OpenProgramMut, PrintLevel,
    libbpf_sys as sys,
};

use crate::explain::{self, Failure};
use crate::unverified::Variable;
use crate::{Source, translation};

const LOG_SIZE: usize = 1 << 20;
const MAX_WARNINGS: usize = 256;

/// The verifier's log with only its verdict and its figures, which costs no time.
pub const LOG_STATS: u32 = 4;
/// The verifier's log with the path that failed.
pub const LOG_PATH: u32 = LOG_STATS | 1;

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn warnings() -> MutexGuard<'static, Vec<String>> {
    WARNINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn collect(_: PrintLevel, text: String) {
    let mut all = warnings();
    if all.len() < MAX_WARNINGS {
        all.push(text.trim_start_matches("libbpf: ").trim_end().into());
    }
}

/// Keeps libbpf's messages from stderr.
pub fn capture_messages() {
    libbpf_rs::set_print(Some((PrintLevel::Warn, collect)));
    warnings().clear();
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

/// An opened object. It owns its programs, maps and types.
pub struct Object<'a> {
    /// Declared before the log that it points to, and so dropped first.
    open: OpenObject,
    log: Vec<u8>,
    bytes: PhantomData<&'a [u8]>,
}

impl<'a> Object<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let (mut log, mut raw) = (vec![0; LOG_SIZE], ptr::null_mut());
        let options = sys::bpf_object_open_opts {
            sz: size_of::<sys::bpf_object_open_opts>() as u64,
            object_name: c"audit".as_ptr(),
            // A token would lend capabilities that were not chosen.
            bpf_token_path: c"".as_ptr(),
            // Other loaders have fields of their own in a map's definition.
            relaxed_maps: true,
            kernel_log_buf: log.as_mut_ptr().cast(),
            kernel_log_size: LOG_SIZE as u64,
            ..Default::default()
        };
        let opened = attempt(|| {
            // SAFETY: `Self` borrows the bytes and owns the log, and the strings are static.
            raw = unsafe {
                sys::bpf_object__open_mem(bytes.as_ptr().cast(), bytes.len() as u64, &options)
            };
            let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
            if raw.is_null() { -errno.max(1) } else { 0 }
        });
        opened.map_err(|failure| anyhow!("libbpf cannot open it: {}", explain::cause(&failure)))?;
        let raw = NonNull::new(raw).context("libbpf cannot open it")?;
        Ok(Self {
            // SAFETY: it was just opened, is not loaded, and has no other owner.
            open: unsafe { OpenObject::from_ptr(raw) },
            log,
            bytes: PhantomData,
        })
    }

    fn raw(&self) -> NonNull<sys::bpf_object> {
        self.open.as_libbpf_object()
    }

    pub fn programs(&self) -> impl Iterator<Item = OpenProgram<'_>> {
        self.open.progs()
    }

    pub fn programs_mut(&mut self) -> impl Iterator<Item = OpenProgramMut<'_>> {
        self.open.progs_mut()
    }

    pub fn maps_mut(&mut self) -> impl Iterator<Item = OpenMapMut<'_>> {
        self.open.maps_mut()
    }

    pub fn btf(&self) -> Option<Btf<'_>> {
        // SAFETY: `self.open` owns the object, and the result borrows `self`.
        Btf::from_bpf_object(unsafe { self.raw().as_ref() }).ok()?
    }

    /// The initial contents of a section of global variables.
    pub fn data(&mut self, section: &[u8]) -> Option<&mut [u8]> {
        let (name, mut size) = (CString::new(section).ok()?, 0);
        // SAFETY: each result is checked for NULL. The contents have the size that libbpf gives,
        // and nothing else reaches them while `self` is borrowed.
        unsafe {
            let map = sys::bpf_object__find_map_by_name(self.raw().as_ptr(), name.as_ptr());
            let data = sys::bpf_map__initial_value(NonNull::new(map)?.as_ptr(), &mut size);
            let data = NonNull::new(data)?.as_ptr().cast();
            Some(std::slice::from_raw_parts_mut(data, size.try_into().ok()?))
        }
    }

    /// The variables that programs cannot write, once the object is prepared.
    pub fn constants(&self) -> Vec<Variable> {
        let (Some(btf), mut found) = (self.btf(), Vec::new()) else {
            return Vec::new();
        };
        for section in btf.type_by_kind::<DataSec>() {
            let name = section.name().and_then(|name| name.to_str());
            let Some(name) = name.filter(|name| name.starts_with(".rodata")) else {
                continue;
            };
            // libbpf puts the object's name before that of the plain section.
            let is_it = |own: &str| own.strip_prefix("audit").unwrap_or(own) == name;
            let mut maps = self.open.maps();
            let Some(map) = maps.find(|map| map.name().to_str().is_some_and(is_it)) else {
                continue;
            };
            // SAFETY: `map` borrows the object that owns it.
            let fd = unsafe { sys::bpf_map__fd(map.as_libbpf_object().as_ptr()) };
            found.extend(section.iter().filter_map(|entry| {
                let bytes = map.initial_value()?.get(entry.offset as usize..)?;
                Some(Variable {
                    name: btf.type_by_id::<Var>(entry.ty)?.name()?.to_str()?.into(),
                    map: fd,
                    offset: entry.offset.into(),
                    bytes: bytes.get(..entry.size)?.into(),
                })
            }));
        }
        found
    }

    /// Where each line of a program starts, once the object is prepared. A failed load frees this.
    pub fn lines(&self, program: usize) -> Option<Vec<sys::bpf_line_info>> {
        let program = self.programs().nth(program)?;
        let raw = program.as_libbpf_object().as_ptr();
        // SAFETY: `program` borrows the object, which owns this many records. libbpf gives NULL
        // where they are not of this type.
        unsafe {
            let first = NonNull::new(sys::bpf_program__line_info(raw))?;
            let count = sys::bpf_program__line_info_cnt(raw) as usize;
            Some(std::slice::from_raw_parts(first.as_ptr(), count).into())
        }
    }

    /// The source of an instruction, by its program's [`lines`](Self::lines).
    pub fn source(&self, lines: &[sys::bpf_line_info], instruction: u32) -> Option<Source> {
        let btf = self.btf()?;
        let mut before = lines
            .iter()
            .rev()
            .filter(|line| line.insn_off <= instruction);
        before.find_map(|line| translation::source(&btf, line))
    }

    /// The verifier's log of the last load.
    pub fn log(&self) -> String {
        let log = CStr::from_bytes_until_nul(&self.log).unwrap_or_default();
        log.to_string_lossy().into()
    }

    /// Adds to each program's flags, and sets how much the verifier logs.
    pub fn configure(&mut self, more_flags: u32, log_level: u32) {
        for mut program in self.programs_mut() {
            // SAFETY: `program` borrows the object that owns it.
            let flags = unsafe { sys::bpf_program__flags(program.as_libbpf_object().as_ptr()) };
            program.set_flags(flags | more_flags);
            program.set_log_level(log_level);
        }
    }

    /// Relocates the chosen programs against the kernel, and makes the maps.
    pub fn prepare(&mut self) -> Result<(), Failure> {
        // SAFETY: `&mut self` excludes any view of the types, which this may rewrite.
        attempt(|| unsafe { sys::bpf_object__prepare(self.raw().as_ptr()) })
    }

    /// Loads the chosen programs. It works once.
    pub fn load(&mut self) -> Result<(), Failure> {
        self.log[0] = 0;
        // SAFETY: `&mut self` excludes any view of the types and the log, which this writes.
        attempt(|| unsafe { sys::bpf_object__load(self.raw().as_ptr()) }).map_err(|failure| {
            Failure {
                log: self.log(),
                ..failure
            }
        })
    }
}

/// The program's descriptor, once it is loaded.
pub fn program_fd<'a>(program: &OpenProgram<'a>) -> Option<BorrowedFd<'a>> {
    // SAFETY: `program` borrows the object that owns it.
    let fd = unsafe { sys::bpf_program__fd(program.as_libbpf_object().as_ptr()) };
    // SAFETY: it is not negative, and the object closes it only when dropped, after `'a`.
    (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
}

/// Neither pins this map nor reuses a pinned one. Says whether the object asked for that.
pub fn unpin(map: &mut OpenMapMut) -> bool {
    let raw = map.as_libbpf_object().as_ptr();
    // SAFETY: `map` borrows the object that owns it, and libbpf takes NULL for no path.
    unsafe {
        let was_pinned = !sys::bpf_map__pin_path(raw).is_null();
        sys::bpf_map__set_pin_path(raw, ptr::null());
        was_pinned
    }
}
