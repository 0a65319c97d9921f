//! Descriptors that stand for the run's processes.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};

use limen_policy::ids::Status;
use limen_protocol::layout::BUFFER;
use limen_protocol::reply::Description;
use limen_protocol::{request, size};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::Call;
use crate::delegate::handle::Handle;
use crate::fault::{Result, fail};
use crate::sys::{self, fd, output, word};

/// `PIDFD_GET_INFO`, for the first version of its structure.
const GET_INFO: u64 = 0xc040_ff0b;
/// `PIDFD_INFO_PID`, `PIDFD_INFO_CREDS` and `PIDFD_INFO_EXIT`. The host's cgroups are not shown.
const SHOWN_INFO: u64 = 0b1011;

/// The number after `name` in a file of /proc that has a value on each line.
pub(super) fn value_in(text: &str, name: &str) -> Option<i64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    rest.split_whitespace().next()?.parse().ok()
}

impl Call<'_> {
    pub(super) fn open_process(&self, args: request::OpenProcess) -> Result<Description> {
        let ids = &self.view().ids;
        let find = || match args.pid {
            0 if Status::of(ids.pid).is_some_and(|it| it.parent == ids.parent) => Ok(ids.parent),
            0 => fail(Errno::SRCH),
            pid => self.member(pid).map(|it| it.0),
        };
        let pid = Pid::from_raw(find()?).ok_or(Errno::SRCH)?;
        let process = pidfd_open(pid, PidfdFlags::NONBLOCK)?;
        // The pid may have passed to a stranger before the descriptor pinned it.
        find()?;
        self.install(args.new, Handle::nameless(process, OFlags::RDWR, None)?)
    }

    fn fdinfo(&self) -> Result<String> {
        let number = self.handle()?.as_fd().as_raw_fd();
        let text = fs::read_to_string(format!("/proc/thread-self/fdinfo/{number}"));
        Ok(text.map_err(|error| sys::errno(&error))?)
    }

    pub(super) fn particulars(&self, _: request::Particulars) -> Result<usize> {
        let show = |line: &str| match value_in(line, "Pid:").map(i32::try_from) {
            Some(Ok(pid)) => Some(format!("Pid:\t{}\n", self.view().ids.shown(pid))),
            _ => line.starts_with("inotify ").then(|| format!("{line}\n")),
        };
        let text: String = self.fdinfo()?.lines().filter_map(show).collect();
        Ok(self.give(text.as_bytes(), BUFFER))
    }

    pub(super) fn process_of(&self, _: request::ProcessOf) -> Result<usize> {
        match value_in(&self.fdinfo()?, "Pid:").map(i32::try_from) {
            Some(Ok(pid @ 1..)) => Ok(size(word(self.view().ids.shown(pid)))),
            Some(_) => fail(Errno::SRCH),
            None => fail(Errno::BADF),
        }
    }

    pub(super) fn process_info(&self, args: request::ProcessInfo) -> Result<()> {
        // No driver must get a request that means something else to it.
        if let Err(crate::fault::Fault::Errno(Errno::BADF)) = self.process_of(request::ProcessOf {})
        {
            return fail(Errno::NOTTY);
        }
        let mut info = [(args.mask & SHOWN_INFO).to_ne_bytes(); 8];
        let words = [fd(self.handle()?), GET_INFO, output(&mut info)];
        // SAFETY: the request has the size of `info` in it.
        unsafe { sys::call(libc::SYS_ioctl, words) }?;
        // The mask and the cgroup come first, and then the thread, its process and its parent.
        (info[0], info[1]) = (
            (u64::from_ne_bytes(info[0]) & SHOWN_INFO).to_ne_bytes(),
            [0; 8],
        );
        let bytes = info.as_flattened_mut();
        for at in [16, 20, 24] {
            self.show_pid(&mut bytes[at..]);
        }
        self.buffer.write(0, bytes);
        Ok(())
    }
}
