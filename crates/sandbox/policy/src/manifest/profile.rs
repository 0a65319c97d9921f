//! Profiles: the manifests for common tools that are built in, and the keys that they need.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::{env, fs};

use anyhow::{Context, Result};

use super::Manifest;
use crate::breadth::is_personal;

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
