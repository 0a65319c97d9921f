//! Which IP addresses the program may use.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;

use rustix::io::Errno;

use crate::Grants;
use crate::fault::{Result, fail};
use crate::learn::Use;
use crate::lock;
use crate::{Policy, hints};

/// At least this many of the latest senders can be answered.
const SENDERS: usize = 4096;

pub struct Network {
    pub all: bool,
    pub listen: Vec<SocketAddr>,
    pub connect: Vec<SocketAddr>,
    /// Who has sent a datagram to a served address: the latest, and those before.
    pub(crate) senders: Mutex<[HashSet<SocketAddr>; 2]>,
}

/// An IPv4 address is the same in its IPv6 form.
fn canonical(address: &SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// The family of a `struct sockaddr`.
pub fn family(address: &[u8]) -> Option<i32> {
    Some(u16::from_ne_bytes(*address.first_chunk()?).into())
}

/// `AF_UNSPEC` is refused here, because some calls would read it as `AF_INET`.
pub fn parse(address: &[u8]) -> Result<SocketAddr> {
    let ip: Option<IpAddr> = match family(address) {
        Some(libc::AF_INET) if address.len() >= 16 => {
            address[4..].first_chunk::<4>().map(|&ip| ip.into())
        }
        Some(libc::AF_INET6) if address.len() >= 24 => {
            address[8..].first_chunk::<16>().map(|&ip| ip.into())
        }
        Some(libc::AF_INET | libc::AF_INET6) | None => None,
        Some(_) => return fail(Errno::AFNOSUPPORT),
    };
    let ip = ip.ok_or(Errno::INVAL)?.to_canonical();
    Ok(SocketAddr::new(
        ip,
        u16::from_be_bytes([address[2], address[3]]),
    ))
}

/// Where `listen` binds a socket that is not bound.
pub fn anywhere(family: i32) -> SocketAddr {
    match family {
        libc::AF_INET => (Ipv4Addr::UNSPECIFIED, 0).into(),
        _ => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

fn covers_port(rule: &SocketAddr, address: &SocketAddr) -> bool {
    rule.port() == 0 || rule.port() == address.port()
}

impl Network {
    pub fn new(grants: &Grants) -> Self {
        Self {
            all: grants.net,
            listen: grants.listen.iter().map(canonical).collect(),
            connect: grants.connect.iter().map(canonical).collect(),
            senders: Mutex::default(),
        }
    }

    pub fn record_sender(&self, sender: SocketAddr) {
        let [latest, earlier] = &mut *lock(&self.senders);
        if latest.len() == SENDERS {
            *earlier = std::mem::take(latest);
        }
        latest.insert(sender);
    }

    pub fn is_recent_sender(&self, sender: &SocketAddr) -> bool {
        lock(&self.senders).iter().any(|set| set.contains(sender))
    }

    pub fn may_serve(&self, address: &SocketAddr) -> bool {
        let covers = |rule: &SocketAddr| {
            let wild = rule.ip().is_unspecified() && (rule.is_ipv6() || address.is_ipv4());
            (wild || rule.ip() == address.ip()) && covers_port(rule, address)
        };
        self.all || self.listen.iter().any(covers)
    }

    pub fn may_reach(&self, address: &SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        let covers = |rule: &SocketAddr| rule.ip() == ip && covers_port(rule, address);
        self.all || self.connect.iter().any(covers)
    }

    /// Whether this only picks a client's source address, as `connect` would.
    pub fn is_source(&self, address: &SocketAddr) -> bool {
        address.port() == 0 && !self.connect.is_empty()
    }
}

impl Policy {
    /// Whether a socket has an address that may be served on.
    pub fn serves(&self, socket: impl std::os::fd::AsFd) -> bool {
        let local = rustix::net::getsockname(socket).ok();
        let local = local.and_then(|local| SocketAddr::try_from(local).ok());
        local.is_some_and(|it| it.port() != 0 && self.network.may_serve(&canonical(&it)))
    }

    pub fn check_serving(&self, address: &SocketAddr) -> Result<()> {
        if self.network.may_serve(address)
            || self.learns(Use::Listen, address.to_string().as_bytes())
        {
            return Ok(());
        }
        let flag = format!("--listen {address} or --net");
        Err(hints::deny("listening on", &address.to_string(), &flag))
    }

    pub fn check_destination(&self, address: &SocketAddr) -> Result<()> {
        if self.network.may_reach(address)
            || self.learns(Use::Connect, address.to_string().as_bytes())
        {
            return Ok(());
        }
        let flag = format!("--connect {address} or --net");
        Err(hints::deny("connecting to", &address.to_string(), &flag))
    }
}
