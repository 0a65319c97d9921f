//! Calls that give a socket an address, which the policy must allow.

use std::ffi::c_long;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use std::sync::atomic::Ordering::Relaxed;

use limen_protocol::call::ADDRESS;

use limen_protocol::request;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv, recvfrom};

use super::Call;
use crate::fault::{Result, fail};
use crate::say::shell_word;
use crate::sys::{self, fd, input, word};
use limen_policy::denial::{Remedy, Subject};
use limen_policy::fs::file::proc_fd_path;
use limen_policy::fs::file::{Access, FileRef, open_path};
use limen_policy::learn::Use;
use limen_policy::net::{anywhere, family, parse, replace};
use limen_policy::view::routes::Route;
use limen_policy::view::walk::{Entry, Last};

/// The size of a `struct sockaddr_un`.
const UNIX_ADDRESS: usize = size_of::<libc::sockaddr_un>();

/// The most datagrams that one call drops.
const MAX_DROPS: usize = 64;

/// An address for the kernel.
pub struct Destination {
    pub address: Vec<u8>,
    /// The broker has connected the socket already.
    pub is_reached: bool,
    /// The socket file that it leads through, held open.
    _file: Option<FileRef>,
}

impl From<Vec<u8>> for Destination {
    fn from(address: Vec<u8>) -> Self {
        Self {
            address,
            is_reached: false,
            _file: None,
        }
    }
}

enum UnixName<'a> {
    Path(&'a [u8]),
    Abstract(&'a [u8]),
    /// `bind` is to choose an abstract one.
    Unnamed,
}

fn unix_name(address: &[u8]) -> Result<UnixName<'_>> {
    if family(address) != Some(libc::AF_UNIX) || address.len() > UNIX_ADDRESS {
        return fail(Errno::INVAL);
    }
    Ok(match &address[2..] {
        [] => UnixName::Unnamed,
        [0, name @ ..] => UnixName::Abstract(name),
        path => UnixName::Path(path.split(|&byte| byte == 0).next().unwrap_or(path)),
    })
}

/// A path's address, as the kernel gives it back.
fn unix_address(path: &[u8]) -> Vec<u8> {
    [&[1, 0], path, &[0]].concat()
}

impl Call<'_> {
    pub(super) fn address(&self, len: usize) -> Result<Vec<u8>> {
        if len > ADDRESS {
            return fail(Errno::INVAL);
        }
        Ok(self.copy(0, len))
    }

    /// `bind` or `connect`.
    fn with_address(&self, number: c_long, address: &[u8]) -> Result<()> {
        let args = [fd(self.handle()?), input(address), address.len() as u64];
        // SAFETY: both calls read that many bytes of the address.
        unsafe { sys::call(number, args) }?;
        Ok(())
    }

    fn check_abstract(&self, action: &str, name: &[u8]) -> Result<()> {
        let policy = &self.view().policy;
        if policy
            .unix
            .abstract_names
            .iter()
            .any(|granted| granted == name)
        {
            return Ok(());
        }
        let name = [b"@", name].concat();
        if policy.learns(Use::Unix, &name) {
            return Ok(());
        }
        let remedy = Remedy::Flag(format!("--unix {}", shell_word(&name)));
        Err(self.view().denied(action, Subject::Path(name), remedy))
    }

    fn deny_socket(&self, action: &str, entry: &Entry) -> Result<()> {
        self.view()
            .deny(action, &entry.folder, Some(&entry.name), Use::Unix)
    }

    /// Checks where a connection or a datagram goes.
    pub(super) fn destination(&self, address: Vec<u8>) -> Result<Destination> {
        let policy = &self.view().policy;
        match self.socket_of()?.family {
            libc::AF_INET | libc::AF_INET6 if policy.network.all => {}
            libc::AF_INET | libc::AF_INET6 => {
                let peer = parse(&address)?;
                let is_answer = self.socket_of()?.kind == libc::SOCK_DGRAM
                    && self.handle()?.may_listen.load(Relaxed);
                if !(is_answer && policy.network.is_recent_sender(&peer)) {
                    return self.ip_destination(address, peer);
                }
            }
            libc::AF_UNIX => match unix_name(&address)? {
                UnixName::Unnamed => return fail(Errno::INVAL),
                UnixName::Abstract(name) => self.check_abstract("connecting to", name)?,
                UnixName::Path(path) => return self.socket_file(path),
            },
            _ => return fail(Errno::ACCESS),
        }
        Ok(address.into())
    }

    fn ip_destination(&self, address: Vec<u8>, peer: SocketAddr) -> Result<Destination> {
        let (socket, is_udp) = (
            self.handle()?.as_fd(),
            self.socket_of()?.kind == libc::SOCK_DGRAM,
        );
        let mut destination = Destination::from(address);
        match self.view().route(socket, peer, is_udp, self.on_worker)? {
            Route::Direct => {}
            Route::Via(other) => replace(&mut destination.address, other),
            Route::Connected => destination.is_reached = true,
        }
        Ok(destination)
    }

    /// Where the broker stands in for a peer, puts that peer's address in place of its own.
    pub(super) fn show_peer(&self, address: &mut [u8]) -> Result<()> {
        let (socket, is_udp) = (
            self.handle()?.as_fd(),
            self.socket_of()?.kind == libc::SOCK_DGRAM,
        );
        let peer = parse(address).ok();
        if let Some(apparent) = peer.and_then(|it| self.view().apparent_peer(socket, it, is_udp)) {
            replace(address, apparent);
        }
        Ok(())
    }

    /// A datagram socket that serves may answer whoever has written to it.
    pub(super) fn note_sender(&self, address: &[u8]) -> Result<()> {
        let network = &self.view().policy.network;
        if !network.all && self.handle()?.may_listen.load(Relaxed) {
            parse(address)
                .into_iter()
                .for_each(|peer| network.record_sender(peer));
        }
        Ok(())
    }

    /// Whether this is a UDP socket that may deal only with the addresses of `--connect`.
    pub(super) fn is_confined_client(&self) -> Result<bool> {
        let (socket, handle) = (self.socket_of()?, self.handle()?);
        let is_udp = socket.kind == libc::SOCK_DGRAM && socket.family != libc::AF_UNIX;
        Ok(is_udp
            && !self.view().policy.network.all
            && self.view().policy.recorder.is_none()
            && !handle.is_callers
            && !handle.may_listen.load(Relaxed))
    }

    /// Drops waiting datagrams until the first is from an address that may be sent to.
    /// The caller keeps other receivers out.
    pub(super) fn drop_disallowed(&self) -> Result<()> {
        let socket = self.handle()?;
        for _ in 0..MAX_DROPS {
            let (_, _, sender) =
                recvfrom(socket, &mut [0u8; 0], RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
            let sender = sender.and_then(|sender| SocketAddr::try_from(sender).ok());
            if sender.is_some_and(|sender| self.view().policy.network.may_hear(&sender)) {
                return Ok(());
            }
            recv(socket, &mut [0u8; 0], RecvFlags::DONTWAIT)?;
        }
        self.try_again()
    }

    /// Fails unless a confined client may have the datagram that has come from there.
    pub(super) fn check_sender(&self, address: &[u8]) -> Result<()> {
        match parse(address) {
            Ok(sender) if self.view().policy.network.may_hear(&sender) => Ok(()),
            _ => self.try_again(),
        }
    }

    /// For datagrams that may be left, which no edge will announce.
    fn try_again(&self) -> Result<()> {
        self.process.region.events().raise(self.request.handle);
        fail(Errno::AGAIN)
    }

    fn socket_file(&self, path: &[u8]) -> Result<Destination> {
        let entry = self.resolve(Ok(self.cwd()), path, Last::Follow)?;
        let found = entry
            .found
            .as_ref()
            .ok_or_else(|| self.view().missing(&entry.folder, &entry.name, Use::Unix))?;
        if found.meta.kind != rustix::fs::FileType::Socket && found.file.is_visible() {
            return fail(Errno::CONNREFUSED);
        }
        if !self.view().policy.unix.is_own(&found.meta) && !self.is_granted_socket(&entry) {
            self.deny_socket("connecting to", &entry)?;
        }
        Ok(Destination {
            address: unix_address(proc_fd_path(&found.file).as_bytes()),
            is_reached: false,
            _file: Some(found.file.clone()),
        })
    }

    pub(super) fn connect(&self, args: request::Connect) -> Result<()> {
        self.socket_of()?;
        let address = self.address(args.address_len)?;
        let destination = match family(&address) {
            // This undoes a connection.
            Some(libc::AF_UNSPEC) => address.into(),
            _ => self.destination(address)?,
        };
        if destination.is_reached {
            return Ok(());
        }
        // An inherited socket may be a blocking one.
        self.offload_if(self.handle()?.inherited)?;
        self.end_buffering();
        self.with_address(libc::SYS_connect, &destination.address)?;
        Ok(())
    }

    pub(super) fn bind(&self, args: request::Bind) -> Result<()> {
        let (socket, address) = (self.socket_of()?, self.address(args.address_len)?);
        let policy = &self.view().policy;
        let mut may_listen = true;
        match socket.family {
            libc::AF_INET | libc::AF_INET6 if policy.network.all => {}
            libc::AF_INET | libc::AF_INET6 => {
                let local = parse(&address)?;
                may_listen = policy.network.may_serve(&local);
                if !policy.network.is_source(&local) {
                    self.view().check_serving(&local)?;
                    may_listen = true;
                }
            }
            libc::AF_UNIX => match unix_name(&address)? {
                UnixName::Unnamed => return fail(Errno::ACCESS),
                UnixName::Abstract(name) => self.check_abstract("listening on", name)?,
                UnixName::Path(path) => return self.bind_path(path),
            },
            _ => return fail(Errno::ACCESS),
        }
        // Linux lets a socket without a port be bound again, and a failure then widens its address.
        let handle = self.handle()?;
        // So of the processes that share one, only its maker may bind it.
        if handle.is_borrowed && socket.family != libc::AF_UNIX && !policy.network.all {
            return fail(Errno::ACCESS);
        }
        // Of a sandbox's own socket we keep no note.
        let has_address = || {
            let local = rustix::net::getsockname(handle).ok();
            local
                .and_then(|it| SocketAddr::try_from(it).ok())
                .is_some_and(|it| !it.ip().is_unspecified())
        };
        if (handle.is_lent && has_address()) || handle.bound.swap(true, Relaxed) {
            return fail(Errno::INVAL);
        }
        let bound = self.with_address(libc::SYS_bind, &address);
        handle.bound.store(bound.is_ok(), Relaxed);
        bound?;
        handle.may_listen.store(may_listen, Relaxed);
        Ok(())
    }

    fn bind_path(&self, path: &[u8]) -> Result<()> {
        let unix = &self.view().policy.unix;
        let entry = self.resolve(Ok(self.cwd()), path, Last::Entry)?;
        if entry.found.is_some() {
            return fail(Errno::ADDRINUSE);
        }
        let entry = if entry.folder.access == Access::Write || entry.folder.position.is_some() {
            self.vacant(entry, false)?
        } else {
            if !unix.names(&entry.folder, &entry.name) {
                self.deny_socket("listening on", &entry)?;
            }
            entry
        };
        // There is no `bindat`.
        let through = [proc_fd_path(&entry.folder).as_bytes(), &entry.spelling()].join(&b'/');
        let host_address = unix_address(&through);
        if host_address.len() > UNIX_ADDRESS {
            return fail(Errno::NAMETOOLONG);
        }
        self.with_address(libc::SYS_bind, &host_address)?;
        if let Ok((_, meta)) = open_path(&entry.folder, &entry.name) {
            unix.register(&meta, &host_address, &unix_address(path));
        }
        Ok(())
    }

    pub(super) fn listen(&self, request::Listen { backlog }: request::Listen) -> Result<()> {
        let (socket, handle) = (self.socket_of()?, self.handle()?);
        let policy = &self.view().policy;
        let is_checked = socket.kind == libc::SOCK_STREAM
            && socket.family != libc::AF_UNIX
            && !handle.may_listen.load(Relaxed)
            && sys::int_option(handle, libc::SO_ACCEPTCONN)? == 0;
        // It may have been bound without our keeping note.
        let is_served = || (handle.is_borrowed || handle.is_lent) && policy.serves(handle);
        let was_served = is_checked && is_served();
        if is_checked && !was_served {
            // It is unbound, or bound only as a client, so `listen` may pick any address and port.
            self.view().check_serving(&anywhere(socket.family))?;
        }
        // SAFETY: it takes a number.
        unsafe { self.numeric(libc::SYS_listen, [word(backlog), 0, 0]) }?;
        if was_served && !is_served() {
            // Its port was only a former connection's.
            _ = rustix::net::shutdown(handle, rustix::net::Shutdown::Both);
            return fail(Errno::ACCESS);
        }
        Ok(())
    }
}
