//! Turns the overlay and the patches into series for `git am`.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::features::{Feature, Series};
use crate::sources::{self, Sources};
use crate::weave::{self, Hunk, Weave};

/// One of `kernel/patches`.
struct Patch {
    commit: String,
    subject: String,
    feature: &'static Feature,
    files: Vec<(String, Vec<Hunk>)>,
}

/// A repository whose tag `base` has the pristine files, and whose branch `hooks` has the patches.
struct Repository(PathBuf);

impl Repository {
    /// Runs git without the user's settings, so that patches come out the same everywhere.
    fn git(&self, args: &[&str]) -> Result<Vec<u8>> {
        let mut git = Command::new("git");
        git.env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .args(["-c", "user.name=The Limen developers"])
            .args(["-c", "user.email=limen@localhost"]);
        let git = git.args(args).current_dir(&self.0).stderr(Stdio::inherit());
        let output = git.output().context("cannot run git")?;
        ensure!(output.status.success(), "git {} failed", args[0]);
        Ok(output.stdout)
    }

    fn text(&self, args: &[&str]) -> Result<String> {
        Ok(String::from_utf8(self.git(args)?)?)
    }

    fn patches(&self) -> Result<Vec<Patch>> {
        let log = self.text(&["log", "--reverse", "--format=%H %s", "base..hooks"])?;
        let patch = |(commit, subject): (&str, &str)| {
            Ok(Patch {
                commit: commit.into(),
                subject: subject.into(),
                feature: Feature::of_patch(subject)?,
                files: weave::parse(&self.git(&["show", "--format=", "-U0", commit])?)?,
            })
        };
        let entries = log.lines().filter_map(|line| line.split_once(' '));
        entries.map(patch).collect()
    }

    /// Commits the chosen files of the overlay, if there are any.
    fn add_files(&self, subject: &str, body: &str, is_chosen: impl Fn(&str) -> bool) -> Result<()> {
        let files: Vec<_> = sources::overlay().filter(|it| is_chosen(it.0)).collect();
        if files.is_empty() {
            return Ok(());
        }
        for (name, is_program, bytes) in files {
            sources::write(&self.0.join(name), is_program, bytes)?;
        }
        self.git(&["add", "--all", "--force"])?;
        self.git(&["commit", "-q", "-C", "hooks"])?;
        // The author and the date stay those of the last patch, so that exports repeat.
        self.git(&["commit", "-q", "--amend", "-m", subject, "-m", body])
            .map(drop)
    }

    /// New files come first. Nothing refers to them until the patches do.
    fn add_overlay(&self, series: &Series) -> Result<()> {
        sources::overlay().try_for_each(|(name, ..)| Feature::of_file(name).map(drop))?;
        self.add_files(
            "security: Add SafeFetch's headers",
            "The code that follows marks where SafeFetch's scopes start and end.\n\
             Without CONFIG_SAFEFETCH, those marks compile to nothing.",
            |name| series.borrowed.contains(&name),
        )?;
        for &feature in series.features {
            let (title, purpose) = (feature.title, feature.purpose);
            let body = format!("{purpose}\n\nLater patches of this series connect these files.");
            let folder = |name: &str| match name.split('/').next() {
                Some("Documentation") => "docs",
                Some("tools") => "selftests",
                _ => feature.subsystem,
            };
            for (prefix, what) in [
                (feature.subsystem, "code"),
                ("docs", "documentation"),
                ("selftests", "tests"),
            ] {
                let is_own = |name: &str| Feature::of_file(name).is_ok_and(|it| it == feature);
                let subject = format!("{prefix}: Add {title}'s {what}");
                self.add_files(&subject, &body, |name| {
                    is_own(name) && folder(name) == prefix
                })?;
            }
        }
        Ok(())
    }

    fn add_patches(&self, series: &Series, patches: &[Patch]) -> Result<()> {
        let mut weaves = BTreeMap::new();
        for patch in patches {
            let is_kept = series.features.contains(&patch.feature);
            for (name, hunks) in &patch.files {
                let path = self.0.join(name);
                let weave = match weaves.entry(name) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => new.insert(Weave::new(&fs::read(&path)?)),
                };
                weave
                    .apply(hunks, is_kept)
                    .with_context(|| format!("{:?} cannot stand alone in {name}", patch.subject))?;
                if is_kept {
                    fs::write(path, weave.part())?;
                }
            }
            if is_kept {
                self.git(&["commit", "-q", "--all", "-C", &patch.commit])?;
            }
        }
        Ok(())
    }

    /// Gives the patches' files, in order.
    fn format(&self, series: &Series, patches: &[Patch]) -> Result<Vec<PathBuf>> {
        self.git(&["checkout", "-q", "--detach", "base"])?;
        self.add_overlay(series)?;
        self.add_patches(series, patches)?;
        let folder = format!("../{}", series.name);
        let options = ["--zero-commit", "--no-signature", "--no-renames"];
        let args = [&["format-patch"][..], &options, &["-o", &folder, "base"]].concat();
        let files = self.text(&args)?;
        Ok(files.lines().map(|name| self.0.join(name)).collect())
    }
}

/// Writes each series into a new folder of its name in `dir`, and gives the number of its patches.
///
/// # Errors
/// One of those folders exists, or Linux's source cannot be had.
pub fn export(dir: &Path, chosen: &[&Series]) -> Result<Vec<usize>> {
    for folder in chosen.iter().map(|series| dir.join(series.name)) {
        let is_free = fs::symlink_metadata(&folder).is_err();
        ensure!(
            is_free,
            "{folder:?} exists: remove it, or name another folder"
        );
    }
    fs::create_dir_all(dir).with_context(|| format!("cannot make the folder {dir:?}"))?;
    let sources = Sources::unpack()?;
    sources.install_tools("source")?;
    let repository = Repository(sources.path("series/hooks"));
    sources.kernel_sh(["hooks".as_ref(), repository.0.as_os_str()])?;
    let patches = repository.patches()?;
    let write = |series: &&Series| {
        let files = repository.format(series, &patches)?;
        for file in &files {
            let name = file.file_name().context("a patch has no name")?;
            sources::write(&dir.join(series.name).join(name), false, &fs::read(file)?)?;
        }
        Ok(files.len())
    };
    chosen.iter().map(write).collect()
}
