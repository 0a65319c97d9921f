//! Serving one sandbox after another. Most programs that ask anything ask little, and a fork for
//! each would cost more than they do.

use std::sync::Arc;

use limen_protocol::layout::SIZE;
use rustix::fs::Mode;
use rustix::process::{Gid, Resource, Rlimit, getgroups, getrlimit, umask};

use super::Process;
use super::fork::Seed;
use crate::sys::{self, output};
use crate::zygote::service;

/// What the kernel keeps for a delegate, and requests can change for good.
#[derive(PartialEq)]
struct Identity {
    ids: [[u32; 3]; 2],
    groups: Option<Vec<Gid>>,
    file_size: Rlimit,
}

impl Identity {
    fn now() -> Self {
        let ids = [libc::SYS_getresuid, libc::SYS_getresgid].map(|call| {
            let mut ids = [0; 3];
            // SAFETY: each argument is an id for the call to write.
            _ = unsafe { sys::call(call, ids.each_mut().map(output)) };
            ids
        });
        Self {
            ids,
            groups: getgroups().ok(),
            file_size: getrlimit(Resource::Fsize),
        }
    }
}

/// What a delegate has from the zygote.
pub struct Pristine {
    identity: Identity,
    umask: Mode,
}

impl Pristine {
    /// Call before the delegate has a sandbox, or a second thread.
    pub fn now() -> Self {
        let mask = umask(Mode::empty());
        umask(mask);
        Self {
            identity: Identity::now(),
            umask: mask,
        }
    }

    /// Drops all that was kept for a sandbox that has ended, and waits for the next one.
    pub fn reuse(&self, ended: Arc<Process>) -> Option<Arc<Process>> {
        if !ended.run.is_direct || self.identity != Identity::now() {
            return None;
        }
        // Each other thread holds a reference.
        let ended = Arc::into_inner(ended)?;
        let (run, policy) = (Arc::clone(&ended.run), Arc::clone(&ended.view.policy));
        let start = ended.region.as_ptr();
        drop(ended);
        // SAFETY: only that value and the threads that served it had the region.
        unsafe { rustix::mm::munmap(start.cast(), SIZE) }.ok()?;
        umask(self.umask);
        let (sandbox, channel) = service::next_sandbox(&run)?;
        let seed = Seed {
            cwd: policy.start.clone(),
            run,
            policy,
            handles: Vec::new(),
            channel,
        };
        Some(seed.grow(Some(sandbox), None))
    }
}
