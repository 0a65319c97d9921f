//! The hooks by which a back end can serve paths itself. On this one, all files are the host's.

use alloc::rc::Rc;
use alloc::vec::Vec;

use syscalls::Sysno;

use crate::Result;
use crate::files::file::File;

/// Whether the host may be told the command line, which it shows in /proc.
#[inline]
pub fn shows_command_line() -> bool {
    true
}

/// Serves a system call, or has `usual` do that, perhaps with other arguments.
#[inline]
pub fn serve(_: Sysno, arguments: [usize; 6], usual: impl FnOnce([usize; 6]) -> Result) -> Result {
    usual(arguments)
}

/// What the host may hear of a path, and of the folder where it starts.
#[inline]
pub fn redirect(
    start: Option<Rc<File>>,
    path: Vec<u8>,
    _follows: bool,
) -> Result<(Option<Rc<File>>, Vec<u8>)> {
    Ok((start, path))
}

/// The size of a file that is about to be run, if the back end serves it.
#[inline]
pub fn program_size(_: &File) -> Option<Result> {
    None
}
