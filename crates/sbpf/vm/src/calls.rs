//! The calling library: what a program can call.
//!
//! These are three of the kernel's own helpers, under its numbers and with its results. So
//! its verifier checks their arguments, and a program means the same on both sides. They are
//! in the library's read-only text, and no table of them can be written to.

use std::ffi::{c_uint, c_void};
use std::ptr;

const DYNPTR_FROM_MEM: c_uint = 197;
const DYNPTR_READ: c_uint = 201;
const DYNPTR_WRITE: c_uint = 202;

const MAX_VIEW: u64 = (1 << 24) - 1;

/// A `struct bpf_dynptr`: 16 bytes of the program's stack, which the verifier guards.
#[repr(C)]
struct View {
    base: *mut u8,
    size: u64,
}

impl View {
    fn at(&self, offset: u64, len: u64, flags: u64) -> Result<*mut u8, i32> {
        if self.base.is_null() {
            Err(libc::EINVAL)
        } else if len > self.size || offset > self.size - len {
            Err(libc::E2BIG)
        } else if flags != 0 {
            Err(libc::EINVAL)
        } else {
            Ok(self.base.wrapping_add(address(offset)))
        }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "x86-64 only")]
fn address(register: u64) -> usize {
    register as usize
}

fn pointer<T>(register: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address(register))
}

pub fn exists(number: c_uint) -> bool {
    matches!(number, DYNPTR_FROM_MEM | DYNPTR_READ | DYNPTR_WRITE)
}

/// # Safety
///
/// The verifier must have accepted the call.
pub unsafe extern "C" fn dispatch(
    r1: u64,
    r2: u64,
    r3: u64,
    r4: u64,
    r5: u64,
    number: c_uint,
    _context: *mut c_void,
) -> u64 {
    // SAFETY: the verifier has checked that each view is one, that the memory of a new view
    // is as long as it says, and that each buffer holds its length. `at` checks the rest.
    let result = unsafe {
        match number {
            DYNPTR_FROM_MEM => {
                let result = match (r2, r3) {
                    (..=MAX_VIEW, 0) => Ok(()),
                    (..=MAX_VIEW, _) => Err(libc::EINVAL),
                    _ => Err(libc::E2BIG),
                };
                let (base, size) = result.map_or((ptr::null_mut(), 0), |()| (pointer(r1), r2));
                pointer::<View>(r4).write(View { base, size });
                result
            }
            // A read looks at its flags before its range, and a write after.
            DYNPTR_READ if r5 != 0 => Err(libc::EINVAL),
            DYNPTR_READ => (*pointer::<View>(r3))
                .at(r4, r2, 0)
                .map(|from| copy(pointer(r1), from, r2)),
            DYNPTR_WRITE => (*pointer::<View>(r1))
                .at(r2, r4, r5)
                .map(|to| copy(to, pointer(r3), r4)),
            _ => Err(libc::ENOSYS),
        }
    };
    result.map_or_else(
        |errno| u64::from(errno.unsigned_abs()).wrapping_neg(),
        |()| 0,
    )
}

/// # Safety
///
/// Both must have `len` bytes, unless that is zero.
unsafe fn copy(to: *mut u8, from: *const u8, len: u64) {
    if len != 0 {
        // SAFETY: this function's contract makes both ranges valid for the length. Nothing here
        // looks at the bytes, which others may be changing.
        unsafe { libc::memmove(to.cast(), from.cast(), address(len)) };
    }
}
