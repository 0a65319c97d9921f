// SPDX-License-Identifier: MIT OR Apache-2.0
/* Sends descriptors to itself, and tries for more access with them. It exits with the line that got it. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#define EXPECT(condition) ((condition) ? (void)0 : _exit(__LINE__))
#define DENIED(call) EXPECT((call) == -1 && errno == EACCES)

static int laundered(int fd)
{
	char byte = 0, control[CMSG_SPACE(sizeof(fd))];
	struct iovec part = { &byte, 1 };
	struct msghdr message = { NULL, 0, &part, 1, control, sizeof(control) };
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);
	int pair[2];

	*header = (struct cmsghdr){ CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS };
	memcpy(CMSG_DATA(header), &fd, sizeof(fd));
	EXPECT(!socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) && sendmsg(pair[0], &message, 0) == 1);
	EXPECT(recvmsg(pair[1], &message, 0) == 1);
	memcpy(&fd, CMSG_DATA(header), sizeof(fd));
	return fd;
}

static int reopen(int fd, int flags)
{
	char path[32];

	sprintf(path, "/proc/self/fd/%d", fd);
	return open(path, flags);
}

int main(void)
{
	struct sockaddr_in source = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	int file = laundered(open("ro/file", O_RDONLY)), folder = laundered(open("ro", O_RDONLY));
	int way = laundered(open(".", O_PATH)), tcp = socket(AF_INET, SOCK_STREAM, 0);

	DENIED(reopen(file, O_RDWR));
	DENIED(reopen(reopen(file, O_PATH), O_WRONLY));
	DENIED(reopen(laundered(open("ro/file", O_PATH)), O_WRONLY));
	DENIED(fchmod(file, 0777));
	DENIED(linkat(file, "", AT_FDCWD, "/tmp/link", AT_EMPTY_PATH));
	EXPECT(openat(folder, "file", O_RDONLY) >= 0);
	DENIED(openat(folder, "new", O_CREAT, 0600));
	DENIED(openat(folder, "../secret/file", O_RDONLY));
	DENIED(openat(way, "secret/file", O_RDONLY));
	DENIED(inotify_add_watch(inotify_init(), ".", IN_ALL_EVENTS));
	EXPECT(!bind(tcp, (void *)&source, sizeof(source)));
	DENIED(listen(laundered(tcp), 1));
	EXPECT(bind(laundered(tcp), (void *)&source, sizeof(source)) < 0);
	return 0;
}
