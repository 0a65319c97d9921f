//! Which Unix sockets the program may use: those granted by name, and its own.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::sync::Mutex;
use std::{fs, io};

use anyhow::{Result, anyhow};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

use super::place::{Identity, Meta, Place};
use super::tree::Tree;
use super::view::path_through;
use super::walk::Found;
use crate::say::{cause, quoted};
use crate::sys::lock;

/// How many of the program's own sockets are remembered.
const MAX_OWN: usize = 4096;

/// A granted socket. It goes by name, since a server makes it anew at each start.
pub struct Named {
    pub folder: Place,
    folder_id: Identity,
    name: Vec<u8>,
}

/// A socket file that the program made.
struct Own {
    meta: Meta,
    /// The address that the kernel was given, and the one that the program gave.
    host_address: Vec<u8>,
    address: Vec<u8>,
}

#[derive(Default)]
pub struct UnixSockets {
    pub named: Vec<Named>,
    pub abstract_names: Vec<Vec<u8>>,
    own: Mutex<VecDeque<Own>>,
}

impl Named {
    fn new(path: &Path, tree: &mut Tree) -> io::Result<Self> {
        let path = fs::canonicalize(path).or_else(|_| path::absolute(path))?;
        let (Some(folder), Some(name), false) = (path.parent(), path.file_name(), path.is_dir())
        else {
            return Err(Errno::ISDIR.into());
        };
        let folder = tree.insert(folder)?;
        Ok(Self {
            folder: tree.place(folder),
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
    pub fn names(&self, folder: &Place, name: &[u8]) -> bool {
        let is_here = |named: &Named| Meta::of(folder).is_ok_and(|meta| meta.id == named.folder_id);
        self.named
            .iter()
            .any(|named| named.name == name && is_here(named))
    }

    pub fn adopt(&self, meta: Meta, host_address: Vec<u8>, address: Vec<u8>) {
        let mut own = lock(&self.own);
        own.truncate(MAX_OWN - 1);
        own.push_front(Own {
            meta,
            host_address,
            address,
        });
    }

    pub fn is_own(&self, file: &Meta) -> bool {
        let is_same = |own: &Own| own.meta.id == file.id && own.meta.born == file.born;
        file.kind == rustix::fs::FileType::Socket && lock(&self.own).iter().any(is_same)
    }

    /// Whether someone else has this socket open. Connecting a datagram socket
    /// finds that out without their noticing.
    pub fn is_the_hosts(&self, socket: &Found) -> bool {
        let probe = || {
            let probe = socket_with(
                AddressFamily::UNIX,
                SocketType::DGRAM,
                SocketFlags::CLOEXEC,
                None,
            )?;
            connect(probe, &SocketAddrUnix::new(path_through(&socket.place))?)
        };
        !self.is_own(&socket.meta) && probe() != Err(Errno::CONNREFUSED)
    }

    /// The address that the program bound, given the kernel's.
    pub fn disguise(&self, host_address: &[u8]) -> Option<Vec<u8>> {
        let own = lock(&self.own);
        let own = own.iter().find(|own| own.host_address == host_address)?;
        Some(own.address.clone())
    }
}
