//! The seccomp filter. The program can jump to the gate with any arguments, so
//! each call here must be harmless in hostile hands. All others trap.
//!
//! The sandbox holds only descriptors that it may use to the full: no Unix or datagram socket but
//! those to Limen's own processes, and no folder that has anything below it that it may not examine.

use alloc::vec::Vec;

use limen_protocol::seccomp::Condition::{AtLeast, Below, Equal, Masked, OneOf};
use limen_protocol::seccomp::Operand::{InstructionPointer, Low, Whole};
use limen_protocol::seccomp::{Action, Condition, Filter, Instruction, Rule};
use linux_raw_sys::general::*;
use linux_raw_sys::net::{IPPROTO_TCP, SOL_SOCKET};
use linux_raw_sys::prctl::{PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG};
use linux_raw_sys::ptrace::SECCOMP_SET_MODE_FILTER;
use syscalls::Sysno;

use super::{fork, gate, start};
use crate::direct::{how, io};
use crate::{Result, link};

/// Advice that concerns the process's own memory alone.
pub const ADVICE: &[u32] = &[
    MADV_NORMAL,
    MADV_RANDOM,
    MADV_SEQUENTIAL,
    MADV_WILLNEED,
    MADV_DONTNEED,
    MADV_FREE,
    MADV_REMOVE,
    MADV_DONTFORK,
    MADV_DOFORK,
    MADV_HUGEPAGE,
    MADV_NOHUGEPAGE,
    MADV_DONTDUMP,
    MADV_DODUMP,
    MADV_WIPEONFORK,
    MADV_KEEPONFORK,
    MADV_COLD,
    MADV_POPULATE_READ,
    MADV_POPULATE_WRITE,
];

const FUTEX_OPERATIONS: &[u32] = &[
    FUTEX_WAIT_BITSET,
    FUTEX_WAIT_BITSET_PRIVATE,
    FUTEX_WAKE,
    FUTEX_WAKE_PRIVATE,
    FUTEX_WAKE_BITSET,
    FUTEX_REQUEUE,
];

/// No clock of another process or of a device.
pub const CLOCKS: &[u32] = &[
    CLOCK_REALTIME,
    CLOCK_MONOTONIC,
    CLOCK_PROCESS_CPUTIME_ID,
    CLOCK_MONOTONIC_RAW,
    CLOCK_REALTIME_COARSE,
    CLOCK_MONOTONIC_COARSE,
    CLOCK_BOOTTIME,
    CLOCK_TAI,
];

/// The commands that concern a description or a lock. None chooses whom a signal goes to: that of
/// a lease or a folder's watch goes to the caller.
const FCNTL_COMMANDS: &[u32] = &[
    F_SETLEASE,
    F_GETLEASE,
    F_NOTIFY,
    F_DUPFD,
    F_GETFL,
    F_GETLK,
    F_SETLK,
    F_SETLKW,
    F_OFD_GETLK,
    F_OFD_SETLK,
    F_OFD_SETLKW,
];

/// The argument is an address above [the table of `open_how`](how).
const fn above_table(argument: u8) -> Condition<'static> {
    AtLeast(Whole(argument), how::END as u64)
}

const fn lacks(argument: u8, flags: u32) -> Condition<'static> {
    Masked(Low(argument), flags as u64, 0)
}

/// The call is about a descriptor that the sandbox holds, and about no path.
const NO_PATH: [Condition<'static>; 2] = [A_DESCRIPTOR, Equal(Whole(1), how::EMPTY_PATH as u64)];
/// The first argument is not `AT_FDCWD`.
const A_DESCRIPTOR: Condition<'static> = Below(Low(0), 1 << 31);

const fn allow(call: Sysno, conditions: &'static [Condition<'static>]) -> Rule<'static> {
    Rule::allow(call as u32, conditions)
}

/// What every sandbox may do.
const NARROW: &[Rule<'static>] = &[
    // Sleeping and waking.
    allow(Sysno::sched_yield, &[]),
    allow(Sysno::futex, &[OneOf(Low(1), FUTEX_OPERATIONS)]),
    allow(Sysno::futex_waitv, &[]),
    allow(Sysno::clock_gettime, &[OneOf(Low(0), CLOCKS)]),
    // Own memory, and files that it holds with the program's own access.
    allow(Sysno::mmap, &[lacks(3, MAP_FIXED)]),
    allow(Sysno::mmap, &[above_table(0)]),
    allow(Sysno::munmap, &[above_table(0)]),
    allow(Sysno::mprotect, &[above_table(0)]),
    allow(Sysno::mremap, &[above_table(0), lacks(3, MREMAP_FIXED)]),
    allow(Sysno::mremap, &[above_table(0), above_table(4)]),
    allow(Sysno::madvise, &[above_table(0), OneOf(Low(2), ADVICE)]),
    allow(Sysno::msync, &[]),
    allow(Sysno::mincore, &[]),
    allow(Sysno::mlock2, &[]),
    allow(Sysno::munlock, &[]),
    // The ways to the delegate: the channel, and an eventfd.
    allow(Sysno::recvmsg, &[]),
    allow(Sysno::sendmsg, &[lacks(2, !io::SEND_FLAGS)]),
    allow(Sysno::pwritev2, &[lacks(5, !RWF_NOWAIT)]),
    allow(Sysno::close, &[]),
    // Copies of itself and threads, which stay under this filter and below the keeper.
    allow(
        Sysno::clone,
        &[OneOf(Low(0), &[fork::FLAGS, start::THREAD])],
    ),
    allow(Sysno::waitid, &[]),
    allow(Sysno::getppid, &[]),
    allow(Sysno::exit_group, &[]),
    // What happens to its own locks, to itself and to its descendants when a process ends.
    allow(Sysno::set_robust_list, &[]),
    allow(
        Sysno::prctl,
        &[OneOf(Low(0), &[PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER])],
    ),
    // Its own signals. A timer can signal its own process only.
    allow(Sysno::rt_sigaction, &[]),
    allow(Sysno::rt_sigreturn, &[]),
    allow(Sysno::sigaltstack, &[]),
    allow(
        Sysno::timer_create,
        &[OneOf(Low(0), &[CLOCK_THREAD_CPUTIME_ID, CLOCK_MONOTONIC])],
    ),
    allow(Sysno::timer_settime, &[]),
    // Job control.
    allow(Sysno::setpgid, &[]),
    allow(Sysno::setsid, &[]),
    allow(Sysno::ioctl, &[OneOf(Low(1), io::JOB_CONTROL)]),
    // Giving up root.
    allow(Sysno::setresuid, &[]),
    allow(Sysno::setresgid, &[]),
    allow(Sysno::setgroups, &[]),
];

/// What it may do besides, unless all is delegated.
const DIRECT: &[Rule<'static>] = &[
    // Local files.
    allow(Sysno::preadv2, &[lacks(5, !RWF_NOWAIT)]),
    allow(Sysno::lseek, &[]),
    allow(Sysno::getdents64, &[]),
    allow(Sysno::sendfile, &[]),
    allow(Sysno::pipe2, &[lacks(1, !(O_NONBLOCK | O_DIRECT))]),
    allow(Sysno::fcntl, &[OneOf(Low(1), FCNTL_COMMANDS)]),
    allow(Sysno::fcntl, &[OneOf(Low(1), &[F_SETFL]), lacks(2, FASYNC)]),
    allow(Sysno::ioctl, &[OneOf(Low(1), io::QUERIES)]),
    allow(
        Sysno::setsockopt,
        &[
            OneOf(Low(1), &[IPPROTO_TCP as u32]),
            OneOf(Low(2), io::TCP_OPTIONS),
        ],
    ),
    allow(
        Sysno::setsockopt,
        &[
            OneOf(Low(1), &[SOL_SOCKET]),
            OneOf(Low(2), io::SOCKET_OPTIONS),
        ],
    ),
    // Waiting for local files.
    allow(Sysno::ppoll, &[]),
    allow(Sysno::epoll_ctl, &[]),
    allow(Sysno::epoll_pwait2, &[]),
];

/// What it may then do with paths.
const PATHS: &[Rule<'static>] = &[
    allow(
        Sysno::openat2,
        &[
            A_DESCRIPTOR,
            AtLeast(Whole(2), how::START as u64),
            Below(Whole(2), how::END as u64),
            lacks(2, how::STRIDE as u32 - 1),
            Equal(Whole(3), size_of::<open_how>() as u64),
        ],
    ),
    // Landlock does not check these three.
    allow(Sysno::statx, &NO_PATH),
    allow(Sysno::readlinkat, &NO_PATH),
    allow(Sysno::faccessat2, &NO_PATH),
    // It checks these two.
    allow(Sysno::unlinkat, &[]),
    allow(Sysno::mkdirat, &[]),
];

/// Only where Landlock keeps these from a terminal that is in a granted folder.
const TERMINALS: &[Rule<'static>] = &[allow(Sysno::ioctl, &[OneOf(Low(1), io::TERMINAL_CHANGES)])];

/// Puts the process, which has one thread, under the filter.
pub fn install() -> Result {
    let lists = [NARROW, DIRECT, PATHS, TERMINALS];
    let count = if link::is_direct() {
        3 + usize::from(io::changes_terminals())
    } else {
        1
    };
    let rules: Vec<_> = lists[..count].concat();
    let gate = &raw const gate::limen_gate_return as u64;
    let filter = Filter {
        required: &[Equal(InstructionPointer, gate)],
        rules: &rules,
        otherwise: Action::Trap,
    };
    let mut buffer = [Instruction::default(); 1024];
    let program = filter.assemble(&mut buffer);
    let mode = SECCOMP_SET_MODE_FILTER as usize;
    // SAFETY: `program` is a `struct sock_fprog` that borrows `buffer`, and both are only read.
    unsafe { gate::call(Sysno::seccomp, [mode, 0, &raw const program as usize]) }
}
