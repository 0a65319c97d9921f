// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Uses every wrapper and notes each outcome. Pointer arguments are locals and
 * constants with -DLOCALS, and otherwise the caller's addresses. With -DLIBC this
 * is plain C, whose notes are the right ones.
 */
#ifdef LIBC
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <unistd.h>
#define copy_to_user(to, size, from)	memcpy(to, from, size)
#define copy_from_user(to, size, from)	memcpy(to, from, size)
#else
#include <limen/routine.h>
LIMEN_LICENSE("Dual MIT/GPL");
#endif

#include "calls.h"

#ifdef LOCALS
#define S(text)		text
#define IN(local)	((void *)&local)
#define OUT(local)	((void *)&local)
#define GOT(local)	local
#else
#define PUT(to, from)	({ void *at = to; copy_to_user(at, sizeof(from), &from); at; })
#define S(text)		PUT(user->strings[__COUNTER__], text)
#define IN(local)	PUT(&user->local, local)
#define OUT(local)	((void *)&user->local)
#define GOT(local)	(*(copy_from_user(&local, sizeof(local), &user->local), &local))
#endif

static long note(struct note *to, int line, long value)
{
	struct note note = { value, value == -1 ? errno : 0, line };

	copy_to_user(to, sizeof(note), &note);
	return value;
}

#define NOTE(value)	note(&user->notes[__COUNTER__], __LINE__, value)
#define NOTE_BYTES()	(NOTE(*(long *)GOT(bytes)), NOTE(*(long *)(bytes + 8)))

static void contents(struct area *user)
{
	char bytes[16] __attribute__((aligned(8))) = "0123456789abcde";
	struct iovec iov[2] = { { user->far, 3 }, { user->far + 8, 2 } };
	off_t offset = 2;
	int fd, to;

	fd = NOTE(open(S("file"), O_RDWR | O_CREAT, 0640));
	to = NOTE(creat(S("copy"), 0600));
	NOTE(open(S("missing"), O_RDONLY));
	NOTE(write(fd, IN(bytes), 10));
	NOTE(write(fd, S("constant"), 8));
	NOTE(pwrite(fd, S("XY"), 2, 1));
	NOTE(lseek(fd, -3, SEEK_END));
	NOTE(read(fd, IN(bytes), sizeof(bytes)));
	NOTE(read(-1, OUT(bytes), sizeof(bytes)));
	NOTE_BYTES();
	NOTE(pread(fd, OUT(bytes) + 4, 5, 0));
	NOTE_BYTES();
	NOTE(lseek(fd, 0, SEEK_SET));
	NOTE(readv(fd, IN(iov), 2));
	NOTE(writev(to, IN(iov), 2));
	NOTE(writev(to, IN(iov), -1));
	NOTE(sendfile(to, fd, IN(offset), 4));
	NOTE(GOT(offset));
	NOTE(sendfile(to, fd, NULL, 1));
	NOTE(ftruncate(fd, 1L << 33));
	NOTE(lseek(fd, 0, SEEK_END));
	NOTE(fsync(to));
	NOTE(fdatasync(to));
	NOTE(flock(fd, LOCK_EX));
	NOTE(fchmod(to, 0604));
	NOTE(fchown(to, -1, -1));
	NOTE(close(NOTE(dup(fd))));
	NOTE(close(NOTE(dup2(fd, 40))));
	NOTE(dup3(fd, 41, O_CLOEXEC));
	NOTE(fcntl(41, F_GETFD));
	NOTE(close(NOTE(fcntl(41, F_DUPFD, 50))));
	NOTE(syscall(SYS_close, 41));
	NOTE(close(to));
	NOTE(close(fd));
	NOTE(close(fd));
}

static void names(struct area *user)
{
	char bytes[16] __attribute__((aligned(8))) = "folder";
	char dirents[128];
	int here, dir;

	here = NOTE(open(S("."), O_RDONLY));
	NOTE(mkdir(IN(bytes), 0700));
	dir = NOTE(openat(here, IN(bytes), O_RDONLY | O_DIRECTORY));
	NOTE(mkdirat(dir, S("inner"), 0700));
	NOTE(getdents64(dir, OUT(dirents), sizeof(dirents)));
	NOTE(GOT(dirents)[offsetof(struct dirent64, d_type)]);
	NOTE(link(S("file"), S("hard")));
	NOTE(symlink(S("copy"), S("soft")));
	NOTE(readlink(S("soft"), IN(bytes), sizeof(bytes)));
	NOTE(readlinkat(here, S("soft"), OUT(bytes) + 8, 2));
	NOTE_BYTES();
	NOTE(rename(S("hard"), S("moved")));
	NOTE(renameat(here, S("moved"), dir, S("there")));
	NOTE(chdir(S("folder")));
	NOTE(access(S("there"), R_OK));
	NOTE(unlink(S("there")));
	NOTE(fchdir(here));
	NOTE(faccessat(dir, S("inner"), X_OK, AT_EACCESS));
	NOTE(rmdir(S("folder")));
	NOTE(unlinkat(dir, S("inner"), AT_REMOVEDIR));
	NOTE(rmdir(S("folder")));
	NOTE(close(dir));
	NOTE(close(here));
}

static void attributes(struct area *user)
{
	struct stat st;

	NOTE(stat(S("soft"), OUT(st)));
	NOTE(GOT(st).st_mode);
	NOTE(GOT(st).st_size);
	NOTE(lstat(S("soft"), OUT(st)));
	NOTE(GOT(st).st_mode);
	NOTE(fstatat(AT_FDCWD, S("file"), OUT(st), 0));
	NOTE(stat(S("missing"), OUT(st)));
	NOTE(GOT(st).st_mode);
	NOTE(fstat(0, OUT(st)));
	NOTE(GOT(st).st_mode);
	NOTE(chmod(S("file"), 0444));
}

static void extended_attributes(struct area *user)
{
	struct statx stx;

	NOTE(statx(AT_FDCWD, S("file"), 0, STATX_MODE, OUT(stx)));
	NOTE(GOT(stx).stx_mode);
}

static void streams(struct area *user)
{
	struct sockaddr_un address = { AF_UNIX, "socket" };
	socklen_t length = sizeof(address);
	int server, client, option = 1;

	server = NOTE(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0));
	client = NOTE(socket(AF_UNIX, SOCK_STREAM, 0));
	NOTE(bind(server, IN(address), sizeof(address)));
	NOTE(listen(server, 1));
	NOTE(accept(server, NULL, NULL));
	NOTE(connect(client, IN(address), sizeof(address)));
	NOTE(close(NOTE(accept4(server, OUT(address), IN(length), SOCK_CLOEXEC))));
	NOTE(GOT(length));
	NOTE(shutdown(client, SHUT_WR));
	NOTE(setsockopt(client, SOL_SOCKET, SO_PASSCRED, IN(option), sizeof(option)));
	option = 7;
	length = sizeof(option);
	NOTE(getsockopt(client, SOL_SOCKET, SO_PASSCRED, IN(option), IN(length)));
	NOTE(GOT(option));
	NOTE(close(client));
	NOTE(close(server));
}

static void datagrams(struct area *user)
{
	char bytes[16] __attribute__((aligned(8))) = "...............";
	struct msghdr message = { .msg_iov = user->iov, .msg_iovlen = 1 };
	struct sockaddr_un address = { AF_UNIX, "mailbox" };
	struct iovec iov = { user->far, 3 };
	socklen_t length = sizeof(address);
	int fds[2];

	NOTE(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, OUT(fds)));
	NOTE(bind(GOT(fds)[1], IN(address), sizeof(address)));
	NOTE(sendto(fds[1], S("to myself"), 9, 0, IN(address), sizeof(address)));
	NOTE(sendto(fds[0], S("by address"), 10, 0, IN(address), sizeof(address)));
	NOTE(recvfrom(fds[1], IN(bytes), 2, MSG_TRUNC, OUT(address), IN(length)));
	NOTE(GOT(length));
	NOTE(send(fds[1], S("longer than 4"), 13, 0));
	NOTE(recv(fds[0], OUT(bytes) + 4, 4, MSG_TRUNC));
	NOTE_BYTES();
	copy_to_user(user->iov, sizeof(iov), &iov);
	NOTE(send(fds[1], S("too long"), 8, 0));
	NOTE(recvmsg(fds[0], IN(message), 0));
	NOTE(GOT(message).msg_flags);
	NOTE(sendmsg(fds[0], IN(message), 0));
	NOTE(close(fds[0]));
	NOTE(close(fds[1]));
}

static void waiting(struct area *user)
{
	struct epoll_event events[2] = { { EPOLLOUT, { .u64 = 77 } } };
	struct timespec time = { 0, 1000 };
	struct pollfd polled[2];
	int fds[2], epoll;

	NOTE(pipe(OUT(fds)));
	polled[0] = (struct pollfd){ GOT(fds)[0], POLLIN, -1 };
	polled[1] = (struct pollfd){ fds[1], POLLOUT, -1 };
	NOTE(poll(IN(polled), 2, -1));
	NOTE(GOT(polled)[0].revents);
	NOTE(polled[1].revents);
	epoll = NOTE(epoll_create1(0));
	NOTE(epoll_ctl(epoll, EPOLL_CTL_ADD, fds[1], IN(events)));
	events[0].data.u64 = 0;
	NOTE(epoll_wait(epoll, IN(events), 2, -1));
	NOTE(GOT(events)[0].data.u64);
	NOTE(close(epoll));
	NOTE(close(fds[0]));
	NOTE(close(fds[1]));
	NOTE(pipe2(OUT(fds), -1));
	NOTE(nanosleep(IN(time), NULL));
	NOTE(nanosleep(IN(time), OUT(time)));
	NOTE(clock_gettime(CLOCK_REALTIME, OUT(time)));
	NOTE(GOT(time).tv_sec > 0);
}

static void ids(struct area *user)
{
	char bytes[16] __attribute__((aligned(8))) = "";

	NOTE(getpid());
	NOTE(gettid());
	NOTE(getppid());
	NOTE(getuid());
	NOTE(geteuid());
	NOTE(getgid());
	NOTE(getegid());
	NOTE(getrandom(IN(bytes), 8, 0));
	NOTE(*(long *)GOT(bytes) && !bytes[8]);
}

void ROUTINE(struct area *user)
{
	contents(user);
	names(user);
	attributes(user);
	extended_attributes(user);
	streams(user);
	datagrams(user);
	waiting(user);
	ids(user);
}

_Static_assert(__COUNTER__ <= SLOTS, "there is a slot for each note");
