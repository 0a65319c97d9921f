//! What a reply may say. The library OS passes nothing else to the program.

use crate::Corrupt;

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

/// What any request may fail with: EPERM, EIO, EBADF, ENOMEM, EACCES, EINVAL, EOPNOTSUPP.
const ANY: u128 = set(&[1, 5, 9, 12, 13, 22, 95]);
/// ENOENT, ESRCH, ENXIO, EAGAIN, EBUSY, ENODEV, ENOTDIR, EISDIR, ENOTTY, ETXTBSY, EFBIG,
/// ENOSPC, ESPIPE, EROFS, EOVERFLOW, ESTALE, EDQUOT.
pub(crate) const FILE: u128 = set(&[
    2, 3, 6, 11, 16, 19, 20, 21, 25, 26, 27, 28, 29, 30, 75, 116, 122,
]);
/// EEXIST, EXDEV, EMLINK, ERANGE, ENAMETOOLONG, ENOTEMPTY, ELOOP, EREMOTE.
pub(crate) const PATH: u128 = set(&[17, 18, 31, 34, 36, 39, 40, 66]);
/// ENFILE, EMFILE.
pub(crate) const NEW: u128 = set(&[23, 24]);
/// EDEADLK, ENOLCK.
pub(crate) const LOCK: u128 = set(&[35, 37]);
/// E2BIG, ENODATA.
pub(crate) const XATTR: u128 = set(&[7, 61]);
/// E2BIG, ENOMSG, EIDRM, EMSGSIZE, ETIMEDOUT.
pub(crate) const IPC: u128 = set(&[7, 42, 43, 90, 110]);
/// ESRCH, ECHILD, EAGAIN.
pub(crate) const PROCESS: u128 = set(&[3, 10, 11]);
pub(crate) const BROKEN_PIPE: u128 = set(&[32]);
/// EDOM, EPROTO, and all from ENOTSOCK to EINPROGRESS too.
pub(crate) const NET: u128 = BROKEN_PIPE | set(&[33, 71]) | ((1 << 116) - (1 << 88));

/// Checks a reply's result against a request's largest one and its set of errors.
///
/// File systems have errors of their own, so an errno that the request does not
/// list becomes `EIO`. Whatever else is out of bounds is [`Corrupt`].
#[inline]
pub(crate) fn check_result(
    result: i64,
    max: u64,
    errnos: u128,
    cancelled: bool,
) -> Result<Result<u64, u16>, Corrupt> {
    let corrupt = |what, value| Err(Corrupt { what, value });
    let value = result.unsigned_abs();
    if result < 0 {
        return match u16::try_from(value) {
            Ok(EINTR) if cancelled => Ok(Err(EINTR)),
            Ok(errno @ ..128) if ((ANY | errnos) >> errno) & 1 == 1 => Ok(Err(errno)),
            Ok(..4096) => Ok(Err(EIO)),
            _ => corrupt("an errno", value),
        };
    }
    if value > max {
        return corrupt("this call's result", value);
    }
    Ok(Ok(value))
}

/// Checks that a private copy of [`Dirents`](crate::request::Dirents)' bytes is whole records with proper names.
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
