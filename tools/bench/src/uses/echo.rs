//! `examples/event_loop`: an echo server, over TCP on the loopback interface.
//!
//! The server has both ends of each connection, and one message bounces between them. So all that
//! is measured is the server's, and it never sleeps.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::{alloc, iter};

use anyhow::{Result, ensure};
use io_uring::squeue::Flags;
use io_uring::types::Fd;
use io_uring::{IoUring, opcode};
use limen_anycall::{Engine, Routine, routine};
use rustix::event::epoll;

use super::{Job, Round, call};
use crate::clock::time;

const MESSAGES: u32 = 2048;
const MESSAGE: [u8; 64] = *b"Sixty-four bytes that go to and fro until the round has ended...";
const MAX_FDS: usize = 512;
const MAX_EVENTS: usize = 64;
const BUFFER_SIZE: u32 = 4096;
const NOBODY: i32 = -1;

/// `struct client` of `echo.h`.
#[repr(C)]
struct Client {
    start: u16,
    end: u16,
    watched: u16,
}

/// `struct server` of `echo.h`.
#[repr(C, align(4096))]
struct Server {
    epoll: i32,
    listener: i32,
    stop: i32,
    serving: i32,
    echoed: u64,
    events: [libc::epoll_event; MAX_EVENTS],
    clients: [Client; MAX_FDS],
    buffers: [[u8; BUFFER_SIZE as usize]; MAX_FDS],
}

pub struct Echo {
    connections: u32,
    server: Box<Server>,
}

/// Both ends of a new connection, with the message on its way.
fn connection(listener: &TcpListener) -> Result<[TcpStream; 2]> {
    let ends = [
        TcpStream::connect(listener.local_addr()?)?,
        listener.accept()?.0,
    ];
    for end in &ends {
        end.set_nodelay(true)?;
        ensure!(slot(end) < MAX_FDS, "too many descriptors are open");
    }
    (&ends[0]).write_all(&MESSAGE)?;
    Ok(ends)
}

fn slot(end: &TcpStream) -> usize {
    end.as_raw_fd().unsigned_abs() as usize
}

/// Checks that a connection has the message, once and unchanged.
fn check(ends: &[TcpStream]) -> Result<()> {
    let mut found = Vec::new();
    for end in ends {
        end.set_nonblocking(false)?;
        end.shutdown(std::net::Shutdown::Write)?;
    }
    for mut end in ends {
        end.read_to_end(&mut found)?;
    }
    ensure!(found == MESSAGE, "a message was lost or changed");
    Ok(())
}

impl Echo {
    pub fn new(connections: u32) -> Self {
        let layout = alloc::Layout::new::<Server>();
        // SAFETY: the layout is the box's, and zeros are valid as a server has only integers. It is
        // too large to pass through the stack.
        let server = unsafe {
            let memory = alloc::alloc_zeroed(layout);
            if memory.is_null() {
                alloc::handle_alloc_error(layout);
            }
            Box::from_raw(memory.cast())
        };
        Self {
            connections,
            server,
        }
    }

    fn by_routine(&mut self, engine: Engine, ends: &[TcpStream]) -> Result<Round> {
        let (epoll, server) = (
            epoll::create(epoll::CreateFlags::CLOEXEC)?,
            &mut *self.server,
        );
        (server.epoll, server.echoed) = (epoll.as_raw_fd(), 0);
        [server.listener, server.stop, server.serving] = [NOBODY; 3];
        for end in ends {
            end.set_nonblocking(true)?;
            let data = epoll::EventData::new_u64(slot(end) as u64);
            epoll::add(&epoll, end, data, epoll::EventFlags::IN)?;
            server.clients[slot(end)].watched = libc::EPOLLIN.try_into()?;
        }
        let args = [
            &raw mut *server as i64,
            (MESSAGES / self.connections).into(),
        ];
        let mut crossings = 0;
        let cost = time(|| {
            // SAFETY: it writes only to the server. It closes a connection only if that fails, and
            // each has its other end here.
            crossings = unsafe { call(routine!(echo), engine, args) }?.crossings;
            Ok(())
        })?;
        Ok(Round {
            cost,
            units: server.echoed as f64 / MESSAGE.len() as f64,
            crossings: crossings as f64,
        })
    }

    /// Each end waits in a `recv`. Its answer and the next `recv` go in together.
    fn by_uring(&mut self, ends: &[TcpStream]) -> Result<Round> {
        let mut ring: IoUring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .build(4 * self.connections)?;
        let buffers = self.server.buffers.as_mut_ptr();
        let buffer = |index: usize| buffers.wrapping_add(index).cast::<u8>();
        let fd = |index: usize| Fd(ends[index].as_raw_fd());
        let receive = |index: usize| {
            let entry = opcode::Recv::new(fd(index), buffer(index), BUFFER_SIZE);
            entry.build().user_data(index as u64)
        };
        let (submitter, mut queue, mut completions) = ring.split();
        for index in 0..ends.len() {
            // SAFETY: each end has a buffer of its own, which outlives the ring.
            unsafe { queue.push(&receive(index)) }?;
        }
        let (mut messages, mut crossings) = (0, 0);
        let cost = time(|| {
            while messages < MESSAGES {
                queue.sync();
                submitter.submit_and_wait(1)?;
                crossings += 1;
                queue.sync();
                completions.sync();
                for done in &mut completions {
                    let (index, len) = (usize::try_from(done.user_data())?, done.result());
                    ensure!(len.try_into() == Ok(MESSAGE.len()), "io_uring gave {len}");
                    let send = opcode::Send::new(fd(index), buffer(index), len.unsigned_abs());
                    let send = send.build().flags(Flags::IO_LINK | Flags::SKIP_SUCCESS);
                    // SAFETY: as above, and the link keeps the two from using the buffer at once.
                    unsafe { queue.push_multiple(&[send, receive(index)]) }?;
                    messages += 1;
                }
                completions.sync();
            }
            Ok(())
        })?;
        // The last answers were never submitted, so each message is in a buffer.
        for index in (0..ends.len()).step_by(2) {
            let has_it = |index: usize| self.server.buffers[index].starts_with(&MESSAGE);
            ensure!(has_it(index) && has_it(index + 1), "a message was changed");
        }
        Ok(Round {
            cost,
            units: messages.into(),
            crossings: crossings.into(),
        })
    }
}

impl Job for Echo {
    fn name(&self) -> String {
        format!("echo-{}", self.connections)
    }

    fn unit(&self) -> &'static str {
        "a message"
    }

    fn routine(&self) -> &'static Routine {
        routine!(echo)
    }

    fn round(&mut self, engine: Engine) -> Result<Round> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let all = iter::repeat_with(|| connection(&listener)).take(self.connections as usize);
        let all = all.collect::<Result<Vec<_>>>()?;
        if engine == Engine::Uring {
            return self.by_uring(all.as_flattened());
        }
        let round = self.by_routine(engine, all.as_flattened())?;
        all.iter().try_for_each(|ends| check(ends))?;
        Ok(round)
    }
}
