//! SBPF for C. `include/limen/sbpf.h` is generated from this, and opens with its rules.
//!
//! Each pointer that a function takes must be null, or be what the header says it is.

#![allow(
    clippy::missing_safety_doc,
    reason = "it is the same for all, and is above"
)]

mod predictor;

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::{ptr, slice};

use ::limen_sbpf::{Code, Error, Layout, Predictor, Program, Region, Ring, Slots, Vm};
use libc::{iovec, statfs};

/// Memory shared with the kernel. It belongs to the objects that use it.
pub struct limen_region(Arc<Region>);
/// A verified program, on its region.
pub struct limen_sbpf(Program, limen_region);
/// The producer of a ring. Consumers include <limen/sbpf/ring.h>.
pub struct limen_ring(Ring, limen_region);
/// A hashed perceptron. Kernel programs include <limen/sbpf/predictor.h>.
pub struct limen_predictor(Predictor, limen_region);
/// Slots for the arguments and results of system calls.
pub struct limen_slots(Slots, limen_region);

/// How to make an object. NULL stands for all defaults.
#[repr(C)]
pub struct limen_sbpf_options {
    /// The size of this structure.
    pub size: usize,
    /// The path of liblimen_sbpf_vm.so, for the kernel to bless; its signature is in PATH.sig.
    /// NULL takes the VM that is linked in.
    pub library: *const c_char,
    /// Gets the cause of a failure in words, such as the verifier's.
    pub message: *mut c_char,
    /// The size of `message`.
    pub message_size: usize,
}

/// A program in an object file.
#[repr(C)]
pub struct limen_sbpf_code {
    /// The size of this structure.
    pub size: usize,
    /// The contents of the file that clang wrote.
    pub object: *const c_void,
    /// The size of `object`.
    pub object_size: usize,
    /// The name of its function `uint64_t f(void *region, void *io)`.
    pub entry: *const c_char,
    /// How many bytes of `io` it may touch.
    pub io_size: usize,
}

enum Failure {
    Call(c_int, &'static str),
    Sbpf(Error),
}

type Result<T> = std::result::Result<T, Failure>;

const NULL: Failure = Failure::Call(libc::EFAULT, "an argument is NULL");

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Sbpf(error)
    }
}

impl Failure {
    fn status(&self) -> c_int {
        match self {
            Self::Call(errno, _) => -errno,
            Self::Sbpf(error) => -error.errno(),
        }
    }
}

fn status(body: impl FnOnce() -> Result<c_int>) -> c_int {
    body().unwrap_or_else(|failure| failure.status())
}

unsafe fn array<'a, T>(items: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if items.is_null() => Err(NULL),
        // SAFETY: `items` is not null, and the header requires `count` items behind each such
        // pointer.
        _ => Ok(unsafe { slice::from_raw_parts(items, count) }),
    }
}

unsafe fn path<'a>(text: *const c_char) -> Result<&'a Path> {
    // SAFETY: `as_ref` checks for null, and the header requires a string behind each such pointer.
    let text = unsafe { CStr::from_ptr(text.as_ref().ok_or(NULL)?) };
    Ok(Path::new(OsStr::from_bytes(text.to_bytes())))
}

/// Reads a structure that starts with its size. A longer one must end in zeros.
unsafe fn sized<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: it starts with its size, and has that many bytes.
    unsafe {
        let size = *pointer.cast::<usize>().as_ref().ok_or(NULL)?;
        match array(pointer.cast::<u8>(), size)?.get(size_of::<T>()..) {
            Some(rest) if rest.iter().all(|&byte| byte == 0) => Ok(&*pointer),
            Some(_) => Err(Failure::Call(libc::E2BIG, "a structure has unknown fields")),
            None => Err(Failure::Call(libc::EINVAL, "a structure's size is not set")),
        }
    }
}

unsafe fn parse_code(code: *const limen_sbpf_code) -> Result<(Code, usize)> {
    // SAFETY: `sized`, `array` and `path` check for null. The header requires `code` to start with
    // its size, `object` to have `object_size` bytes, and `entry` to be a string.
    unsafe {
        let code = sized(code)?;
        let object = array(code.object.cast(), code.object_size)?;
        let entry = path(code.entry)?.to_string_lossy();
        Ok((Code::from_elf(object, &entry)?, code.io_size))
    }
}

/// Stores what `make` makes in `out`, or NULL and a message.
unsafe fn create<T>(
    options: *const limen_sbpf_options,
    out: *mut *mut T,
    make: impl FnOnce(Vm) -> Result<T>,
) -> c_int {
    // SAFETY: each pointer is checked for null. The header requires room for a pointer at `out`, a
    // string at `library`, and `message_size` bytes at `message`, to which the text is cut.
    status(|| unsafe {
        let out = out.as_mut().ok_or(NULL)?;
        *out = ptr::null_mut();
        let options = (!options.is_null()).then(|| sized(options)).transpose()?;
        let library = options.and_then(|options| path(options.library).ok());
        let failure = match make(library.map_or(Vm::BuiltIn, Vm::Blessed)) {
            Ok(object) => {
                *out = Box::into_raw(Box::new(object));
                return Ok(0);
            }
            Err(failure) => failure,
        };
        if let Some(to) = options.filter(|to| !to.message.is_null() && to.message_size > 0) {
            let text = match &failure {
                Failure::Call(_, text) => (*text).into(),
                Failure::Sbpf(error) => error.to_string(),
            };
            let len = text.len().min(to.message_size - 1);
            to.message
                .copy_from_nonoverlapping(text.as_ptr().cast(), len);
            to.message.add(len).write(0);
        }
        Err(failure)
    })
}

unsafe fn free<T>(object: *mut T) {
    if !object.is_null() {
        // SAFETY: `create` made it from a box.
        drop(unsafe { Box::from_raw(object) });
    }
}

fn handle(region: &Arc<Region>) -> limen_region {
    limen_region(Arc::clone(region))
}

fn wrap(program: Program) -> limen_sbpf {
    let region = handle(program.region());
    limen_sbpf(program, region)
}

/// Makes a region of `size` zero bytes, with its first program. With `options->library`, the
/// kernel checks the capability, the library and the program, and then the library is loaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_sbpf_open(
    options: *const limen_sbpf_options,
    size: usize,
    code: *const limen_sbpf_code,
    program: *mut *mut limen_sbpf,
) -> c_int {
    // SAFETY: `create` checks for null, and the header requires `options` to start with its size
    // and `program` to have room for a pointer. `parse_code` has the rules for `code`.
    unsafe {
        create(options, program, |vm| {
            let (code, io_size) = parse_code(code)?;
            Ok(wrap(Program::open(
                vm,
                Layout::Bytes(size),
                &code,
                io_size,
            )?))
        })
    }
}

/// Verifies another program against `region`, for the VM that the region already has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_sbpf_load(
    options: *const limen_sbpf_options,
    region: *const limen_region,
    code: *const limen_sbpf_code,
    program: *mut *mut limen_sbpf,
) -> c_int {
    // SAFETY: `create` checks for null, and the header requires `options` to start with its size
    // and `program` to have room for a pointer. `region` is null or open, and `parse_code` has the
    // rules for `code`.
    unsafe {
        create(options, program, |_| {
            let (code, io_size) = parse_code(code)?;
            Ok(wrap(Program::load(
                &region.as_ref().ok_or(NULL)?.0,
                &code,
                io_size,
            )?))
        })
    }
}

unsafe fn run_by(
    how: impl FnOnce(&Program, &mut [u8]) -> ::limen_sbpf::Result<u64>,
    program: *const limen_sbpf,
    (io, io_size): (*mut c_void, usize),
    result: *mut u64,
) -> c_int {
    // SAFETY: each pointer is checked for null. The header requires an open program, `io_size`
    // bytes at `io` that nothing else uses, and room for a number at `result`.
    status(|| unsafe {
        let io = match io_size {
            0 => &mut [],
            _ if io.is_null() => return Err(NULL),
            _ => slice::from_raw_parts_mut(io.cast(), io_size),
        };
        let value = how(&program.as_ref().ok_or(NULL)?.0, io)?;
        if !result.is_null() {
            result.write(value);
        }
        Ok(0)
    })
}

/// Runs the program in the VM. `io_size` must be at least what it was loaded with. `result`
/// may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_sbpf_run(
    program: *const limen_sbpf,
    io: *mut c_void,
    io_size: usize,
    result: *mut u64,
) -> c_int {
    // SAFETY: `run_by` checks for null, and the header requires an open program, `io_size` bytes at
    // `io`, and room for a number at `result`.
    unsafe { run_by(Program::run, program, (io, io_size), result) }
}

/// The same in the kernel, with one system call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_sbpf_run_in_kernel(
    program: *const limen_sbpf,
    io: *mut c_void,
    io_size: usize,
    result: *mut u64,
) -> c_int {
    // SAFETY: `run_by` checks for null, and the header requires an open program, `io_size` bytes at
    // `io`, and room for a number at `result`.
    unsafe { run_by(Program::run_in_kernel, program, (io, io_size), result) }
}

/// Returns the program's region, for as long as the program is open.
#[unsafe(no_mangle)]
pub extern "C" fn limen_sbpf_region(program: Option<&limen_sbpf>) -> Option<&limen_region> {
    program.map(|program| &program.1)
}

/// Frees a program. A region ends with the last object that uses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_sbpf_close(program: *mut limen_sbpf) {
    // SAFETY: the header requires `program` to be null, or to come from `limen_sbpf_open` or
    // `limen_sbpf_load` and not be used again.
    unsafe { free(program) }
}

/// Returns the descriptor of the region's array map, for other BPF programs. Do not close it.
#[unsafe(no_mangle)]
pub extern "C" fn limen_region_map_fd(region: Option<&limen_region>) -> c_int {
    status(|| Ok(region.ok_or(NULL)?.0.map()?.as_raw_fd()))
}

/// Makes a ring of `capacity` bytes, a power of two from 64 to 4 MiB. A record takes four bytes
/// more than its length, rounded up to a multiple of four.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_ring_open(
    options: *const limen_sbpf_options,
    capacity: usize,
    ring: *mut *mut limen_ring,
) -> c_int {
    let make = |vm: Vm| {
        let ring = Ring::new(vm, capacity)?;
        let region = handle(ring.region());
        Ok(limen_ring(ring, region))
    };
    // SAFETY: `create` checks for null, and the header requires `options` to start with its size
    // and `ring` to have room for a pointer.
    unsafe { create(options, ring, make) }
}

/// Pushes all of `count` records or none. -EAGAIN says that the ring is too full now, and
/// -EMSGSIZE that it is too small.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_ring_push(
    ring: Option<&mut limen_ring>,
    records: *const iovec,
    count: usize,
) -> c_int {
    // SAFETY: `array` checks for null, and the header requires `count` records, each of `iov_len`
    // bytes.
    status(|| unsafe {
        let bytes = |record: &iovec| array(record.iov_base.cast::<u8>(), record.iov_len);
        let records = array(records, count)?;
        records
            .iter()
            .try_for_each(|record| bytes(record).map(drop))?;
        ring.ok_or(NULL)?
            .0
            .push_all(records.iter().flat_map(bytes))?;
        Ok(0)
    })
}

/// Returns the ring's region, to load a consumer against.
#[unsafe(no_mangle)]
pub extern "C" fn limen_ring_region(ring: Option<&limen_ring>) -> Option<&limen_region> {
    ring.map(|ring| &ring.1)
}

/// Frees the producer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_ring_close(ring: *mut limen_ring) {
    // SAFETY: the header requires `ring` to be null, or to come from `limen_ring_open` and not be
    // used again.
    unsafe { free(ring) }
}

/// Makes slots for `threads` threads at a time. This needs `options->library`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_slots_open(
    options: *const limen_sbpf_options,
    threads: usize,
    slots: *mut *mut limen_slots,
) -> c_int {
    let make = |vm: Vm| {
        let Vm::Blessed(library) = vm else {
            return Err(Failure::Call(libc::EINVAL, "slots take a blessed VM"));
        };
        let slots = Slots::new(library, threads)?;
        let region = handle(slots.region());
        Ok(limen_slots(slots, region))
    };
    // SAFETY: `create` checks for null, and the header requires `options` to start with its size
    // and `slots` to have room for a pointer.
    unsafe { create(options, slots, make) }
}

/// statfs(2) through the calling thread's slots, which it keeps until it ends. -EUSERS says
/// that other threads have them all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_slots_statfs(
    slots: Option<&limen_slots>,
    file: *const c_char,
    result: Option<&mut statfs>,
) -> c_int {
    status(|| {
        // SAFETY: `path` checks for null, and the header requires a string.
        let file = unsafe { path(file) }?;
        slots.ok_or(NULL)?.0.statfs(file, result.ok_or(NULL)?)?;
        Ok(0)
    })
}

/// Returns the region of the slots. A program that is loaded against it sees one thread's two.
#[unsafe(no_mangle)]
pub extern "C" fn limen_slots_region(slots: Option<&limen_slots>) -> Option<&limen_region> {
    slots.map(|slots| &slots.1)
}

/// Frees the slots.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_slots_close(slots: *mut limen_slots) {
    // SAFETY: the header requires `slots` to be null, or to come from `limen_slots_open` and not be
    // used again.
    unsafe { free(slots) }
}
