//! bpf(2), as far as this crate needs it.

use std::io;
use std::os::fd::RawFd;

use crate::Insn;

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP_ELEM: u32 = 1;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const PROG_RUN: u32 = 10;
const OBJ_GET_INFO_BY_FD: u32 = 15;

const MAP_TYPE_ARRAY: u32 = 2;
const F_MMAPABLE: u32 = 1 << 10;
const PROG_TYPE_SYSCALL: u32 = 31;
const F_SLEEPABLE: u32 = 1 << 4;

/// # Safety
///
/// `attr` must be the start of `command`'s part of `union bpf_attr`, without padding, and the
/// memory that it points to must be as the command needs.
pub unsafe fn bpf<T>(command: u32, attr: &mut T) -> io::Result<RawFd> {
    // SAFETY: the caller's promise.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size_of::<T>()) };
    RawFd::try_from(result)
        .ok()
        .filter(|&result| result >= 0)
        .ok_or_else(io::Error::last_os_error)
}

/// A command that runs the verifier, which gives up with `EAGAIN` at any pending signal.
///
/// # Safety
///
/// As for [`bpf`].
pub unsafe fn bpf_verifying<T>(command: u32, attr: &mut T) -> io::Result<RawFd> {
    /// A stop cannot be blocked.
    const RETRIES: usize = 8;
    let was_stopped = |result: &io::Result<RawFd>| matches!(result, Err(error) if error.kind() == io::ErrorKind::WouldBlock);
    // SAFETY: zeros are a valid set of signals; the rest is the caller's promise.
    unsafe {
        let [mut all, mut old]: [libc::sigset_t; 2] = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut old);
        let mut result = bpf(command, attr);
        for _ in 0..RETRIES {
            if was_stopped(&result) {
                result = bpf(command, attr);
            }
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const old, std::ptr::null_mut());
        result
    }
}

pub fn address<T: ?Sized>(pointer: *const T) -> u64 {
    pointer.cast::<u8>().expose_provenance() as u64
}

fn name(text: &str) -> [u8; 16] {
    let mut name = [0; 16];
    name[..text.len()].copy_from_slice(text.as_bytes());
    name
}

pub fn create_array(label: &str, value_size: u32, entries: u32) -> io::Result<RawFd> {
    #[repr(C)]
    struct Attr([u32; 7], [u8; 16]);
    let fields = [MAP_TYPE_ARRAY, 4, value_size, entries, F_MMAPABLE, 0, 0];
    // SAFETY: this has no pointers.
    unsafe { bpf(MAP_CREATE, &mut Attr(fields, name(label))) }
}

/// # Safety
///
/// `value` must have the size of the map's values, and be writable for a lookup.
unsafe fn element(command: u32, map: RawFd, index: u32, value: *const u8) -> io::Result<()> {
    let mut attr = [
        map.unsigned_abs().into(),
        address(&raw const index),
        address(value),
    ];
    // SAFETY: the key of an array has four bytes, and the caller vouches for the value.
    unsafe { bpf(command, &mut attr) }.map(drop)
}

/// # Safety
///
/// `value` must have the size of the map's values.
pub unsafe fn lookup(map: RawFd, index: u32, value: &mut [u8]) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { element(MAP_LOOKUP_ELEM, map, index, value.as_mut_ptr()) }
}

/// # Safety
///
/// As for [`lookup`].
pub unsafe fn update(map: RawFd, index: u32, value: &[u8]) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { element(MAP_UPDATE_ELEM, map, index, value.as_ptr()) }
}

/// The attributes of `BPF_PROG_LOAD`, up to `fd_array`.
#[repr(C)]
pub struct LoadAttr {
    prog_type: u32,
    insn_count: u32,
    insns: u64,
    license: u64,
    log_level: u32,
    log_size: u32,
    log: u64,
    kern_version: u32,
    flags: u32,
    name: [u8; 16],
    unused: [u64; 7],
    fd_array: u64,
}

impl LoadAttr {
    /// The result points to all three arguments. An empty `log` asks for none.
    pub fn new(insns: &[Insn], maps: *const RawFd, log: &mut [u8]) -> Self {
        let logged = !log.is_empty();
        Self {
            prog_type: PROG_TYPE_SYSCALL,
            insn_count: insns.len().try_into().unwrap_or(u32::MAX),
            insns: address(insns),
            // Nothing that the VM offers is for GPL programs only, so we claim nothing.
            license: address(c"".as_ptr()),
            log_level: logged.into(),
            log_size: log.len().try_into().unwrap_or(0),
            log: if logged { address(log.as_mut_ptr()) } else { 0 },
            kern_version: 0,
            flags: F_SLEEPABLE,
            name: name("sbpf"),
            unused: [0; 7],
            fd_array: address(maps),
        }
    }

    /// # Safety
    ///
    /// What this was made from must still be there.
    pub unsafe fn load(&mut self) -> io::Result<RawFd> {
        // SAFETY: the caller's promise.
        unsafe { bpf_verifying(PROG_LOAD, self) }
    }
}

/// Runs a program of type syscall, which may change `context`.
pub fn run(program: RawFd, context: &mut [u64; 2]) -> io::Result<()> {
    // The descriptor is in word 0, the context's size in word 5, and its address in word 6.
    let mut attr = [0; 7];
    attr[0] = program.unsigned_abs().into();
    attr[5] = size_of_val(context) as u64;
    attr[6] = address(context.as_mut_ptr());
    // SAFETY: the one pointer comes with its size.
    unsafe { bpf(PROG_RUN, &mut attr) }.map(drop)
}

/// A program's instructions as the kernel has rewritten them. It may withhold them, and then
/// all are zero.
pub fn rewritten(program: RawFd) -> io::Result<Vec<Insn>> {
    let mut insns = Vec::new();
    // The first call only finds the length.
    for _ in 0..2 {
        // In `struct bpf_prog_info`, the length is the upper half of word 2. Word 4 is the buffer.
        let mut info = [0_u64; 5];
        info[2] = (size_of_val(&insns[..]) as u64) << 32;
        info[4] = address(insns.as_mut_ptr());
        let fd = u64::from(program.unsigned_abs());
        let mut attr = [
            fd | ((size_of_val(&info) as u64) << 32),
            address(info.as_mut_ptr()),
        ];
        // SAFETY: both pointers come with their sizes.
        unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut attr) }?;
        insns.resize(
            (info[2] >> 32) as usize / size_of::<Insn>(),
            Insn::default(),
        );
    }
    Ok(insns)
}
