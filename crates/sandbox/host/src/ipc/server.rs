//! The keeper's side.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use limen_ipc::{Answer, Call, Namespace, Request, WOULD_BLOCK};
use limen_policy::ids::Ids;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::RecvFlags;

use super::resources::{Notice, Resources};
use super::{MAX_PACKET, decode_caller, receive, send};
use crate::sys;

/// The token of the set of watched processes. A connection's token is its calls' ticket.
const EXITS: u64 = 0;

struct Connection {
    socket: OwnedFd,
    /// A pidfd of the process whose calls come on it.
    caller: Rc<OwnedFd>,
}

pub struct Server {
    namespace: Namespace<Resources>,
    set: OwnedFd,
    connections: HashMap<u64, Connection>,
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

    pub fn accept(&mut self, socket: OwnedFd, caller: Rc<OwnedFd>) -> Result<()> {
        self.accepted += 1;
        epoll::add(
            &self.set,
            &socket,
            EventData::new_u64(self.accepted),
            EventFlags::IN,
        )?;
        self.connections
            .insert(self.accepted, Connection { socket, caller });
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
                let connection = self.connections.remove(&token);
                connection.inspect(|it| _ = epoll::delete(&self.set, &it.socket));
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
        let Some(Connection { socket, caller }) = self.connections.get(&ticket) else {
            return Ok(());
        };
        let (packet, descriptors) = receive(socket, &mut self.buffer, RecvFlags::DONTWAIT)?;
        let Some((call, rest)) = Call::decode(packet) else {
            self.namespace.cancel(ticket);
            return Ok(());
        };
        // A delegate outlives its process. A late call could take a semaphore or a message that
        // was given after the death, by one who had waited for that.
        if sys::has_ended(caller) {
            self.answer(ticket, Err(limen_ipc::Errno::ESRCH));
            return Ok(());
        }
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
        let Some(Connection { socket, .. }) = self.connections.get(&ticket) else {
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

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use limen_ipc::{Caller, command};
    use limen_policy::packet;
    use rustix::process::{Pid, PidfdFlags, pidfd_open};

    use super::*;
    use crate::ipc::encode_caller;

    struct Client(OwnedFd, Caller);

    impl Client {
        fn new(server: &mut Server, pid: u32) -> Self {
            let process = Pid::from_raw(pid.try_into().unwrap()).unwrap();
            let pidfd = pidfd_open(process, PidfdFlags::empty()).unwrap();
            let (own, theirs) = packet::pair().unwrap();
            server.accept(theirs, Rc::new(pidfd)).unwrap();
            let caller = Caller {
                pid,
                ..Caller::default()
            };
            Self(own, caller)
        }

        /// The call's result, or `None` if it waits.
        fn call(&self, server: &mut Server, call: Call, data: &[u8]) -> Option<i64> {
            let (call, caller) = (call.encode(), encode_caller(&self.1, true));
            send(&self.0, &[call.as_flattened(), &caller, data], &[]).unwrap();
            server.serve();
            let mut answer = [0; 8];
            receive(&self.0, &mut answer, RecvFlags::DONTWAIT).ok()?;
            Some(i64::from_ne_bytes(answer))
        }
    }

    #[test]
    fn a_call_that_arrives_after_its_process_has_died_takes_no_semaphore() {
        let ids = Ids {
            pid: 0,
            parent: 0,
            group: 0,
            session: 0,
            keeper: 0,
            first: 0,
        };
        let server = &mut Server::new(ids).unwrap();
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let [survivor, victim] = [std::process::id(), child.id()].map(|it| Client::new(server, it));
        let get = Call::SemGet {
            key: 0,
            count: 1,
            flags: 0o600,
        };
        let id = survivor.call(server, get, &[]).unwrap().try_into().unwrap();
        let mut add = |client: &Client, amount: i16| {
            let sembuf = [0, amount, 0].map(i16::to_ne_bytes);
            client.call(server, Call::SemOp { id }, sembuf.as_flattened())
        };
        assert_eq!(add(&survivor, 1), Some(0));
        assert_eq!(add(&victim, -1), Some(0));

        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(add(&survivor, 1), Some(0));
        assert_eq!(add(&victim, -1), Some((-libc::ESRCH).into()));
        let value = Call::SemCtl {
            id,
            number: 0,
            command: command::GETVAL,
            value: 0,
        };
        assert_eq!(survivor.call(server, value, &[]), Some(1));
    }
}
