//! From what a trusted run used to grants that are few enough to read, and hold for the next run.

use std::collections::BTreeSet;
use std::fs::{self, DirEntry};
use std::io;
use std::net::SocketAddr;
use std::path::{self, Path, PathBuf};

use crate::breadth::is_common;
use crate::{Used, quoted};

use super::write::{Remarks, write};
use super::{EnclaveRun, Endpoint, Manifest, is_abstract};

/// With more grants than this for all that is in one folder, the folder is granted instead.
pub(super) const MAX_SIBLINGS: usize = 8;

const HEADER: &str = "\
# Written by `limen run --learn` from one run, so it lacks what that run did not use.
# Check each line before you rely on it. Relative paths start from this file's folder.
";

/// A manifest's text.
pub struct Learnt {
    /// What goes into the file.
    pub text: String,
    /// The names that are missing from it because they are not UTF-8, quoted.
    pub left_out: Vec<String>,
    /// What the run did that it does not grant, a line for each.
    pub withheld: Vec<String>,
}

pub(super) type Paths = BTreeSet<PathBuf>;

fn absolute(path: &PathBuf) -> PathBuf {
    let path = path::absolute(path).unwrap_or_else(|_| path.clone());
    path.components().collect()
}

/// Whether granting `folder` gives `path` too. A link on the way may lead out of it.
fn covers(folder: &Path, path: &Path) -> bool {
    match (folder.canonicalize(), path.canonicalize()) {
        (Ok(folder), Ok(path)) => path.starts_with(folder),
        _ => true,
    }
}

fn is_covered(path: &Path, grants: &Paths) -> bool {
    let mut above = path.ancestors().skip(1);
    above.any(|folder| grants.contains(folder) && covers(folder, path))
}

/// Adds the folders that stand for many of the paths, or for one that TOML cannot spell.
/// A folder is added only if all that is in it was used.
fn widen(paths: &mut Paths, remarks: &mut Remarks) {
    // By depth, so that a folder is counted among its own siblings afterwards.
    let folder_of = |path: &Path| Some((path.iter().count(), path.parent()?.to_owned()));
    let mut folders: BTreeSet<_> = paths.iter().filter_map(|it| folder_of(it)).collect();
    while let Some((_, folder)) = folders.pop_last() {
        let used =
            |entry: io::Result<DirEntry>| Some(entry.ok()?.path()).filter(|it| paths.contains(it));
        let entries = fs::read_dir(&folder).ok();
        let Some(entries) = entries.and_then(|it| it.map(used).collect::<Option<Vec<_>>>()) else {
            continue;
        };
        let is_due = entries.len() > MAX_SIBLINGS || entries.iter().any(|it| it.to_str().is_none());
        if is_due && !is_common(&folder) && paths.insert(folder.clone()) {
            folders.extend(folder_of(&folder));
            let remark = format!(
                "all of it, for the {} entries that were used",
                entries.len()
            );
            remarks.insert(folder, remark);
        }
    }
}

/// The given paths, and those that were used and that no other, nor one of `wider`, covers.
fn grants(given: &[PathBuf], used: &Paths, wider: &Paths) -> Paths {
    let given: Paths = given.iter().map(absolute).collect();
    let all = &(&given | used) | wider;
    // A grant must exist. What the run removed was in a folder that it is granted to change.
    let is_needed =
        |path: &&PathBuf| path.exists() && !wider.contains(*path) && !is_covered(path, &all);
    used.iter()
        .filter(is_needed)
        .chain(&given)
        .cloned()
        .collect()
}

/// The examined paths that no grant shows. The way to a grant is shown without one of its own.
fn unseen(examined: &Paths, granted: &Paths) -> Paths {
    let examined = examined.iter().filter(|path| path.exists());
    let above = examined.clone().flat_map(|path| path.ancestors().skip(1));
    let ways = granted.iter().flat_map(|path| path.ancestors());
    let shown: BTreeSet<_> = ways.chain(above).collect();
    let is_unseen = |path: &&PathBuf| !shown.contains(path.as_path()) && !is_covered(path, granted);
    examined.filter(is_unseen).cloned().collect()
}

/// What the run did that only too wide a grant would allow, a line for each.
fn withheld(used: &Used) -> Vec<String> {
    let gone = used.entries.iter().filter(|path| !path.exists());
    let gone = gone.map(|path| format!("making or removing {}", quoted(path)));
    let folders = used.too_wide.iter();
    let folders = folders.map(|path| format!("listing or changing {}", quoted(path)));
    let line = |what| format!("{what} is not granted, as that would give all of the folder");
    gone.chain(folders).map(line).collect()
}

/// A port that the kernel chose for the program's own listener differs in the next run.
fn connections(used: &Used) -> BTreeSet<SocketAddr> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let bounds: Vec<u16> = range.split_whitespace().flat_map(str::parse).collect();
    let is_chosen = |port| matches!(bounds[..], [low, high] if (low..=high).contains(&port));
    let any_port = used.listen.iter().filter(|own| own.port() == 0);
    let any_port: Vec<_> = any_port.map(SocketAddr::ip).collect();
    let general = used.connect.iter().map(|&peer| {
        let ip = peer.ip();
        let is_local = ip.is_loopback() || ip.is_unspecified();
        let is_own = (any_port.iter()).any(|own| *own == ip || (own.is_unspecified() && is_local));
        match is_own && is_chosen(peer.port()) {
            true => SocketAddr::new(ip, 0),
            false => peer,
        }
    });
    general.collect()
}

impl Learnt {
    /// What `given` has and what the run `used` besides, for a file in `folder`, a real path.
    pub fn new(given: &Manifest, used: &Used, folder: &Path) -> Self {
        let (manifest, remarks) = Self::policy(given, used);
        Self::written(&manifest, used, folder, &remarks)
    }

    /// The same for a run in an enclave, with an `[enclave]` that pins the files that it read.
    pub fn of_enclave(given: &Manifest, used: &Used, folder: &Path, run: &EnclaveRun) -> Self {
        let mut granted = used.clone();
        granted.read.retain(|it| !it.is_file() && !it.is_dir());
        granted.examined.clear();
        granted.too_wide.clear();
        let (mut manifest, mut remarks) = Self::policy(given, &granted);
        let arguments = run.fill(&mut manifest, used, folder, &mut remarks);
        let mut learnt = Self::written(&manifest, used, folder, &remarks);
        learnt.left_out.extend(arguments.iter().map(crate::quoted));
        learnt
    }

    fn policy(given: &Manifest, used: &Used) -> (Manifest, Remarks) {
        let mut remarks = Remarks::new();
        let made = used.entries.iter().filter(|path| !path.is_symlink());
        let made: Paths = made.cloned().collect();
        remarks.extend(made.iter().map(|path| {
            (
                path.clone(),
                "the run made it; it must exist from now on".into(),
            )
        }));
        let rw = grants(&given.rw, &(&used.write | &made), &Paths::new());
        let mut read = used.read.clone();
        let listed = read
            .iter()
            .filter(|it| it.is_dir() && !given.ro.contains(it));
        let remark = "the run listed it, and this grants all that is below it";
        remarks.extend(listed.map(|path| (path.clone(), remark.into())));
        widen(&mut read, &mut remarks);
        let ro = grants(&given.ro, &read, &rw);
        let sockets = given.unix.iter().chain(&used.unix);
        let sockets = sockets.map(|name| match is_abstract(name) {
            true => name.clone(),
            false => absolute(name),
        });
        // A socket's folder must exist.
        let sockets =
            sockets.filter(|name| is_abstract(name) || name.parent().is_some_and(Path::exists));
        let unix: Paths = sockets.collect();
        let mut examine = unseen(&(&used.examined | &used.too_wide), &(&(&ro | &rw) | &unix));
        examine.extend(given.examine.iter().map(absolute));
        let mut manifest = Manifest {
            ro: ro.into_iter().collect(),
            rw: rw.into_iter().collect(),
            examine: examine.into_iter().collect(),
            unix: unix.into_iter().collect(),
            hide: given.hide.iter().map(absolute).collect(),
            protect: given.protect.iter().map(absolute).collect(),
            overlay: given.overlay.iter().map(absolute).collect(),
            changes: given.changes.as_ref().map(absolute),
            log: given.log.as_ref().map(absolute),
            ..given.clone()
        };
        (manifest.listen).extend(used.listen.iter().copied().map(Endpoint::from));
        (manifest.connect).extend(connections(used).into_iter().map(Endpoint::from));
        (manifest.connect).extend(used.hosts.iter().flat_map(|host| host.parse()));
        (manifest, remarks)
    }

    fn written(manifest: &Manifest, used: &Used, folder: &Path, remarks: &Remarks) -> Self {
        let (text, left_out) = write(manifest, folder, remarks);
        let withheld = withheld(used);
        let notes: String = withheld
            .iter()
            .flat_map(|line| ["# Note: ", line, ".\n"])
            .collect();
        Self {
            text: format!("{HEADER}{notes}{text}"),
            withheld,
            left_out,
        }
    }
}
