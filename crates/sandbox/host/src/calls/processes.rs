//! Calls about the run's processes. No other can be named.

use std::sync::atomic::Ordering::Relaxed;

use libc::{P_ALL, P_PGID, P_PID, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU};
use limen_protocol::layout::Setting;
use limen_protocol::reply::Waited;
use limen_protocol::request::{self, ProcessQuery};
use limen_protocol::{size, split};

use rustix::io::Errno;

use super::Call;
use crate::fault::{Result, fail};
use crate::rpc::{self, Method, Target};
use crate::sys::{self, input, int, output, word};

fn own_pid() -> i32 {
    int(std::process::id().into())
}

fn need_known(target: Target, id: i32) -> rustix::io::Result<()> {
    rpc::call(Method::Exists, &[target as u64, word(id)]).map(drop)
}

impl Call<'_> {
    pub(super) fn stop(
        &self,
        request::Stop {
            signal,
            is_from_host,
        }: request::Stop,
    ) -> Result<()> {
        if !matches!(signal, SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU) {
            return fail(Errno::INVAL);
        }
        // A `SIGCONT` may have overtaken it.
        self.process.take_signals();
        if !(is_from_host && self.process.inbox.was_continued.load(Relaxed)) {
            self.process.stop(signal);
        }
        Ok(())
    }

    pub(super) fn prepare_fork(&self, _: request::PrepareFork) -> Result<()> {
        self.process.prepare_child()
    }

    /// The host's pid for one of the run's processes, or for 0.
    fn member(&self, pid: i32) -> Result<i32> {
        let pid = self.view().ids.real(pid);
        if pid == 0 || pid == own_pid() {
            return Ok(own_pid());
        }
        need_known(Target::Process, pid)?;
        Ok(pid)
    }

    /// The host's id for a process group, or for 0.
    fn group(&self, group: i32) -> Result<i32> {
        Ok(match group {
            0 => self.view().ids.job_or(sys::group_of(0)?),
            _ => self.view().ids.real_group(group),
        })
    }

    pub(super) fn wait(&self, args: request::Wait) -> Result<Waited> {
        let (kind, id, options) = (args.id_type, args.id, int(args.options.into()));
        let id = match kind {
            P_ALL | P_PID => id,
            P_PGID if id >= 0 => self.group(id)?,
            _ => return fail(Errno::INVAL),
        };
        let mut info = [0i32; 32];
        let args = [
            kind.into(),
            word(id),
            output(&mut info),
            word(options | libc::WNOHANG),
        ];
        // SAFETY: it writes a `siginfo_t`.
        unsafe { sys::call(libc::SYS_waitid, args) }?;
        let [_, _, code, _, pid, user, status, ..] = info.map(|field| split(word(field)).0);
        let is_gone = pid != 0 && code <= libc::CLD_DUMPED as u32 && options & libc::WNOWAIT == 0;
        let [time, resident, _] = match is_gone {
            true => rpc::call(Method::Reaped, &[pid.into()])?,
            false => [0; 3],
        };
        // As in Linux, `SIGCHLD` comes first.
        self.process.take_signals();
        Ok(Waited {
            pid,
            code,
            status,
            uid: user,
            max_rss: split(resident).0,
            cpu_time: time,
        })
    }

    pub(super) fn auto_reap(&self, request::AutoReap { is_on }: request::AutoReap) -> Result<()> {
        let action = [0, word(if is_on { libc::SA_NOCLDWAIT } else { 0 }), 0, 0];
        let args = [word(libc::SIGCHLD), input(&action), 0, 8];
        // SAFETY: that is the kernel's `struct sigaction`, with no handler.
        unsafe { sys::call(libc::SYS_rt_sigaction, args) }?;
        Ok(())
    }

    pub(super) fn kill(&self, args: request::Kill) -> Result<()> {
        let request::Kill {
            pid,
            signal,
            code,
            value,
        } = args;
        let (target, id) = match pid {
            _ if !(0..=64).contains(&signal) => return fail(Errno::INVAL),
            // Only the kernel gives the other codes.
            _ if code > 0 => return fail(Errno::PERM),
            1.. => (Target::Process, self.view().ids.real(pid)),
            -1 => (Target::Others, 0),
            _ => (
                Target::Group,
                self.group(pid.checked_neg().ok_or(Errno::SRCH)?)?,
            ),
        };
        let user = rustix::process::geteuid().as_raw().into();
        let words = [
            target as u64,
            word(id),
            word(signal),
            word(code),
            value,
            user,
        ];
        rpc::call(Method::Kill, &words)?;
        Ok(())
    }

    pub(super) fn query_process(&self, args: request::QueryProcess) -> Result<usize> {
        let (ids, pid) = (&self.view().ids, self.member(args.pid)?);
        Ok(size(word(match args.what {
            ProcessQuery::Group => ids.shown_group(sys::group_of(pid)?),
            ProcessQuery::Session => ids.shown(sys::session_of(pid)?),
            ProcessQuery::SharesFiles => int(rpc::call(Method::SharesFiles, &[])?[0]),
            ProcessQuery::ParentPid => ids.own()[1],
            ProcessQuery::Pid => ids.shown(pid),
        })))
    }

    pub(super) fn set_group(
        &self,
        request::SetGroup { pid, group }: request::SetGroup,
    ) -> Result<()> {
        if group < 0 {
            return fail(Errno::INVAL);
        }
        let (ids, pid) = (&self.view().ids, self.member(pid)?);
        let group = ids.real_group(if group == 0 { ids.shown(pid) } else { group });
        if pid == ids.first && ids.session == ids.pid {
            return fail(Errno::PERM);
        }
        if pid == ids.first && pid == own_pid() && group == self.group(0)? {
            return Ok(());
        }
        // In a group outside the run it could read the terminal from the background.
        if group != pid && group != ids.group {
            need_known(Target::Group, group).map_err(|_| Errno::PERM)?;
        }
        sys::set_group(pid, group)?;
        Ok(())
    }

    pub(super) fn set_session(&self, _: request::SetSession) -> Result<()> {
        let [pid, _, group, _] = self.view().ids.own();
        if pid == group {
            return fail(Errno::PERM);
        }
        rustix::process::setsid()?;
        let has_own_sched_group = self.process.run.has_autogroup;
        self.process
            .has_own_sched_group
            .store(has_own_sched_group, Relaxed);
        self.process
            .region
            .setting(Setting::OwnSchedGroup)
            .store(has_own_sched_group.into(), Relaxed);
        Ok(())
    }
}
