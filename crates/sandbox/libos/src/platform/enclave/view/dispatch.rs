//! Each system call of a signed enclave comes here first.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::request;
use linux_raw_sys::general::*;
use linux_raw_sys::net::{AF_UNIX, sockaddr_un};
use syscalls::Sysno;

use super::calls::{self, Arguments, Usual};
use super::open::{self, Open};
use super::walk::{self, Last, Walk};
use super::{changes, descriptors, encrypted, hints, mappings};
use crate::files::table::{self, Reservation};
use crate::sys::paths::PathRef;
use crate::task::thread;
use crate::{Errno, Result, user};

/// Whether a call neither waits nor lets anyone outside know how far the program has got.
fn is_unobservable(call: Sysno, words: Arguments) -> bool {
    use Sysno::*;
    match call {
        read | write | pread64 | pwrite64 | readv | writev | preadv | pwritev | preadv2
        | pwritev2 | sendfile | lseek | getdents64 | close | fcntl | flock | ioctl | ftruncate
        | fallocate | fsync | fdatasync => {
            table::get(words[0] as i32).is_ok_and(|it| it.downcast::<Open>().is_some())
        }
        futex => words[1] as u32 & FUTEX_CMD_MASK as u32 == FUTEX_WAKE,
        brk | mmap | munmap | mremap | mprotect | madvise | rt_sigaction | rt_sigprocmask
        | rt_sigreturn | getpid | gettid | getuid | geteuid | getgid | getegid | getcwd
        | getrandom | clock_gettime | gettimeofday | time => true,
        _ => false,
    }
}

fn getcwd(to: usize, room: usize) -> Result {
    let mut path = walk::working().full_path()?;
    path.push(0);
    if path.len() > room {
        return Err(Errno::ERANGE);
    }
    user::write_all(to, &path).map(|()| path.len())
}

/// The path in a socket's address, if it has one.
fn socket_path(address: usize, len: usize) -> Option<Vec<u8>> {
    let len = size_of::<sockaddr_un>().min(len as u32 as usize);
    let address = user::read_all::<u8>(address, len).ok()?;
    let name = address.strip_prefix(&(AF_UNIX as u16).to_ne_bytes())?;
    let path = name.split(|&byte| byte == 0).next();
    path.filter(|it| !it.is_empty()).map(Vec::from)
}

/// A socket is the host's, so it exists only below a grant. Or the C library would take its users
/// and hosts from a name service of the host's. A relative name starts in the working directory.
fn prepare_socket(address: usize, len: usize) -> Result<()> {
    let Some(path) = socket_path(address, len) else {
        return Ok(());
    };
    let mut walk = Walk::without_host();
    let found = walk.resolve(None, &path, Last::Follow);
    if walk.is_secret {
        return Err(Errno::EPERM);
    }
    found?.host_path().ok_or(Errno::ENOENT)?;
    if !path.starts_with(b"/") {
        let directory = [&walk::working().path[..], b"/"].concat();
        PathRef::within(None, &directory).call(request::Chdir {})?;
    }
    Ok(())
}

fn before_exit(status: i32) {
    encrypted::finish_all();
    hints::print(status);
}

pub fn serve(call: Sysno, words: Arguments, usual: Usual) -> Result {
    hints::note_call();
    if let Some(result) = calls::serve(call, words, usual) {
        return result;
    }
    // Writes gather in the cache. But what others have been told of must survive a kill.
    if encrypted::are_uncommitted() && !is_unobservable(call, words) {
        encrypted::commit_all();
    }
    let [a, b, c, d, e, f] = words;
    match call {
        Sysno::getcwd => return getcwd(a, b),
        Sysno::umask => {
            usual(words)?;
            return Ok(changes::UMASK.swap(a as u32 & 0o777, Relaxed) as usize);
        }
        Sysno::memfd_create => {
            let (fd, flags) = (Reservation::lowest()?, b as u32);
            user::read::<u8>(a)?;
            return Ok(fd.open(open::memory_file(flags)?, flags & MFD_CLOEXEC != 0));
        }
        // Its callers fall back to `openat`.
        Sysno::openat2 => return Err(Errno::ENOSYS),
        Sysno::mmap => return mappings::mmap(words, usual),
        Sysno::munmap => return mappings::munmap(words, usual),
        Sysno::msync => return mappings::msync(words, usual),
        Sysno::mprotect | Sysno::pkey_mprotect => mappings::check_untouched(a, b)?,
        Sysno::mremap => {
            mappings::check_untouched(a, b)?;
            if d as u32 & MREMAP_FIXED != 0 {
                mappings::check_untouched(e, c)?;
            }
        }
        Sysno::bind | Sysno::connect => prepare_socket(b, c)?,
        Sysno::sendto if e != 0 => prepare_socket(e, f)?,
        Sysno::sync => encrypted::sync_all(),
        Sysno::exit_group => before_exit(a as i32),
        Sysno::exit if thread::all().len() == 1 => before_exit(a as i32),
        _ => return descriptors::serve(call, words, usual),
    }
    usual(words)
}
