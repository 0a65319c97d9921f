//! Resource limits.
//!
//! We enforce those that the library OS's own needs would distort: descriptors, the stack, the
//! address space and queued signals. The host's kernel enforces the others on the sandbox.

use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::call::{HERE, NO_HANDLE};
use limen_protocol::layout::{HANDLES, Setting};
use limen_protocol::reply::Kind;
use limen_protocol::request;
use limen_protocol::scheduling::is_hosts_limit;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use crate::direct::shortcut;
use crate::files::file::File;
use crate::kernel::BOOT;
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::task::signal::{self, Info};
use crate::task::thread;
use crate::{Errno, Result, platform, user};

/// Soft and hard, by resource.
static LIMITS: Locked<[[u64; 2]; 16]> = Locked::new([[0; 2]; 16]);

pub fn init() {
    let hard = link::setting(Setting::HardFiles).min(HANDLES.into());
    let mut limits = BOOT.limits;
    limits[RLIMIT_NOFILE as usize] = [link::setting(Setting::SoftFiles).min(hard), hard];
    if platform::CALLS_HOST {
        // The host's own limit keeps its kernel from writing any. Ours are off until the program asks.
        limits[RLIMIT_CORE as usize] = [0, u64::MAX];
    }
    LIMITS.replace(limits);
}

#[inline]
pub fn soft(resource: u32) -> u64 {
    LIMITS.borrow()[resource as usize][0]
}

pub fn stack_limit() -> u64 {
    platform::first_stack_limit(soft(RLIMIT_STACK))
}

fn name_descriptor_limit() {
    if link::settings().limits_files {
        super::warn(format_args!(
            "refused more descriptors; raise --max-descriptors (limits.descriptors in a manifest)"
        ));
    }
}

/// Gives `EMFILE`.
#[cold]
pub fn out_of_descriptors() -> Errno {
    let [soft, hard] = LIMITS.borrow()[RLIMIT_NOFILE as usize];
    if soft == hard {
        name_descriptor_limit();
    }
    Errno::EMFILE
}

#[inline]
pub fn descriptor_limit() -> usize {
    soft(RLIMIT_NOFILE) as usize
}

/// The host counts the user's processes against `RLIMIT_NPROC`, but cannot see our threads.
pub fn admit_thread() -> Result<()> {
    let has_room = (thread::count() as u64) < soft(RLIMIT_NPROC) || super::uid() == 0;
    has_room.then_some(()).ok_or(Errno::EAGAIN)
}

/// The limit on the size of files, if the program has lowered it. The delegate, which does some
/// of the writing, has the one that the run inherited.
#[inline]
fn file_size_limit() -> Option<u64> {
    Some(soft(RLIMIT_FSIZE)).filter(|&limit| limit < BOOT.limits[RLIMIT_FSIZE as usize][0])
}

fn too_large() -> Errno {
    let info = Info::from_self(SIGXFSZ, SI_USER as i32);
    let _ = signal::send(info, Some(thread::current()));
    Errno::EFBIG
}

/// Fails if a file may not grow to `size`. `call` is `stat` or `fstat`, for the file that is meant.
pub fn admit_size(call: Sysno, file: usize, size: u64) -> Result<()> {
    if file_size_limit().is_none_or(|limit| size <= limit || (size as i64) < 0) {
        return Ok(());
    }
    let mut words = [0u64; size_of::<stat>() / 8];
    super::call(call, &[file, words.as_mut_ptr() as usize])?;
    let grows = size > words[core::mem::offset_of!(stat, st_size) / 8];
    if grows { Err(too_large()) } else { Ok(()) }
}

/// How many of `len` bytes may be written at an offset, or at [`HERE`].
#[inline]
pub fn room_in(file: &File, offset: u64, len: usize) -> Result {
    match file_size_limit() {
        Some(limit) if file.kind == Kind::File && len > 0 => {
            let room = limit.saturating_sub(place_of_write(file, offset)?);
            if room == 0 {
                Err(too_large())
            } else {
                Ok(len.min(room as usize))
            }
        }
        _ => Ok(len),
    }
}

#[cold]
fn place_of_write(file: &File, offset: u64) -> Result<u64> {
    let appends = file.current_flags() & O_APPEND != 0;
    if offset != HERE && !appends {
        return Ok(offset);
    }
    let mut place = super::io::seek(file, 0, SEEK_CUR)?;
    if appends {
        let here = core::mem::replace(&mut place, super::io::seek(file, 0, SEEK_END)?);
        super::io::seek(file, here as i64, SEEK_SET)?;
    }
    Ok(place as u64)
}

/// Gives the old limit.
fn on_host(pid: i32, resource: u32, new: Option<[u64; 2]>) -> Result<[u64; 2]> {
    let (mut slot, mut old, [soft, hard]) = (Slot::take(), [[0; 8]; 2], new.unwrap_or_default());
    let sets = new.is_some();
    slot.call(
        NO_HANDLE,
        request::Limit {
            pid,
            resource,
            sets,
            soft,
            hard,
        },
    )?;
    slot.bytes(0, 16).read(0, old.as_flattened_mut());
    Ok(old.map(u64::from_ne_bytes))
}

fn own(resource: u32, new: Option<[u64; 2]>) -> Result<[u64; 2]> {
    let mut old = LIMITS.borrow()[resource as usize];
    if new.is_some_and(|[_, hard]| hard > old[1]) {
        if resource == RLIMIT_NOFILE {
            name_descriptor_limit();
        }
        return Err(Errno::EPERM);
    }
    // The kernel raises the limit on CPU time at each `SIGXCPU`, so our copy may be stale.
    if is_hosts_limit(resource) && (new.is_some_and(|new| new != old) || resource == RLIMIT_CPU) {
        old = on_host(0, resource, new)?;
    }
    LIMITS.borrow_mut()[resource as usize] = new.unwrap_or(old);
    shortcut::LIMITS_WRITES.store(file_size_limit().is_some(), Relaxed);
    Ok(old)
}

pub fn prlimit(pid: i32, resource: u32, new: usize, old: usize) -> Result {
    let new: Option<[u64; 2]> = user::read_optional(new)?;
    if resource >= RLIM_NLIMITS || new.is_some_and(|[soft, hard]| soft > hard) {
        return Err(Errno::EINVAL);
    }
    let was = if pid == 0 || thread::find(pid as u32).is_some() {
        own(resource, new)?
    } else if new.is_none() || is_hosts_limit(resource) {
        on_host(pid, resource, new)?
    } else {
        on_host(pid, resource, None)?;
        super::warn(format_args!(
            "only a process itself can set its resource limit {resource}, so that fails with EPERM"
        ));
        return Err(Errno::EPERM);
    };
    user::write_optional(old, was).map(|()| 0)
}
