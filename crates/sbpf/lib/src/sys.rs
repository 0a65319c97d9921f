//! bpf(2), as far as this crate needs it.

use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;

use limen_bpf::command::{
    MAP_CREATE, MAP_LOOKUP_ELEM, MAP_UPDATE_ELEM, OBJ_GET, OBJ_GET_INFO_BY_FD, OBJ_PIN, PROG_LOAD,
    PROG_RUN,
};
use limen_bpf::{Insn, address, bpf};

const MAP_TYPE_ARRAY: u32 = 2;
const F_RDONLY: u32 = 1 << 3;
const F_MMAPABLE: u32 = 1 << 10;
const PROG_TYPE_SYSCALL: u32 = 31;
const F_SLEEPABLE: u32 = 1 << 4;

/// A command that runs the verifier, which gives up with `EAGAIN` at any pending signal.
///
/// # Safety
///
/// As for [`bpf`].
pub unsafe fn bpf_verifying<T>(command: u32, attr: &mut T) -> io::Result<RawFd> {
    /// A stop cannot be blocked.
    const RETRIES: usize = 8;
    let was_stopped = |result: &io::Result<RawFd>| matches!(result, Err(error) if error.kind() == io::ErrorKind::WouldBlock);
    // SAFETY: zeros are a valid `sigset_t`, and `attr` meets `bpf`'s contract, which is ours too.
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

fn name(text: &str) -> [u8; 16] {
    let mut name = [0; 16];
    name[..text.len()].copy_from_slice(text.as_bytes());
    name
}

/// The attributes of `BPF_OBJ_PIN` and `BPF_OBJ_GET`.
#[repr(C)]
struct ObjectAttr {
    path: u64,
    fd: RawFd,
    flags: u32,
}

pub fn pin(fd: RawFd, path: &CStr) -> io::Result<()> {
    let (path, flags) = (address(path), 0);
    // SAFETY: the one pointer is to a C string.
    unsafe { bpf(OBJ_PIN, &mut ObjectAttr { path, fd, flags }) }.map(drop)
}

pub fn get_pinned(path: &CStr, read_only: bool) -> io::Result<RawFd> {
    let (path, flags) = (address(path), if read_only { F_RDONLY } else { 0 });
    // SAFETY: the one pointer is to a C string.
    unsafe { bpf(OBJ_GET, &mut ObjectAttr { path, fd: 0, flags }) }
}

/// The start of `struct bpf_map_info`.
#[repr(C)]
#[derive(Default, PartialEq)]
struct MapInfo {
    map_type: u32,
    id: u32,
    key_size: u32,
    value_size: u32,
    entries: u32,
    flags: u32,
    name: [u8; 16],
}

/// Whether `fd` is a map as [`create_array`] makes it from these arguments.
pub fn is_array(fd: RawFd, label: &str, value_size: u32, entries: u32) -> io::Result<bool> {
    let mut info = MapInfo::default();
    let mut attr = [
        u64::from(fd.unsigned_abs()) | ((size_of_val(&info) as u64) << 32),
        address(&raw mut info),
    ];
    // SAFETY: the pointer is to `info`, with its size. Where a program's or a link's information
    // has pointers, they are null.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut attr) }?;
    let expected = MapInfo {
        map_type: MAP_TYPE_ARRAY,
        id: info.id,
        key_size: 4,
        value_size,
        entries,
        flags: F_MMAPABLE,
        name: name(label),
    };
    Ok(info == expected)
}

pub fn create_array(label: &str, value_size: u32, entries: u32) -> io::Result<RawFd> {
    #[repr(C)]
    struct Attr([u32; 7], [u8; 16]);
    let fields = [MAP_TYPE_ARRAY, 4, value_size, entries, F_MMAPABLE, 0, 0];
    // SAFETY: `Attr` is BPF_MAP_CREATE's fields up to the name, and none is a pointer.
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
    // SAFETY: the key of an array has four bytes, and our contract sizes the value.
    unsafe { bpf(command, &mut attr) }.map(drop)
}

/// # Safety
///
/// `value` must have the size of the map's values.
pub unsafe fn lookup(map: RawFd, index: u32, value: &mut [u8]) -> io::Result<()> {
    // SAFETY: `value` is borrowed mutably, and our contract gives it the map's value size.
    unsafe { element(MAP_LOOKUP_ELEM, map, index, value.as_mut_ptr()) }
}

/// # Safety
///
/// As for [`lookup`].
pub unsafe fn update(map: RawFd, index: u32, value: &[u8]) -> io::Result<()> {
    // SAFETY: an update only reads `value`, and our contract gives it the map's value size.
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
        // SAFETY: `new` paired each pointer with its length, and our contract keeps them alive.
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
    // SAFETY: the one pointer is to `context`, and word 5 has its size.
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
        // SAFETY: the pointers are to `info` and `insns`, each with its own `size_of_val`.
        unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut attr) }?;
        insns.resize(
            (info[2] >> 32) as usize / size_of::<Insn>(),
            Insn::default(),
        );
    }
    Ok(insns)
}
