//! Calls about the run's processes. No other can be named.

use std::sync::atomic::Ordering::Relaxed;

use libc::{P_ALL, P_PGID, P_PID, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU};
use limen_protocol::call::Relative;
use limen_protocol::layout::{BUFFER, Setting};
use limen_protocol::{join, size, split};
use rustix::io::Errno;

use super::{Answer, Call, done, value};
use crate::fault::{Result, fail};
use crate::keeper::link::{self, Verb, Whom};
use crate::say::escaped;
use crate::sys::{self, input, int, lock, output, word};
use limen_policy::view::Image;

/// The most bytes in a process's name.
const NAME: usize = 15;

fn own_pid() -> i32 {
    int(std::process::id().into())
}

fn need_known(whom: Whom, id: i32) -> rustix::io::Result<()> {
    link::ask(Verb::Knows, &[whom as u64, word(id)]).map(drop)
}

impl Call<'_> {
    pub(super) fn stop(&self, signal: i32, is_from_host: bool) -> Result<Answer> {
        if !matches!(signal, SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU) {
            return fail(Errno::INVAL);
        }
        // A `SIGCONT` may have overtaken it.
        self.process.take_signals();
        if !(is_from_host && self.process.inbox.was_continued.load(Relaxed)) {
            self.process.stop(signal);
        }
        done()
    }

    pub(super) fn exec(&self, name_len: u64, line_len: u64) -> Result<Answer> {
        let name_len = size(name_len).min(NAME);
        *lock(&self.view().image) = Image {
            program: self.view().path_of(self.handle()?)?,
            name: escaped(&self.copy(0, name_len)),
            command_line: self.copy(name_len, size(line_len).min(BUFFER - NAME)),
        };
        done()
    }

    /// The host's pid for one of the run's processes, or for 0.
    fn member(&self, pid: i32) -> Result<i32> {
        let pid = self.view().ids.real(pid);
        if pid == 0 || pid == own_pid() {
            return Ok(own_pid());
        }
        need_known(Whom::Process, pid)?;
        Ok(pid)
    }

    /// The host's id for a process group, or for 0.
    fn group(&self, group: i32) -> Result<i32> {
        Ok(match group {
            0 => self.view().ids.job_or(sys::group_of(0)?),
            _ => self.view().ids.real_group(group),
        })
    }

    pub(super) fn wait(&self, kind: u32, id: i32, options: i32) -> Result<Answer> {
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
            true => link::ask(Verb::Reaped, &[pid.into()])?,
            false => [0; 3],
        };
        // As in Linux, `SIGCHLD` comes first.
        self.process.take_signals();
        let extra = [join(code, status), join(user, split(resident).0), time, 0];
        Ok(Answer {
            value: pid.into(),
            extra,
        })
    }

    pub(super) fn auto_reap(&self, on: bool) -> Result<Answer> {
        let action = [0, word(if on { libc::SA_NOCLDWAIT } else { 0 }), 0, 0];
        let args = [word(libc::SIGCHLD), input(&action), 0, 8];
        // SAFETY: that is the kernel's `struct sigaction`, with no handler.
        unsafe { sys::call(libc::SYS_rt_sigaction, args) }?;
        done()
    }

    pub(super) fn kill(&self, pid: i32, signal: i32, code: i32, value: u64) -> Result<Answer> {
        let (whom, id) = match pid {
            _ if !(0..=64).contains(&signal) => return fail(Errno::INVAL),
            // Only the kernel gives the other codes.
            _ if code > 0 => return fail(Errno::PERM),
            1.. => (Whom::Process, self.view().ids.real(pid)),
            -1 => (Whom::Others, 0),
            _ => (
                Whom::Group,
                self.group(pid.checked_neg().ok_or(Errno::SRCH)?)?,
            ),
        };
        let user = rustix::process::geteuid().as_raw().into();
        let words = [whom as u64, word(id), word(signal), word(code), value, user];
        link::ask(Verb::Kill, &words)?;
        done()
    }

    pub(super) fn relative(&self, which: u64, pid: i32) -> Result<Answer> {
        let (ids, pid) = (&self.view().ids, self.member(pid)?);
        value(word(match which {
            _ if which == Relative::Group as u64 => ids.shown_group(sys::group_of(pid)?),
            _ if which == Relative::Session as u64 => ids.shown(sys::session_of(pid)?),
            _ if which == Relative::Heir as u64 => int(link::ask(Verb::Heir, &[])?[0]),
            _ if which == Relative::Parent as u64 => ids.own()[1],
            _ => ids.shown(pid),
        }))
    }

    pub(super) fn set_group(&self, pid: i32, group: i32) -> Result<Answer> {
        if group < 0 {
            return fail(Errno::INVAL);
        }
        let (ids, pid) = (&self.view().ids, self.member(pid)?);
        let group = ids.real_group(if group == 0 { ids.shown(pid) } else { group });
        if pid == ids.first && ids.session == ids.pid {
            return fail(Errno::PERM);
        }
        if pid == ids.first && pid == own_pid() && group == self.group(0)? {
            return done();
        }
        // In a stranger's group it could read the terminal from the background.
        if group != pid && group != ids.group {
            need_known(Whom::Group, group).map_err(|_| Errno::PERM)?;
        }
        sys::set_group(pid, group)?;
        done()
    }

    pub(super) fn set_session(&self) -> Result<Answer> {
        let [pid, _, group, _] = self.view().ids.own();
        if pid == group {
            return fail(Errno::PERM);
        }
        rustix::process::setsid()?;
        let is_apart = self.process.run.has_autogroup;
        self.process.is_apart.store(is_apart, Relaxed);
        self.process
            .region
            .setting(Setting::Apart)
            .store(is_apart.into(), Relaxed);
        done()
    }
}
