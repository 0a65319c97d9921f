//! The attestation service: a thread of `limen run` that gets the enclave its quotes, and carries
//! messages between the enclave and its owner. It sees nothing secret, and nobody trusts it.
//!
//! It does not trust the enclave either, whose program can send it anything.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use limen_dcap::QuotingEnclave;
use limen_policy::say::say;
use limen_protocol::service::{Ask, CONNECTIONS, DONE, FAILED, MAILBOX, Stage};
use rustix::net::{
    AddressFamily, SendFlags, Shutdown, SocketFlags, SocketType, send, shutdown, socketpair,
};
use sgx_isa::Report;

/// How long the enclave is kept waiting for an owner before it can look for signals again.
const TURN: Duration = Duration::from_millis(100);
/// How long a connection may take over its greeting, which is due at once.
const GREETING: Duration = Duration::from_secs(10);
/// How long it may take over any other message. The owner may be fetching collateral.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Sends a message of the exchange: two bytes of length, the high one first, and then its bytes.
pub fn write_message(mut stream: &TcpStream, message: &[u8]) -> io::Result<()> {
    let len = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.set_write_timeout(Some(GREETING))?;
    stream.write_all(&[&len.to_be_bytes(), message].concat())
}

/// Receives one, all of it within the given time.
pub fn read_message(mut stream: &TcpStream, time: Duration) -> io::Result<Vec<u8>> {
    let deadline = Instant::now() + time;
    let mut fill = |mut rest: &mut [u8]| {
        while !rest.is_empty() {
            let left = deadline.checked_duration_since(Instant::now());
            stream.set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
            match stream.read(rest) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => rest = &mut rest[count..],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                Err(error) => return Err(error),
            }
        }
        io::Result::Ok(())
    };
    let mut len = [0; 2];
    fill(&mut len)?;
    let mut message = vec![0; u16::from_be_bytes(len).into()];
    fill(&mut message).map(|()| message)
}

/// A message for the enclave, as [`Ask::Receive`] gives it, and where its answer goes.
struct Arrival(Vec<u8>, TcpStream, SyncSender<()>);

/// Serves one connection at a time, until the listener is shut down.
fn take_connections(number: u8, listener: &TcpListener, arrivals: &Sender<Arrival>) {
    let converse = |stream: TcpStream| -> Result<()> {
        for (stage, time) in [(Stage::Greeting, GREETING), (Stage::Delivery, PATIENCE)] {
            let message = [&[number, stage as u8], &read_message(&stream, time)?[..]].concat();
            let (answered, answer) = sync_channel(1);
            arrivals.send(Arrival(message, stream.try_clone()?, answered))?;
            answer.recv()?;
        }
        Ok(())
    };
    for stream in listener.incoming() {
        match stream {
            // A failure concerns that connection alone, whose other end sees it close.
            Ok(stream) => _ = converse(stream),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => thread::sleep(TURN),
        }
    }
}

/// The connections of those who claim to be the owner.
struct Owners {
    listener: TcpListener,
    arrivals: Receiver<Arrival>,
    /// What the enclave was given last.
    unanswered: Option<Arrival>,
}

impl Owners {
    fn new(listener: TcpListener) -> io::Result<Self> {
        let (sender, arrivals) = channel();
        for number in 0..CONNECTIONS {
            let (listener, sender) = (listener.try_clone()?, sender.clone());
            thread::Builder::new().spawn(move || take_connections(number, &listener, &sender))?;
        }
        Ok(Self {
            listener,
            arrivals,
            unanswered: None,
        })
    }
}

pub struct Service {
    socket: OwnedFd,
    quoting: Box<dyn QuotingEnclave>,
    listener: Option<TcpListener>,
    owners: Option<Owners>,
}

impl Drop for Service {
    fn drop(&mut self) {
        // Other processes of the run have the socket too, so closing it would not do.
        let _ = shutdown(&self.socket, Shutdown::Both);
    }
}

impl Service {
    /// Also gives the runner's end of its socket.
    pub fn new(
        quoting: Box<dyn QuotingEnclave>,
        listener: Option<TcpListener>,
    ) -> io::Result<(Self, OwnedFd)> {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
        let (socket, theirs) = socketpair(family, SocketType::SEQPACKET, flags, None)?;
        let service = Self {
            socket,
            quoting,
            listener,
            owners: None,
        };
        Ok((service, theirs))
    }

    fn owners(&mut self) -> Result<&mut Owners> {
        if let Some(listener) = self.listener.take() {
            let address = listener.local_addr()?;
            self.owners = Some(Owners::new(listener)?);
            say(format_args!("waiting for `limen attest` at {address}"));
        }
        self.owners.as_mut().context("no owner is awaited")
    }

    fn answer(&mut self, request: &[u8]) -> Result<Vec<u8>> {
        let (&number, bytes) = request.split_first().context("a request is empty")?;
        match Ask::ALL.get(usize::from(number)) {
            Some(Ask::Target) => return Ok(AsRef::<[u8]>::as_ref(&self.quoting.target()?).into()),
            Some(Ask::Quote) => {
                let report = Report::try_copy_from(bytes).context("a report is malformed")?;
                return self.quoting.quote(&report);
            }
            Some(Ask::Receive) => {
                let owners = self.owners()?;
                owners.unanswered = None;
                owners.unanswered = owners.arrivals.recv_timeout(TURN).ok();
                let message = owners.unanswered.as_ref().map(|it| it.0.clone());
                return Ok(message.unwrap_or_default());
            }
            Some(Ask::Answer) => {
                let arrival = self.owners()?.unanswered.take();
                let Arrival(_, stream, answered) = arrival.context("nothing awaits an answer")?;
                write_message(&stream, bytes)?;
                answered.send(())?;
            }
            Some(Ask::Close) => {
                // This also ends the threads that wait for a connection.
                shutdown(&self.owners()?.listener, Shutdown::Both)?;
                self.owners = None;
            }
            None => bail!("there is no request {number}"),
        }
        Ok(Vec::new())
    }

    /// Without a thread the service is dropped, and the enclave hears that it has ended.
    pub fn start(self) {
        let _ = thread::Builder::new().spawn(|| self.serve());
    }

    /// Answers requests until the runner has gone.
    fn serve(mut self) {
        let mut request = vec![0; MAILBOX];
        let next = |socket: &OwnedFd, to: &mut [u8]| {
            rustix::io::retry_on_intr(|| rustix::io::read(socket, &mut *to))
        };
        while let Ok(len @ 1..) = next(&self.socket, &mut request) {
            let answer = self.answer(&request[..len]).and_then(|bytes| {
                ensure!(bytes.len() < MAILBOX, "an answer is too large");
                Ok([&[DONE], &bytes[..]].concat())
            });
            let failure = |error| [&[FAILED], format!("{error:#}").as_bytes()].concat();
            let _ = send(
                &self.socket,
                &answer.unwrap_or_else(failure),
                SendFlags::NOSIGNAL,
            );
        }
    }
}
