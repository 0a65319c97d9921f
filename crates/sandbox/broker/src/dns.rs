//! The name server that the program reaches in place of those in /etc/resolv.conf.
//!
//! A granted name is looked up anew, and any other does not exist. So only the labels under a
//! wildcard can carry data out. Other queries go on only if the name server itself is granted.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;
use std::{fs, io};

use limen_policy::broker::Connect;
use limen_policy::denial::{Denial, Process, Remedy, Subject};
use limen_policy::endpoint::host_name;
use limen_policy::lock;
use limen_policy::net::DNS_PORT;
use rustix::rand::{GetRandomFlags, getrandom};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

use crate::{Latest, State, spawn};

/// The seconds for which the program may keep an answer.
const TTL: u32 = 5;
/// With no more than this, an answer fits the 512 bytes that every client takes over UDP.
const MAX_RECORDS: usize = 8;
/// The largest size that clients announce with EDNS.
const MAX_DATAGRAM: usize = 4096;
/// Queries beyond this many at a time are dropped, and the client asks again.
const MAX_QUERIES: usize = 256;
/// For how long each of three tries waits for `--dns`.
const TIMEOUT: Duration = Duration::from_secs(2);

/// What /etc/resolv.conf says.
struct Configuration {
    servers: Vec<IpAddr>,
    search: Vec<String>,
}

static CONFIGURATION: LazyLock<Configuration> = LazyLock::new(|| {
    let bytes = fs::read("/etc/resolv.conf").unwrap_or_default();
    let (mut servers, mut search) = (Vec::new(), Vec::new());
    for line in String::from_utf8_lossy(&bytes).lines() {
        let mut words = line.split_whitespace();
        match words.next() {
            Some("nameserver") => {
                let address = words.next().and_then(|word| word.split('%').next());
                servers.extend(address.and_then(|it| it.parse::<IpAddr>().ok()));
            }
            Some("search" | "domain") => search.extend(words.filter_map(host_name)),
            _ => {}
        }
    }
    if servers.is_empty() {
        servers = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    }
    Configuration { servers, search }
});

#[derive(Default)]
pub struct Resolver {
    /// For each name server that has been asked, our socket's address.
    sockets: Mutex<HashMap<SocketAddr, SocketAddr>>,
    /// Who has the socket with each port. Other senders are not the run's, and get no answer.
    clients: Mutex<Latest<u16, Process, 4096>>,
    queries: AtomicUsize,
}

impl Resolver {
    pub fn stands_for(&self, server: SocketAddr) -> bool {
        server.port() == DNS_PORT && CONFIGURATION.servers.contains(&server.ip())
    }
}

/// Lets `client` ask, and gives the address to send to.
pub fn admit(state: &Arc<State>, request: &Connect, client: BorrowedFd) -> io::Result<SocketAddr> {
    let local = || io::Result::Ok(SocketAddr::try_from(rustix::net::getsockname(client)?)?);
    let before = local()?;
    if before.port() == 0 {
        // As its first datagram would.
        rustix::net::bind(client, &before)?;
    }
    lock(&state.resolver.clients).insert(local()?.port(), request.process.clone());

    let mut sockets = lock(&state.resolver.sockets);
    if let Some(&address) = sockets.get(&request.to) {
        return Ok(address);
    }
    let socket = Arc::new(UdpSocket::bind((crate::relay::loopback(request.to), 0))?);
    let (address, state) = (socket.local_addr()?, Arc::clone(state));
    let server = request.to;
    spawn(move || serve(&state, &socket, server))?;
    sockets.insert(request.to, address);
    Ok(address)
}

fn serve(state: &Arc<State>, socket: &Arc<UdpSocket>, server: SocketAddr) {
    let (resolver, mut buffer) = (&state.resolver, [0; MAX_DATAGRAM]);
    while let Ok((len, sender)) = socket.recv_from(&mut buffer) {
        let process = lock(&resolver.clients).get(&sender.port()).cloned();
        let Some(process) = process.filter(|_| resolver.queries.load(Relaxed) < MAX_QUERIES) else {
            continue;
        };
        let (state, socket, query) = (state.clone(), socket.clone(), buffer[..len].to_vec());
        // A lookup can take seconds.
        resolver.queries.fetch_add(1, Relaxed);
        let started = spawn(move || {
            let answer = answer(&state, process, server, &query);
            state.resolver.queries.fetch_sub(1, Relaxed);
            _ = answer.map(|answer| socket.send_to(&answer, sender));
        });
        if started.is_err() {
            resolver.queries.fetch_sub(1, Relaxed);
        }
    }
}

/// What would let the program look a name up.
fn remedy(state: &State, name: &str) -> Remedy {
    let stem = |domain: &String| name.strip_suffix(domain.as_str())?.strip_suffix('.');
    let mut stems = CONFIGURATION.search.iter().filter_map(stem);
    // The C library tries a name with each search domain too.
    let is_variant = stems.any(|stem| stem.contains('.') || state.hosts.allows(stem, None));
    match is_variant || name.ends_with(".arpa") {
        true => Remedy::Needless,
        // The port is not known yet. If it is another, the next run says so.
        false => Remedy::Flag(format!("--connect {name}:443")),
    }
}

fn answer(state: &State, process: Process, server: SocketAddr, bytes: &[u8]) -> Option<Vec<u8>> {
    let query = Packet::parse(bytes).ok()?;
    let [question] = &query.questions[..] else {
        return None;
    };
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());

    let labels = question.qname.get_labels().iter();
    let labels: Vec<_> = labels.map(ToString::to_string).collect();
    let asked = labels.join(".");
    let is_for_address = matches!(question.qtype, QTYPE::TYPE(TYPE::A | TYPE::AAAA));
    let is_open = state.network.may_reach(&server);
    let found = match host_name(&asked) {
        Some(name) if state.hosts.allows(&name, None) && (is_for_address || !is_open) => {
            state.hosts.look_up(&name)
        }
        _ if is_open => return exchange(&client_of(server).ok()?, bytes).ok(),
        name => {
            state.denials.add(&Denial {
                process,
                action: "looking up".into(),
                remedy: (name.as_ref()).map_or(Remedy::Needless, |name| remedy(state, name)),
                subject: Subject::Name(name.unwrap_or(asked)),
            });
            Ok(Vec::new())
        }
    };
    *reply.rcode_mut() = match &found {
        Ok(addresses) if addresses.is_empty() => RCODE::NameError,
        Ok(_) => RCODE::NoError,
        Err(_) => RCODE::ServerFailure,
    };
    let data = |address| match (address, question.qtype) {
        (IpAddr::V4(address), QTYPE::TYPE(TYPE::A)) => Some(RData::A(address.into())),
        (IpAddr::V6(address), QTYPE::TYPE(TYPE::AAAA)) => Some(RData::AAAA(address.into())),
        _ => None,
    };
    let records = found
        .into_iter()
        .flatten()
        .filter_map(data)
        .take(MAX_RECORDS);
    let record = |data| ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL, data);
    reply.answers.extend(records.map(record));
    reply.build_bytes_vec_compressed().ok()
}

fn client_of(server: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = match server {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(server)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    Ok(socket)
}

fn exchange(socket: &UdpSocket, query: &[u8]) -> io::Result<Vec<u8>> {
    socket.send(query)?;
    let mut buffer = [0; MAX_DATAGRAM];
    let len = socket.recv(&mut buffer)?;
    Ok(buffer[..len].into())
}

/// Asks a recursive name server for the addresses of both families.
pub fn ask(server: SocketAddr, name: &str) -> io::Result<Vec<IpAddr>> {
    let socket = client_of(server)?;
    let ask = |kind| {
        let attempt = |_| ask_once(&socket, name, kind).ok();
        (0..3).find_map(attempt).ok_or(io::ErrorKind::TimedOut)
    };
    Ok([ask(TYPE::A)?, ask(TYPE::AAAA)?].concat())
}

fn ask_once(socket: &UdpSocket, name: &str, kind: TYPE) -> io::Result<Vec<IpAddr>> {
    let mut id = [0; 2];
    getrandom(&mut id, GetRandomFlags::empty())?;
    let mut query = Packet::new_query(u16::from_ne_bytes(id));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new_unchecked(name);
    (query.questions).push(Question::new(name, kind.into(), CLASS::IN.into(), false));
    let bytes = exchange(socket, &query.build_bytes_vec().map_err(io::Error::other)?)?;
    let reply = Packet::parse(&bytes).map_err(io::Error::other)?;
    if reply.id() != query.id() || !matches!(reply.rcode(), RCODE::NoError | RCODE::NameError) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let address = |record: &ResourceRecord| match &record.rdata {
        RData::A(data) => Some(Ipv4Addr::from(data.address).into()),
        RData::AAAA(data) => Some(Ipv6Addr::from(data.address).into()),
        _ => None,
    };
    Ok(reply.answers.iter().filter_map(address).collect())
}
