//! A load of one request, repeated over many connections. It does as little as a client can, so
//! that the server sets the pace.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};

/// As many as redis-benchmark has.
const CONNECTIONS: usize = 50;
const HANG_TIMEOUT: Timespec = Timespec {
    tv_sec: 60,
    tv_nsec: 0,
};

/// A request, and how each reply to it starts and ends. The end occurs nowhere else in a reply.
pub struct Exchange {
    pub request: Vec<u8>,
    pub start: &'static [u8],
    pub end: &'static [u8],
}

struct Connection {
    stream: TcpStream,
    reply: Vec<u8>,
    len: usize,
}

impl Connection {
    /// Reads what has come. True if the reply is whole.
    fn receive(&mut self, exchange: &Exchange) -> Result<bool> {
        let len = self.stream.read(&mut self.reply[self.len..])?;
        ensure!(len > 0, "the server closed a connection");
        self.len += len;
        let (reply, start) = (&self.reply[..self.len], exchange.start);
        ensure!(
            reply.starts_with(start) || start.starts_with(reply),
            "the server replied {}",
            reply[..reply.len().min(40)].escape_ascii()
        );
        let is_whole = reply.ends_with(exchange.end);
        if is_whole {
            self.len = 0;
        }
        Ok(is_whole)
    }
}

pub struct Client {
    connections: Vec<Connection>,
    epoll: rustix::fd::OwnedFd,
}

impl Client {
    /// No reply may have more than `longest` bytes.
    pub fn connect(address: SocketAddr, longest: usize) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let mut connections = Vec::new();
        for index in 0..CONNECTIONS {
            let stream = TcpStream::connect(address)?;
            stream.set_nodelay(true)?;
            let data = epoll::EventData::new_u64(index as u64);
            epoll::add(&epoll, &stream, data, epoll::EventFlags::IN)?;
            let (reply, len) = (vec![0; longest], 0);
            connections.push(Connection { stream, reply, len });
        }
        Ok(Self { connections, epoll })
    }

    /// Keeps one request open on each connection for that long. Gives how many were answered,
    /// and the seconds until the last was.
    pub fn load(&mut self, exchange: &Exchange, span: Duration) -> Result<(f64, f64)> {
        let start = Instant::now();
        for connection in &mut self.connections {
            connection.stream.write_all(&exchange.request)?;
        }
        let (mut sent, mut answered) = (CONNECTIONS, 0);
        let mut events = Vec::with_capacity(CONNECTIONS);
        while answered < sent {
            let count = epoll::wait(
                &self.epoll,
                spare_capacity(&mut events),
                Some(&HANG_TIMEOUT),
            )?;
            ensure!(count > 0, "the server hangs");
            let goes_on = start.elapsed() < span;
            for event in events.drain(..) {
                let connection = &mut self.connections[usize::try_from(event.data.u64())?];
                if connection.receive(exchange)? {
                    answered += 1;
                    if goes_on {
                        connection.stream.write_all(&exchange.request)?;
                        sent += 1;
                    }
                }
            }
        }
        Ok((answered as f64, start.elapsed().as_secs_f64()))
    }
}
