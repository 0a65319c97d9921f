//! The delegates that are alive, as the keeper knows them. The zygote counts as one that serves nobody.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::io::{Errno, Result};

use crate::caller::Ids;
use crate::{containment, sys};

/// How many may wait for their sandbox's first word, if processes are limited.
const UNCLAIMED: usize = 16;

/// The process that a delegate serves.
pub struct Served {
    pub pid: i32,
    pub pidfd: Rc<OwnedFd>,
    /// The delegate's own pid.
    delegate: i32,
}

impl Served {
    pub fn signal(&self, signal: i32) -> Result<()> {
        sys::signal(&self.pidfd, signal)
    }

    pub fn has_ended(&self) -> bool {
        sys::has_ended(&self.pidfd)
    }
}

pub struct Delegate {
    pub rpc_socket: OwnedFd,
    pub served: Option<Served>,
    /// The nearest one that it is a copy of, and that has not ended.
    ancestor: Option<i32>,
}

/// Each goes by a token, which is not negative.
#[derive(Default)]
pub struct Delegates {
    pub all: HashMap<i32, Delegate>,
    last_token: i32,
    /// One has sent a file that another may take for its own alone.
    pub has_passed: bool,
}

impl Delegates {
    /// `Method::Admit`. Gives the new one's token.
    pub fn admit(
        &mut self,
        rpc_socket: OwnedFd,
        ancestor: Option<i32>,
        limit: Option<u32>,
    ) -> Result<i32> {
        let unclaimed = || self.all.values().filter(|it| it.served.is_none()).count();
        if limit.is_some_and(|limit| unclaimed() > limit as usize + UNCLAIMED) {
            return Err(Errno::AGAIN);
        }
        while self.all.contains_key(&self.last_token) {
            self.last_token = self.last_token.checked_add(1).unwrap_or(0);
        }
        let delegate = Delegate {
            rpc_socket,
            served: None,
            ancestor,
        };
        self.all.insert(self.last_token, delegate);
        Ok(self.last_token)
    }

    /// `Method::Serves`.
    pub fn assign(&mut self, token: i32, ids: &Ids, [pid, delegate]: [i32; 2]) -> Result<()> {
        if self.served().any(|it| it.pid == pid && !it.has_ended()) {
            return Err(Errno::BUSY);
        }
        let pidfd = containment::open_member(ids, pid).ok_or(Errno::SRCH)?;
        let asker = self.all.get_mut(&token).ok_or(Errno::SRCH)?;
        asker.served = Some(Served {
            pid,
            pidfd: Rc::new(pidfd),
            delegate,
        });
        Ok(())
    }

    fn served(&self) -> impl Iterator<Item = &Served> {
        self.all.values().filter_map(|it| it.served.as_ref())
    }

    /// `Method::SandboxOf`.
    pub fn sandbox_of(&self, delegate: i32) -> Result<i32> {
        let served = self.served().find(|it| it.delegate == delegate);
        served.map(|it| it.pid).ok_or(Errno::SRCH)
    }

    /// `Method::SharesFiles`.
    pub fn shares_files(&self, token: i32) -> bool {
        self.has_passed || self.all.values().any(|it| it.ancestor == Some(token))
    }

    /// Signals those that only send what an ended process has left.
    pub fn signal_lingering(&self, signal: i32) {
        for served in self.served().filter(|it| it.has_ended()) {
            // Its socket is open, so it has not ended, or only just.
            sys::kill(served.delegate, signal);
        }
    }

    pub fn remove(&mut self, token: i32) -> Option<Delegate> {
        let delegate = self.all.remove(&token)?;
        for other in self
            .all
            .values_mut()
            .filter(|it| it.ancestor == Some(token))
        {
            other.ancestor = delegate.ancestor;
        }
        Some(delegate)
    }
}
