// SPDX-License-Identifier: MIT OR Apache-2.0
/* Makes calls, and exits with 99 if an answer is one that Linux could never give. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ROOM 200
#define GUARD 0xa5

static unsigned char buffer[4096] __attribute__((aligned(8)));

static void demand(int holds)
{
	if (!holds)
		_exit(99);
}

/* The result is an errno or at most @most, and only @room bytes have changed. */
static long check(long result, long most, size_t room)
{
	demand(result == -1 ? errno > 0 && errno < 134 && errno != EINTR
			    : result >= 0 && result <= most);
	for (size_t i = room; i < sizeof(buffer); i++)
		demand(buffer[i] == GUARD);
	return result;
}

static void *fresh(void)
{
	return memset(buffer, GUARD, sizeof(buffer));
}

static void use_file(void)
{
	int fd = open("file", O_RDWR);

	if (fd < 0)
		return;
	/* Descriptors 0 to 2 are in use, whatever the host says. */
	demand(fd == 3);
	for (int i = 0; i < 6; i++)
		check(read(fd, fresh(), ROOM), ROOM, ROOM);
	check(pread(fd, fresh(), ROOM, 1), ROOM, ROOM);
	for (int i = 0; i < 6; i++)
		check(write(fd, fresh(), ROOM), ROOM, 0);
	check(fstat(fd, fresh()), 0, sizeof(struct stat));
	check(close(fd), 0, sizeof(struct stat));
}

static void use_folder(void)
{
	int fd = open(".", O_RDONLY | O_DIRECTORY);
	long len = check(syscall(SYS_getdents64, fd, fresh(), ROOM), ROOM, ROOM);

	for (long at = 0; at < len;) {
		struct dirent *entry = (void *)(buffer + at);

		demand(entry->d_reclen > 19 && at + entry->d_reclen <= len);
		demand(!!memchr(entry->d_name, 0, entry->d_reclen - 19));
		demand(!strchr(entry->d_name, '/'));
		at += entry->d_reclen;
	}
	close(fd);
	check(readlink("link", fresh(), 3), 3, 3);
	check(syscall(SYS_getcwd, fresh(), ROOM), ROOM, ROOM);
}

static void use_sockets(void)
{
	socklen_t len = 8;
	int pair[2];

	if (socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, pair))
		return;
	demand(pair[0] == 3 && pair[1] == 4);
	check(send(pair[0], fresh(), ROOM, MSG_NOSIGNAL), ROOM, 0);
	check(recv(pair[1], fresh(), 10, 0), 10, 10);
	check(getsockname(pair[0], fresh(), &len), 0, 8);
	demand(len <= sizeof(struct sockaddr_storage));
	len = 4;
	check(getsockopt(pair[0], SOL_SOCKET, SO_TYPE, fresh(), &len), 0, 4);
	demand(len <= 4);
	close(pair[0]);
	close(pair[1]);
}

int main(void)
{
	sigset_t all;

	/* A lie may be EPIPE or EFBIG, which come with a signal. */
	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, NULL);
	/* This tells the delegate that loading is over. */
	umask(0123);
	for (int round = 0; round < 8; round++) {
		use_file();
		use_folder();
		use_sockets();
	}
	return 0;
}
