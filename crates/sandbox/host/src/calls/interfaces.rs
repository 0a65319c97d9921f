//! Questions about network interfaces. The program sees loopback, and the others only if it has
//! the whole network. It can change nothing: no byte of its query reaches the kernel unchecked.

use std::os::fd::OwnedFd;

use libc::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_MULTI, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, RTM_GETADDR,
    RTM_GETLINK, RTM_GETNEIGH, RTM_GETROUTE, RTM_NEWADDR, RTM_NEWLINK,
};
use limen_protocol::interfaces::{HEADER, IFREQ, MAX_ANSWER, MAX_QUERY, messages};
use limen_protocol::request;
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

use super::Call;
use crate::fault::{Fault, Result, fail};
use crate::sys::{self, fd, output};

/// Loopback's index in every network namespace.
const LOOPBACK: u32 = 1;
/// The size of a `struct ifinfomsg`, and of an interface's name.
const LINK_INFO: usize = 16;
const IFNAMSIZ: usize = 16;
const IFLA_IFNAME: u16 = 3;

/// A `struct nlmsghdr` without its length and its port.
#[derive(Clone, Copy)]
struct Header {
    kind: u16,
    flags: i32,
    sequence: u32,
}

/// The four bytes at an offset, or 0.
fn number(bytes: &[u8], at: usize) -> u32 {
    let field = bytes.get(at..).and_then(<[u8]>::first_chunk);
    field.map_or(0, |field| u32::from_ne_bytes(*field))
}

impl Header {
    /// `message` has a whole header.
    fn of(message: &[u8]) -> Self {
        Self {
            kind: u16::from_ne_bytes([message[4], message[5]]),
            flags: u16::from_ne_bytes([message[6], message[7]]).into(),
            sequence: number(message, 8),
        }
    }

    fn with_body(self, port: u32, body: &[u8]) -> Vec<u8> {
        let len = u32::try_from(HEADER + body.len()).unwrap_or(0);
        let both = u32::from(self.kind) | (self.flags.unsigned_abs() << 16);
        let mut message = [len, both, self.sequence, port]
            .map(u32::to_ne_bytes)
            .concat();
        message.extend(body);
        message.resize(message.len().next_multiple_of(4), 0);
        message
    }

    /// The header of an answer to this one.
    fn answer(self, kind: i32, flags: i32) -> Self {
        let kind = kind.try_into().unwrap_or(0);
        Self {
            kind,
            flags,
            ..self
        }
    }
}

/// The name among the attributes of a link's message.
fn link_name(body: &[u8]) -> Option<&[u8]> {
    let mut rest = body.get(LINK_INFO..)?;
    loop {
        let &[a, b, c, d] = rest.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let value = rest.get(4..len)?;
        if u16::from_ne_bytes([c, d]) == IFLA_IFNAME {
            return value.split(|&byte| byte == 0).next();
        }
        rest = rest.get(len.next_multiple_of(4)..)?;
    }
}

fn open(family: AddressFamily, kind: SocketType) -> Result<OwnedFd> {
    Ok(socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// Asks the kernel for all objects of one kind, and gives each one's type and body.
fn dump(kind: u16, family: u8) -> Result<Vec<(u16, Vec<u8>)>> {
    let socket = open(AddressFamily::NETLINK, SocketType::RAW)?;
    let header = Header {
        kind,
        flags: NLM_F_REQUEST | NLM_F_DUMP,
        sequence: 1,
    };
    send(
        &socket,
        &header.with_body(0, &[family, 0, 0, 0]),
        SendFlags::empty(),
    )?;
    let (mut found, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
    loop {
        // The kernel makes the next part during each call, so none waits.
        let (len, _) = recv(&socket, &mut buffer[..], RecvFlags::DONTWAIT)?;
        for message in messages(&buffer[..len]) {
            match Header::of(message).kind {
                end if i32::from(end) == NLMSG_DONE => return Ok(found),
                error if i32::from(error) == NLMSG_ERROR => return fail(Errno::OPNOTSUPP),
                kind => found.push((kind, message[HEADER..].to_vec())),
            }
        }
    }
}

/// Whether this is how glibc's `getaddrinfo` asks which families the machine can reach. Seeing
/// loopback alone, it would resolve no name under `AI_ADDRCONFIG`. Refused, it tries both.
fn is_addrconfig_probe(query: &[u8]) -> bool {
    // Its sequence number is the time of day, and `getifaddrs` asks for the links first.
    query.len() == HEADER + 4 && Header::of(query).kind == RTM_GETADDR && number(query, 8) > 1 << 30
}

impl Call<'_> {
    fn sees_all_interfaces(&self) -> bool {
        self.view().policy.network.all
    }

    /// The objects that one message asks for.
    fn route_objects(&self, header: Header, body: &[u8]) -> Result<Vec<(u16, Vec<u8>)>> {
        let is_dump = header.flags & NLM_F_DUMP != 0;
        let is_shown = |(kind, body): &(u16, Vec<u8>)| {
            // A link and an address both have the interface's index there.
            let is_loopback =
                matches!(*kind, RTM_NEWLINK | RTM_NEWADDR) && number(body, 4) == LOOPBACK;
            is_loopback || self.sees_all_interfaces()
        };
        let visible = |family| Ok(dump(header.kind, family)?.into_iter().filter(is_shown));
        match header.kind {
            RTM_GETLINK | RTM_GETADDR | RTM_GETROUTE | RTM_GETNEIGH if is_dump => {
                visible(body.first().copied().unwrap_or(0)).map(Iterator::collect)
            }
            RTM_GETLINK => {
                let is_meant = |(_, link): &(u16, Vec<u8>)| match number(body, 4) {
                    0 => link_name(body).is_some() && link_name(link) == link_name(body),
                    index => number(link, 4) == index,
                };
                Ok(vec![visible(0)?.find(is_meant).ok_or(Errno::NODEV)?])
            }
            // Of each four types, the third reads and the others change something.
            kind if kind & 3 == 2 => fail(Errno::OPNOTSUPP),
            _ => fail(Errno::PERM),
        }
    }

    pub(super) fn query_routes(&self, args: request::QueryRoutes) -> Result<usize> {
        let query = self.copy(0, args.len.min(MAX_QUERY));
        if args.is_first && !self.sees_all_interfaces() && is_addrconfig_probe(&query) {
            return fail(Errno::ACCESS);
        }
        // The kernel takes a lock for these that others can hold for long.
        self.offload_if(true)?;
        let mut answer = Vec::new();
        for message in messages(&query).filter(|it| Header::of(it).flags & NLM_F_REQUEST != 0) {
            let header = Header::of(message);
            let mut add = |kind, flags, body: &[u8]| {
                answer.extend(header.answer(kind, flags).with_body(args.port, body))
            };
            let status = |errno: i32| [&(-errno).to_ne_bytes(), message].concat();
            match self.route_objects(header, &message[HEADER..]) {
                Ok(objects) => {
                    let is_dump = header.flags & NLM_F_DUMP != 0;
                    let flags = if is_dump { NLM_F_MULTI } else { 0 };
                    objects
                        .iter()
                        .for_each(|(kind, body)| add((*kind).into(), flags, body));
                    if is_dump {
                        add(NLMSG_DONE, flags, &[0; 4]);
                    } else if header.flags & NLM_F_ACK != 0 {
                        add(NLMSG_ERROR, 0, &status(0)[..4 + HEADER]);
                    }
                }
                Err(Fault::Errno(error)) => add(NLMSG_ERROR, 0, &status(error.raw_os_error())),
                Err(fault) => return Err(fault),
            }
            if answer.len() > MAX_ANSWER {
                return fail(Errno::NOBUFS);
            }
        }
        Ok(self.give(&answer, MAX_ANSWER))
    }

    pub(super) fn query_interface(&self, args: request::QueryInterface) -> Result<usize> {
        use libc::*;
        let is_shown = |request: &[u8]| {
            self.sees_all_interfaces()
                || request.starts_with(b"lo\0")
                || request.starts_with(b"lo:")
        };
        let (socket, command) = (
            self::open(AddressFamily::INET, SocketType::DGRAM)?,
            args.command.into(),
        );
        if command == SIOCGIFCONF {
            let mut all = vec![0u8; MAX_ANSWER];
            let mut config = [all.len() as u64, output(&mut all[..])];
            // SAFETY: `config` is a `struct ifconf` that describes `all`.
            unsafe { sys::call(SYS_ioctl, [fd(&socket), command, output(&mut config)]) }?;
            all.truncate(limen_protocol::split(config[0]).0 as usize);
            let shown: Vec<_> = all.chunks(IFREQ).filter(|it| is_shown(it)).collect();
            return Ok(self.give(&shown.concat(), MAX_ANSWER));
        }
        let mut request = [0; IFREQ];
        self.buffer.read(0, &mut request);
        match command {
            SIOCGIFNAME
                if self.sees_all_interfaces() || number(&request, self::IFNAMSIZ) == LOOPBACK => {}
            SIOCGIFNAME => return fail(Errno::NODEV),
            SIOCGIFFLAGS | SIOCGIFADDR | SIOCGIFDSTADDR | SIOCGIFBRDADDR | SIOCGIFNETMASK
            | SIOCGIFMETRIC | SIOCGIFMTU | SIOCGIFHWADDR | SIOCGIFINDEX | SIOCGIFTXQLEN
            | SIOCGIFMAP => {
                // A name that the kernel does not know could have it load a module.
                let name = request[..self::IFNAMSIZ]
                    .split(|&byte| matches!(byte, 0 | b':'))
                    .next();
                let is_it = |(_, link): &(u16, Vec<u8>)| link_name(link) == name;
                if !is_shown(&request)
                    || (name != Some(b"lo") && !dump(RTM_GETLINK, 0)?.iter().any(is_it))
                {
                    return fail(Errno::NODEV);
                }
            }
            // The rest change an interface, or talk to its driver.
            _ => return fail(Errno::PERM),
        }
        // SAFETY: each command above takes a `struct ifreq` that holds no pointer.
        unsafe { sys::call(SYS_ioctl, [fd(&socket), command, output(&mut request)]) }?;
        Ok(self.give(&request, IFREQ))
    }
}
