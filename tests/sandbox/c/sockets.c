// SPDX-License-Identifier: MIT OR Apache-2.0
/* UDP and Unix sockets. */
#include <sys/un.h>

#include "net.h"

CASE(udp_datagrams)
{
	int a = bound(SOCK_DGRAM), b = bound(SOCK_DGRAM);
	struct sockaddr_in to = address_of(b), from;
	socklen_t len = sizeof(from);

	FAILS(write(a, "x", 1), EDESTADDRREQ);
	FAILS(sendto(a, buf, sizeof(buf), 0, &to, len), EMSGSIZE);
	FAILS(recv(b, buf, 1, MSG_DONTWAIT), EAGAIN);
	EQ(sendto(a, "first", 5, 0, &to, len), 5);
	await(b, POLLIN);
	EQ(unread(b), 5);
	EQ(recv(b, buf, 1, MSG_PEEK | MSG_TRUNC), 5);
	EQ(recvfrom(b, buf, 2, 0, &from, &len), 2);
	EQ(from.sin_port, address_of(a).sin_port);
	EQ(sendto(a, "", 0, 0, &to, len), 0);
	EQ(read(b, buf, 100), 0);
	fill(buf, 0, 60000);
	EQ(sendto(a, buf, 60000, 0, &to, len), 60000);
	EQ(read(b, buf + 1, 65000), 60000);
	CHECK(is_filled(buf + 1, 0, 60000));
	EQ(events_now(b), POLLOUT);
}

CASE(udp_messages)
{
	int a = bound(SOCK_DGRAM), b = bound(SOCK_DGRAM);
	struct iovec out[] = { { "ab", 2 }, { "cde", 3 } }, in = { buf, 3 };
	struct sockaddr_in to = address_of(b), from;
	struct mmsghdr sent[] = { { { &to, sizeof(to), out, 2 } }, { { &to, sizeof(to), out, 1 } } };
	struct mmsghdr got = { { &from, sizeof(from), &in, 1 } };

	EQ(sendmmsg(a, sent, 2, 0), 2);
	EQ(sent[0].msg_len, 5);
	EQ(recvmsg(b, &got.msg_hdr, 0), 3);
	EQ(got.msg_hdr.msg_flags, MSG_TRUNC);
	EQ(from.sin_port, address_of(a).sin_port);
	EQ(recvmmsg(b, &got, 1, 0, NULL), 1);
	EQ(got.msg_len, 2);
	OK(connect_to(a, b));
	EQ(writev(a, out, 2), 5);
	EQ(read(b, buf, 100), 5);
}

CASE(udp_refused)
{
	int a = bound(SOCK_DGRAM), b = bound(SOCK_DGRAM);

	/* Connected to itself, b keeps its port and takes nothing from a. */
	OK(connect_to(b, b));
	OK(connect_to(a, b));
	PUT(a, "x");
	await(a, 0);
	EQ(events_now(a), POLLOUT | POLLERR);
	FAILS(read(a, buf, 1), ECONNREFUSED);
	EQ(events_now(a), POLLOUT);
}

CASE(ipv6)
{
	struct sockaddr_in6 address = { AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT };
	int fd = socket(AF_INET6, SOCK_DGRAM, 0);
	socklen_t len = sizeof(address);

	if (fd < 0 || bind(fd, &address, len)) {
		printf("skipped: this machine has no IPv6 loopback: %m\n");
		return;
	}
	OK(getsockname(fd, &address, &len));
	EQ(sendto(fd, "self", 4, 0, &address, len), 4);
	GET(fd, "self");
}

CASE(stream_pair)
{
	struct stat st;
	int fds[2];

	OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, fds));
	OK(fstat(fds[0], &st));
	CHECK(S_ISSOCK(st.st_mode));
	EQ(fcntl(fds[1], F_GETFD), FD_CLOEXEC);
	FAILS(read(fds[0], buf, 1), EAGAIN);
	PUT(fds[1], "ab");
	PUT(fds[1], "cd");
	EQ(unread(fds[0]), 4);
	EQ(recv(fds[0], buf, 9, MSG_PEEK), 4);
	OK(shutdown(fds[1], SHUT_WR));
	SHOW(events_now(fds[0]));
	OK(close(fds[1]));
	SHOW(events_now(fds[0]));
	EQ(read(fds[0], buf, 9), 4);
	EQ(read(fds[0], buf, 9), 0);
	FAILS(send(fds[0], "x", 1, MSG_NOSIGNAL), EPIPE);
}

CASE(pairs_keep_boundaries)
{
	const int types[] = { SOCK_DGRAM, SOCK_SEQPACKET };
	int fds[2];

	for (int i = 0; i < 2; i++) {
		OK(socketpair(AF_UNIX, types[i], 0, fds));
		PUT(fds[0], "one");
		PUT(fds[0], "three");
		PUT(fds[0], "xy");
		EQ(read(fds[1], buf, 100), 3);
		GET(fds[1], "th");
		EQ(recv(fds[1], buf, 100, MSG_WAITALL), 2);
		OK(close(fds[0]));
		SHOW(events_now(fds[1]));
		SHOW(send(fds[1], "x", 1, MSG_NOSIGNAL));
	}
	FAILS(socketpair(AF_INET, SOCK_STREAM, 0, fds), EOPNOTSUPP);
}

static void *send_and_close(void *fd)
{
	send_filled((long)fd, 4 * MIB);
	return (void *)OK(close((long)fd));
}

CASE(bulk_through_a_pair)
{
	int fds[2];

	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, fds));
	spawn(send_and_close, fds[0]);
	EQ(receive_filled(fds[1]), 4 * MIB);
}

static struct sockaddr_un path = { AF_UNIX, "socket" };

static void *call(void *unused)
{
	int fd = OK(socket(AF_UNIX, SOCK_STREAM, 0));

	OK(connect(fd, &path, sizeof(path)));
	PUT(fd, "hello");
	return NULL;
}

CASE(unix_listener)
{
	int door = OK(socket(AF_UNIX, SOCK_STREAM, 0)), fd = OK(socket(AF_UNIX, SOCK_STREAM, 0));
	struct stat st;

	FAILS(connect(fd, &path, sizeof(path)), ENOENT);
	OK(bind(door, &path, sizeof(path)));
	OK(stat("socket", &st));
	CHECK(S_ISSOCK(st.st_mode));
	FAILS(bind(fd, &path, sizeof(path)), EADDRINUSE);
	FAILS(connect(fd, &path, sizeof(path)), ECONNREFUSED);
	/* Some of the callers have to wait for room in the queue. */
	OK(listen(door, 0));
	for (int i = 0; i < 4; i++)
		spawn(call, 0);
	nap(10);
	for (int i = 0; i < 4; i++)
		GET(OK(accept(door, NULL, NULL)), "hello");
}
