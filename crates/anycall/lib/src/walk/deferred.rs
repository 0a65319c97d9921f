//! The work on files that the routine leaves to vector calls, so that io_uring can do it.

use std::io;

use super::Action;
use super::magic::Magic;
use super::state::{Header, LEAVE, OTHER, Record};
use crate::{Batch, Target};

fn is_file(header: &Header) -> bool {
    header.kind == OTHER && header.failed == 0
}

fn lacks_stat(header: &Header) -> bool {
    is_file(header) && header.has_stat == 0
}

fn targets<'a>(records: &[Record<'a>], wanted: fn(&Header) -> bool) -> Vec<Target<'a>> {
    let records = records.iter().filter(|record| wanted(&record.header));
    records
        .map(|record| Target::at_raw(record.header.folder, record.name))
        .collect()
}

fn fail(header: &mut Header, action: Action, error: &io::Error) {
    (header.failed, header.error) = (action as u8, error.raw_os_error().unwrap_or(libc::EIO));
}

/// Drops the records of the files that lack the magic value.
pub fn search(records: &mut Vec<Record>, batch: &mut Batch, magic: &Magic) {
    let mut results = magic
        .test(batch, &targets(records, is_file), libc::O_NOFOLLOW)
        .into_iter();
    records.retain_mut(|Record { header, .. }| {
        let result = is_file(header)
            .then(|| results.next())
            .flatten()
            .unwrap_or(Ok(true));
        result
            .inspect_err(|error| fail(header, Action::Read, error))
            .unwrap_or(true)
    });
}

/// Gives every record its stat.
pub fn stat(records: &mut [Record], batch: &mut Batch) {
    let results = batch.stat(&targets(records, lacks_stat), libc::AT_SYMLINK_NOFOLLOW);
    let headers = records.iter_mut().map(|record| &mut record.header);
    for (header, result) in headers.filter(|header| lacks_stat(header)).zip(results) {
        match result {
            Ok(stat) => (header.stat, header.has_stat) = (stat, 1),
            Err(error) => fail(header, Action::Stat, &error),
        }
    }
}

/// Closes the folders of the first `count` records that leave one.
///
/// # Safety
///
/// Those descriptors must be the caller's to close.
pub unsafe fn close(records: &[Record], batch: &mut Batch, count: usize) {
    let left = records.iter().filter(|record| record.header.kind == LEAVE);
    let folders: Vec<_> = left
        .take(count)
        .map(|record| record.header.folder)
        .collect();
    // SAFETY: by this function's contract, these descriptors are ours to close. Closing a folder
    // that was only read cannot fail.
    unsafe { batch.close_raw(&folders) };
}
