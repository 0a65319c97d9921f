//! Which Unix sockets the program may use: those granted by name, and its own.

use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, anyhow};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

use super::file::proc_fd_path;
use super::file::{FileRef, Identity, Meta};
use super::tree::Tree;
use crate::registry::{Table, key_of};
use crate::say::{cause, quoted};

/// A granted socket. It goes by name, since a server makes it anew at each start.
pub struct Named {
    pub folder: FileRef,
    folder_id: Identity,
    name: Vec<u8>,
}

#[derive(Default)]
pub struct UnixSockets {
    pub named: Vec<Named>,
    pub abstract_names: Vec<Vec<u8>>,
}

impl Named {
    fn new(path: &Path, tree: &mut Tree) -> io::Result<Self> {
        let path = fs::canonicalize(path).or_else(|_| path::absolute(path))?;
        let (Some(folder), Some(name), false) = (path.parent(), path.file_name(), path.is_dir())
        else {
            return Err(Errno::ISDIR.into());
        };
        let folder = tree.insert(folder)?;
        tree.nodes[folder].has_sockets = true;
        Ok(Self {
            folder: tree.file(folder),
            folder_id: tree.node(folder).meta.id,
            name: name.as_bytes().into(),
        })
    }
}

impl UnixSockets {
    pub fn new(grants: &[PathBuf], tree: &mut Tree) -> Result<Self> {
        let mut sockets = Self::default();
        for path in grants {
            if let Some(name) = path.as_os_str().as_bytes().strip_prefix(b"@") {
                sockets.abstract_names.push(name.into());
                continue;
            }
            // The way as the user spelt it must be there too, with its links.
            if let Some(folder) = path::absolute(path).ok().as_deref().and_then(Path::parent) {
                _ = tree.insert(folder);
            }
            let named = Named::new(path, tree).map_err(|error| {
                anyhow!("cannot grant the socket {}: {}", quoted(path), cause(error))
            })?;
            sockets.named.push(named);
        }
        Ok(sockets)
    }

    /// Whether this entry is granted.
    pub fn names(&self, folder: &FileRef, name: &[u8]) -> bool {
        let is_here = |named: &Named| Meta::of(folder).is_ok_and(|meta| meta.id == named.folder_id);
        self.named
            .iter()
            .any(|named| named.name == name && is_here(named))
    }

    /// Notes a socket file that the program made, with the kernel's address and its own.
    pub fn register(&self, meta: &Meta, host_address: &[u8], address: &[u8]) {
        // Without a keeper the run is about to end.
        _ = Table::Sockets.put(&key_of(meta), &[], None);
        _ = Table::Addresses.put(host_address, address, None);
    }

    pub fn is_own(&self, file: &Meta) -> bool {
        file.kind == rustix::fs::FileType::Socket && Table::Sockets.get(&key_of(file)).is_some()
    }

    /// Whether someone else has this socket open. Connecting a datagram socket
    /// finds that out without their noticing.
    pub fn is_the_hosts(&self, socket: &FileRef, meta: &Meta) -> bool {
        let probe = || {
            let probe = socket_with(
                AddressFamily::UNIX,
                SocketType::DGRAM,
                SocketFlags::CLOEXEC,
                None,
            )?;
            connect(probe, &SocketAddrUnix::new(proc_fd_path(socket))?)
        };
        !self.is_own(meta) && probe() != Err(Errno::CONNREFUSED)
    }

    /// The address that the program bound, given the kernel's.
    pub fn program_address(&self, host_address: &[u8]) -> Option<Vec<u8>> {
        let is_ours = host_address[2..].starts_with(b"/proc/self/fd/");
        Some(is_ours.then(|| Table::Addresses.get(host_address))??.0)
    }
}
