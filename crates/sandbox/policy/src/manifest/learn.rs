//! From what a trusted run used to grants that are few enough to read, and hold for the next run.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use crate::Used;

use super::write::{Remarks, write};
use super::{EnclaveRun, Endpoint, Manifest, is_abstract};

/// With more grants than this directly in one folder, the folder is granted instead.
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

/// Folders that hold much besides one program's files are never granted for brevity's sake.
pub(super) fn is_common(folder: &Path) -> bool {
    const COMMON: [&str; 6] = [
        "/var/cache",
        "/var/lib",
        "/var/log",
        "/var/tmp",
        "/dev/shm",
        "/etc/ssl",
    ];
    folder.components().count() <= 2
        || folder.parent() == Some("/home".as_ref())
        || COMMON.iter().any(|common| folder == Path::new(common))
        || env::var_os("HOME").is_some_and(|home| folder == Path::new(&home))
}

/// Adds the folders that stand for many of the paths, or for one that TOML cannot spell.
fn widen(paths: &mut Paths, remarks: &mut Remarks) {
    // By depth, so that a folder is counted among its own siblings afterwards.
    let mut folders = BTreeMap::<(usize, PathBuf), (usize, bool)>::new();
    let count = |folders: &mut BTreeMap<_, (usize, bool)>, path: &Path| {
        if let Some(folder) = path.parent() {
            let key = (folder.components().count(), folder.to_owned());
            let (entries, unspellable) = folders.entry(key).or_default();
            *entries += 1;
            *unspellable |= path.to_str().is_none();
        }
    };
    paths.iter().for_each(|path| count(&mut folders, path));
    while let Some(((_, folder), (entries, unspellable))) = folders.pop_last() {
        let remark = match entries > MAX_SIBLINGS {
            true => format!("all of it, for the {entries} entries that were used"),
            false if unspellable => "all of it, for a name that is not UTF-8".into(),
            false => continue,
        };
        if !is_common(&folder) && paths.insert(folder.clone()) {
            count(&mut folders, &folder);
            remarks.insert(folder, remark);
        }
    }
}

/// The given paths and those that were used, without any that another, or one of `wider`, covers.
fn grants(given: &[PathBuf], used: &Paths, wider: &Paths, remarks: &mut Remarks) -> Paths {
    let is_needed = |path: &Path| !wider.contains(path) && !is_covered(path, wider);
    // A grant must exist. What the run removed was in a folder that it is granted to change.
    let used = used.iter().filter(|path| is_needed(path) && path.exists());
    let mut paths: Paths = used.cloned().collect();
    widen(&mut paths, remarks);
    paths.extend(given.iter().map(absolute));
    let kept = paths.iter().filter(|path| !is_covered(path, &paths));
    kept.filter(|path| is_needed(path)).cloned().collect()
}

/// The examined folders that no grant shows. The way to a grant is shown without one of its own.
fn unseen(examined: &Paths, granted: &Paths) -> Paths {
    let examined = examined.iter().filter(|folder| folder.exists());
    let above = examined
        .clone()
        .flat_map(|folder| folder.ancestors().skip(1));
    let ways = granted.iter().flat_map(|path| path.ancestors());
    let shown: BTreeSet<_> = ways.chain(above).collect();
    let is_unseen = |folder: &&PathBuf| !shown.contains(&***folder) && !is_covered(folder, granted);
    examined.filter(is_unseen).cloned().collect()
}

/// What shows a link to a folder, if no grant does yet. A grant of the link itself would give all
/// of the folder, so it is the way through it to something that is granted anyway, if there is one.
fn way_through(link: &Path, granted: &Paths) -> Option<PathBuf> {
    let target = link.canonicalize().ok()?;
    let is_open = |path: &Path| path.ancestors().any(|folder| granted.contains(folder));
    if is_open(link) {
        return None;
    }
    let mut below = granted.iter().flat_map(|path| path.strip_prefix(&target));
    Some(match below.next().filter(|_| !is_open(&target)) {
        Some(rest) => link.join(rest),
        None => link.into(),
    })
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
        Self::written(&manifest, folder, &remarks)
    }

    /// The same for a run in an enclave, with an `[enclave]` that pins the files that it read.
    pub fn of_enclave(given: &Manifest, used: &Used, folder: &Path, run: &EnclaveRun) -> Self {
        let mut granted = used.clone();
        granted.read.retain(|it| !it.is_file() && !it.is_dir());
        granted.examined.clear();
        let (mut manifest, mut remarks) = Self::policy(given, &granted);
        let arguments = run.fill(&mut manifest, used, folder, &mut remarks);
        let mut learnt = Self::written(&manifest, folder, &remarks);
        learnt.left_out.extend(arguments.iter().map(crate::quoted));
        learnt
    }

    fn policy(given: &Manifest, used: &Used) -> (Manifest, Remarks) {
        let mut remarks = Remarks::new();
        let rw = grants(&given.rw, &used.write, &Paths::new(), &mut remarks);
        let is_way = |path: &PathBuf| path.is_symlink() && path.is_dir();
        let (links, read): (Paths, Paths) = used.read.iter().cloned().partition(is_way);
        let mut ro = grants(&given.ro, &read, &rw, &mut remarks);
        let granted = &ro | &rw;
        ro.extend(links.iter().filter_map(|link| way_through(link, &granted)));
        let sockets = given.unix.iter().chain(&used.unix);
        let sockets = sockets.map(|name| match is_abstract(name) {
            true => name.clone(),
            false => absolute(name),
        });
        // A socket's folder must exist.
        let sockets =
            sockets.filter(|name| is_abstract(name) || name.parent().is_some_and(Path::exists));
        let unix: Paths = sockets.collect();
        for folder in unseen(&used.examined, &(&(&ro | &rw) | &unix)) {
            remarks.insert(folder.clone(), "only examined; try without it".into());
            ro.insert(folder);
        }
        let mut manifest = Manifest {
            ro: ro.into_iter().collect(),
            rw: rw.into_iter().collect(),
            unix: unix.into_iter().collect(),
            log: given.log.as_ref().map(absolute),
            ..given.clone()
        };
        (manifest.listen).extend(used.listen.iter().copied().map(Endpoint::from));
        (manifest.connect).extend(connections(used).into_iter().map(Endpoint::from));
        (manifest.connect).extend(used.hosts.iter().flat_map(|host| host.parse()));
        (manifest, remarks)
    }

    fn written(manifest: &Manifest, folder: &Path, remarks: &Remarks) -> Self {
        let (text, left_out) = write(manifest, folder, remarks);
        Self {
            text: format!("{HEADER}{text}"),
            left_out,
        }
    }
}
