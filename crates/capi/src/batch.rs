//! Vector calls for C.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::os::fd::IntoRawFd;
use std::{io, slice};

use libc::{iovec, ssize_t, stat};
use limen_anycall::{Batch, Target};

use crate::{errno, limen_stats, parse_engine, status, write_stats};

/// Makes vector calls. Keep one for many: it learns which engine is faster.
pub struct limen_batch(Batch);

/// # Safety
///
/// `items` must be null or point to `count` items that outlive `'a`.
unsafe fn array<'a, T>(items: *const T, count: usize) -> Result<&'a [T], c_int> {
    match count {
        0 => Ok(&[]),
        _ if items.is_null() => Err(libc::EFAULT),
        // SAFETY: `items` is not null, so by this function's contract it points to `count` items.
        _ => Ok(unsafe { slice::from_raw_parts(items, count) }),
    }
}

/// # Safety
///
/// `paths` must be null or point to `count` pointers, each null or to a string.
unsafe fn targets<'a>(
    folder: c_int,
    paths: *const *const c_char,
    count: usize,
) -> Result<Vec<Target<'a>>, c_int> {
    // SAFETY: this function's contract for `paths` is that of `array`.
    let paths = unsafe { array(paths, count) }?;
    let target = |&path: &*const c_char| {
        // SAFETY: a pointer in `paths` that is not null points to a string.
        (!path.is_null()).then(|| Target::at_raw(folder, unsafe { CStr::from_ptr(path) }))
    };
    paths
        .iter()
        .map(target)
        .collect::<Option<_>>()
        .ok_or(libc::EFAULT)
}

/// Checks the common arguments, makes the call, and stores each result or negative errno.
///
/// # Safety
///
/// `batch` must be null or a live batch, and `results` null or room for `count`.
unsafe fn vector<T: From<i16>>(
    batch: *mut limen_batch,
    count: usize,
    results: *mut T,
    call: impl FnOnce(&mut Batch) -> Result<Vec<io::Result<T>>, c_int>,
) -> c_int {
    status(|| {
        // SAFETY: `batch` is null, which `as_mut` checks, or a live batch that one thread uses.
        let batch = unsafe { batch.as_mut() }
            .filter(|_| count == 0 || !results.is_null())
            .ok_or(libc::EFAULT)?;
        for (index, result) in call(&mut batch.0)?.into_iter().enumerate() {
            let result = result
                .unwrap_or_else(|error| i16::try_from(-errno(&error)).unwrap_or(i16::MIN).into());
            // SAFETY: a call has one result for each of the `count` items.
            unsafe { results.add(index).write(result) };
        }
        Ok(())
    })
}

/// Makes a batch on an `enum limen_engine`. `LIMEN_ENGINE_AUTO` is always to be had.
///
/// # Safety
///
/// `batch` must be room for a pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_batch_new(engine: c_int, batch: *mut *mut limen_batch) -> c_int {
    status(|| {
        if batch.is_null() {
            return Err(libc::EFAULT);
        }
        let new = Batch::new(parse_engine(engine)?).map_err(|error| error.errno())?;
        // SAFETY: `batch` was checked for null above, and the header requires room for a pointer.
        unsafe { batch.write(Box::into_raw(Box::new(limen_batch(new)))) };
        Ok(())
    })
}

/// Frees a batch, or does nothing for NULL.
///
/// # Safety
///
/// The batch must not be used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_batch_free(batch: *mut limen_batch) {
    if !batch.is_null() {
        // SAFETY: it came from `limen_batch_new`, and the caller gives it up.
        drop(unsafe { Box::from_raw(batch) });
    }
}

/// Gets the cost of the batch's calls so far.
///
/// # Safety
///
/// `stats` must have `stats_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_batch_stats(
    batch: *const limen_batch,
    stats: *mut limen_stats,
    stats_size: usize,
) {
    // SAFETY: `batch` is null or live, and the header requires `stats_size` bytes at `stats`.
    unsafe {
        write_stats(
            batch
                .as_ref()
                .map(|batch| batch.0.stats())
                .unwrap_or_default(),
            stats,
            stats_size,
        )
    }
}

/// `openat()` for each path. Each result is a descriptor or an error.
///
/// # Safety
///
/// The arrays must have `count` items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_open_many(
    batch: *mut limen_batch,
    dirfd: c_int,
    paths: *const *const c_char,
    count: usize,
    flags: c_int,
    mode: c_uint,
    results: *mut c_int,
) -> c_int {
    // SAFETY: `vector` and `targets` check for null, and the header requires a live batch, strings,
    // and `count` items in each array.
    unsafe {
        vector(batch, count, results, |batch| {
            let opened = batch
                .open(&targets(dirfd, paths, count)?, flags, mode)
                .into_iter();
            Ok(opened.map(|fd| fd.map(IntoRawFd::into_raw_fd)).collect())
        })
    }
}

/// `close()` for each descriptor. Each result is 0 or an error.
///
/// # Safety
///
/// The arrays must have `count` items. They may be the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_close_many(
    batch: *mut limen_batch,
    fds: *const c_int,
    count: usize,
    results: *mut c_int,
) -> c_int {
    // SAFETY: `vector` and `array` check for null, and the header requires a live batch and `count`
    // items in each array. `fds` is not read once results are stored.
    unsafe {
        vector(batch, count, results, |batch| {
            Ok(batch
                .close_raw(array(fds, count)?)
                .into_iter()
                .map(|closed| closed.map(|()| 0))
                .collect())
        })
    }
}

/// `fstatat()` for each path. Each result is 0, with its `stats` filled in, or an error.
///
/// # Safety
///
/// The arrays must have `count` items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_stat_many(
    batch: *mut limen_batch,
    dirfd: c_int,
    paths: *const *const c_char,
    count: usize,
    flags: c_int,
    stats: *mut stat,
    results: *mut c_int,
) -> c_int {
    if count > 0 && stats.is_null() {
        return -libc::EFAULT;
    }
    // SAFETY: `vector` and `targets` check for null, and the header requires a live batch, strings,
    // and `count` items in each array. `stats` was checked above.
    unsafe {
        vector(batch, count, results, |batch| {
            let found = batch
                .stat(&targets(dirfd, paths, count)?, flags)
                .into_iter()
                .enumerate();
            Ok(found
                .map(|(index, found)| found.map(|stat| stats.add(index).write(stat)).map(|()| 0))
                .collect())
        })
    }
}

/// Opens each path with `O_RDONLY | O_NONBLOCK | flags`, makes one `pread()` at `offset`
/// into its buffer, and closes it. Each result is a number of bytes or an error.
///
/// # Safety
///
/// The arrays must have `count` items, and the buffers must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_read_many(
    batch: *mut limen_batch,
    dirfd: c_int,
    paths: *const *const c_char,
    count: usize,
    flags: c_int,
    offset: u64,
    buffers: *const iovec,
    results: *mut ssize_t,
) -> c_int {
    // SAFETY: `vector` and `targets` check for null, and the header requires a live batch, strings,
    // and `count` items in each array, with buffers that do not overlap. No slice is made of a null
    // pointer.
    unsafe {
        vector(batch, count, results, |batch| {
            let buffers = array(buffers, count)?
                .iter()
                .map(|buffer| match buffer.iov_len {
                    0 => Ok(&mut [][..]),
                    _ if buffer.iov_base.is_null() => Err(libc::EFAULT),
                    length => Ok(slice::from_raw_parts_mut(buffer.iov_base.cast(), length)),
                });
            let buffers = buffers.collect::<Result<Vec<_>, _>>()?.into_iter();
            let counts = batch
                .read(&targets(dirfd, paths, count)?, flags, offset, buffers)
                .into_iter();
            Ok(counts
                .map(|count| count.map(|count| count.try_into().unwrap_or(ssize_t::MAX)))
                .collect())
        })
    }
}
