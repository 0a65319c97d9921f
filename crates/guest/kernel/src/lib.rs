//! The Limen kernel without a checkout.
//!
//! The binary carries `kernel/` and runs its scripts from a temporary folder. So an installed
//! `limen` and a checkout of the same commit build the same image, and share it in the cache.

mod export;
mod features;
mod sources;
mod weave;

use std::path::Path;

use anyhow::{Context, Result};

pub use export::export;
pub use features::Series;
use sources::Sources;

/// Builds the fast or the debug kernel into the user's cache, unless it is there.
///
/// # Errors
/// A tool cannot be installed, the source cannot be had, or the build fails.
pub fn build(debug: bool) -> Result<()> {
    let sources = Sources::unpack()?;
    sources.install_tools("kernel")?;
    let flavour = if debug { "debug" } else { "fast" };
    sources.kernel_sh(["build", flavour])
}

/// Builds Debian packages of a kernel with all of Limen's features into `dir`. The rest of
/// its configuration is the file `config`, or else Debian's.
///
/// # Errors
/// As for [`build`], or the configuration lacks what a feature depends on.
pub fn package(dir: &Path, config: Option<&Path>) -> Result<()> {
    if let Some(config) = config {
        std::fs::read(config).with_context(|| format!("cannot read {config:?}"))?;
    }
    let sources = Sources::unpack()?;
    sources.install_tools("package")?;
    let paths = [Some(dir), config].into_iter().flatten();
    let paths: Vec<_> = paths.map(std::path::absolute).collect::<Result<_, _>>()?;
    sources.kernel_sh(["package".into()].into_iter().chain(paths))
}
