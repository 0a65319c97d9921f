/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The memory that calls.c shares with its caller. */
#ifndef CALLS_H
#define CALLS_H

#include <poll.h>
#include <stddef.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <time.h>

/* Indices come from __COUNTER__. */
#define SLOTS 512

struct note {
	long value;
	int error;
	int line;
};

struct area {
	struct note notes[SLOTS];
	char strings[SLOTS][16];
	char far[16];

	/* Each of these stands in for the local variable of its name. */
	char bytes[16];
	int fds[2];
	int option;
	off_t offset;
	socklen_t length;
	struct stat st;
	struct statx stx;
	struct iovec iov[2];
	struct msghdr message;
	struct sockaddr_un address;
	struct pollfd polled[2];
	struct epoll_event events[2];
	struct timespec time;
	char dirents[128];
};

#endif /* CALLS_H */
