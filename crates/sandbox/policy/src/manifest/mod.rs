//! What a run may reach and take, as a TOML file. `docs/manual/manifest.md` describes the format.
//!
//! A new key or section is a field of [`Manifest`], a row of the table in `read.rs` and a
//! line in `write.rs`. It needs no new [`VERSION`], because older readers refuse what they
//! do not know. Only a change in the meaning of an existing key does.

mod document;
mod draft;
mod enclave;
mod learn;
mod learn_enclave;
mod profile;
mod read;
mod values;
mod write;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{Endpoint, Grants, Limits, quoted};

pub use document::Mistake;
pub use draft::Draft;
pub use enclave::{Enclave, signal_names};
pub use learn::Learnt;
pub use learn_enclave::EnclaveRun;
pub use profile::Profile;
pub use values::{NameServer, Seconds, Size};

/// The newest format.
pub const VERSION: u32 = 1;

/// A run's policy, from a file, from flags, or from both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Manifest {
    /// Manifests that are built in, and add to this one.
    pub profiles: Vec<Profile>,
    /// Files and folders to read.
    pub ro: Vec<PathBuf>,
    /// Files and folders to read and change.
    pub rw: Vec<PathBuf>,
    /// Patterns for those to read if they exist, and no other rule covers them.
    pub optional: Vec<PathBuf>,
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
    /// All TCP and UDP traffic.
    pub net: bool,
    /// Addresses to serve on.
    pub listen: Vec<Endpoint>,
    /// Hosts and addresses to connect or send to.
    pub connect: Vec<Endpoint>,
    /// The name server that knows those hosts, in place of the system's.
    pub dns: Option<SocketAddr>,
    /// Unix sockets, by path or as `@name`.
    pub unix: Vec<PathBuf>,
    /// Variables with their values. One without a value is passed on from the caller.
    pub environment: BTreeMap<OsString, Option<OsString>>,
    /// The caller's settings of git to pass on, such as `user.name`.
    pub git: Vec<String>,
    /// The caller's descriptors to pass on.
    pub descriptors: Vec<RawFd>,
    /// The file that gets a line for each denial.
    pub log: Option<PathBuf>,
    /// How much the program may take.
    pub limits: Limits,
    /// The sandbox makes no call on files by itself, under a narrower filter.
    pub delegate_all: bool,
    /// What the SGX back ends sign and run.
    pub enclave: Enclave,
}

impl Manifest {
    /// What it grants, once it is [expanded](Self::expanded). This looks up the names to listen on.
    pub fn grants(&self) -> Result<Grants> {
        let listen: Result<Vec<_>> = self.listen.iter().map(Endpoint::resolve).collect();
        // Or the program could rewrite its record.
        let log = self.log.iter().filter(|path| !path.starts_with("/dev"));
        Ok(Grants {
            read: self.ro.clone(),
            write: self.rw.clone(),
            hide: self.hide.clone(),
            examine: self.examine.clone(),
            protect: self.protect.iter().chain(log).cloned().collect(),
            overlay: self.overlay.clone(),
            changes: self.changes.clone(),
            home: self
                .variables()
                .find(|it| it.0 == "HOME")
                .map(|it| it.1)
                .or_else(|| env::var_os("HOME"))
                .map(PathBuf::from),
            net: self.net,
            listen: listen?.concat(),
            connect: self.connect.clone(),
            dns: self.dns,
            log: self.log.clone(),
            unix: self.unix.clone(),
        })
    }

    /// The variables that it sets, and those that it passes on and the caller has.
    pub fn variables(&self) -> impl Iterator<Item = (OsString, OsString)> {
        self.environment.iter().filter_map(|(name, value)| {
            Some((name.clone(), value.clone().or_else(|| env::var_os(name))?))
        })
    }
}

/// Whether a Unix socket's name is `@name`, and no path.
fn is_abstract(socket: &Path) -> bool {
    socket.as_os_str().as_encoded_bytes().starts_with(b"@")
}
