//! `limen sbpf model`: the models that processes share by name.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use limen_sbpf::{Access, Kind, MODEL_FOLDER, Predictor, Vm};

#[derive(clap::Subcommand)]
pub enum Action {
    /// As root, make a model that lasts until it is removed or the machine stops
    #[command(after_help = "Example:\n  limen sbpf model create jit --mode 664 --from jit.model")]
    Create {
        /// A name in /run/limen/models, or a path on a BPF file system
        name: PathBuf,
        /// Its file's permissions: who reads may predict, and who also writes may update
        #[arg(long, value_name = "OCTAL", default_value = "600", value_parser = octal)]
        mode: u32,
        /// Start with this saved model, and not with one that knows nothing
        #[arg(long, value_name = "FILE")]
        from: Option<PathBuf>,
    },
    /// Print each model's mode, owner and group, what you may do with it, and its name
    #[command(after_help = "Example:\n  limen sbpf model list")]
    List {
        /// A folder on a BPF file system
        #[arg(default_value = MODEL_FOLDER)]
        folder: PathBuf,
    },
    /// Write a model to a file
    #[command(after_help = "Example:\n  limen sbpf model save jit jit.model")]
    Save {
        /// The model's name or path
        name: PathBuf,
        /// The file to write
        file: PathBuf,
    },
    /// Replace what a model knows with a saved one, also for those who have it open
    #[command(after_help = "Example:\n  limen sbpf model load jit jit.model")]
    Load {
        /// The model's name or path
        name: PathBuf,
        /// A saved model
        file: PathBuf,
    },
    /// Remove a model's name. Those who have it open keep it
    #[command(after_help = "Example:\n  limen sbpf model remove jit")]
    Remove {
        /// The model's name or path
        name: PathBuf,
    },
}

fn octal(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8).map_err(|_| "a mode is an octal number, such as 660")
}

/// What this process may do with the model at `path`, or `None` if that is something else.
fn rights(path: &Path) -> Result<Option<&'static str>> {
    for (access, rights) in [(Access::ReadWrite, "update"), (Access::Read, "predict")] {
        let Err(error) = Predictor::open(path, access) else {
            return Ok(Some(rights));
        };
        match error.kind() {
            // The second is for a frozen model.
            Kind::Os(libc::EACCES | libc::EPERM) => {}
            Kind::Damaged | Kind::Invalid | Kind::Os(libc::ENOENT) => return Ok(None),
            _ => return Err(error.into()),
        }
    }
    Ok(Some("nothing"))
}

fn list(folder: &Path) -> Result<()> {
    let entries = match folder.read_dir() {
        // It comes with the first model.
        Err(error)
            if error.kind() == io::ErrorKind::NotFound && folder == Path::new(MODEL_FOLDER) =>
        {
            return Ok(());
        }
        entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
    };
    let mut entries = entries.with_context(|| format!("cannot list {folder:?}"))?;
    entries.sort_by_key(std::fs::DirEntry::file_name);
    for entry in entries {
        let path = entry.path();
        let Some(file) = path.metadata().ok().filter(std::fs::Metadata::is_file) else {
            continue;
        };
        if let Some(rights) = rights(&path)? {
            let (mode, owner, group) = (file.mode() & 0o777, file.uid(), file.gid());
            let name = entry.file_name();
            let name = name.to_string_lossy();
            let name = name.escape_debug();
            writeln!(
                io::stdout(),
                "{mode:03o} {owner:>5} {group:>5} {rights:<7} {name}"
            )
            .context("cannot write the list")?;
        }
    }
    Ok(())
}

pub fn run(action: Action) -> Result<()> {
    match action {
        Action::Create { name, mode, from } => {
            let model = Predictor::new(Vm::BuiltIn)?;
            if let Some(file) = from {
                model.load(file)?;
            }
            model.publish(name, mode)?;
        }
        Action::List { folder } => list(&folder)?,
        Action::Save { name, file } => Predictor::open(name, Access::Read)?.save(file)?,
        Action::Load { name, file } => Predictor::open(name, Access::ReadWrite)?.load(file)?,
        Action::Remove { name } => Predictor::unlink(name)?,
    }
    Ok(())
}
