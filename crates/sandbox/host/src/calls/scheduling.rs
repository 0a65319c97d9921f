//! The priorities, CPUs, limits and usage of the run's processes.
//!
//! Root gets no more here than anyone: what would take a capability is refused before it is tried.

use std::fs;

use limen_protocol::layout::BUFFER;
use limen_protocol::request;
use limen_protocol::scheduling::{MASK, SIZE, Scheduling, is_hosts_limit};
use limen_protocol::split;
use rustix::io::Errno;

use super::Call;
use super::pidfd::value_in;
use crate::fault::{Result, fail};
use crate::sys::{self, input, int, output, word};

const IOPRIO_WHO_PROCESS: u64 = 1;
const MEMBARRIER_CMD_GLOBAL: u64 = 1;

fn affinity_of(thread: u64) -> Result<[u8; MASK]> {
    let mut mask = [0; MASK];
    // SAFETY: it writes at most `MASK` bytes.
    unsafe {
        sys::call(
            libc::SYS_sched_getaffinity,
            [thread, MASK as u64, output(&mut mask)],
        )
    }?;
    Ok(mask)
}

fn scheduling_of(thread: u64) -> Result<Scheduling> {
    let mut priority = 0u32;
    // SAFETY: `sched_getparam` writes one int, and the other calls take numbers.
    unsafe {
        sys::call(libc::SYS_sched_getparam, [thread, output(&mut priority)])?;
        Ok(Scheduling {
            nice: 20
                - int(sys::call(
                    libc::SYS_getpriority,
                    [libc::PRIO_PROCESS.into(), thread],
                )?),
            policy: split(sys::call(libc::SYS_sched_getscheduler, [thread])?).0,
            priority,
            io_priority: split(sys::call(
                libc::SYS_ioprio_get,
                [IOPRIO_WHO_PROCESS, thread],
            )?)
            .0,
            affinity: affinity_of(thread)?,
        })
    }
}

fn apply(thread: u64, new: &Scheduling, nice_limit: u64) -> Result<()> {
    let old = scheduling_of(thread)?;
    if !new.may_follow(&old, nice_limit) {
        return fail(Errno::PERM);
    }
    // SAFETY: two of them read a structure of the size that they expect, and the others take numbers.
    unsafe {
        if new.nice != old.nice {
            sys::call(
                libc::SYS_setpriority,
                [libc::PRIO_PROCESS.into(), thread, word(new.nice)],
            )?;
        }
        if (new.policy, new.priority) != (old.policy, old.priority) {
            sys::call(
                libc::SYS_sched_setscheduler,
                [thread, new.policy.into(), input(&new.priority)],
            )?;
        }
        if new.io_priority != old.io_priority {
            sys::call(
                libc::SYS_ioprio_set,
                [IOPRIO_WHO_PROCESS, thread, new.io_priority.into()],
            )?;
        }
        if new.affinity != old.affinity {
            sys::call(
                libc::SYS_sched_setaffinity,
                [thread, MASK as u64, input(&new.affinity)],
            )?;
        }
    }
    Ok(())
}

fn prlimit(pid: u64, resource: u32, new: Option<&[u64; 2]>) -> Result<[u64; 2]> {
    let mut old = [0; 2];
    let words = [pid, resource.into(), new.map_or(0, input), output(&mut old)];
    // SAFETY: both are a `struct rlimit`, or NULL.
    unsafe { sys::call(libc::SYS_prlimit64, words) }?;
    Ok(old)
}

impl Call<'_> {
    /// The host's pid for the sandbox of one of the run's processes, or for 0 of this one.
    fn sandbox_of(&self, pid: i32) -> Result<u64> {
        Ok(word(self.member(pid)?.0))
    }

    pub(super) fn get_scheduling(&self, args: request::GetScheduling) -> Result<()> {
        self.buffer
            .write(0, &scheduling_of(self.sandbox_of(args.pid)?)?.encode());
        Ok(())
    }

    pub(super) fn set_scheduling(&self, args: request::SetScheduling) -> Result<()> {
        let (pid, mut bytes) = (self.sandbox_of(args.pid)?, [0; SIZE]);
        self.buffer.read(0, &mut bytes);
        let mut new = Scheduling::decode(&bytes);
        // The delegate has the CPUs that the run was given.
        (new.affinity.iter_mut().zip(affinity_of(0)?)).for_each(|(cpus, given)| *cpus &= given);
        let nice_limit = prlimit(pid, libc::RLIMIT_NICE, None)?[0];
        let threads = fs::read_dir(format!("/proc/{pid}/task")).map_err(|_| Errno::SRCH)?;
        for thread in threads
            .flatten()
            .filter_map(|it| it.file_name().to_str()?.parse().ok())
        {
            apply(thread, &new, nice_limit)?;
        }
        Ok(())
    }

    pub(super) fn members(&self, args: request::Members) -> Result<usize> {
        let ids = &self.view().ids;
        let members = if args.is_user {
            let own = int(rustix::process::getuid().as_raw().into());
            let all = ids.members().into_iter().map(|it| it.0);
            all.filter(|_| args.id == 0 || args.id == own).collect()
        } else {
            self.group_members(args.id)?
        };
        let pids = members
            .into_iter()
            .flat_map(|pid| ids.shown(pid).to_ne_bytes());
        Ok(self.give(&pids.collect::<Vec<_>>(), BUFFER))
    }

    pub(super) fn limit(&self, args: request::Limit) -> Result<()> {
        let (pid, resource) = (self.sandbox_of(args.pid)?, args.resource);
        let old = prlimit(pid, resource, None)?;
        if args.sets {
            if !is_hosts_limit(resource) || args.hard > old[1] {
                return fail(Errno::PERM);
            }
            prlimit(pid, resource, Some(&[args.soft, args.hard]))?;
        }
        self.buffer
            .write(0, old.map(u64::to_ne_bytes).as_flattened());
        Ok(())
    }

    pub(super) fn usage(&self, _: request::Usage) -> Result<()> {
        let pid = self.sandbox_of(0)?;
        let read = |name: &str| {
            let bytes = fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let (stat, status, io) = (read("stat"), read("status"), read("io"));
        let fields = stat.rsplit(')').next().unwrap_or_default();
        // As proc(5) numbers them. The first after the name is the third.
        let field = |number: usize| fields.split_whitespace().nth(number - 3)?.parse().ok();
        let time =
            |ticks: Option<i64>| [ticks.map(|it| it / 100), ticks.map(|it| it % 100 * 10_000)];
        let blocks = |name: &str| value_in(&io, name).map(|bytes| bytes / 512);
        let usage = [
            time(field(14)),
            time(field(15)),
            [value_in(&status, "VmHWM:"), None],
            [None, None],
            [field(10), field(12)],
            [None, blocks("read_bytes:")],
            [blocks("write_bytes:"), None],
            [None, None],
            ["voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:"]
                .map(|it| value_in(&status, it)),
        ];
        let words = usage.as_flattened().iter();
        let bytes: Vec<_> = words.flat_map(|it| it.unwrap_or(0).to_ne_bytes()).collect();
        self.buffer.write(0, &bytes);
        Ok(())
    }

    pub(super) fn cpu_time(&self, args: request::CpuTime) -> Result<usize> {
        const SCHEDULER_CLOCK: i32 = 2;
        let clock = (!int(self.sandbox_of(args.pid)?) << 3) | SCHEDULER_CLOCK;
        let mut time = [0usize; 2];
        // SAFETY: it writes a `struct timespec`.
        unsafe { sys::call(libc::SYS_clock_gettime, [word(clock), output(&mut time)]) }?;
        Ok(time[0] * 1_000_000_000 + time[1])
    }

    pub(super) fn membarrier(&self, _: request::Membarrier) -> Result<()> {
        self.offload_if(true)?;
        // SAFETY: it takes numbers.
        unsafe { sys::call(libc::SYS_membarrier, [MEMBARRIER_CMD_GLOBAL, 0, 0]) }?;
        Ok(())
    }
}
