//! The file that `--learn` writes. It appears whole or not at all, and replaces nothing.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::{Builder, NamedTempFile};

use super::quoted;

/// A name that is free for a new manifest.
pub struct Draft {
    folder: PathBuf,
    file: PathBuf,
}

impl Draft {
    /// Fails now if the file could not be written after the run. It leaves nothing for the run to see.
    pub fn new(file: &Path) -> Result<Self> {
        ensure!(
            file.symlink_metadata().is_err(),
            "{} exists, and --learn replaces nothing; to add to it, pass it as --manifest and learn into another file",
            quoted(file)
        );
        let locate = || {
            let file = path::absolute(file)?;
            let (folder, name) = (file.parent().zip(file.file_name()))
                .ok_or(io::Error::from(io::ErrorKind::IsADirectory))?;
            let folder = folder.canonicalize()?;
            tempfile::tempfile_in(&folder)?;
            let file = folder.join(name);
            io::Result::Ok(Self { folder, file })
        };
        locate().with_context(|| format!("cannot write {}", quoted(file)))
    }

    /// The real path of its folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn beside(&self, text: &str) -> io::Result<NamedTempFile> {
        let mut new = Builder::new()
            .prefix("learnt-")
            .suffix(".toml")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(&self.folder)?;
        new.write_all(text.as_bytes())?;
        new.as_file().sync_all()?;
        Ok(new)
    }

    /// Writes it. After a failure, the error has the text or says where it is.
    pub fn save(&self, text: &str) -> Result<()> {
        let name = quoted(&self.file);
        let new = match self.beside(text) {
            Ok(new) => new,
            Err(error) => bail!("cannot write {name}: {error}. It would have been:\n{text}"),
        };
        if let Err(refused) = new.persist_noclobber(&self.file) {
            let (_, kept) = refused.file.keep()?;
            let (error, kept) = (refused.error, quoted(kept));
            bail!("cannot write {name}: {error}; the manifest is in {kept}");
        }
        Ok(())
    }
}
