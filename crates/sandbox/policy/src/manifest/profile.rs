//! Profiles: the manifests for common tools that are built in, and the keys that they need.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::Manifest;
use crate::breadth::is_personal;
use crate::say::{escaped, quoted};

/// It runs outside the sandbox, so it is not looked for on `PATH`, where an earlier run may have
/// put a program of that name.
const GIT: &str = "/usr/bin/git";

/// A manifest that is built in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    pub name: &'static str,
    pub text: &'static str,
}

macro_rules! profiles {
    ($($name:literal),+) => {
        &[$(Profile {
            name: $name,
            text: include_str!(concat!("../../profiles/", $name, ".toml")),
        }),+]
    };
}

impl Profile {
    pub const ALL: &[Self] = profiles!["git", "go", "java", "node", "python", "rust"];
}

impl FromStr for Profile {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL
            .iter()
            .find(|it| it.name.eq_ignore_ascii_case(name.trim()));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|it| it.name).collect();
            format!("expected one of {}", names.join(", "))
        })
    }
}

/// The paths that a pattern stands for, from `folder`. Each of its names may have one `*`, which is matched
/// against what exists. Other names are taken as they are.
fn expand(folder: &Path, pattern: &Path) -> Vec<PathBuf> {
    let mut paths = vec![folder.to_owned()];
    for name in pattern {
        let Some(star) = name.as_bytes().iter().position(|&byte| byte == b'*') else {
            paths.iter_mut().for_each(|path| path.push(name));
            continue;
        };
        let (start, end) = (&name.as_bytes()[..star], &name.as_bytes()[star + 1..]);
        let fits = |name: &OsStr| {
            (name.as_bytes().strip_prefix(start)).is_some_and(|it| it.ends_with(end))
        };
        let entries = paths.iter().flat_map(fs::read_dir).flatten().flatten();
        paths = entries
            .filter(|it| fits(&it.file_name()))
            .map(|it| it.path())
            .collect();
    }
    paths.sort();
    paths
}

/// The caller's value of one of git's settings, in the working directory.
fn git_setting(key: &str) -> Option<OsString> {
    let mut git = Command::new(GIT);
    git.args(["config", "--null", "--get", "--", key]);
    let mut value = git.stdin(Stdio::null()).output().ok()?.stdout;
    value.pop().map(|_| OsString::from_vec(value))
}

/// What the settings of a repository name as its hooks and as more settings, even if it is missing.
fn named_by_git(project: &Path) -> Result<Vec<PathBuf>> {
    const KEYS: &str = r"^(core\.hookspath|include\.path|includeif\..*\.path)$";
    // An include whose condition is false now may hold later, so each is read by itself too.
    let (mut named, mut files, mut read) = (Vec::new(), vec![None], BTreeSet::new());
    while let Some(file) = files.pop() {
        let mut git = Command::new(GIT);
        git.args(["config", "--null", "--show-origin"]);
        git.args(
            file.iter()
                .flat_map(|it: &PathBuf| ["--file".as_ref(), it.as_path()]),
        );
        git.args(["--get-regexp", KEYS]).current_dir(project);
        let Ok(output) = git.stdin(Stdio::null()).output() else {
            break;
        };
        ensure!(
            matches!(output.status.code(), Some(0 | 1)),
            "cannot read git's settings in {}: {}",
            quoted(project),
            escaped(output.stderr.trim_ascii())
        );
        // Each setting is its origin, a NUL, its key, a line feed, its value and a NUL.
        let fields: Vec<_> = output.stdout.split(|&byte| byte == 0).collect();
        for setting in fields.chunks_exact(2) {
            let mut parts = setting[1].splitn(2, |&byte| byte == b'\n');
            let (key, value) = (parts.next(), parts.next().unwrap_or_default());
            let path = match (value, env::var_os("HOME")) {
                (b"" | b"/dev/null", _) => continue,
                ([b'~', b'/', rest @ ..], Some(home)) => {
                    Path::new(&home).join(OsStr::from_bytes(rest))
                }
                _ => OsStr::from_bytes(value).into(),
            };
            if key == Some(b"core.hookspath") {
                // Husky has only stubs in `_`, which run the scripts beside it.
                let hooks = path.parent().filter(|_| path.ends_with(".husky/_"));
                named.push(project.join(hooks.unwrap_or(&path)));
            } else if let Some(origin) = setting[0].strip_prefix(b"file:") {
                let path = project
                    .join(OsStr::from_bytes(origin))
                    .with_file_name("")
                    .join(path);
                if path.is_file() && path.canonicalize().is_ok_and(|real| read.insert(real)) {
                    files.push(Some(path.clone()));
                }
                named.push(path);
            }
        }
    }
    Ok(named)
}

impl Manifest {
    /// The same policy, with its profiles, optional paths and git's settings spelt out.
    pub fn expanded(&self) -> Result<Self> {
        let mut all = self.clone();
        for profile in std::mem::take(&mut all.profiles) {
            all.add_profile(profile)?;
        }
        all.grant_optional();
        all.pass_git_settings();
        Ok(all)
    }

    fn add_profile(&mut self, profile: Profile) -> Result<()> {
        let cwd = env::current_dir().context("cannot find the working directory")?;
        let own = Self::parse(profile.text.as_bytes(), "".as_ref())?;
        // The project may begin above the working directory, or at another writable folder.
        let writable = self.rw.iter().chain(&self.overlay).map(PathBuf::as_path);
        let folders: Vec<_> = cwd.ancestors().chain(writable).collect();
        for path in &own.protect {
            let top = path.iter().next().unwrap_or_default();
            let has_it = |folder: &&&Path| **folder == cwd || folder.join(top).exists();
            let projects = folders.iter().filter(has_it);
            self.protect
                .extend(projects.flat_map(|folder| expand(folder, path)));
        }
        if profile.name == "git" {
            let projects = folders.iter().filter(|it| it.join(".git").exists());
            let projects: BTreeSet<_> = projects.flat_map(fs::canonicalize).collect();
            for project in projects {
                self.protect.extend(named_by_git(&project)?);
            }
        }
        self.optional.extend(own.optional);
        self.git.extend(own.git);
        for (name, value) in own.environment {
            self.environment.entry(name).or_insert(value);
        }
        Ok(())
    }

    /// An optional path never overrules another rule, and never gives a whole home away.
    fn grant_optional(&mut self) {
        let ruled = self.rw.iter().chain(&self.overlay).chain(&self.hide);
        let ruled: Vec<_> = ruled.flat_map(fs::canonicalize).collect();
        let is_free =
            |real: PathBuf| !is_personal(&real) && !ruled.iter().any(|it| real.starts_with(it));
        let paths = self
            .optional
            .drain(..)
            .flat_map(|it| expand("/".as_ref(), &it));
        self.ro
            .extend(paths.filter(|path| path.canonicalize().is_ok_and(is_free)));
    }

    /// In the variables that git(1) reads settings from, unless the user has taken those over.
    fn pass_git_settings(&mut self) {
        const COUNT: &str = "GIT_CONFIG_COUNT";
        let keys = std::mem::take(&mut self.git);
        if self.environment.contains_key(OsStr::new(COUNT)) {
            return;
        }
        let settings = keys
            .into_iter()
            .filter_map(|key| Some((git_setting(&key)?, key)));
        for (index, (value, key)) in settings.enumerate() {
            let variables = [
                (format!("GIT_CONFIG_KEY_{index}"), key.into()),
                (format!("GIT_CONFIG_VALUE_{index}"), value),
                (COUNT.into(), (index + 1).to_string().into()),
            ];
            (self.environment).extend(variables.map(|(name, value)| (name.into(), Some(value))));
        }
    }
}
