//! The files of a signed enclave. Every path is resolved here, from the signed terms.
//!
//! A path leads to something pinned, into an encrypted folder, below a grant, or nowhere. Only
//! the third kind reaches the host, and as an absolute path. [`serve`] sees each system call
//! first. One that it does not know still has its path taken through [`redirect`], and so can
//! fail on a file that is served here, but cannot tell the host its name.

mod calls;
mod changes;
mod descriptors;
mod dispatch;
pub mod encrypted;
mod hints;
mod locks;
mod mappings;
mod open;
mod status;
mod table;
mod volume_file;
mod walk;

use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::enclave::Config;
use linux_raw_sys::general::O_PATH;
use syscalls::Sysno;

use self::open::Open;
pub use self::open::{is_trusted, pinned_path, reopen};
use self::walk::{Last, Walk};
use super::terms;
use crate::Result;
use crate::files::file::File;

#[inline]
fn is_signed() -> bool {
    !terms::allow(Config::UNPINNED)
}

/// Reads the signed terms. The first thread calls it, before any path is used.
pub fn init() {
    if is_signed() {
        table::init();
        walk::init();
    }
}

/// Whether the host may be told the command line, which it shows in /proc. After an `execve` that
/// may hold secrets.
pub fn shows_command_line() -> bool {
    !is_signed()
}

/// The size of a file that is about to be run. A signed enclave runs none that the host has chosen.
pub fn program_size(file: &File) -> Option<Result> {
    let size = || super::check_mappable(file).and_then(|()| open::program_size(file));
    is_signed().then(size)
}

/// Serves a system call, or has `usual` do that, perhaps with other arguments.
#[inline]
pub fn serve(
    call: Sysno,
    arguments: [usize; 6],
    usual: impl FnOnce([usize; 6]) -> Result,
) -> Result {
    if !is_signed() {
        return usual(arguments);
    }
    let mut usual = Some(usual);
    dispatch::serve(call, arguments, &mut |arguments| {
        usual.take().expect("serves a call once")(arguments)
    })
}

/// What the host may hear of a path: where it leads below a grant. Anything else becomes an open
/// file with no path, for which the host has no handle.
pub fn redirect(
    start: Option<Rc<File>>,
    path: Vec<u8>,
    follows: bool,
) -> Result<(Option<Rc<File>>, Vec<u8>)> {
    if !is_signed() || path.is_empty() {
        return Ok((start, path));
    }
    let last = if follows { Last::Follow } else { Last::Keep };
    let found = Walk::without_host().resolve(start.as_ref(), &path, last)?;
    match found.host_path() {
        Some(path) => Ok((None, path)),
        None => Ok((Some(Open::file(found.existing()?, O_PATH)?), Vec::new())),
    }
}
