//! Paths that no hint, learnt manifest or profile grants, because that would give too much away.

use std::env;
use std::path::{Path, PathBuf};

/// Folders in a home that all programs share.
const SHARED_IN_HOME: [&str; 5] = [
    ".cache",
    ".config",
    ".local",
    ".local/share",
    ".local/state",
];

/// Folders of the system that all programs share.
const SHARED: &[&str] = &[
    "/dev",
    "/dev/shm",
    "/etc",
    "/etc/ssl",
    "/media",
    "/mnt",
    "/opt",
    "/run",
    "/srv",
    "/tmp",
    "/usr",
    "/usr/bin",
    "/usr/lib",
    "/usr/local",
    "/usr/local/bin",
    "/usr/local/lib",
    "/usr/share",
    "/var",
    "/var/cache",
    "/var/lib",
    "/var/log",
    "/var/tmp",
];

/// Where tools keep keys and tokens in a home.
const CREDENTIALS: &[&str] = &[
    ".aws",
    ".azure",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".docker",
    ".git-credentials",
    ".gnupg",
    ".gradle/gradle.properties",
    ".kube",
    ".m2/settings.xml",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".ssh",
];

/// What tools make anew in a home if it is missing.
const CACHES: [&str; 6] = [
    ".cache",
    ".cargo/git",
    ".cargo/registry",
    ".config/go/telemetry",
    ".m2/repository",
    ".npm",
];

fn own_home() -> Option<PathBuf> {
    Path::new(&env::var_os("HOME")?).canonicalize().ok()
}

/// The rest of a real path below the home that it is in.
fn in_home(path: &Path) -> Option<&Path> {
    let own = own_home();
    let is_home = |folder: &&Path| {
        Some(*folder) == own.as_deref()
            || *folder == Path::new("/root")
            || folder.parent() == Some("/home".as_ref())
    };
    path.strip_prefix(path.ancestors().find(is_home)?).ok()
}

fn is_in_one_of(list: &[&str], path: &Path) -> bool {
    in_home(path).is_some_and(|rest| list.iter().any(|it| rest.starts_with(it)))
}

/// Whether a real path is a home, has one below it, or is shared by all programs in one.
pub fn is_personal(folder: &Path) -> bool {
    let is_shared = |rest: &Path| {
        SHARED_IN_HOME
            .iter()
            .chain([&""])
            .any(|it| rest == Path::new(it))
    };
    Path::new("/home").starts_with(folder)
        || own_home().is_some_and(|home| home.starts_with(folder))
        || in_home(folder).is_some_and(is_shared)
}

/// Whether a folder holds much besides one program's files.
pub fn is_common(folder: &Path) -> bool {
    SHARED.iter().any(|it| folder == Path::new(it)) || is_personal(folder)
}

pub fn is_credential(path: &Path) -> bool {
    is_in_one_of(CREDENTIALS, path)
}

pub fn is_cache(path: &Path) -> bool {
    is_in_one_of(&CACHES, path)
}
