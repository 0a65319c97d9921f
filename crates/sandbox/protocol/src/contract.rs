//! What a reply may say. The trusted half passes nothing else to the program.

use crate::call::{ADDRESS, Description, Op, PATH_MAX, PID_LIMIT, Reply, Request};
use crate::{Corrupt, size, split};

const EINTR: u16 = 4;
const EIO: u16 = 5;

const fn set(errnos: &[u16]) -> u128 {
    let (mut set, mut index) = (0, 0);
    while index < errnos.len() {
        set |= 1 << errnos[index];
        index += 1;
    }
    set
}

/// EPERM, EIO, EBADF, ENOMEM, EACCES, EINVAL, EOPNOTSUPP.
const ANY: u128 = set(&[1, 5, 9, 12, 13, 22, 95]);
/// ENOENT, ESRCH, ENXIO, EAGAIN, EBUSY, ENODEV, ENOTDIR, EISDIR, ENOTTY, ETXTBSY, EFBIG,
/// ENOSPC, ESPIPE, EROFS, EOVERFLOW, ESTALE, EDQUOT.
const FILE: u128 = set(&[
    2, 3, 6, 11, 16, 19, 20, 21, 25, 26, 27, 28, 29, 30, 75, 116, 122,
]);
/// EEXIST, EXDEV, EMLINK, ERANGE, ENAMETOOLONG, ENOTEMPTY, ELOOP.
const PATH: u128 = set(&[17, 18, 31, 34, 36, 39, 40]);
/// ENFILE, EMFILE.
const NEW: u128 = set(&[23, 24]);
/// EDEADLK, ENOLCK.
const LOCK: u128 = set(&[35, 37]);
/// ESRCH, ECHILD, EAGAIN.
const PROCESS: u128 = set(&[3, 10, 11]);
const BROKEN_PIPE: u128 = set(&[32]);
/// EDOM, EPROTO, and all from ENOTSOCK to EINPROGRESS too.
const NET: u128 = BROKEN_PIPE | set(&[33, 71]) | ((1 << 116) - (1 << 88));

/// The largest result of a request, and the errors it can have.
#[inline]
fn terms(request: &Request) -> (u64, u128) {
    use Op::*;
    let [first, second, third, fourth, fifth, _] = request.args;
    match request.op {
        Sync | Cancel | Stop | Sysinfo | Describe | Poll => (0, 0),
        Umask => (0o777, 0),
        Getcwd => (PATH_MAX as u64 - 1, FILE | PATH),
        Open => (fifth, FILE | PATH | NEW),
        Stat | Statx | Statfs | Access | Mkdir | Mknod | Unlink | Rename | Link | Symlink
        | Chmod | Chown | Utimens | Truncate | Chdir => (0, FILE | PATH | NEW),
        Readlink => (second, FILE | PATH | NEW),
        PathOf => (first, FILE | PATH),
        Read | Write => (first, FILE | BROKEN_PIPE),
        Dirents => (first, FILE),
        Seek => (i64::MAX as u64, FILE),
        Fcntl => (i32::MAX as u64, FILE),
        Close | Fsync | Syncfs | SyncRange | Fallocate | Ioctl | Lend | Watch | Stream
        | Unstream => (0, FILE),
        Flock | Lock => (0, FILE | LOCK),
        Pipe | Eventfd | Memfd => (0, NEW),
        Socket | SocketPair => (0, NET | NEW),
        Bind | Connect | Listen | Shutdown | SetOption => (0, FILE | PATH | NET),
        Accept | Name => (ADDRESS as u64, FILE | NET | NEW),
        GetOption => (third, FILE | PATH | NET),
        Send | Receive => (first, FILE | PATH | NET),
        Share | Prepare | Exec => (0, FILE | NEW),
        Timerfd | Timer | Inotify | RemoveWatch | Peer => (0, FILE | NEW),
        AddWatch => (i32::MAX as u64, FILE | PATH | NEW),
        Splice => (fourth, FILE | NET),
        Flags => (u32::MAX.into(), 0),
        Fork | Wait | Relative => ((PID_LIMIT - 1).into(), PROCESS),
        AutoReap | Kill | SetGroup | SetSession | SetIds | SetGroups => (0, PROCESS),
    }
}

/// Checks a reply against the trusted half's own copy of the request.
///
/// File systems have errors of their own, so an errno that the call does not
/// list becomes `EIO`. Whatever else is out of bounds is [`Corrupt`].
#[inline]
pub fn check(
    request: &Request,
    cancelled: bool,
    reply: &Reply,
) -> Result<Result<u64, u16>, Corrupt> {
    let corrupt = |what, value| Err(Corrupt { what, value });
    let (largest, errors) = terms(request);
    let value = reply.result.unsigned_abs();
    if reply.result < 0 {
        return match u16::try_from(value) {
            Ok(EINTR) if cancelled => Ok(Err(EINTR)),
            Ok(errno @ ..128) if ((ANY | errors) >> errno) & 1 == 1 => Ok(Err(errno)),
            Ok(..4096) => Ok(Err(EIO)),
            _ => corrupt("an errno", value),
        };
    }
    if value > largest {
        return corrupt("this call's result", value);
    }
    match request.op {
        Op::Open
        | Op::Describe
        | Op::Pipe
        | Op::Eventfd
        | Op::Memfd
        | Op::Socket
        | Op::SocketPair
        | Op::Timerfd
        | Op::Inotify
        | Op::Peer
        | Op::Accept => _ = Description::decode(reply.extra)?,
        Op::Receive => {
            let [address, _, whole, control] = reply.extra;
            let (len, installed) = split(control);
            if u64::from(len) > request.args[2] || u64::from(installed) > request.args[3] {
                return corrupt("the size of control messages", control);
            }
            if size(address) > ADDRESS {
                return corrupt("an address's length", address);
            }
            if whole < value || whole > i32::MAX as u64 {
                return corrupt("a message's length", whole);
            }
        }
        _ => {}
    }
    Ok(Ok(value))
}

/// Checks that a private copy of [`Op::Dirents`]' bytes is whole records with proper names.
pub fn check_dirents(mut records: &[u8]) -> Result<(), Corrupt> {
    const NAME: usize = 19;
    while !records.is_empty() {
        let len = match records.get(16..18) {
            Some(&[low, high]) => u16::from_le_bytes([low, high]).into(),
            _ => 0,
        };
        let name = records.get(NAME..len).unwrap_or_default();
        match name.iter().position(|&byte| byte == 0 || byte == b'/') {
            Some(end) if end > 0 && name[end] == 0 && len % 8 == 0 => records = &records[len..],
            _ => {
                let (what, value) = ("the size of this directory entry", len as u64);
                return Err(Corrupt { what, value });
            }
        }
    }
    Ok(())
}
