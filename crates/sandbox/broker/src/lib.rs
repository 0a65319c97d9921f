//! Threads of the supervisor that serve a run's delegates, through [`limen_policy::broker`].
//!
//! They keep the record of denials, answer DNS queries for granted names, and relay connections
//! to hosts that are granted by name. The program writes to its TCP sockets by itself, so only
//! a relay can see which name a connection asks for. All that comes from the program is hostile.

mod denials;
mod dns;
mod hosts;
mod http;
mod relay;
mod tls;

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use limen_policy::Grants;
use limen_policy::broker::{self, Connect, Message, Reply};
use limen_policy::net::Network;
use limen_policy::say::{cause, say};
use rustix::io::Errno;

use denials::Denials;
use dns::Resolver;
use hosts::Hosts;
use relay::Relay;

/// For how long the hosts may take to read what the program has left.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);
/// The same after a limit or a signal has ended it, when nobody wants to wait.
const HASTY_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// The lowest status of a run that did not end of its own accord.
const CUT_SHORT: u8 = 124;

/// What the threads share.
struct State {
    denials: Denials,
    network: Network,
    hosts: Hosts,
    resolver: Resolver,
    relay: Relay,
}

/// A run's broker, which serves nothing until it is started.
pub struct Broker {
    channel: OwnedFd,
    state: Arc<State>,
}

/// A broker that serves.
pub struct Running(Arc<State>);

impl Broker {
    /// Also gives this process, and those that it forks, their end of the channel.
    pub fn new(grants: &Grants, is_learning: bool) -> Result<Self> {
        let state = State {
            denials: Denials::new(grants.log.as_deref())?,
            network: Network::new(grants),
            hosts: Hosts::new(grants, is_learning),
            resolver: Resolver::default(),
            relay: Relay::default(),
        };
        let channel = broker::open(grants.log.is_some());
        Ok(Self {
            channel: channel.context("cannot make a socket for the broker")?,
            state: Arc::new(state),
        })
    }

    /// Starts a thread, so the process must not fork afterwards.
    pub fn start(self) -> Result<Running> {
        let running = Running(Arc::clone(&self.state));
        spawn(move || self.serve()).context("cannot start the broker")?;
        Ok(running)
    }

    fn serve(self) {
        let mut buffer = Vec::new();
        loop {
            let (message, mut fds) = match broker::receive(&self.channel, &mut buffer) {
                Ok(received) => received,
                // Whoever waits for an answer sees its socket close.
                Err(Errno::BADMSG) => continue,
                Err(error) => return say(format_args!("the broker has ended: {}", cause(error))),
            };
            let (socket, reply_to) = (fds.pop(), fds.pop());
            match (message, reply_to, socket) {
                (Message::Denied(denial), ..) => self.state.denials.add(&denial),
                // It comes with one descriptor, whose closing is the answer.
                (Message::Report { has_failed }, ..) => self.state.denials.report(has_failed),
                (Message::Peer, Some(reply_to), Some(socket)) => {
                    let reply = self.state.relay.peer(socket).map(Reply::Via);
                    broker::answer(reply_to, &reply.unwrap_or(Reply::Direct));
                }
                (Message::Connect(request), Some(reply_to), Some(socket)) => {
                    let state = Arc::clone(&self.state);
                    _ = spawn(move || state.connect(&request, socket, reply_to));
                }
                _ => {}
            }
        }
    }
}

impl Running {
    /// Call when the program has ended, with its status. Sends on what it wrote to relayed
    /// connections. Gives the status back, unless some of that output or of the log is lost.
    pub fn finish(self, status: u8) -> Option<u8> {
        let is_cut_short = status >= CUT_SHORT;
        let timeout = if is_cut_short {
            HASTY_DRAIN_TIMEOUT
        } else {
            DRAIN_TIMEOUT
        };
        let is_sent = self.0.relay.drain(timeout);
        // The relay may have refused something since the keeper's report.
        self.0.denials.report(status != 0);
        (is_cut_short || (is_sent && self.0.denials.is_log_whole())).then_some(status)
    }
}

impl State {
    /// Decides on a destination that no granted address covers. A relay goes on in this thread.
    fn connect(self: &Arc<Self>, request: &Connect, socket: OwnedFd, reply_to: OwnedFd) {
        let Connect { to, is_udp, .. } = *request;
        let failed = |error: io::Error| {
            Reply::Failed(
                Errno::from_io_error(&error)
                    .unwrap_or(Errno::TIMEDOUT)
                    .raw_os_error(),
            )
        };
        let reply = if is_udp && self.resolver.stands_for(to) {
            dns::admit(self, request, socket.as_fd()).map_or_else(failed, Reply::Via)
        } else {
            match self.hosts.granted_at(to) {
                // The delegate notes what would be denied.
                Some(host) if self.hosts.is_learning => Reply::Denied { host: Some(host) },
                // That would be QUIC, whose server name we do not read.
                Some(host) if is_udp && is_web(to) => Reply::Denied { host: Some(host) },
                Some(_) if is_udp => Reply::Direct,
                Some(host) => match self.relay.open(to, socket) {
                    Ok(connection) => {
                        broker::answer(reply_to, &Reply::Connected);
                        return connection.run(self, request, &host);
                    }
                    Err(error) => failed(error),
                },
                None => Reply::Denied {
                    host: self.hosts.name_of(to.ip()),
                },
            }
        };
        broker::answer(reply_to, &reply);
    }
}

/// Whether nothing but HTTP or TLS has a reason to go to this port.
fn is_web(address: SocketAddr) -> bool {
    matches!(address.port(), 80 | 443)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let builder = thread::Builder::new().name("limen-broker".into());
    builder.stack_size(256 << 10).spawn(work).map(drop)
}

/// A map that keeps its latest `N` keys.
struct Latest<K, V, const N: usize>(HashMap<K, V>, VecDeque<K>);

impl<K, V, const N: usize> Default for Latest<K, V, N> {
    fn default() -> Self {
        Self(HashMap::new(), VecDeque::new())
    }
}

impl<K: Clone + Eq + Hash, V, const N: usize> Latest<K, V, N> {
    fn insert(&mut self, key: K, value: V) {
        if self.0.insert(key.clone(), value).is_none() {
            self.1.push_back(key);
        }
        if self.1.len() > N {
            self.1.pop_front().and_then(|oldest| self.0.remove(&oldest));
        }
    }

    fn get(&self, key: &K) -> Option<&V> {
        self.0.get(key)
    }
}
