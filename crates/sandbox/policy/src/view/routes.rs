//! Deciding on the IP addresses that a process asks for.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;

use super::View;
use crate::broker::{self, Connect, Message, Reply};
use crate::denial::{Process, Remedy, Subject};
use crate::fault::{Fault, Result, fail};
use crate::learn::Use;
use crate::net::DNS_PORT;

/// To sort a name's addresses, C libraries and Go connect a UDP socket to each and send nothing.
/// They use one of these ports, or else the one that the program is after.
const SORTING_PORTS: [u16; 6] = [0, 9, DNS_PORT, 80, 443, u16::MAX];

/// How a socket gets to a destination that is allowed.
pub enum Route {
    Direct,
    /// Through the broker's resolver, at this address.
    Via(SocketAddr),
    /// The broker has connected it to its relay.
    Connected,
}

impl View {
    pub fn check_serving(&self, address: &SocketAddr) -> Result<()> {
        let (policy, text) = (&self.policy, address.to_string());
        if policy.network.may_serve(address) || policy.learns(Use::Listen, text.as_bytes()) {
            return Ok(());
        }
        let remedy = Remedy::Flag(format!("--listen {text}"));
        Err(self.denied("listening on", Subject::Address(*address), remedy))
    }

    /// Decides on a connection or a datagram. The broker can take seconds to answer, so this
    /// asks it only if it `may_block`.
    pub fn route(
        &self,
        socket: BorrowedFd,
        to: SocketAddr,
        is_udp: bool,
        may_block: bool,
    ) -> Result<Route> {
        let network = &self.policy.network;
        let (is_granted, is_query) = (network.may_reach(&to), is_udp && to.port() == DNS_PORT);
        let has_names = network.has_names() || self.policy.recorder.is_some();
        // With names granted, the broker must see each answer, even of a granted name server.
        if is_granted && !(is_query && has_names) {
            return Ok(Route::Direct);
        }
        if !has_names && !is_query {
            return self.ungranted(to, is_udp, None);
        }
        if is_udp && network.was_just_admitted(&to) {
            return Ok(Route::Direct);
        }
        if !may_block {
            return Err(Fault::Blocks);
        }
        let request = Connect {
            process: Process::of(self),
            to,
            is_udp,
        };
        match broker::ask(&Message::Connect(request), Some(socket))? {
            Reply::Connected => Ok(Route::Connected),
            Reply::Via(resolver) => {
                network.admit(resolver, to);
                Ok(Route::Via(resolver))
            }
            _ if is_granted => Ok(Route::Direct),
            Reply::Direct => {
                network.admit(to, to);
                Ok(Route::Direct)
            }
            Reply::Denied { host } => self.ungranted(to, is_udp, host),
            Reply::Failed(number) => fail(Errno::from_raw_os_error(number)),
        }
    }

    /// Denies a destination, or allows and notes it if the run learns.
    fn ungranted(&self, to: SocketAddr, is_udp: bool, host: Option<String>) -> Result<Route> {
        let port = to.port();
        // As a rule, port 0 would mean any port.
        let is_idle = port == 0 || (is_udp && host.is_some() && SORTING_PORTS.contains(&port));
        let (rule, subject) = match host {
            Some(name) => (format!("{name}:{port}"), Subject::Host(name, to)),
            None => (to.to_string(), Subject::Address(to)),
        };
        let remedy = match &self.policy.recorder {
            Some(_) if is_idle => return Ok(Route::Direct),
            Some(recorder) => {
                recorder.note(Use::Connect, rule.as_bytes());
                return Ok(Route::Direct);
            }
            None if is_idle => Remedy::Needless,
            None => Remedy::Flag(format!("--connect {rule}")),
        };
        Err(self.denied("connecting to", subject, remedy))
    }

    /// The peer that the program asked for, if the socket's real `peer` stands in for it.
    pub fn apparent_peer(
        &self,
        socket: BorrowedFd,
        peer: SocketAddr,
        is_udp: bool,
    ) -> Option<SocketAddr> {
        let network = &self.policy.network;
        if is_udp {
            return network.admitted_as(&peer);
        }
        if !network.has_names() || !peer.ip().is_loopback() {
            return None;
        }
        match broker::ask(&Message::Peer, Some(socket)) {
            Ok(Reply::Via(host)) => Some(host),
            _ => None,
        }
    }
}
