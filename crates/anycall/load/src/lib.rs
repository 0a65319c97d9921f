//! Loads routines once, for every user.
//!
//! Each is pinned in a BPF file system of its own at [`FOLDER`], which only root can change. A
//! program looks there for a file that is named after a hash of its routine's code.

mod folder;
mod loader;

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use folder::{FOLDER, Folder, Preloaded, preloaded};
pub use limen_cc::Stored;

/// How the names of Limen's own routines start. The benchmarks' do not.
pub const OWN_PREFIX: &str = "limen_";

/// The routines in an object from `limen cc`, or in a program or a shared library.
///
/// # Errors
///
/// The file cannot be read, or has none.
pub fn routines_in(path: &Path) -> Result<Vec<Stored>> {
    let read = || {
        // Opening a FIFO would wait for its other end.
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        Stored::all_in(File::open(path)?)
    };
    read().with_context(|| format!("cannot read routines from {path:?}"))
}

/// Those of Limen's own routines that the running program has.
///
/// # Errors
///
/// The program cannot read itself.
pub fn own_routines() -> Result<Vec<Stored>> {
    let mut all = routines_in(Path::new("/proc/self/exe"))?;
    all.retain(|routine| routine.name().starts_with(OWN_PREFIX));
    all.sort_by(|a, b| a.name().cmp(b.name()));
    Ok(all)
}

/// Loads a routine for everyone. Returns false if it was loaded already.
///
/// # Errors
///
/// The caller is not root, the kernel lacks AnyCall or refuses the routine, or others could
/// change [`FOLDER`].
pub fn load(routine: &Stored) -> Result<bool> {
    folder::require_root()?;
    // This comes first, so that nothing is mounted for a kernel that cannot use it.
    let program = loader::load(routine)?;
    Folder::create()?.pin(&routine.file_name(), &program)
}
