//! What a run may reach and take, once flags and manifests have been read.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::Endpoint;

/// What the program may reach beyond the default policy.
#[derive(Clone, Debug, Default)]
pub struct Grants {
    /// Files and folders to read.
    pub read: Vec<PathBuf>,
    /// Files and folders to read and change.
    pub write: Vec<PathBuf>,
    /// Files to examine and folders to enter, but not to read or list.
    pub examine: Vec<PathBuf>,
    /// Files and folders that seem missing.
    pub hide: Vec<PathBuf>,
    /// Files and folders that no grant makes writable. This grants nothing.
    pub protect: Vec<PathBuf>,
    /// Folders to read, and to change in a copy.
    pub overlay: Vec<PathBuf>,
    /// The store of those copies.
    pub changes: Option<PathBuf>,
    /// The program's home. Unless it is granted, its dot names are private.
    pub home: Option<PathBuf>,
    /// All TCP and UDP traffic.
    pub net: bool,
    /// Addresses to serve on. None of them is a name.
    pub listen: Vec<Endpoint>,
    /// Hosts and addresses to connect or send to.
    pub connect: Vec<Endpoint>,
    /// The name server that knows those hosts, in place of the system's.
    pub dns: Option<SocketAddr>,
    /// Unix sockets, by path or as `@name`.
    pub unix: Vec<PathBuf>,
    /// The file that gets a line for each denial.
    pub log: Option<PathBuf>,
}

/// How much the program may take. `None` leaves only the host's own limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Bytes of memory that the whole run uses.
    pub memory: Option<u64>,
    /// Bytes in its private folders and its overlays' store.
    pub disk: Option<u64>,
    /// The time from its start to its end.
    pub timeout: Option<Duration>,
    /// The CPU time of all its processes.
    pub cpu: Option<Duration>,
    /// Processes at a time, with the first.
    pub processes: Option<u32>,
    /// Descriptors in each process.
    pub descriptors: Option<u32>,
}

/// What a trusted run used beyond its grants and the default policy. Paths are absolute.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Used {
    /// All paths that it looked up, as it spelt them, even if they are granted or missing.
    pub named: BTreeSet<PathBuf>,
    /// Files that it examined, and folders that it examined or entered.
    pub examined: BTreeSet<PathBuf>,
    /// Files that it read, and folders that it opened.
    pub read: BTreeSet<PathBuf>,
    /// Files that it changed, and folders in which it made, moved or removed a name.
    pub write: BTreeSet<PathBuf>,
    /// Names that it made, moved or removed in a folder that is too wide to grant, such as a home.
    pub entries: BTreeSet<PathBuf>,
    /// Such folders that it listed or changed.
    pub too_wide: BTreeSet<PathBuf>,
    /// Addresses that it served on.
    pub listen: BTreeSet<SocketAddr>,
    /// Addresses that it connected or sent to.
    pub connect: BTreeSet<SocketAddr>,
    /// The same for hosts that it looked up first, as `name:port`.
    pub hosts: BTreeSet<String>,
    /// Unix sockets, by path or as `@name`.
    pub unix: BTreeSet<PathBuf>,
}

/// The caller's `PATH`, `HOME`, `TERM` and locale.
pub fn default_environment() -> BTreeMap<OsString, OsString> {
    env::vars_os()
        .filter(|(name, _)| {
            let name = name.as_bytes();
            matches!(name, b"PATH" | b"HOME" | b"TERM" | b"LANG" | b"LANGUAGE")
                || name.starts_with(b"LC_")
        })
        .collect()
}
