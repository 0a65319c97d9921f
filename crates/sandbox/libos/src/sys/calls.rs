//! The table of system calls: each one's name, its arguments as [`trace`](super::trace)
//! shows them, and what serves it.

use limen_protocol::request::{self, ProcessQuery};
use linux_raw_sys::general::{__NR_file_getattr, __NR_file_setattr, __NR_mseal};
use linux_raw_sys::general::{
    AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_NOFOLLOW, CLOCK_MONOTONIC, O_CREAT, O_TRUNC, O_WRONLY,
};
use syscalls::Sysno;

use super::credentials::{self, GROUP, USER};
use super::{aio, capabilities, filesystems, inspection, limits, locking};
use super::{
    clocks, descriptors, events, exec, fork, identity, io, memory, paths, polling, processes,
    signals, sockets, threads, unsupported,
};
use super::{mqueue, netlink, sysv, tracer, xattrs};
use super::{openat2, pidfd, prctl, scheduling, usage};
use crate::cpu::Frame;
use crate::direct::cwd;
use crate::task::{futex, membarrier};
use crate::{Errno, Result};

macro_rules! calls {
    ($frame:ident; $($($name:ident)|+ $format:literal ($($argument:ident),*) => $body:expr,)+) => {
        /// Each argument is cast to the type that its function takes.
        #[inline]
        pub fn dispatch(call: Sysno, arguments: [usize; 6], $frame: &mut Frame) -> Result {
            match call {
                $($(Sysno::$name)|+ => {
                    let [$($argument,)* ..] = arguments;
                    $(let $argument = $argument as _;)*
                    $body
                })+
                _ => Err(unsupported(format_args!("system call {call}"))),
            }
        }

        /// A letter for each argument.
        pub fn format(call: Sysno) -> Option<&'static str> {
            match call {
                $($(Sysno::$name)|+ => Some($format),)+
                _ => None,
            }
        }
    };
}

/// The calls that are too new for [`Sysno`].
#[cold]
#[allow(non_upper_case_globals, reason = "the kernel's names")]
pub fn dispatch_new(number: usize, [first, second, third, .., fifth, _]: [usize; 6]) -> Result {
    match number as u32 {
        __NR_mseal => locking::mseal(first, second, third),
        __NR_file_getattr | __NR_file_setattr => {
            filesystems::file_attributes(first as i32, second, fifth as u32)
        }
        _ => Err(unsupported(format_args!("system call {number}"))),
    }
}

const CWD: i32 = AT_FDCWD;
const NOFOLLOW: u32 = AT_SYMLINK_NOFOLLOW;

calls! { frame;
    // Data
    read "dRu" (fd, to, len) => io::read(fd, to, len, None),
    write "dWu" (fd, from, len) => io::write(fd, from, len, None),
    pread64 "dRul" (fd, to, len, at) => io::read(fd, to, len, Some(at)),
    pwrite64 "dWul" (fd, from, len, at) => io::write(fd, from, len, Some(at)),
    readv "dpd" (fd, parts, count) => io::readv(fd, parts, count, None, 0),
    writev "dpd" (fd, parts, count) => io::writev(fd, parts, count, None, 0),
    preadv "dpdl" (fd, parts, count, at) => io::readv(fd, parts, count, Some(at), 0),
    pwritev "dpdl" (fd, parts, count, at) => io::writev(fd, parts, count, Some(at), 0),
    preadv2 "dpdllx" (fd, parts, count, at, high, flags) => io::readv(fd, parts, count, io::optional(at, high), flags),
    pwritev2 "dpdllx" (fd, parts, count, at, high, flags) => io::writev(fd, parts, count, io::optional(at, high), flags),
    lseek "dlw" (fd, offset, whence) => io::lseek(fd, offset, whence),
    getdents "dpu" (fd, to, len) => filesystems::getdents(fd, to, len),
    getdents64 "dpu" (fd, to, len) => io::getdents64(fd, to, len),
    sendfile "ddpu" (to, from, at, len) => io::sendfile(to, from, at, len),
    copy_file_range "dpdpux" (from, at, to, to_at, len, flags) => io::copy_file_range(from, at, to, to_at, len, flags),
    splice "dpdpux" (from, at, to, to_at, len, flags) => io::splice([from, to], [at, to_at], len, flags, false),
    tee "ddux" (from, to, len, flags) => io::splice([from, to], [0, 0], len, flags, true),
    vmsplice "dpux" (fd, parts, count, flags) => filesystems::vmsplice(fd, parts, count, flags),
    fsync "d" (fd) => io::flush(fd, request::Fsync { data_only: false }),
    fdatasync "d" (fd) => io::flush(fd, request::Fsync { data_only: true }),
    syncfs "d" (fd) => io::flush(fd, request::Syncfs {}),
    sync_file_range "dllx" (fd, offset, len, flags) => io::flush(fd, request::SyncRange { offset, len, flags }),
    sync "" () => filesystems::sync(),
    ftruncate "dl" (fd, len) => filesystems::ftruncate(fd, len),
    fallocate "dxll" (fd, mode, offset, len) => filesystems::fallocate(fd, mode, offset, len),
    fadvise64 "dlld" (fd, at, len, advice) => filesystems::fadvise(fd, at, len, advice),
    readahead "dlu" (fd) => filesystems::readahead(fd),
    cachestat "dppx" (fd, range, to, flags) => filesystems::cachestat(fd, range, to, flags),
    io_setup "dp" (count, id) => aio::setup(count, id),
    io_destroy "p" (id) => aio::destroy(id),
    io_submit "plp" (id, count, blocks) => aio::submit(id, count, blocks),
    io_cancel "ppp" (id, block) => aio::cancel(id, block),
    io_getevents "pllpp" (id, least, most, to, timeout) => aio::get_events(id, least, most, to, timeout),
    io_pgetevents "pllppp" (id, least, most, to, timeout, mask) => aio::pget_events(id, [least, most], to, timeout, mask),
    // Runtimes try this and do well without, so it is not named.
    io_uring_setup "dp" () => Err(Errno::ENOSYS),

    // Descriptors
    close "d" (fd) => descriptors::close(fd),
    close_range "ddx" (first, last, flags) => descriptors::close_range(first, last, flags),
    dup "d" (fd) => descriptors::duplicate(fd, 0, false),
    dup2 "dd" (fd, new) => descriptors::dup2(fd, new),
    dup3 "ddx" (fd, new, flags) => descriptors::dup3(fd, new, flags),
    fcntl "ddx" (fd, command, value) => descriptors::fcntl(fd, command, value),
    flock "dd" (fd, operation) => descriptors::flock(fd, operation),
    ioctl "dxp" (fd, request, argument) => descriptors::ioctl(fd, request, argument),
    pipe "p" (to) => descriptors::pipe(to, 0),
    pipe2 "px" (to, flags) => descriptors::pipe(to, flags),
    eventfd "d" (count) => descriptors::eventfd(count, 0),
    eventfd2 "dx" (count, flags) => descriptors::eventfd(count, flags),
    memfd_create "sx" (name, flags) => descriptors::memfd_create(name, flags),
    timerfd_create "dx" (clock, flags) => events::timerfd_create(clock, flags),
    timerfd_settime "dxpp" (fd, flags, new, old) => events::timerfd_settime(fd, flags, new, old),
    timerfd_gettime "dp" (fd, to) => events::timerfd_gettime(fd, to),
    signalfd "dpu" (fd, set, size) => events::signalfd(fd, set, size, 0),
    signalfd4 "dpux" (fd, set, size, flags) => events::signalfd(fd, set, size, flags),
    inotify_init "" () => events::inotify_init(0),
    inotify_init1 "x" (flags) => events::inotify_init(flags),
    inotify_add_watch "dsx" (fd, path, mask) => events::inotify_add_watch(fd, path, mask),
    inotify_rm_watch "dd" (fd, watch) => events::inotify_rm_watch(fd, watch),

    // Paths
    open "sOo" (path, flags, mode) => paths::open(CWD, path, flags, mode),
    openat "asOo" (dir, path, flags, mode) => paths::open(dir, path, flags, mode),
    creat "so" (path, mode) => paths::open(CWD, path, O_CREAT | O_WRONLY | O_TRUNC, mode),
    openat2 "aspu" (dir, path, how, size) => openat2::openat2(dir, path, how, size),
    stat "sp" (path, to) => paths::stat(CWD, path, to, 0),
    lstat "sp" (path, to) => paths::stat(CWD, path, to, NOFOLLOW),
    fstat "dp" (fd, to) => paths::fstat(fd, to),
    newfstatat "aspA" (dir, path, to, flags) => paths::stat(dir, path, to, flags),
    statx "asAxp" (dir, path, flags, mask, to) => paths::statx(dir, path, flags, mask, to),
    statfs "sp" (path, to) => paths::statfs(paths::PathRef::at(CWD, path, 0)?, to),
    fstatfs "dp" (fd, to) => paths::statfs(paths::PathRef::of(fd)?, to),
    access "sK" (path, mode) => paths::access(CWD, path, mode, 0),
    faccessat "asK" (dir, path, mode) => paths::access(dir, path, mode, 0),
    faccessat2 "asKx" (dir, path, mode, flags) => paths::access(dir, path, mode, flags),
    readlink "sRu" (path, to, len) => paths::readlink(CWD, path, to, len),
    readlinkat "asRu" (dir, path, to, len) => paths::readlink(dir, path, to, len),
    mkdir "so" (path, mode) => paths::mkdir(CWD, path, mode),
    mkdirat "aso" (dir, path, mode) => paths::mkdir(dir, path, mode),
    mknod "sox" (path, mode) => paths::mknod(CWD, path, mode),
    mknodat "asox" (dir, path, mode) => paths::mknod(dir, path, mode),
    unlink "s" (path) => paths::unlink(CWD, path, 0),
    rmdir "s" (path) => paths::unlink(CWD, path, AT_REMOVEDIR),
    unlinkat "asA" (dir, path, flags) => paths::unlink(dir, path, flags),
    rename "ss" (old, new) => paths::rename(CWD, old, CWD, new, 0),
    renameat "asas" (from, old, to, new) => paths::rename(from, old, to, new, 0),
    renameat2 "asasx" (from, old, to, new, flags) => paths::rename(from, old, to, new, flags),
    link "ss" (old, new) => paths::link(CWD, old, CWD, new, 0),
    linkat "asasA" (from, old, to, new, flags) => paths::link(from, old, to, new, flags),
    symlink "ss" (text, path) => paths::symlink(text, CWD, path),
    symlinkat "sas" (text, dir, path) => paths::symlink(text, dir, path),
    chmod "so" (path, mode) => paths::chmod(paths::PathRef::at(CWD, path, 0)?, mode),
    fchmod "do" (fd, mode) => paths::chmod(paths::PathRef::opened(fd)?, mode),
    fchmodat "aso" (dir, path, mode) => paths::chmod(paths::PathRef::at(dir, path, 0)?, mode),
    fchmodat2 "asox" (dir, path, mode, flags) => paths::chmod(paths::PathRef::at(dir, path, flags)?, mode),
    chown "sdd" (path, uid, gid) => paths::chown(paths::PathRef::at(CWD, path, 0)?, uid, gid),
    lchown "sdd" (path, uid, gid) => paths::chown(paths::PathRef::at(CWD, path, NOFOLLOW)?, uid, gid),
    fchown "ddd" (fd, uid, gid) => paths::chown(paths::PathRef::opened(fd)?, uid, gid),
    fchownat "asddA" (dir, path, uid, gid, flags) => paths::chown(paths::PathRef::at(dir, path, flags)?, uid, gid),
    utime "sp" (path, times) => paths::utime(path, times),
    utimes "sp" (path, times) => paths::utimes(CWD, path, times),
    futimesat "asp" (dir, path, times) => paths::utimes(dir, path, times),
    utimensat "aspA" (dir, path, times, flags) => paths::utimensat(dir, path, times, flags),
    truncate "sl" (path, len) => filesystems::truncate(path, len),
    chdir "s" (path) => paths::chdir(path),
    fchdir "d" (fd) => cwd::change(&paths::PathRef::of(fd)?),
    getcwd "pu" (to, len) => paths::getcwd(to, len),
    umask "o" (mask) => cwd::umask(mask),
    name_to_handle_at "asppx" (dir, path, to, mount, flags) => filesystems::name_to_handle(dir, path, to, mount, flags),
    chroot "s" (path) => filesystems::chroot(path),
    ustat "xp" (device, to) => filesystems::ustat(device, to),
    sysfs "dpp" (option, argument, to) => filesystems::sysfs(option, argument, to),
    // Tools try these, and read /proc without them.
    statmount | listmount "ppux" () => Err(Errno::ENOSYS),
    getxattr "sspu" (path, name, to, room) => xattrs::get(xattrs::path(path)?, name, to, room),
    lgetxattr "sspu" (path, name, to, room) => xattrs::get(xattrs::link(path)?, name, to, room),
    fgetxattr "dspu" (fd, name, to, room) => xattrs::get(paths::PathRef::opened(fd)?, name, to, room),
    listxattr "spu" (path, to, room) => xattrs::list(xattrs::path(path)?, to, room),
    llistxattr "spu" (path, to, room) => xattrs::list(xattrs::link(path)?, to, room),
    flistxattr "dpu" (fd, to, room) => xattrs::list(paths::PathRef::opened(fd)?, to, room),
    setxattr "sspux" (path, name, from, len, flags) => xattrs::set(xattrs::path(path)?, name, from, len, flags),
    lsetxattr "sspux" (path, name, from, len, flags) => xattrs::set(xattrs::link(path)?, name, from, len, flags),
    fsetxattr "dspux" (fd, name, from, len, flags) => xattrs::set(paths::PathRef::opened(fd)?, name, from, len, flags),
    removexattr "ss" (path, name) => xattrs::remove(xattrs::path(path)?, name),
    lremovexattr "ss" (path, name) => xattrs::remove(xattrs::link(path)?, name),
    fremovexattr "ds" (fd, name) => xattrs::remove(paths::PathRef::opened(fd)?, name),

    // System V IPC and message queues
    shmget "xuo" (key, size, flags) => sysv::shmget(key, size, flags),
    shmat "dpo=" (id, address, flags) => sysv::shmat(id, address, flags),
    shmdt "p" (address) => sysv::shmdt(address),
    shmctl "ddp" (id, command, buffer) => sysv::shmctl(id, command, buffer),
    semget "xdo" (key, count, flags) => sysv::semget(key, count, flags),
    semop "dpu" (id, operations, count) => sysv::semtimedop(id, operations, count, 0),
    semtimedop "dpup" (id, operations, count, timeout) => sysv::semtimedop(id, operations, count, timeout),
    semctl "dddp" (id, number, command, argument) => sysv::semctl(id, number, command, argument),
    msgget "xo" (key, flags) => sysv::msgget(key, flags),
    msgsnd "dpuo" (id, message, len, flags) => sysv::msgsnd(id, message, len, flags),
    msgrcv "dpulo" (id, to, room, kind, flags) => sysv::msgrcv(id, to, room, kind, flags),
    msgctl "ddp" (id, command, buffer) => sysv::msgctl(id, command, buffer),
    mq_open "sOop" (name, flags, mode, attributes) => mqueue::open(name, flags, mode, attributes),
    mq_unlink "s" (name) => mqueue::unlink(name),
    mq_timedsend "dWudp" (fd, from, len, priority, timeout) => mqueue::send(fd, from, len, priority, timeout),
    mq_timedreceive "dRupp" (fd, to, room, priority, timeout) => mqueue::receive(fd, to, room, priority, timeout),
    mq_getsetattr "dpp" (fd, new, old) => mqueue::attributes(fd, new, old),
    mq_notify "dp" (fd, event) => mqueue::notify(fd, event),

    // Sockets
    socket "dxd" (family, kind, protocol) => netlink::socket(family, kind, protocol),
    socketpair "dxdp" (family, kind, protocol, to) => sockets::socketpair(family, kind, protocol, to),
    bind "dpd" (fd, address, len) => sockets::bind(fd, address, len),
    connect "dpd" (fd, address, len) => sockets::connect(fd, address, len),
    listen "dd" (fd, backlog) => sockets::listen(fd, backlog),
    shutdown "dd" (fd, how) => sockets::shutdown(fd, how),
    accept "dpp" (fd, address, len) => sockets::accept(fd, address, len, 0),
    accept4 "dppx" (fd, address, len, flags) => sockets::accept(fd, address, len, flags),
    getsockname "dpp" (fd, address, len) => sockets::name(fd, address, len, false),
    getpeername "dpp" (fd, address, len) => sockets::name(fd, address, len, true),
    getsockopt "dddpp" (fd, level, name, to, len) => sockets::getsockopt(fd, level, name, to, len),
    setsockopt "dddpd" (fd, level, name, from, len) => sockets::setsockopt(fd, level, name, from, len),
    sendto "dWuxpd" (fd, from, len, flags, address, size) => sockets::sendto(fd, from, len, flags, address, size),
    recvfrom "dRuxpp" (fd, to, len, flags, address, size) => sockets::recvfrom(fd, to, len, flags, address, size),
    sendmsg "dpx" (fd, message, flags) => sockets::sendmsg(fd, message, flags),
    recvmsg "dpx" (fd, message, flags) => sockets::recvmsg(fd, message, flags),
    sendmmsg "dpdx" (fd, messages, count, flags) => sockets::sendmmsg(fd, messages, count, flags),
    recvmmsg "dpdxp" (fd, messages, count, flags, timeout) => sockets::recvmmsg(fd, messages, count, flags, timeout),

    // Readiness
    poll "pdd" (fds, count, timeout) => polling::poll(fds, count, timeout),
    ppoll "pdppu" (fds, count, timeout, mask, size) => polling::ppoll(fds, count, timeout, mask, size),
    select "dpppp" (count, read, write, other, timeout) => polling::select(count, [read, write, other], timeout),
    pselect6 "dppppp" (count, read, write, other, timeout, mask) => polling::pselect(count, [read, write, other], timeout, mask),
    epoll_create "d" (size) => polling::epoll_create(size, 0),
    epoll_create1 "x" (flags) => polling::epoll_create(1, flags),
    epoll_ctl "dddp" (set, operation, fd, event) => polling::epoll_ctl(set, operation, fd, event),
    epoll_wait "dpdd" (set, to, most, timeout) => polling::epoll_pwait(set, to, most, timeout, 0, 0),
    epoll_pwait "dpddpu" (set, to, most, timeout, mask, size) => polling::epoll_pwait(set, to, most, timeout, mask, size),
    epoll_pwait2 "dpdppu" (set, to, most, timeout, mask, size) => polling::epoll_pwait2(set, to, most, timeout, mask, size),

    // Memory
    mmap "puPMdx=" (start, len, protection, flags, fd, at) => memory::mmap(start, len, protection, flags, fd, at),
    munmap "pu" (start, len) => memory::munmap(start, len),
    mprotect "puP" (start, len, protection) => memory::mprotect(start, len, protection),
    mremap "puuxp=" (start, len, new_len, flags, to) => memory::mremap(start, len, new_len, flags, to),
    madvise "pud" (start, len, advice) => memory::madvise(start, len, advice),
    msync "pux" (start, len, flags) => memory::msync(start, len, flags),
    mincore "pup" (start, len, to) => crate::platform::residency(start, len, to),
    mlock "pu" (start, len) => crate::platform::pin(start, len, 0),
    mlock2 "pux" (start, len, flags) => crate::platform::pin(start, len, flags),
    munlock "pu" (start, len) => crate::platform::unpin(start, len),
    remap_file_pages "puxux" (start, len, protection, page) => super::mappings::remap_file_pages(start, len, protection, page),
    mlockall "x" (flags) => locking::mlockall(flags, frame.registers.rsp),
    munlockall "" () => locking::munlockall(),
    process_vm_readv "dpupux" (pid, ours, count, theirs, their_count, flags) => inspection::copy_memory(pid, [[ours, count], [theirs, their_count]], flags, false),
    process_vm_writev "dpupux" (pid, ours, count, theirs, their_count, flags) => inspection::copy_memory(pid, [[ours, count], [theirs, their_count]], flags, true),
    // Kernels may lack these, so programs try them and do well without.
    get_mempolicy | set_mempolicy | mbind | map_shadow_stack | memfd_secret | userfaultfd "px" () => Err(Errno::ENOSYS),
    pkey_alloc "xx" () => Err(Errno::ENOSYS),
    brk "p=" (end) => Ok(memory::brk(end)),

    // Threads
    clone "xpppp" (flags, stack, parent, child, tls) => threads::clone(frame, flags, stack, [parent, child, parent], tls),
    clone3 "pu" (arguments, size) => threads::clone3(frame, arguments, size),
    exit "d?" (status) => processes::exit(status),
    exit_group "d?" (status) => processes::exit_group(status),
    futex "pdxppx" (word, operation, value, fourth, other, last) => futex::futex(word, operation, value, fourth, other, last),
    futex_waitv "pdxpd" (array, count, flags, timeout, clock) => futex::waitv(array, count, flags, timeout, clock),
    membarrier "xx" (command, flags) => membarrier::membarrier(command, flags),
    gettid "" () => Ok(threads::tid()),
    set_tid_address "p" (word) => threads::set_tid_address(word),
    set_robust_list "pu" (head, size) => threads::set_robust_list(head, size),
    get_robust_list "dpp" (tid, head, size) => threads::get_robust_list(tid, head, size),
    arch_prctl "xp" (code, address) => threads::arch_prctl(code, address),
    sched_yield "" () => threads::sched_yield(),
    // Every C library tries this at start and does well without, so it is not named.
    rseq "pxxx" () => Err(Errno::ENOSYS),

    // Scheduling
    sched_getaffinity "dup" (id, len, to) => scheduling::getaffinity(id, len, to),
    sched_setaffinity "dup" (id, len, from) => scheduling::setaffinity(id, len, from),
    sched_getscheduler "d" (id) => scheduling::getscheduler(id),
    sched_setscheduler "ddp" (id, policy, from) => scheduling::setscheduler(id, Some(policy), from),
    sched_getparam "dp" (id, to) => scheduling::getparam(id, to),
    sched_setparam "dp" (id, from) => scheduling::setscheduler(id, None, from),
    sched_getattr "dpux" (id, to, size, flags) => scheduling::getattr(id, to, size, flags),
    sched_setattr "dpx" (id, from, flags) => scheduling::setattr(id, from, flags),
    sched_get_priority_max "d" (policy) => scheduling::priority_bound(policy, 99),
    sched_get_priority_min "d" (policy) => scheduling::priority_bound(policy, 1),
    sched_rr_get_interval "dp" (id, to) => scheduling::rr_get_interval(id, to),
    getpriority "dd" (which, id) => scheduling::getpriority(which, id),
    setpriority "ddd" (which, id, nice) => scheduling::setpriority(which, id, nice),
    ioprio_get "dd" (which, id) => scheduling::ioprio_get(which, id),
    ioprio_set "ddx" (which, id, priority) => scheduling::ioprio_set(which, id, priority),
    getcpu "pp" (cpu, node) => scheduling::getcpu(cpu, node),

    // Processes
    fork "" () => fork::fork(),
    vfork "" () => fork::vfork(frame.registers.rsp),
    pidfd_open "dx" (pid, flags) => pidfd::open(pid, flags),
    pidfd_send_signal "ddpx" (fd, signal, info, flags) => pidfd::send_signal(fd, signal, info, flags),
    execve "spp" (path, arguments, environment) => exec::execveat(frame, CWD, path, [arguments, environment], 0),
    execveat "asppA" (dir, path, arguments, environment, flags) => exec::execveat(frame, dir, path, [arguments, environment], flags),
    wait4 "dpxp" (pid, status, options, usage) => processes::wait4(pid, status, options, usage),
    waitid "ddpxp" (kind, id, info, options, usage) => pidfd::waitid(kind, id, info, options, usage),
    ptrace "ddpp" (request, tid, address, data) => tracer::ptrace(request, tid, address, data),
    getppid "" () => processes::getppid(),
    getpgrp "" () => processes::query(ProcessQuery::Group, 0),
    getpgid "d" (pid) => processes::query(ProcessQuery::Group, pid),
    getsid "d" (pid) => processes::query(ProcessQuery::Session, pid),
    setpgid "dd" (pid, group) => processes::setpgid(pid, group),
    setsid "" () => processes::setsid(),

    // Signals
    rt_sigaction "Sppu" (signal, new, old, size) => signals::sigaction(signal, new, old, size),
    rt_sigprocmask "dppu" (how, new, old, size) => signals::sigprocmask(how, new, old, size),
    rt_sigpending "pu" (to, size) => signals::sigpending(to, size),
    rt_sigsuspend "pu" (mask, size) => signals::sigsuspend(mask, size),
    rt_sigtimedwait "pppu" (set, info, timeout, size) => signals::sigtimedwait(set, info, timeout, size),
    rt_sigqueueinfo "dSp" (pid, signal, info) => signals::queue(pid, None, signal, info),
    rt_tgsigqueueinfo "ddSp" (pid, tid, signal, info) => signals::queue(pid, Some(tid), signal, info),
    rt_sigreturn "" () => unreachable!("it has no result, so `serve` does it"),
    sigaltstack "pp" (new, old) => signals::sigaltstack(frame, new, old),
    pause "" () => signals::pause(),
    kill "dS" (pid, signal) => signals::kill(pid, signal),
    tkill "dS" (tid, signal) => signals::tgkill(identity::pid(), tid, signal),
    tgkill "ddS" (pid, tid, signal) => signals::tgkill(pid, tid, signal),

    // Time
    clock_gettime "dp" (clock, to) => clocks::clock_gettime(clock, to),
    clock_getres "dp" (clock, to) => clocks::clock_getres(clock, to),
    gettimeofday "pp" (to, zone) => clocks::gettimeofday(to, zone),
    time "p" (to) => clocks::time(to),
    settimeofday "pp" (from) => clocks::settimeofday(from),
    clock_settime "dp" (clock, from) => clocks::clock_settime(clock, from),
    nanosleep "pp" (length, left) => clocks::sleep(CLOCK_MONOTONIC, 0, length, left),
    clock_nanosleep "dxpp" (clock, flags, time, left) => clocks::sleep(clock, flags, time, left),
    alarm "d" (seconds) => clocks::alarm(seconds),
    getitimer "dp" (which, to) => clocks::getitimer(which, to),
    setitimer "dpp" (which, new, old) => clocks::setitimer(which, new, old),
    timer_create "dpp" (clock, event, id) => clocks::timer_create(clock, event, id),
    timer_settime "dxpp" (id, flags, new, old) => clocks::timer_settime(id, flags, new, old),
    timer_gettime "dp" (id, to) => clocks::timer_gettime(id, to),
    timer_getoverrun "d" (id) => clocks::timer_getoverrun(id),
    timer_delete "d" (id) => clocks::timer_delete(id),
    times "p" (to) => usage::times(to),
    getrusage "dp" (who, to) => usage::getrusage(who, to),

    // The process and the machine
    getpid "" () => identity::getpid(),
    getuid "" () => credentials::real(USER),
    geteuid "" () => credentials::effective(USER),
    getgid "" () => credentials::real(GROUP),
    getegid "" () => credentials::effective(GROUP),
    getresuid "ppp" (real, effective, saved) => credentials::store(USER, [real, effective, saved]),
    getresgid "ppp" (real, effective, saved) => credentials::store(GROUP, [real, effective, saved]),
    setuid "d" (id) => credentials::set(Sysno::setuid, &[id]),
    setgid "d" (id) => credentials::set(Sysno::setgid, &[id]),
    setreuid "dd" (real, effective) => credentials::set(Sysno::setreuid, &[real, effective]),
    setregid "dd" (real, effective) => credentials::set(Sysno::setregid, &[real, effective]),
    setresuid "ddd" (real, effective, saved) => credentials::set(Sysno::setresuid, &[real, effective, saved]),
    setresgid "ddd" (real, effective, saved) => credentials::set(Sysno::setresgid, &[real, effective, saved]),
    getgroups "dp" (count, to) => credentials::getgroups(count, to),
    setgroups "dp" (count, from) => credentials::setgroups(count, from),
    getrlimit "dp" (resource, old) => limits::prlimit(0, resource, 0, old),
    setrlimit "dp" (resource, new) => limits::prlimit(0, resource, new, 0),
    prlimit64 "ddpp" (pid, resource, new, old) => limits::prlimit(pid, resource, new, old),
    setfsuid "d" (id) => credentials::set_for_files(USER, id),
    setfsgid "d" (id) => credentials::set_for_files(GROUP, id),
    capget "pp" (header, to) => capabilities::capget(header, to),
    capset "pp" (header, from) => capabilities::capset(header, from),
    prctl "dxxxx" (option, first, second, third, fourth) => prctl::prctl(option, [first, second, third, fourth]),
    personality "x" (new) => prctl::personality(new),
    kcmp "ddddd" (pid, other, kind, fd, other_fd) => inspection::kcmp([pid, other], kind, [fd, other_fd]),
    // A program asks this for the version of Landlock, and does without.
    landlock_create_ruleset "pux" () => Err(Errno::ENOSYS),
    uname "p" (to) => identity::uname(to),
    sysinfo "p" (to) => identity::sysinfo(to),
    getrandom "pux" (to, len, flags) => identity::getrandom(to, len, flags),
}
