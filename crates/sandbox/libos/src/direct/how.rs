//! The only values of `struct open_how` with which the sandbox can call `openat2`.
//!
//! A seccomp filter cannot read memory, but it can compare addresses. So the values stand in a
//! read-only table at the bottom of the address space. The filter takes no other `how`, and lets
//! no call unmap, replace, move or unprotect a page that low.
//!
//! Landlock checks no `O_PATH` open. So each entry that has that flag also keeps the lookup below
//! its folder, and the sandbox holds only folders that it may examine throughout. No entry has a
//! set-ID bit, truncates without writing, or follows a link of /proc. Nor does any give a descriptor
//! for a writable mapping of an old file's bytes, since Linux would leave such a file its set-ID bits.

use linux_raw_sys::general::*;
use syscalls::Sysno;

use crate::{Result, platform};

/// Linux's usual `vm.mmap_min_addr`.
pub const START: usize = 64 << 10;
/// An entry is three words and a zero.
pub const STRIDE: usize = 32;
pub const END: usize = START + VARIANTS * COMBINATIONS * STRIDE;
/// An empty string that stays one.
pub const EMPTY_PATH: usize = START + size_of::<open_how>();

/// The modes with which a file can be created.
const MODES: [u32; 9] = [
    0o666, 0o644, 0o600, 0o777, 0o755, 0o700, 0o444, 0o400, 0o664,
];
/// Beside the access mode, where `O_ACCMODE` stands for `O_PATH`, each has a bit of the index.
const OPTIONS: [u32; 4] = [O_APPEND, O_TRUNC, O_NOFOLLOW, O_NONBLOCK];
/// The last bit is `O_EXCL` with `O_CREAT`, and else `O_DIRECTORY`.
const COMBINATIONS: usize = 4 << (OPTIONS.len() + 1);
/// [`Scope::Anywhere`], and then the other two without `O_CREAT` and with each mode.
const VARIANTS: usize = 1 + 2 * (1 + MODES.len());
/// What changes nothing here.
const IDLE: u32 = O_CLOEXEC | O_LARGEFILE | O_NOCTTY;

/// Where a lookup may lead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Below its folder, on the same mount.
    Beneath,
    /// The same, through no link.
    Plainly,
    /// Through no link, to whatever Landlock lets the sandbox open.
    Anywhere,
}

/// Whether the table has entries with this access mode and these options.
#[inline]
pub fn is_safe(flags: u32) -> bool {
    match flags & O_ACCMODE {
        O_RDONLY => flags & O_TRUNC == 0,
        O_RDWR => flags & (O_TRUNC | O_EXCL) != 0,
        _ => true,
    }
}

fn entry(index: usize) -> [u64; STRIDE / 8] {
    let (variant, bits) = (index / COMBINATIONS, index % COMBINATIONS);
    let beneath = RESOLVE_BENEATH | RESOLVE_NO_XDEV | RESOLVE_NO_MAGICLINKS;
    let resolve = match variant {
        0 => RESOLVE_NO_SYMLINKS,
        _ if variant % 2 == 1 => beneath,
        _ => beneath | RESOLVE_NO_SYMLINKS,
    };
    let mode = variant.checked_sub(3).map(|it| MODES[it / 2]);
    let last = if mode.is_some() { O_EXCL } else { O_DIRECTORY };
    let options = OPTIONS.into_iter().chain([last]).zip(2..);
    let options = options.fold(0, |all, (flag, bit)| {
        all | (flag * ((bits >> bit) & 1) as u32)
    });
    let flags = match bits as u32 & O_ACCMODE {
        O_ACCMODE if variant != 0 && mode.is_none() => {
            O_PATH | options & (O_NOFOLLOW | O_DIRECTORY)
        }
        access if access == O_ACCMODE || !is_safe(access | options) => {
            // The kernel refuses flags that it does not know.
            return [u64::MAX, 0, 0, 0];
        }
        access => access | options | O_NOCTTY | mode.map_or(0, |_| O_CREAT),
    };
    [flags, mode.unwrap_or(0), resolve, 0].map(u64::from)
}

/// Makes the table. Call before the filter is on.
pub fn init() -> Result<()> {
    let flags = MAP_PRIVATE | MAP_FIXED_NOREPLACE | MAP_POPULATE;
    platform::map(START, END - START, PROT_READ | PROT_WRITE, flags)?;
    for index in 0..VARIANTS * COMBINATIONS {
        // SAFETY: the entry lies in the new mapping, to which nothing else points.
        unsafe { ((START + index * STRIDE) as *mut [u64; STRIDE / 8]).write(entry(index)) };
    }
    // SAFETY: nothing writes there any more.
    unsafe { platform::host_call(Sysno::mprotect, [START, END - START, PROT_READ as usize]) }
        .map(drop)
}

/// The address of the entry for an `open`, if there is one.
#[inline]
pub fn find(flags: u32, mode: u32, scope: Scope) -> Option<usize> {
    let (flags, access) = match flags & O_PATH {
        0 if flags & O_ACCMODE == O_ACCMODE => return None,
        0 => (flags & !(IDLE | O_ACCMODE), flags & O_ACCMODE),
        _ => (flags & (O_NOFOLLOW | O_DIRECTORY), O_ACCMODE),
    };
    let creates = flags & O_CREAT != 0;
    let variant = match (scope, creates) {
        (Scope::Anywhere, false) => 0,
        (Scope::Anywhere, true) => return None,
        (_, false) => 1 + scope as usize,
        (_, true) => 3 + scope as usize + 2 * MODES.iter().position(|&it| it == mode)?,
    };
    let (mut left, mut bits) = (flags & !O_CREAT, access as usize);
    let last = if creates { O_EXCL } else { O_DIRECTORY };
    for (flag, bit) in OPTIONS.into_iter().chain([last]).zip(2..) {
        bits |= usize::from(left & flag != 0) << bit;
        left &= !flag;
    }
    (left == 0).then_some(START + (variant * COMBINATIONS + bits) * STRIDE)
}
