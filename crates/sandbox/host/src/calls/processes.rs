//! Calls about the run's processes. No other can be named.

use limen_policy::ids::Status;
use limen_protocol::request::{self, ProcessQuery};
use limen_protocol::{join, size};
use rustix::io::Errno;

use super::Call;
use crate::containment::relay;
use crate::fault::{Result, fail};
use crate::rpc::{self, Method};
use crate::sys::{self, word};

impl Call<'_> {
    pub(super) fn stop(&self, request::Stop { signal }: request::Stop) -> Result<()> {
        if !sys::is_stop_signal(signal) {
            return fail(Errno::INVAL);
        }
        rpc::call(Method::Signal, &[word(signal)])?;
        Ok(())
    }

    pub(super) fn prepare_fork(&self, _: request::PrepareFork) -> Result<()> {
        self.process.prepare_child()
    }

    /// The host's pid and status of one of the run's processes, or for 0 of this one.
    pub(super) fn member(&self, pid: i32) -> Result<(i32, Status)> {
        let (ids, own) = (&self.view().ids, self.view().sandbox_pid);
        let pid = if pid == 0 { own } else { ids.real(pid) };
        let status = if pid == own {
            Status::of(pid)
        } else {
            ids.member(pid)
        };
        Ok((pid, status.ok_or(Errno::SRCH)?))
    }

    /// The host's pids of the run's processes in a group, or for 0 in this one's.
    pub(super) fn group_members(&self, group: i32) -> Result<Vec<i32>> {
        let ids = &self.view().ids;
        let group = if group == 0 {
            self.status()?.group
        } else {
            ids.real_group(group)
        };
        let members = ids.members().into_iter().filter(|it| it.1.group == group);
        Ok(members.map(|it| it.0).collect())
    }

    /// As in Linux, it succeeds if it reaches anyone. We have the sender's user, so the kernel
    /// decides whom that may signal.
    pub(super) fn kill(&self, args: request::Kill) -> Result<()> {
        let (ids, own) = (&self.view().ids, self.view().sandbox_pid);
        let targets = match args.pid {
            _ if !(0..=64).contains(&args.signal) => return fail(Errno::INVAL),
            // Only the kernel gives the other codes.
            _ if !(-0xff..=0).contains(&args.code) => return fail(Errno::PERM),
            1.. => vec![ids.real(args.pid)],
            -1 => ids
                .members()
                .into_iter()
                .map(|it| it.0)
                .filter(|&it| it != own)
                .collect(),
            group => self.group_members(group.checked_neg().ok_or(Errno::SRCH)?)?,
        };
        let sender = join(own.unsigned_abs(), rustix::process::getuid().as_raw());
        let send = |pid| relay(ids, pid, [args.signal, args.code], [sender, args.value]);
        // Our own sandbox comes last, as it may not outlive the signal.
        let (own, others): (Vec<_>, _) = targets.into_iter().partition(|&pid| pid == own);
        let mut outcome = Err(Errno::SRCH);
        for sent in others.into_iter().chain(own).map(send) {
            if sent != Err(Errno::SRCH) {
                outcome = outcome.or(sent);
            }
        }
        Ok(outcome?)
    }

    pub(super) fn query_process(&self, args: request::QueryProcess) -> Result<usize> {
        let status = self.member(args.pid)?.1;
        Ok(size(word(self.view().ids.shown(match args.what {
            ProcessQuery::Group => status.group,
            ProcessQuery::Session => status.session,
        }))))
    }

    pub(super) fn check_group(
        &self,
        request::CheckGroup { group }: request::CheckGroup,
    ) -> Result<()> {
        let ids = &self.view().ids;
        Ok(ids
            .has_group(ids.real_group(group))
            .then_some(())
            .ok_or(Errno::PERM)?)
    }

    pub(super) fn shares_files(&self, _: request::SharesFiles) -> Result<usize> {
        Ok(size(rpc::call(Method::SharesFiles, &[])?[0]))
    }
}
