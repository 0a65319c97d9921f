//! Which IP addresses the program may use.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::fault::{Result, fail};
use crate::{Endpoint, Grants, Policy, lock};

pub const DNS_PORT: u16 = 53;

/// At least this many of the latest senders can be answered.
const SENDERS: usize = 4096;
/// The most addresses that are kept as admitted.
const MAX_ADMITTED: usize = 4096;
/// For how long datagrams go to a named host without asking the broker again.
const ADMITTED_FOR: Duration = Duration::from_secs(5);

pub struct Network {
    pub all: bool,
    pub listen: Vec<Endpoint>,
    pub connect: Vec<Endpoint>,
    /// Who has sent a datagram to a served address: the latest, and those before.
    pub(crate) senders: Mutex<[HashSet<SocketAddr>; 2]>,
    /// Where the broker has let datagrams go: the address that each stands for, and when.
    pub(crate) admitted: Mutex<HashMap<SocketAddr, (SocketAddr, Instant)>>,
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

/// An address in the form that a socket of that family takes.
pub fn for_family(address: SocketAddr, is_ipv6: bool) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(ip) if is_ipv6 => (ip.to_ipv6_mapped(), address.port()).into(),
        _ => address,
    }
}

/// Puts another address into a `struct sockaddr` that [`parse`] has taken.
pub fn replace(address: &mut [u8], new: SocketAddr) {
    address[2..4].copy_from_slice(&new.port().to_be_bytes());
    match for_family(new, family(address) == Some(libc::AF_INET6)).ip() {
        IpAddr::V4(ip) => address[4..8].copy_from_slice(&ip.octets()),
        IpAddr::V6(ip) => {
            (address.iter_mut().skip(8).zip(ip.octets())).for_each(|(to, byte)| *to = byte)
        }
    }
}

impl Network {
    pub fn new(grants: &Grants) -> Self {
        Self {
            all: grants.net,
            listen: grants.listen.clone(),
            connect: grants.connect.clone(),
            senders: Mutex::default(),
            admitted: Mutex::default(),
        }
    }

    /// Whether any host is granted by name.
    pub fn has_names(&self) -> bool {
        !self.all && self.connect.iter().any(Endpoint::is_named)
    }

    /// Lets datagrams come from `real`, and seem to come from `apparent`.
    pub(crate) fn admit(&self, real: SocketAddr, apparent: SocketAddr) {
        let mut admitted = lock(&self.admitted);
        if admitted.len() == MAX_ADMITTED {
            let oldest = admitted
                .iter()
                .min_by_key(|(_, (_, at))| *at)
                .map(|it| *it.0);
            admitted.retain(|address, _| Some(*address) != oldest);
        }
        admitted.insert(real, (apparent, Instant::now()));
    }

    pub(crate) fn admitted_as(&self, real: &SocketAddr) -> Option<SocketAddr> {
        Some(lock(&self.admitted).get(&canonical(real))?.0)
    }

    pub(crate) fn was_just_admitted(&self, to: &SocketAddr) -> bool {
        let known = lock(&self.admitted).get(to).copied();
        known.is_some_and(|(apparent, at)| apparent == *to && at.elapsed() < ADMITTED_FOR)
    }

    /// Whether a socket that does not serve may have a datagram from there.
    pub fn may_hear(&self, sender: &SocketAddr) -> bool {
        self.may_reach(sender) || self.admitted_as(sender).is_some()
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
        let covers = |rule: &Endpoint| {
            // To serve on the unspecified address is to serve on all of them.
            let is_wild = rule.covers_address(Ipv6Addr::UNSPECIFIED.into())
                || (address.is_ipv4() && rule.covers_address(Ipv4Addr::UNSPECIFIED.into()));
            (is_wild || rule.covers_address(address.ip())) && rule.covers_port(address.port())
        };
        self.all || self.listen.iter().any(covers)
    }

    pub fn may_reach(&self, address: &SocketAddr) -> bool {
        let covers =
            |rule: &Endpoint| rule.covers_address(address.ip()) && rule.covers_port(address.port());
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
}
