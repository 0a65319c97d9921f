//! The keeper's side.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use limen_ipc::{Answer, Call, Namespace, Request, WOULD_BLOCK};
use limen_policy::ids::Ids;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::RecvFlags;

use super::resources::{Notice, Resources};
use super::{MAX_PACKET, decode_caller, receive, send};

/// The token of the set of watched processes. A connection's token is its calls' ticket.
const EXITS: u64 = 0;

pub struct Server {
    namespace: Namespace<Resources>,
    set: OwnedFd,
    connections: HashMap<u64, OwnedFd>,
    accepted: u64,
    buffer: Vec<u8>,
}

/// It is readable when [`Server::serve`] has something to do.
impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

impl Server {
    pub fn new(ids: Ids) -> Result<Self> {
        let (resources, set) = (Resources::new(ids)?, epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(
            &set,
            &resources.exits,
            EventData::new_u64(EXITS),
            EventFlags::IN,
        )?;
        Ok(Self {
            namespace: Namespace::new(resources),
            set,
            connections: HashMap::new(),
            accepted: EXITS,
            buffer: vec![0; MAX_PACKET],
        })
    }

    pub fn accept(&mut self, socket: OwnedFd) -> Result<()> {
        self.accepted += 1;
        epoll::add(
            &self.set,
            &socket,
            EventData::new_u64(self.accepted),
            EventFlags::IN,
        )?;
        self.connections.insert(self.accepted, socket);
        Ok(())
    }

    /// Does some of what there is to do, without waiting. Gives the signals that are due.
    pub fn serve(&mut self) -> Vec<Notice> {
        let mut room = [MaybeUninit::uninit(); 32];
        let Ok((events, _)) = epoll::wait(&self.set, &mut room, Some(&Timespec::default())) else {
            return Vec::new();
        };
        for token in events.iter().map(|event| { event.data }.u64()) {
            // First the exits, so that whoever has waited for a process finds its effects undone.
            self.settle();
            if self.read(token).is_err_and(|error| error != Errno::AGAIN) {
                self.namespace.cancel(token);
                let socket = self.connections.remove(&token);
                socket.inspect(|socket| _ = epoll::delete(&self.set, socket));
            }
        }
        self.settle();
        std::mem::take(&mut self.namespace.host.notices)
    }

    /// Takes note of the processes that have ended, and answers the calls that have.
    fn settle(&mut self) {
        while let Some(pid) = self.namespace.host.next_exit() {
            self.namespace.process_exited(pid);
        }
        for (ticket, outcome) in self.namespace.take_finished() {
            self.answer(ticket, outcome);
        }
    }

    fn read(&mut self, ticket: u64) -> Result<()> {
        let Some(socket) = self.connections.get(&ticket) else {
            return Ok(());
        };
        let (packet, descriptors) = receive(socket, &mut self.buffer, RecvFlags::DONTWAIT)?;
        let Some((call, rest)) = Call::decode(packet) else {
            self.namespace.cancel(ticket);
            return Ok(());
        };
        let (caller, may_wait, data) = decode_caller(rest).ok_or(Errno::INVAL)?;
        let request = Request {
            caller,
            call,
            data: data.into(),
            descriptors,
        };
        match self.namespace.call(request, may_wait.then_some(ticket)) {
            Err(WOULD_BLOCK) if may_wait => {}
            outcome => self.answer(ticket, outcome),
        }
        Ok(())
    }

    fn answer(&self, ticket: u64, outcome: limen_ipc::Result<Answer<Resources>>) {
        let Some(socket) = self.connections.get(&ticket) else {
            return;
        };
        let error = |errno: i32| send(socket, &[&(-i64::from(errno)).to_ne_bytes()], &[]);
        // If even an error cannot be sent, the delegate has gone.
        _ = match outcome {
            Ok(Answer {
                value,
                data,
                descriptor,
            }) => {
                let fd = descriptor.as_ref().map(AsFd::as_fd);
                send(socket, &[&value.to_ne_bytes(), &data], fd.as_slice())
                    .or_else(|_| error(libc::ENOMEM))
            }
            Err(errno) => error(errno.into_raw()),
        };
    }
}
