/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The calls that a program gets a direct way to, each with the number of its
 * arguments and whether one of them is a user address. Define
 * __BPF_ANYCALL_BOUND(name, nargs, uaddr) and include this file to expand the list.
 *
 * These get no stack offset of their own, so a call belongs here only if it is
 * trivial, or if io_uring issues its like back to back on one offset too. No
 * multiplexer, such as ioctl() or setsockopt(), qualifies.
 */
#ifdef __BPF_ANYCALL_BOUND

/* Files */
__BPF_ANYCALL_BOUND(openat, 4, true)
__BPF_ANYCALL_BOUND(close, 1, false)
__BPF_ANYCALL_BOUND(read, 3, true)
__BPF_ANYCALL_BOUND(write, 3, true)
__BPF_ANYCALL_BOUND(pread64, 4, true)
__BPF_ANYCALL_BOUND(pwrite64, 4, true)
__BPF_ANYCALL_BOUND(readv, 3, true)
__BPF_ANYCALL_BOUND(writev, 3, true)
__BPF_ANYCALL_BOUND(lseek, 3, false)
__BPF_ANYCALL_BOUND(sendfile, 4, true)
__BPF_ANYCALL_BOUND(ftruncate, 2, false)
__BPF_ANYCALL_BOUND(stat, 2, true)
__BPF_ANYCALL_BOUND(lstat, 2, true)
__BPF_ANYCALL_BOUND(fstat, 2, true)
__BPF_ANYCALL_BOUND(newfstatat, 4, true)
__BPF_ANYCALL_BOUND(statx, 5, true)

/* Directories */
__BPF_ANYCALL_BOUND(mkdirat, 3, true)
__BPF_ANYCALL_BOUND(unlink, 1, true)
__BPF_ANYCALL_BOUND(unlinkat, 3, true)
__BPF_ANYCALL_BOUND(rename, 2, true)
__BPF_ANYCALL_BOUND(renameat, 4, true)

/* Sockets and polling */
__BPF_ANYCALL_BOUND(accept, 3, true)
__BPF_ANYCALL_BOUND(accept4, 4, true)
__BPF_ANYCALL_BOUND(sendto, 6, true)
__BPF_ANYCALL_BOUND(recvfrom, 6, true)
__BPF_ANYCALL_BOUND(sendmsg, 3, true)
__BPF_ANYCALL_BOUND(recvmsg, 3, true)
__BPF_ANYCALL_BOUND(epoll_ctl, 4, true)
__BPF_ANYCALL_BOUND(epoll_wait, 4, true)

/* Ids and time */
__BPF_ANYCALL_BOUND(getpid, 0, false)
__BPF_ANYCALL_BOUND(gettid, 0, false)
__BPF_ANYCALL_BOUND(getppid, 0, false)
__BPF_ANYCALL_BOUND(getuid, 0, false)
__BPF_ANYCALL_BOUND(geteuid, 0, false)
__BPF_ANYCALL_BOUND(getgid, 0, false)
__BPF_ANYCALL_BOUND(getegid, 0, false)
__BPF_ANYCALL_BOUND(clock_gettime, 2, true)

#endif /* __BPF_ANYCALL_BOUND */
