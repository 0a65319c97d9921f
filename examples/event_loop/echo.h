/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
#ifndef ECHO_H
#define ECHO_H

#include <stdint.h>
#include <sys/epoll.h>

/* A connection whose descriptor is not below this is closed at once. */
#define MAX_FDS 512
#define MAX_EVENTS 64
#define BUFFER_SIZE 4096
#define NOBODY (-1)

struct client {
	uint16_t start, end;	/* what its buffer holds that is still to be sent */
	uint16_t watched;	/* the events that epoll has been asked for */
};

/* All that the loop knows is here, so that it can go on after a signal. It fits one page. */
struct loop {
	int epoll;		/* has the next two already, with each descriptor as its data */
	int listener;		/* does not block */
	int stop;		/* becomes readable to end the loop */
	int serving;		/* the client that a signal may have left half served, or NOBODY */
	uint64_t echoed;	/* bytes */
	struct epoll_event events[MAX_EVENTS];
	struct client clients[MAX_FDS];
};

struct server {
	struct loop loop;
	char buffers[MAX_FDS][BUFFER_SIZE];
} __attribute__((aligned(4096)));

/*
 * Accepts clients and sends back what they send, for so many turns of epoll_wait(). Returns 1 if
 * loop.stop is readable, and otherwise 0, or -1 and errno. After a signal, call it again.
 */
int echo(struct server *server, long turns);

#endif
