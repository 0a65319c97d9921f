// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * usage: echo_server PORT
 *
 * Serves on the loopback address until SIGINT or SIGTERM. With port 0, Linux picks one.
 */
#include <err.h>
#include <errno.h>
#include <limen/anycall.h>
#include <limits.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/signalfd.h>

#include "echo.h"

extern const struct limen_routine echo_routine;

static struct server server;

static int check(int result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static int watched(int fd)
{
	struct epoll_event event = { .events = EPOLLIN, .data.fd = fd };

	check(epoll_ctl(server.loop.epoll, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
	return fd;
}

static int listen_on(uint16_t port)
{
	struct sockaddr_in address = {
		.sin_family = AF_INET,
		.sin_port = htons(port),
		.sin_addr.s_addr = htonl(INADDR_LOOPBACK),
	};
	int fd = check(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket"), yes = 1;
	socklen_t size = sizeof(address);

	check(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)), "setsockopt");
	check(bind(fd, (struct sockaddr *)&address, size), "bind");
	check(listen(fd, SOMAXCONN), "listen");
	check(getsockname(fd, (struct sockaddr *)&address, &size), "getsockname");
	printf("port %u\n", ntohs(address.sin_port));
	fflush(stdout);
	return fd;
}

/* As events, these signals cannot slip in between two calls of the routine. */
static int stop_signals(void)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, SIGINT);
	sigaddset(&set, SIGTERM);
	sigprocmask(SIG_BLOCK, &set, NULL);
	return check(signalfd(-1, &set, 0), "signalfd");
}

int main(int argc, char **argv)
{
	struct limen_run run, total = { 0 };
	char *end = NULL;
	long port = argc == 2 ? strtol(argv[1], &end, 10) : -1;
	int result;

	if (port < 0 || port > UINT16_MAX || end == argv[1] || *end)
		errx(2, "usage: echo_server PORT");
	/* This loads the routine now. A run that never ends gives no later chance to. */
	echo_routine.engine(NULL);
	server.loop.epoll = check(epoll_create1(0), "epoll_create1");
	server.loop.stop = watched(stop_signals());
	server.loop.listener = watched(listen_on(port));
	server.loop.serving = NOBODY;

	do {
		result = echo(&server, LONG_MAX);
		if (result < 0 && errno != EINTR)
			err(1, "echo");
		echo_routine.last_run(&run, sizeof(run));
		total.syscalls += run.syscalls;
		total.crossings += run.crossings;
	} while (result != 1);

	printf("%lu bytes, system calls: %lu, crossings: %lu\n", server.loop.echoed, total.syscalls,
	       total.crossings);
	return 0;
}
