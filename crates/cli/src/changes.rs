//! `limen changes`: review, apply or discard what runs with `--overlay` have changed.

mod diff;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Component, Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use limen_policy::overlay::{Change, Layers, Review, Store, TOP, is_within, join};
use limen_policy::say::{escaped, say, shell_word};
use limen_policy::{Grants, quoted};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Action {
    /// Print each path that is added (A), modified (M) or deleted (D)
    List,
    /// Print the changes as a patch
    Diff,
    /// Make the changes in the real folder, and drop them from the store
    Apply,
    /// Drop the changes from the store
    Discard,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  limen run --overlay . --changes ../store -- make
  limen changes diff ../store src
  limen changes apply ../store")]
pub struct Args {
    action: Action,
    /// The folder that `limen run --changes` named
    store: PathBuf,
    /// Only these files and folders [default: all]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

/// A path that may not exist, with links followed only as far as a real folder of the store.
fn locate(path: &Path, roots: &[&Path]) -> io::Result<PathBuf> {
    let mut real = PathBuf::new();
    for component in path::absolute(path)?.components() {
        match component {
            Component::ParentDir => _ = real.pop(),
            _ if roots.iter().any(|root| real.starts_with(root)) => real.push(component),
            _ => {
                real.push(component);
                real = real.canonicalize().unwrap_or(real);
            }
        }
    }
    Ok(real)
}

/// For each real folder, the chosen paths within its layers.
fn choose(paths: &[PathBuf], roots: &[&Path]) -> Result<Vec<Vec<Vec<u8>>>> {
    let all = if paths.is_empty() {
        vec![TOP.to_vec()]
    } else {
        Vec::new()
    };
    let mut chosen = vec![all; roots.len()];
    for typed in paths {
        let overlaps = |path: &PathBuf| {
            roots
                .iter()
                .any(|root| path.starts_with(root) || root.starts_with(path))
        };
        // From outside, a relative path starts at the real folder.
        let mut readings = vec![locate(typed, roots)?];
        if let [root] = roots {
            readings.push(locate(&root.join(typed), roots)?);
        }
        let Some(path) = readings.into_iter().find(overlaps) else {
            bail!(
                "{} is not in a folder that the store has changes to",
                quoted(typed)
            );
        };
        for (root, chosen) in roots.iter().zip(&mut chosen) {
            let inside = path
                .strip_prefix(root)
                .ok()
                .or(root.starts_with(&path).then_some("".as_ref()));
            chosen.extend(inside.map(|inside| join(TOP, inside.as_os_str().as_bytes())));
        }
    }
    Ok(chosen)
}

fn is_folder(change: &Change) -> bool {
    change
        .new
        .or(change.old)
        .is_some_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFDIR)
}

fn list(out: &mut impl Write, review: &Review, change: &Change, cwd: &Path) -> io::Result<()> {
    let letter = match (change.old, change.new) {
        (None, _) => 'A',
        (_, None) => 'D',
        _ => 'M',
    };
    let path = review.layers.real_path(&change.path);
    let path = match path
        .strip_prefix(cwd)
        .unwrap_or(&path)
        .as_os_str()
        .as_bytes()
    {
        b"" => ".".into(),
        path => escaped(path),
    };
    let slash = if is_folder(change) { "/" } else { "" };
    write!(out, "{letter} {path}{slash}")?;
    if change
        .new
        .is_some_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFLNK)
    {
        let mut text = Vec::new();
        review
            .contents(&change.path, true)?
            .read_to_end(&mut text)?;
        write!(out, " -> {}", escaped(&text))?;
    }
    // A tab cannot be part of an escaped name.
    if review.changes_acls(change) {
        write!(out, "\t(other ACL)")?;
    }
    writeln!(
        out,
        "{}",
        if change.is_conflict {
            "\t(changed on the host since)"
        } else {
            ""
        }
    )
}

pub fn run(args: Args) -> Result<ExitCode> {
    match act(&args) {
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Ok(ExitCode::FAILURE)
        }
        result => result,
    }
}

fn act(args: &Args) -> Result<ExitCode> {
    let store = Store::open(&args.store)?;
    store.lock()?;
    let parts = store.roots()?;
    let roots: Vec<_> = parts.iter().map(|it| it.0.as_path()).collect();
    if roots.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    let chosen = choose(&args.paths, &roots)?;
    let (cwd, is_terminal) = (
        env::current_dir().unwrap_or_default(),
        io::stdout().is_terminal(),
    );
    let (mut out, mut refused) = (BufWriter::new(io::stdout().lock()), 0);
    let mut is_incomplete = false;
    for ((root, part), paths) in parts.iter().zip(&chosen).filter(|it| !it.1.is_empty()) {
        let is_all = paths.iter().any(|path| path == TOP);
        if args.action == Action::Discard && is_all {
            store.remove(part)?;
            continue;
        }
        let layers = Layers::open(root, part)?;
        let note_unchanged = |layers: &Layers, path: &[u8]| {
            eprintln!(
                "limen changes: the store has no change to {}",
                quoted(layers.real_path(path))
            );
        };
        if args.action == Action::Discard {
            for path in paths {
                let name = quoted(layers.real_path(path));
                if !layers
                    .discard(path)
                    .with_context(|| format!("cannot discard {name}"))?
                {
                    note_unchanged(&layers, path);
                }
            }
            continue;
        }
        let review = Review::new(layers)?;
        for path in &review.too_long {
            if paths.iter().any(|chosen| is_within(path, chosen)) {
                let name = quoted(review.layers.real_path(path));
                eprintln!("limen changes: {name} is left out, since its path is too long");
                is_incomplete = true;
            }
        }
        let changes: Vec<_> = review
            .changes
            .iter()
            .filter(|it| it.differs && it.is_within(paths))
            .collect();
        for path in paths
            .chunks(1)
            .filter(|path| !is_all && !changes.iter().any(|it| it.is_within(path)))
        {
            note_unchanged(&review.layers, &path[0]);
        }
        match args.action {
            Action::List => changes
                .iter()
                .try_for_each(|it| list(&mut out, &review, it, &cwd))?,
            Action::Diff => {
                // With one real folder, the patch applies there.
                let top = if roots.len() == 1 {
                    root.as_path()
                } else {
                    "/".as_ref()
                };
                changes
                    .iter()
                    .try_for_each(|it| diff::write(&mut out, &review, it, top, is_terminal))?;
            }
            Action::Apply | Action::Discard => {
                for (path, reason) in review.apply(paths)? {
                    eprintln!("limen changes: cannot apply {}: {reason}", quoted(path));
                    refused += 1;
                }
            }
        }
    }
    out.flush()?;
    if refused > 0 {
        bail!(
            "what was refused stays in the store, where 'diff' shows it and 'discard' drops it; the rest has been applied"
        );
    }
    Ok(ExitCode::from(u8::from(is_incomplete)))
}

/// The store of a run that names none. When the run ends, it says where it is or goes away.
pub struct NewStore(PathBuf);

impl NewStore {
    pub fn if_needed(grants: &mut Grants) -> Result<Option<Self>> {
        if grants.overlay.is_empty() || grants.changes.is_some() {
            return Ok(None);
        }
        let absolute = |name| {
            env::var_os(name)
                .map(PathBuf::from)
                .filter(|it| it.is_absolute())
        };
        let state =
            absolute("XDG_STATE_HOME").or_else(|| Some(absolute("HOME")?.join(".local/state")));
        let parent = state
            .context("--overlay needs --changes when HOME is not set")?
            .join("limen");
        let made = fs::create_dir_all(&parent).and_then(|()| {
            tempfile::Builder::new()
                .prefix("changes-")
                .tempdir_in(&parent)
        });
        let path = made
            .with_context(|| {
                format!(
                    "cannot make a store in {}; name one with --changes",
                    quoted(&parent)
                )
            })?
            .keep();
        grants.changes = Some(path.clone());
        Ok(Some(Self(path)))
    }

    fn remove_if_empty(&self) -> Result<bool> {
        if fs::remove_dir(&self.0).is_ok() {
            return Ok(true);
        }
        let store = Store::open(&self.0)?;
        if !store.changed_roots(|_| false)?.is_empty() {
            return Ok(false);
        }
        store.destroy().map(|()| true)
    }
}

impl Drop for NewStore {
    fn drop(&mut self) {
        if !self.remove_if_empty().unwrap_or(false) {
            let store = shell_word(self.0.as_os_str().as_bytes());
            say(format_args!(
                "to review what was changed, run: limen changes list {store}"
            ));
        }
    }
}
