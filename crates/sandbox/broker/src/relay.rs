//! Connections to hosts that are granted by name.
//!
//! We connect to the host, and connect the program's socket to ourselves over loopback. What the
//! program sends is passed on for as long as it asks for no other name.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use limen_policy::broker::Connect;
use limen_policy::denial::{Denial, Remedy, Subject};
use limen_policy::endpoint::host_name;
use limen_policy::lock;
use limen_policy::net::for_family;
use limen_policy::say::say;
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_linger, set_socket_timeout, socket_cookie};
use rustix::net::{connect, getpeername, getsockname};

use crate::http::{End, pass_requests};
use crate::{Latest, State, is_web, tls};

/// The program's `connect` waits for the host's answer, so that it can try the next address.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The most connections at a time. Each has two threads.
const MAX_CONNECTIONS: usize = 4096;
const BUFFER: usize = 64 << 10;
/// How a server's consent to an upgrade starts.
const SWITCHING: &[u8] = b"HTTP/1.1 101";

#[derive(Default)]
pub struct Relay {
    /// What the program's sockets believe they are connected to, by their cookies.
    peers: Mutex<Latest<u64, SocketAddr, 65536>>,
    connections: AtomicUsize,
    /// How many connections may still have bytes for their host.
    sending: Mutex<usize>,
    has_sent: Condvar,
}

pub struct Connection<'a> {
    client: TcpStream,
    server: TcpStream,
    _slot: Slot<'a>,
    sending: Sending<'a>,
}

/// One of [`MAX_CONNECTIONS`].
struct Slot<'a>(&'a Relay);

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}

/// One in [`Relay::sending`].
struct Sending<'a>(&'a Relay);

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        *lock(&self.0.sending) -= 1;
        self.0.has_sent.notify_all();
    }
}

/// The loopback address that a socket can reach if it can reach `address`.
pub fn loopback(address: SocketAddr) -> IpAddr {
    match address {
        SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    }
}

/// Connects `socket` to a new one of ours, and gives that.
fn accept_from(socket: &OwnedFd, to: SocketAddr) -> io::Result<TcpStream> {
    let local = || io::Result::Ok(SocketAddr::try_from(getsockname(socket)?)?);
    let listener = TcpListener::bind((loopback(to), 0))?;
    set_socket_timeout(&listener, Timeout::Recv, Some(CONNECT_TIMEOUT))?;
    let ours = for_family(listener.local_addr()?, local()?.is_ipv6());
    match connect(socket, &ours) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(error) => return Err(error.into()),
    }
    let expected = local()?;
    loop {
        // Any user of the machine can connect to the listener.
        let (client, from) = listener.accept()?;
        if (from.ip(), from.port()) == (expected.ip().to_canonical(), expected.port()) {
            // This takes a non-blocking socket out of its connecting state.
            _ = connect(socket, &ours);
            return Ok(client);
        }
    }
}

impl Relay {
    pub fn peer(&self, socket: impl AsFd) -> Option<SocketAddr> {
        lock(&self.peers).get(&socket_cookie(socket).ok()?).copied()
    }

    /// Connects to the host, and then the program's socket to us.
    pub fn open(&self, to: SocketAddr, socket: OwnedFd) -> io::Result<Connection<'_>> {
        if getpeername(&socket).is_ok() {
            return Err(Errno::ISCONN.into());
        }
        let (others, slot) = (self.connections.fetch_add(1, Relaxed), Slot(self));
        if others >= MAX_CONNECTIONS {
            return Err(Errno::ADDRNOTAVAIL.into());
        }
        let server = TcpStream::connect_timeout(&to, CONNECT_TIMEOUT)?;
        let client = accept_from(&socket, to)?;
        // The two ends have already decided when to send.
        server.set_nodelay(true).and(client.set_nodelay(true))?;
        lock(&self.peers).insert(socket_cookie(&socket)?, to);
        *lock(&self.sending) += 1;
        Ok(Connection {
            client,
            server,
            _slot: slot,
            sending: Sending(self),
        })
    }

    /// Waits until the kernel has all that the program wrote. False if a host does not take it.
    pub fn drain(&self, timeout: Duration) -> bool {
        let sending = lock(&self.sending);
        let waited = (self.has_sent).wait_timeout_while(sending, timeout, |it| *it > 0);
        let is_late = waited.unwrap_or_else(PoisonError::into_inner).1.timed_out();
        if is_late {
            say("a host has not read what the program sent to it, and that is lost");
        }
        !is_late
    }
}

/// Copies to the end. `io::copy` would splice, which takes a pipe for each direction.
fn copy(from: &mut impl BufRead, mut to: &TcpStream) -> io::Result<()> {
    loop {
        let len = match from.fill_buf()? {
            [] => return Ok(()),
            bytes => to.write(bytes)?,
        };
        from.consume(len);
    }
}

/// Has the close of a socket reset it, and wakes the thread that reads it.
fn abort(socket: &TcpStream) {
    _ = set_socket_linger(socket, Some(Duration::ZERO));
    _ = socket.shutdown(Shutdown::Read);
}

/// Passes on the host's bytes, and tells whether they start with [`SWITCHING`].
fn pass_replies(
    server: &TcpStream,
    mut client: &TcpStream,
    switches: mpsc::Sender<bool>,
) -> io::Result<()> {
    let (mut server, mut start) = (BufReader::with_capacity(BUFFER, server), Vec::<u8>::new());
    while start.len() < SWITCHING.len() {
        let mut bytes = [0; SWITCHING.len()];
        let len = server.read(&mut bytes[start.len()..])?;
        if len == 0 {
            break;
        }
        let bytes = &bytes[start.len()..][..len];
        client.write_all(bytes)?;
        start.extend(bytes);
    }
    _ = switches.send(start == SWITCHING);
    copy(&mut server, client)
}

/// What a connection asked for that is not allowed.
enum Refusal {
    Host(Vec<u8>),
    Unnamed,
}

/// Passes on the program's bytes, up to any that are not allowed.
fn pass_checked(
    (client, mut server): (&TcpStream, &TcpStream),
    switches: &mpsc::Receiver<bool>,
    (to, host): (SocketAddr, &str),
    allows: impl Fn(&str) -> bool,
) -> io::Result<Option<Refusal>> {
    // That name and its addresses are the same thing to every server.
    let is_local = host == "localhost";
    let allows = |name: &[u8]| {
        let name = String::from_utf8_lossy(name);
        let is_address = name.trim_matches(['[', ']']).parse() == Ok(to.ip());
        (is_local && is_address) || host_name(&name).is_some_and(|name| allows(&name))
    };
    let mut client = BufReader::with_capacity(BUFFER, client);
    if client.fill_buf()?.first() == Some(&tls::HANDSHAKE) {
        match tls::read_hello(&mut client)? {
            (_, Some(name)) if !allows(&name) => return Ok(Some(Refusal::Host(name))),
            (_, None) if !is_local => return Ok(Some(Refusal::Unnamed)),
            (records, _) => server.write_all(&records)?,
        }
    } else {
        let mut end = pass_requests(&mut client, &mut server, true, allows)?;
        if end == End::Upgrade && switches.recv() != Ok(true) {
            end = pass_requests(&mut client, &mut server, false, allows)?;
        }
        match end {
            End::Host(name) => return Ok(Some(Refusal::Host(name))),
            End::Unnamed(held) if is_local => server.write_all(&held)?,
            End::Unnamed(_) => return Ok(Some(Refusal::Unnamed)),
            End::NotHttp if is_web(to) && !is_local => return Ok(Some(Refusal::Unnamed)),
            End::Closed => return Ok(None),
            End::NotHttp | End::Upgrade => {}
        }
    }
    copy(&mut client, server).map(|()| None)
}

impl Connection<'_> {
    /// Relays until both sides have finished. `host` is the granted name that has the address.
    pub fn run(self, state: &State, request: &Connect, host: &str) {
        let (client, server, to) = (&self.client, &self.server, request.to);
        let (switches, has_switched) = mpsc::channel();
        let allows = |name: &str| state.hosts.allows(name, Some(to.port()));
        let sending = self.sending;
        thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(128 << 10);
            let replies = builder.spawn_scoped(scope, move || {
                match pass_replies(server, client, switches) {
                    Ok(()) => _ = client.shutdown(Shutdown::Write),
                    Err(_) => abort(client),
                }
            });
            let passed = replies
                .and_then(|_| pass_checked((client, server), &has_switched, (to, host), allows));
            match passed {
                Ok(None) => _ = server.shutdown(Shutdown::Write),
                // The host's last reply may still be on its way to the program.
                Err(_) => _ = server.shutdown(Shutdown::Read),
                Ok(Some(refusal)) => {
                    state.denials.add(&denial(request, &refusal));
                    [client, server].into_iter().for_each(abort);
                }
            }
            drop(sending);
        });
    }
}

fn denial(request: &Connect, refusal: &Refusal) -> Denial {
    let to = request.to;
    let by_address = Remedy::Flag(format!("--connect {to}"));
    let (action, subject, remedy) = match refusal {
        Refusal::Unnamed => (
            "connecting with no host name to",
            Subject::Address(to),
            by_address,
        ),
        Refusal::Host(asked) => {
            let asked = String::from_utf8_lossy(&asked[..asked.len().min(255)]);
            let by_name = |name| Remedy::Flag(format!("--connect {name}:{}", to.port()));
            let remedy = host_name(&asked).map_or(by_address, by_name);
            ("connecting to", Subject::Host(asked.into(), to), remedy)
        }
    };
    Denial {
        process: request.process.clone(),
        action: action.into(),
        subject,
        remedy,
    }
}
