// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* An echo server's whole event loop, which leaves the kernel only for a signal. */
#include <limen/routine.h>

#include "echo.h"

LIMEN_LICENSE("Dual MIT/GPL");

/* Sends what is pending, after reading more if nothing is. Returns -1 and errno, or 0. */
static inline int exchange(struct loop *loop, struct client *client, char *buffer, int fd)
{
	long n;

	if (client->start == client->end) {
		n = read(fd, buffer, BUFFER_SIZE);
		if (n == 0)
			errno = EPIPE;
		if (n <= 0)
			return -1;
		client->start = 0;
		client->end = n;
	}
	n = send(fd, buffer + client->start, client->end - client->start, MSG_NOSIGNAL);
	if (n < 0)
		return -1;
	client->start += n;
	loop->echoed += n;
	return 0;
}

/* A client that does not take its answers is not read from, so it cannot hold up the others. */
static inline int watch(struct loop *loop, struct client *client, int fd)
{
	uint16_t wanted = client->start == client->end ? EPOLLIN : EPOLLOUT;
	struct epoll_event event;

	if (wanted == client->watched)
		return 0;
	event = (struct epoll_event){ .events = wanted, .data.fd = fd };
	if (epoll_ctl(loop->epoll, client->watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd, &event) < 0)
		return -1;
	client->watched = wanted;
	return 0;
}

/* Returns -1 only for a signal. Any other failure ends this client alone. */
static inline int serve(struct loop *loop, struct server *user, unsigned long fd)
{
	struct client *client;

	limen_opaque(fd);
	if (fd >= MAX_FDS) {
		close(fd);
		return 0;
	}
	client = &loop->clients[fd];
	loop->serving = fd;
	if ((exchange(loop, client, user->buffers[fd], fd) < 0 && errno != EAGAIN) ||
	    watch(loop, client, fd) < 0) {
		if (errno == EINTR)
			return -1;
		*client = (struct client){};
		close(fd);
	}
	loop->serving = NOBODY;
	return 0;
}

static inline int turn(struct loop *loop, struct server *user)
{
	int count = epoll_wait(loop->epoll, user->loop.events, MAX_EVENTS, -1);

	if (count < 0)
		return -1;
	limen_for(i, 0, count) {
		int fd;

		if (i >= MAX_EVENTS)
			break;
		fd = loop->events[i].data.fd;
		if (fd == loop->stop)
			return 1;
		if (fd == loop->listener)
			fd = accept4(fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
		if (fd < 0 ? errno != EAGAIN && errno != ECONNABORTED : serve(loop, user, fd) < 0)
			return -1;
	}
	return 0;
}

int echo(struct server *user, long turns)
{
	struct loop *loop = map(&user->loop, sizeof(*loop));
	int result = 0;

	if (!loop) {
		errno = ENOMEM;
		return -1;
	}
	if (loop->serving != NOBODY)
		result = serve(loop, user, loop->serving);
	limen_repeat(turns) {
		if (result)
			break;
		result = turn(loop, user);
	}
	unmap(loop);
	return result;
}
