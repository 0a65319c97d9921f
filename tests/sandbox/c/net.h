/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Sockets on loopback, at ports that the kernel picks. */
#ifndef NET_H
#define NET_H

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "case.h"

static inline struct sockaddr_in address_of(int fd)
{
	struct sockaddr_in address;
	socklen_t len = sizeof(address);

	OK(getsockname(fd, (struct sockaddr *)&address, &len));
	EQ(len, sizeof(address));
	return address;
}

static inline struct sockaddr_in loopback(int port)
{
	return (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
}

static inline int bound(int type)
{
	struct sockaddr_in address = loopback(0);
	int fd = OK(socket(AF_INET, type, 0));

	OK(bind(fd, (struct sockaddr *)&address, sizeof(address)));
	return fd;
}

static inline int listener(void)
{
	int fd = bound(SOCK_STREAM);

	OK(listen(fd, 128));
	return fd;
}

static inline int connect_to(int fd, int server)
{
	struct sockaddr_in address = address_of(server);

	return connect(fd, (struct sockaddr *)&address, sizeof(address));
}

static inline int option(int fd, int level, int name)
{
	socklen_t len = sizeof(int);
	int value;

	OK(getsockopt(fd, level, name, &value, &len));
	return value;
}

static inline void set_option(int fd, int level, int name, int value)
{
	OK(setsockopt(fd, level, name, &value, sizeof(value)));
}

/* Two ends of a connection that has had enough traffic to be buffered. */
static inline void connection(int *client, int *server)
{
	int door = listener();

	*client = OK(socket(AF_INET, SOCK_STREAM, 0));
	OK(connect_to(*client, door));
	*server = OK(accept(door, NULL, NULL));
	OK(close(door));
	set_option(*client, IPPROTO_TCP, TCP_NODELAY, 1);
	set_option(*server, IPPROTO_TCP, TCP_NODELAY, 1);
	for (int i = 0; i < 8; i++) {
		PUT(*client, "ping");
		GET(*server, "ping");
		PUT(*server, "pong");
		GET(*client, "pong");
	}
}

#endif /* NET_H */
