//! The loader of `limen-cc`'s run-time code, given a routine as data.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use anyhow::{Result, bail};
use limen_bpf::Insn;
use limen_cc::Stored;

/// `WHY_SIZE` of `runtime/load.h`
const WHY_SIZE: usize = 1024;

/// `struct image` of `runtime/image.h`
#[repr(C)]
struct Image {
    name: *const c_char,
    tag: *const c_char,
    license: *const c_char,
    insns: *const u8,
    insn_count: usize,
    kfuncs: *const *const c_char,
    kfunc_count: usize,
    constants: *const u8,
    constants_size: usize,
    lines: *const c_void,
    line_count: usize,
}

unsafe extern "C" {
    fn limen_load_image(image: &Image, why: &mut [u8; WHY_SIZE]) -> c_int;
}

pub fn load(routine: &Stored) -> Result<OwnedFd> {
    let name = CString::new(routine.name())?;
    let tag = CString::new(routine.tag())?;
    let license = CString::new(routine.license())?;
    let kfuncs = routine.kfuncs().iter().map(|name| CString::new(&**name));
    let kfuncs = kfuncs.collect::<Result<Vec<_>, _>>()?;
    let pointers: Vec<_> = kfuncs.iter().map(|name| name.as_ptr()).collect();
    let image = Image {
        name: name.as_ptr(),
        tag: tag.as_ptr(),
        license: license.as_ptr(),
        insns: routine.insns().as_ptr(),
        insn_count: routine.insns().len() / size_of::<Insn>(),
        kfuncs: pointers.as_ptr(),
        kfunc_count: pointers.len(),
        constants: routine.constants().as_ptr(),
        constants_size: routine.constants().len(),
        lines: ptr::null(),
        line_count: 0,
    };
    let mut why = [0; WHY_SIZE];
    // SAFETY: all that `image` points to outlives the call, and has the lengths given. A `Stored`
    // has no more kfuncs than the loader has room for, and no index beyond them.
    let fd = unsafe { limen_load_image(&image, &mut why) };
    if fd < 0 {
        bail!("{}", CStr::from_bytes_until_nul(&why)?.to_string_lossy());
    }
    // SAFETY: the descriptor is new, and nobody else has seen it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
