/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* libc's system call functions, on the primitives of either form of a routine. */
#ifndef LIMEN_ROUTINE_CALLS_H
#define LIMEN_ROUTINE_CALLS_H

/* What a call does with an argument. All of this folds away at compile time. */
enum __limen_use {
	__LIMEN_VALUE,		/* takes it as it is */
	__LIMEN_READS,		/* reads `size` bytes */
	__LIMEN_WRITES,		/* writes `size` bytes on success */
	__LIMEN_UPDATES,	/* reads `size` bytes, and may write them whatever it returns */
	__LIMEN_FILLS,		/* writes as many items of `size` bytes as it returns */
	__LIMEN_COUNTS,		/* takes it as the items of `size` bytes at the one before */
};

struct __limen_arg {
	enum __limen_use use;
	const void *pointer;
	size_t size;
	long value;
};

#define __L_ARG(...)	((struct __limen_arg){ __VA_ARGS__ })
#define __L_VAL(x)	__L_ARG(__LIMEN_VALUE, NULL, 0, (long)(x))
#define __L_IN(p, n)	__L_ARG(__LIMEN_READS, p, n, 0)
#define __L_OUT(p, n)	__L_ARG(__LIMEN_WRITES, p, n, 0)
#define __L_BOTH(p, n)	__L_ARG(__LIMEN_UPDATES, p, n, 0)
#define __L_FILL(p, n)	__L_ARG(__LIMEN_FILLS, p, n, 0)
#define __L_COUNT(x, n)	__L_ARG(__LIMEN_COUNTS, NULL, n, (long)(x))
#define __L_LEN(x)	__L_COUNT(x, 1)
#define __L_NONE	__L_VAL(0)
/* The whole of a local or a constant, as far as it goes. */
#define __L_ALL		SIZE_MAX
#define __L_STR(p)	__L_IN(p, __L_ALL)

__limen_inline long __limen_before(int slot, struct __limen_arg arg, struct __limen_arg previous)
{
	switch (arg.use) {
	case __LIMEN_VALUE:
		return arg.value;
	case __LIMEN_READS:
	case __LIMEN_UPDATES:
		return __limen_in(slot, arg.pointer, arg.size);
	case __LIMEN_COUNTS:
		/* A count beyond a local must not let the call run past its slot. */
		if (arg.size == 1)
			return __limen_fit(previous.pointer, (size_t)arg.value);
		if ((size_t)arg.value > INT32_MAX)
			return arg.value;
		return __limen_fit(previous.pointer, arg.value * arg.size) / arg.size;
	default:
		return __limen_out(slot, arg.pointer);
	}
}

__limen_inline void __limen_after(int slot, struct __limen_arg arg, long result)
{
	if (arg.use == __LIMEN_UPDATES || (arg.use == __LIMEN_WRITES && result >= 0))
		__limen_back(slot, (void *)arg.pointer, arg.size);
	else if (arg.use == __LIMEN_FILLS && result > 0)
		__limen_back(slot, (void *)arg.pointer, result * arg.size);
}

__limen_inline long __limen_call(bool six, long nr, struct __limen_arg a, struct __limen_arg b,
				 struct __limen_arg c, struct __limen_arg d,
				 struct __limen_arg e, struct __limen_arg f)
{
	long result = __limen_syscall(six, nr, __limen_before(0, a, a), __limen_before(1, b, a),
				      __limen_before(2, c, b), __limen_before(3, d, c),
				      __limen_before(4, e, d), __limen_before(5, f, e));

	__limen_after(0, a, result);
	__limen_after(1, b, result);
	__limen_after(2, c, result);
	__limen_after(3, d, result);
	__limen_after(4, e, result);
	__limen_after(5, f, result);
	return result;
}

__limen_inline long __limen_fail(long result)
{
	errno = (int)-result;
	return -1;
}

/*
 * A routine goes on to test a result for being negative. If the same test is made
 * here, the two become one branch, which is less to run and less to verify.
 */
__limen_inline long __limen_unsigned(bool is_int, long result)
{
	/* The mask changes no result. It shows that the conversion to int keeps the sign. */
	if (__builtin_expect(result >= 0, 1))
		return is_int ? result & INT_MAX : result;
	return __limen_fail(result);
}

/* For the few calls that can succeed with a negative result. */
__limen_inline long __limen_signed(long result)
{
	return __builtin_expect((unsigned long)result <= -4096UL, 1) ? result : __limen_fail(result);
}

#define __L_4(nr, a, b, c, d, ...)	 __limen_call(false, nr, a, b, c, d, __L_NONE, __L_NONE)
#define __L_6(nr, a, b, c, d, e, f, ...) __limen_call(true, nr, a, b, c, d, e, f)

/*
 * `libc` is the call as the routine wrote it. It is never made: it checks the
 * arguments against libc's prototype and gives the result its type.
 */
#define __L_AS(libc, call) __extension__({						\
	__typeof__(libc) __value;							\
											\
	__value = __limen_unsigned(__builtin_types_compatible_p(__typeof__(__value), int), call); \
})
#define __L_CALL(libc, name, ...) \
	__L_AS(libc, __L_4(__NR_##name, __VA_ARGS__, __L_NONE, __L_NONE, __L_NONE, __L_NONE))
#define __L_SIGNED(libc, name, ...) __extension__({					\
	(__typeof__(libc))__limen_signed(__L_4(__NR_##name, __VA_ARGS__, __L_NONE, __L_NONE));	\
})
#define __L_CALL6(libc, name, ...) __L_AS(libc, __L_6(__NR_##name, __VA_ARGS__, __L_NONE, __L_NONE))

/* Any allowed call by number. Its pointers must be addresses from the caller. */
#define syscall(...) __L_SYSCALL(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#define __L_SYSCALL(nr, a, b, c, d, e, f, ...) \
	__limen_signed(__limen_call(true, nr, __L_VAL(a), __L_VAL(b), __L_VAL(c), __L_VAL(d), \
				    __L_VAL(e), __L_VAL(f)))

/* The last argument of these is optional. */
#define __L_OPTIONAL(...) __L_VAL(__VA_OPT__((long)(__VA_ARGS__) ?:) 0)
#define open(path, flags, ...) \
	__L_CALL(open(path, flags), openat, __L_VAL(AT_FDCWD), __L_STR(path), __L_VAL(flags), \
		 __L_OPTIONAL(__VA_ARGS__))
#define openat(dir, path, flags, ...) \
	__L_CALL(openat(dir, path, flags), openat, __L_VAL(dir), __L_STR(path), __L_VAL(flags), \
		 __L_OPTIONAL(__VA_ARGS__))
#define fcntl(fd, command, ...) \
	__L_SIGNED(fcntl(fd, command), fcntl, __L_VAL(fd), __L_VAL(command), \
		   __L_OPTIONAL(__VA_ARGS__))

/* Descriptors */
#define close(fd) __L_CALL(close(fd), close, __L_VAL(fd))
#define dup(fd) __L_CALL(dup(fd), dup, __L_VAL(fd))
#define dup2(fd, to) __L_CALL(dup2(fd, to), dup2, __L_VAL(fd), __L_VAL(to))
#define dup3(fd, to, flags) \
	__L_CALL(dup3(fd, to, flags), dup3, __L_VAL(fd), __L_VAL(to), __L_VAL(flags))
#define pipe(fds) __L_CALL(pipe(fds), pipe, __L_OUT(fds, 2 * sizeof(int)))
#define pipe2(fds, flags) \
	__L_CALL(pipe2(fds, flags), pipe2, __L_OUT(fds, 2 * sizeof(int)), __L_VAL(flags))
#define flock(fd, operation) __L_CALL(flock(fd, operation), flock, __L_VAL(fd), __L_VAL(operation))

/* File contents */
#define creat(path, mode) __L_CALL(creat(path, mode), creat, __L_STR(path), __L_VAL(mode))
#define read(fd, buf, n) __L_CALL(read(fd, buf, n), read, __L_VAL(fd), __L_FILL(buf, 1), __L_LEN(n))
#define write(fd, buf, n) \
	__L_CALL(write(fd, buf, n), write, __L_VAL(fd), __L_IN(buf, __L_ALL), __L_LEN(n))
#define pread(fd, buf, n, offset) \
	__L_CALL(pread(fd, buf, n, offset), pread64, __L_VAL(fd), __L_FILL(buf, 1), __L_LEN(n), \
		 __L_VAL(offset))
#define pwrite(fd, buf, n, offset) \
	__L_CALL(pwrite(fd, buf, n, offset), pwrite64, __L_VAL(fd), __L_IN(buf, __L_ALL), \
		 __L_LEN(n), __L_VAL(offset))
#define readv(fd, iov, n) \
	__L_CALL(readv(fd, iov, n), readv, __L_VAL(fd), __L_IN(iov, __L_ALL), \
		 __L_COUNT(n, sizeof(struct iovec)))
#define writev(fd, iov, n) \
	__L_CALL(writev(fd, iov, n), writev, __L_VAL(fd), __L_IN(iov, __L_ALL), \
		 __L_COUNT(n, sizeof(struct iovec)))
#define lseek(fd, offset, whence) \
	__L_SIGNED(lseek(fd, offset, whence), lseek, __L_VAL(fd), __L_VAL(offset), __L_VAL(whence))
#define sendfile(to, from, offset, n) \
	__L_CALL(sendfile(to, from, offset, n), sendfile, __L_VAL(to), __L_VAL(from), \
		 __L_BOTH(offset, sizeof(off_t)), __L_VAL(n))
#define ftruncate(fd, size) __L_CALL(ftruncate(fd, size), ftruncate, __L_VAL(fd), __L_VAL(size))
#define fsync(fd) __L_CALL(fsync(fd), fsync, __L_VAL(fd))
#define fdatasync(fd) __L_CALL(fdatasync(fd), fdatasync, __L_VAL(fd))

/* File attributes */
#define stat(path, st) \
	__L_CALL(stat(path, st), stat, __L_STR(path), __L_OUT(st, sizeof(struct stat)))
#define lstat(path, st) \
	__L_CALL(lstat(path, st), lstat, __L_STR(path), __L_OUT(st, sizeof(struct stat)))
#define fstat(fd, st) __L_CALL(fstat(fd, st), fstat, __L_VAL(fd), __L_OUT(st, sizeof(struct stat)))
#define fstatat(dir, path, st, flags) \
	__L_CALL(fstatat(dir, path, st, flags), newfstatat, __L_VAL(dir), __L_STR(path), \
		 __L_OUT(st, sizeof(struct stat)), __L_VAL(flags))
#define statx(dir, path, flags, mask, st) \
	__L_CALL6(statx(dir, path, flags, mask, st), statx, __L_VAL(dir), __L_STR(path), \
		  __L_VAL(flags), __L_VAL(mask), __L_OUT(st, sizeof(struct statx)))
#define access(path, mode) __L_CALL(access(path, mode), access, __L_STR(path), __L_VAL(mode))
#define faccessat(dir, path, mode, flags) \
	__L_CALL(faccessat(dir, path, mode, flags), faccessat2, __L_VAL(dir), __L_STR(path), \
		 __L_VAL(mode), __L_VAL(flags))
#define chmod(path, mode) __L_CALL(chmod(path, mode), chmod, __L_STR(path), __L_VAL(mode))
#define fchmod(fd, mode) __L_CALL(fchmod(fd, mode), fchmod, __L_VAL(fd), __L_VAL(mode))
#define fchown(fd, user, group) \
	__L_CALL(fchown(fd, user, group), fchown, __L_VAL(fd), __L_VAL(user), __L_VAL(group))

/* Directories */
#define getdents64(fd, buf, n) \
	__L_CALL(getdents64(fd, buf, n), getdents64, __L_VAL(fd), __L_FILL(buf, 1), __L_LEN(n))
#define chdir(path) __L_CALL(chdir(path), chdir, __L_STR(path))
#define fchdir(fd) __L_CALL(fchdir(fd), fchdir, __L_VAL(fd))
#define mkdir(path, mode) __L_CALL(mkdir(path, mode), mkdir, __L_STR(path), __L_VAL(mode))
#define mkdirat(dir, path, mode) \
	__L_CALL(mkdirat(dir, path, mode), mkdirat, __L_VAL(dir), __L_STR(path), __L_VAL(mode))
#define rmdir(path) __L_CALL(rmdir(path), rmdir, __L_STR(path))
#define unlink(path) __L_CALL(unlink(path), unlink, __L_STR(path))
#define unlinkat(dir, path, flags) \
	__L_CALL(unlinkat(dir, path, flags), unlinkat, __L_VAL(dir), __L_STR(path), \
		 __L_VAL(flags))
#define rename(from, to) __L_CALL(rename(from, to), rename, __L_STR(from), __L_STR(to))
#define renameat(from_dir, from, to_dir, to) \
	__L_CALL(renameat(from_dir, from, to_dir, to), renameat, __L_VAL(from_dir), \
		 __L_STR(from), __L_VAL(to_dir), __L_STR(to))
#define link(from, to) __L_CALL(link(from, to), link, __L_STR(from), __L_STR(to))
#define symlink(target, path) \
	__L_CALL(symlink(target, path), symlink, __L_STR(target), __L_STR(path))
#define readlink(path, buf, n) \
	__L_CALL(readlink(path, buf, n), readlink, __L_STR(path), __L_FILL(buf, 1), __L_LEN(n))
#define readlinkat(dir, path, buf, n) \
	__L_CALL(readlinkat(dir, path, buf, n), readlinkat, __L_VAL(dir), __L_STR(path), \
		 __L_FILL(buf, 1), __L_LEN(n))

/* Sockets */
#define socket(family, type, protocol) \
	__L_CALL(socket(family, type, protocol), socket, __L_VAL(family), __L_VAL(type), \
		 __L_VAL(protocol))
#define socketpair(family, type, protocol, fds) \
	__L_CALL(socketpair(family, type, protocol, fds), socketpair, __L_VAL(family), \
		 __L_VAL(type), __L_VAL(protocol), __L_OUT(fds, 2 * sizeof(int)))
#define bind(fd, addr, n) \
	__L_CALL(bind(fd, addr, n), bind, __L_VAL(fd), __L_IN(addr, __L_ALL), __L_LEN(n))
#define connect(fd, addr, n) \
	__L_CALL(connect(fd, addr, n), connect, __L_VAL(fd), __L_IN(addr, __L_ALL), __L_LEN(n))
#define listen(fd, backlog) __L_CALL(listen(fd, backlog), listen, __L_VAL(fd), __L_VAL(backlog))
#define accept(fd, addr, n) \
	__L_CALL(accept(fd, addr, n), accept, __L_VAL(fd), __L_BOTH(addr, __L_ALL), \
		 __L_BOTH(n, sizeof(socklen_t)))
#define accept4(fd, addr, n, flags) \
	__L_CALL(accept4(fd, addr, n, flags), accept4, __L_VAL(fd), __L_BOTH(addr, __L_ALL), \
		 __L_BOTH(n, sizeof(socklen_t)), __L_VAL(flags))
#define shutdown(fd, how) __L_CALL(shutdown(fd, how), shutdown, __L_VAL(fd), __L_VAL(how))
#define send(fd, buf, n, flags) \
	__L_CALL6(send(fd, buf, n, flags), sendto, __L_VAL(fd), __L_IN(buf, __L_ALL), __L_LEN(n), \
		  __L_VAL(flags), __L_NONE, __L_NONE)
/* With MSG_TRUNC, the result of a receive is not the number of bytes written. */
#define recv(fd, buf, n, flags) \
	__L_CALL6(recv(fd, buf, n, flags), recvfrom, __L_VAL(fd), __L_BOTH(buf, __L_ALL), \
		  __L_LEN(n), __L_VAL(flags), __L_NONE, __L_NONE)
#define sendto(fd, buf, n, flags, addr, addr_n) \
	__L_CALL6(sendto(fd, buf, n, flags, addr, addr_n), sendto, __L_VAL(fd), \
		  __L_IN(buf, __L_ALL), __L_LEN(n), __L_VAL(flags), __L_IN(addr, __L_ALL), \
		  __L_LEN(addr_n))
#define recvfrom(fd, buf, n, flags, addr, addr_n) \
	__L_CALL6(recvfrom(fd, buf, n, flags, addr, addr_n), recvfrom, __L_VAL(fd), \
		  __L_BOTH(buf, __L_ALL), __L_LEN(n), __L_VAL(flags), __L_BOTH(addr, __L_ALL), \
		  __L_BOTH(addr_n, sizeof(socklen_t)))
#define sendmsg(fd, msg, flags) \
	__L_CALL(sendmsg(fd, msg, flags), sendmsg, __L_VAL(fd), \
		 __L_IN(msg, sizeof(struct msghdr)), __L_VAL(flags))
#define recvmsg(fd, msg, flags) \
	__L_CALL(recvmsg(fd, msg, flags), recvmsg, __L_VAL(fd), \
		 __L_BOTH(msg, sizeof(struct msghdr)), __L_VAL(flags))
#define setsockopt(fd, level, name, value, n) \
	__L_CALL6(setsockopt(fd, level, name, value, n), setsockopt, __L_VAL(fd), __L_VAL(level), \
		  __L_VAL(name), __L_IN(value, __L_ALL), __L_LEN(n))
#define getsockopt(fd, level, name, value, n) \
	__L_CALL6(getsockopt(fd, level, name, value, n), getsockopt, __L_VAL(fd), __L_VAL(level), \
		  __L_VAL(name), __L_BOTH(value, __L_ALL), __L_BOTH(n, sizeof(socklen_t)))

/* Polling and time */
#define poll(fds, n, timeout) \
	__L_CALL(poll(fds, n, timeout), poll, __L_BOTH(fds, __L_ALL), \
		 __L_COUNT(n, sizeof(struct pollfd)), __L_VAL(timeout))
#define epoll_create1(flags) __L_CALL(epoll_create1(flags), epoll_create1, __L_VAL(flags))
#define epoll_ctl(epoll, operation, fd, event) \
	__L_CALL(epoll_ctl(epoll, operation, fd, event), epoll_ctl, __L_VAL(epoll), \
		 __L_VAL(operation), __L_VAL(fd), __L_IN(event, sizeof(struct epoll_event)))
#define epoll_wait(epoll, events, n, timeout) \
	__L_CALL(epoll_wait(epoll, events, n, timeout), epoll_wait, __L_VAL(epoll), \
		 __L_FILL(events, sizeof(struct epoll_event)), \
		 __L_COUNT(n, sizeof(struct epoll_event)), __L_VAL(timeout))
#define clock_gettime(clock, now) \
	__L_CALL(clock_gettime(clock, now), clock_gettime, __L_VAL(clock), \
		 __L_OUT(now, sizeof(struct timespec)))
#define nanosleep(time, left) \
	__L_CALL(nanosleep(time, left), nanosleep, __L_IN(time, sizeof(struct timespec)), \
		 __L_BOTH(left, sizeof(struct timespec)))

/* Ids and randomness */
#define getpid() __L_CALL(getpid(), getpid, __L_NONE)
#define gettid() __L_CALL(gettid(), gettid, __L_NONE)
#define getppid() __L_CALL(getppid(), getppid, __L_NONE)
#define getuid() __L_CALL(getuid(), getuid, __L_NONE)
#define geteuid() __L_CALL(geteuid(), geteuid, __L_NONE)
#define getgid() __L_CALL(getgid(), getgid, __L_NONE)
#define getegid() __L_CALL(getegid(), getegid, __L_NONE)
#define getrandom(buf, n, flags) \
	__L_CALL(getrandom(buf, n, flags), getrandom, __L_FILL(buf, 1), __L_LEN(n), \
		 __L_VAL(flags))

#endif /* LIMEN_ROUTINE_CALLS_H */
