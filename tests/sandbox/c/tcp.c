// SPDX-License-Identifier: MIT OR Apache-2.0
/* TCP, which the library OS buffers in both directions. */
#include <sys/epoll.h>
#include <sys/sendfile.h>

#include "net.h"

static int a, b;

static void reset(int fd)
{
	OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 }, sizeof(struct linger)));
	OK(close(fd));
}

CASE(states_before_a_connection)
{
	int fd = OK(socket(AF_INET, SOCK_STREAM, 0)), door = listener();
	struct sockaddr_in address = address_of(door);
	socklen_t len = sizeof(address);

	SHOW(events_now(fd));
	SHOW(events_now(door));
	FAILS(read(fd, buf, 1), ENOTCONN);
	FAILS(read(door, buf, 1), ENOTCONN);
	FAILS(send(fd, "x", 1, MSG_NOSIGNAL), EPIPE);
	FAILS(accept(fd, NULL, NULL), EINVAL);
	FAILS(getpeername(fd, &address, &len), ENOTCONN);
	FAILS(bind(fd, &address, len), EADDRINUSE);
	FAILS(bind(fd, &address, 3), EINVAL);
	FAILS(bind(fd, bad, len), EFAULT);
	FAILS(connect(fd, &address, 1000), EINVAL);
	FAILS(listen(1, 1), ENOTSOCK);
	FAILS(recv(create("f", ""), buf, 1, 0), ENOTSOCK);
	FAILS(lseek(fd, 0, SEEK_SET), ESPIPE);
	FAILS(pread(fd, buf, 1, 0), ESPIPE);
	FAILS(shutdown(fd, SHUT_RDWR), ENOTCONN);
}

CASE(accepting)
{
	int door = listener(), client = OK(socket(AF_INET, SOCK_STREAM, 0)), fd;
	struct sockaddr_in peer = { 0 };
	socklen_t len = 4;

	OK(fcntl(door, F_SETFL, O_NONBLOCK));
	FAILS(accept(door, NULL, NULL), EAGAIN);
	OK(connect_to(client, door));
	FAILS(connect_to(client, door), EISCONN);
	await(door, POLLIN);
	FAILS(accept4(door, NULL, NULL, 1), EINVAL);
	fd = OK(accept4(door, &peer, &len, SOCK_CLOEXEC));
	EQ(len, sizeof(peer));
	EQ(peer.sin_port, address_of(client).sin_port);
	EQ(peer.sin_addr.s_addr, 0);
	EQ(fcntl(fd, F_GETFL), O_RDWR);
	EQ(fcntl(fd, F_GETFD), FD_CLOEXEC);
	EQ(events_now(door), 0);
	EQ(option(door, SOL_SOCKET, SO_ACCEPTCONN), 1);
	EQ(option(fd, SOL_SOCKET, SO_TYPE), SOCK_STREAM);
	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 77);
	EQ(option(fd, IPPROTO_TCP, TCP_KEEPIDLE), 77);
	FAILS(setsockopt(fd, SOL_SOCKET, 9999, &len, sizeof(len)), ENOPROTOOPT);
}

CASE(non_blocking_connect)
{
	int door = listener(), fd = OK(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));

	FAILS(connect_to(fd, door), EINPROGRESS);
	await(fd, POLLOUT);
	EQ(events_now(fd), POLLOUT);
	EQ(option(fd, SOL_SOCKET, SO_ERROR), 0);
	EQ(connect_to(fd, door), 0);
	FAILS(connect_to(fd, door), EISCONN);
	FAILS(read(fd, buf, 1), EAGAIN);
	PUT(fd, "hello");
	GET(OK(accept(door, NULL, NULL)), "hello");
}

CASE(connect_in_progress)
{
	int door = bound(SOCK_STREAM), fd = OK(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));

	/* With its queue full, the listener ignores the second client. */
	OK(listen(door, 0));
	OK(connect_to(OK(socket(AF_INET, SOCK_STREAM, 0)), door));
	await(door, POLLIN);
	FAILS(connect_to(fd, door), EINPROGRESS);
	FAILS(connect_to(fd, door), EALREADY);
	EQ(events_now(fd), 0);
	FAILS(write(fd, "x", 1), EAGAIN);
}

CASE(refused)
{
	int deaf = bound(SOCK_STREAM), fd = OK(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));

	FAILS(connect_to(OK(socket(AF_INET, SOCK_STREAM, 0)), deaf), ECONNREFUSED);
	FAILS(connect_to(fd, deaf), EINPROGRESS);
	await(fd, POLLOUT);
	SHOW(events_now(fd));
	EQ(option(fd, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
	EQ(option(fd, SOL_SOCKET, SO_ERROR), 0);
	SHOW(events_now(fd));
}

CASE(reply_on_a_fresh_socket_wakes_epoll)
{
	int door = listener(), epoll = OK(epoll_create1(0));

	for (int i = 0; i < 40; i++) {
		struct epoll_event event = { EPOLLIN | (i % 2 ? EPOLLET : 0) };

		a = OK(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
		FAILS(connect_to(a, door), EINPROGRESS);
		OK(epoll_ctl(epoll, EPOLL_CTL_ADD, a, &event));
		b = OK(accept(door, NULL, NULL));
		PUT(b, "reply");
		EQ(epoll_wait(epoll, &event, 1, -1), 1);
		EQ(event.events, EPOLLIN);
		GET(a, "reply");
		EQ(epoll_wait(epoll, &event, 1, 0), 0);
		OK(close(a));
		OK(close(b));
	}
}

CASE(edges_and_levels)
{
	struct epoll_event event = { EPOLLIN | EPOLLET };
	int epoll = OK(epoll_create1(0));

	connection(&a, &b);
	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, b, &event));
	for (int i = 0; i < 3; i++) {
		PUT(a, "xy");
		EQ(epoll_wait(epoll, &event, 1, -1), 1);
		EQ(epoll_wait(epoll, &event, 1, 5), 0);
	}
	event.events = EPOLLIN;
	OK(epoll_ctl(epoll, EPOLL_CTL_MOD, b, &event));
	for (int i = 0; i < 3; i++) {
		EQ(epoll_wait(epoll, &event, 1, 0), 1);
		GET(b, "xy");
	}
	EQ(epoll_wait(epoll, &event, 1, 0), 0);
}

CASE(after_the_peer_closes)
{
	connection(&a, &b);
	PUT(a, "last");
	OK(close(a));
	await(b, POLLRDHUP);
	EQ(events_now(b), POLLIN | POLLOUT | POLLRDHUP);
	GET(b, "last");
	EQ(read(b, buf, 1), 0);
	EQ(events_now(b), POLLIN | POLLOUT | POLLRDHUP);
	PUT(b, "answered by a reset");
	await(b, 0);
	SHOW(events_now(b));
	handle(SIGPIPE, count_signal, 0);
	FAILS(write(b, "x", 1), EPIPE);
	FAILS(send(b, "x", 1, MSG_NOSIGNAL), EPIPE);
	EQ(caught[SIGPIPE], 1);
	SHOW(events_now(b));
}

CASE(after_a_reset)
{
	connection(&a, &b);
	reset(a);
	await(b, 0);
	SHOW(events_now(b));
	FAILS(read(b, buf, 1), ECONNRESET);
	SHOW(events_now(b));
	EQ(read(b, buf, 1), 0);
	FAILS(send(b, "x", 1, MSG_NOSIGNAL), EPIPE);
}

CASE(closing_with_unread_input_resets)
{
	connection(&a, &b);
	PUT(b, "unread");
	await(a, POLLIN);
	OK(close(a));
	await(b, 0);
	EQ(option(b, SOL_SOCKET, SO_ERROR), ECONNRESET);
}

CASE(shutting_down)
{
	connection(&a, &b);
	PUT(a, "request");
	OK(shutdown(a, SHUT_WR));
	FAILS(send(a, "x", 1, MSG_NOSIGNAL), EPIPE);
	FAILS(shutdown(a, 9), EINVAL);
	GET(b, "request");
	EQ(read(b, buf, 1), 0);
	SHOW(events_now(a));
	PUT(b, "reply");
	OK(shutdown(b, SHUT_WR));
	await(a, POLLRDHUP);
	SHOW(events_now(a));
	GET(a, "reply");
	EQ(read(a, buf, 1), 0);
}

static void *read_once(void *fd)
{
	return (void *)read((long)fd, buf, 1);
}

CASE(shutdown_wakes_a_reader)
{
	pthread_t reader;

	connection(&a, &b);
	reader = spawn(read_once, b);
	nap(10);
	OK(shutdown(b, SHUT_RD));
	EQ(join(reader), 0);
}

static void *put_slowly(void *fd)
{
	for (int i = 0; i < 3; i++) {
		nap(5);
		PUT((long)fd, "ab");
	}
	return NULL;
}

CASE(receive_flags)
{
	connection(&a, &b);
	FAILS(recv(b, buf, 1, MSG_DONTWAIT), EAGAIN);
	EQ(read(b, buf, 0), 0);
	PUT(a, "abcdef");
	EQ(recv(b, buf, 3, MSG_PEEK), 3);
	EQ(unread(b), 6);
	FAILS(read(b, bad, 1), EFAULT);
	GET(b, "ab");
	EQ(recv(b, buf, 100, MSG_PEEK), 4);
	CHECK(!strcmp(buf, "cdef"));
	EQ(recv(b, NULL, 2, MSG_TRUNC), 2);
	EQ(unread(b), 2);
	spawn(put_slowly, a);
	EQ(recv(b, buf, 8, MSG_WAITALL), 8);
	CHECK(!strcmp(buf, "efababab"));
}

CASE(messages)
{
	struct iovec out[] = { { "ab", 2 }, { "cd", 2 } }, in[] = { { buf, 1 }, { buf + 2, 9 } };
	struct msghdr message = { .msg_iov = out, .msg_iovlen = 2 };
	char name[32], control[32];

	connection(&a, &b);
	EQ(sendmsg(a, &message, 0), 4);
	message = (struct msghdr){ name, sizeof(name), in, 2, control, sizeof(control), -1 };
	EQ(recvmsg(b, &message, 0), 4);
	CHECK(!memcmp(buf, "a\0bcd", 5));
	EQ(message.msg_namelen, 0);
	EQ(message.msg_controllen, 0);
	EQ(message.msg_flags, 0);
	EQ(sendfile(a, create("f", "from a file"), NULL, 100), 11);
	GET(b, "from a file");
}

CASE(urgent_data)
{
	connection(&a, &b);
	PUT(a, "before");
	EQ(send(a, "!", 1, MSG_OOB), 1);
	await(b, POLLPRI);
	EQ(recv(b, buf, 1, MSG_OOB), 1);
	EQ(buf[0], '!');
	GET(b, "before");
	EQ(sockatmark(b), 1);
}

CASE(low_water_mark)
{
	connection(&a, &b);
	set_option(b, SOL_SOCKET, SO_RCVLOWAT, 6);
	PUT(a, "ab");
	EQ(events_now(b), POLLOUT);
	PUT(a, "cdef");
	await(b, POLLIN);
	EQ(read(b, buf, 100), 6);
}

CASE(data_before_a_reset)
{
	connection(&a, &b);
	PUT(a, "last words");
	await(b, POLLIN);
	reset(a);
	await(b, 0);
	GET(b, "last words");
	FAILS(read(b, buf, 1), ECONNRESET);
}

CASE(timeouts)
{
	struct timeval limit = { 0, 20000 }, got;
	int door = listener();
	long start;

	connection(&a, &b);
	OK(setsockopt(b, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)));
	OK(setsockopt(door, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)));
	OK(setsockopt(a, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit)));
	OK(getsockopt(b, SOL_SOCKET, SO_RCVTIMEO, &got, &(socklen_t){ sizeof(got) }));
	EQ(got.tv_usec, limit.tv_usec);
	start = now(CLOCK_MONOTONIC);
	FAILS(read(b, buf, 1), EAGAIN);
	FAILS(accept(door, NULL, NULL), EAGAIN);
	/* Linux counts these in ticks, and may be one short. */
	CHECK(now(CLOCK_MONOTONIC) - start >= 20 * MS);
	for (long sent = 0; write(a, buf, sizeof(buf)) > 0; sent += sizeof(buf))
		CHECK(sent < 256 * MIB);
	EQ(errno, EAGAIN);
}

static void *send_and_close(void *fd)
{
	send_filled((long)fd, 12 * MIB);
	return (void *)OK(close((long)fd));
}

static void *send_and_shut(void *fd)
{
	send_filled((long)fd, 6 * MIB);
	return (void *)OK(shutdown((long)fd, SHUT_WR));
}

static void *receive(void *fd)
{
	return (void *)receive_filled((long)fd);
}

CASE(bulk_with_a_late_reader)
{
	connection(&a, &b);
	spawn(send_and_close, a);
	nap(50);
	EQ(receive_filled(b), 12 * MIB);
}

CASE(bulk_both_ways_without_blocking)
{
	pthread_t other;

	connection(&a, &b);
	OK(fcntl(a, F_SETFL, O_NONBLOCK));
	OK(fcntl(b, F_SETFL, O_NONBLOCK));
	spawn(send_and_shut, a);
	spawn(send_and_shut, b);
	other = spawn(receive, a);
	EQ(receive_filled(b), 6 * MIB);
	EQ(join(other), 6 * MIB);
}

/* Writes until the socket takes no more, and returns how much it took. */
static long stuff(int fd)
{
	long sent = 0, count;

	do {
		fill(buf, sent, 10000);
		count = send(fd, buf, 10000, MSG_DONTWAIT);
		sent += count < 0 ? 0 : count;
		CHECK(sent < 256 * MIB);
	} while (count > 0);
	EQ(errno, EAGAIN);
	return sent;
}

CASE(closing_a_full_socket_loses_nothing)
{
	long sent;

	connection(&a, &b);
	sent = stuff(a);
	OK(close(a));
	EQ(receive_filled(b), sent);
}

CASE(room_is_an_edge)
{
	struct epoll_event event = { EPOLLOUT | EPOLLET };
	int epoll = OK(epoll_create1(0));

	connection(&a, &b);
	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, a, &event));
	EQ(epoll_wait(epoll, &event, 1, -1), 1);
	for (int i = 0; i < 3; i++) {
		for (long left = stuff(a); left;)
			left -= OK(read(b, buf, sizeof(buf)));
		EQ(epoll_wait(epoll, &event, 1, -1), 1);
		EQ(event.events, EPOLLOUT);
	}
}

CASE(a_full_socket_holds_up_nothing_else)
{
	int c, d;

	connection(&a, &b);
	stuff(a);
	connection(&c, &d);
	OK(fsync(create("f", "text")));
	reset(b);
	await(a, 0);
	FAILS(send(a, "x", 1, MSG_NOSIGNAL), ECONNRESET);
}

static void *echo(void *fd)
{
	char bytes[100];
	long count;

	while ((count = OK(read((long)fd, bytes, sizeof(bytes)))))
		EQ(write((long)fd, bytes, count), count);
	return NULL;
}

CASE(many_connections)
{
	int clients[50];

	for (int i = 0; i < 50; i++) {
		connection(&clients[i], &b);
		spawn(echo, b);
	}
	for (int round = 0; round < 40; round++) {
		for (int i = 0; i < 100; i++) {
			sprintf(buf, "%d of %d", round, i % 50);
			if (i < 50)
				PUT(clients[i], buf);
			else
				GET(clients[i - 50], buf);
		}
	}
}

/* The other side listens at the port on stdin. */
static int call_the_test(void)
{
	int fd = OK(socket(AF_INET, SOCK_STREAM, 0));
	struct sockaddr_in address = loopback(atoi(fgets(buf, 10, stdin)));

	OK(connect(fd, &address, sizeof(address)));
	for (int i = 0; i < 8; i++) {
		GET(fd, "?");
		PUT(fd, "!");
	}
	return fd;
}

ROLE(write_then_reply)
{
	int fd = call_the_test(), log = create("log", "");

	while (OK(read(fd, buf, 1))) {
		for (int i = 0; i < 100; i++)
			PUT(log, "0123456789");
		PUT(fd, "!");
	}
}

ROLE(stuff_then_exit)
{
	printf("%ld\n", stuff(call_the_test()));
}

/* As nginx answers. The last files are more than a socket takes at once. */
CASE(serving_files)
{
	static char page[300000], got[sizeof(page)];
	const long sizes[] = { 1, 1000, 32768, 100000, sizeof(page) };
	struct stat st;

	connection(&a, &b);
	fill(page, 0, sizeof(page));
	for (int i = 0; i < 4 * ARRAY_SIZE(sizes); i++) {
		int fd = create("page", "");
		long size = sizes[i % ARRAY_SIZE(sizes)], have = 0;
		off_t at = i % 2;

		EQ(write(fd, page, size), size);
		OK(close(fd));
		fd = OK(open("./page", O_RDONLY | O_NONBLOCK));
		OK(fstat(fd, &st));
		EQ(st.st_size, size);
		set_option(b, IPPROTO_TCP, TCP_CORK, 1);
		PUT(b, "head");
		OK(fcntl(b, F_SETFL, O_NONBLOCK));
		if (at < size)
			OK(sendfile(b, fd, &at, size - at));
		OK(close(fd));
		OK(unlink("page"));
		EQ(option(b, IPPROTO_TCP, TCP_CORK), 1);
		set_option(b, IPPROTO_TCP, TCP_CORK, 0);
		GET(a, "head");
		while (have < at - i % 2)
			have += OK(read(a, got + have, sizeof(got) - have));
		CHECK(have == at - i % 2 && is_filled(got, i % 2, have));
		EQ(option(b, IPPROTO_TCP, TCP_CORK), 0);
	}
}

CASE(a_file_is_sent_as_far_as_it_goes)
{
	int fd;
	off_t at = 2;

	connection(&a, &b);
	OK(close(create("f", "0123456789")));
	fd = OK(open("f", O_RDONLY));
	EQ(sendfile(b, fd, &at, 100), 8);
	GET(a, "23456789");
	OK(close(fd));
	fd = OK(open("f", O_RDONLY));
	OK(truncate("f", 3));
	at = 0;
	EQ(sendfile(b, fd, &at, 10), 3);
	GET(a, "012");
}

/* The kernel holds the bytes back for 200 ms at most, whatever the program does meanwhile. */
CASE(corked_bytes_arrive)
{
	connection(&a, &b);
	for (int i = 0; i < 4; i++) {
		set_option(b, IPPROTO_TCP, TCP_CORK, 1);
		PUT(b, "one");
		PUT(b, "two");
		set_option(b, IPPROTO_TCP, TCP_CORK, 0);
		GET(a, "onetwo");
	}
	EQ(option(b, IPPROTO_TCP, TCP_CORK), 0);
	set_option(b, IPPROTO_TCP, TCP_CORK, 1);
	PUT(b, "late");
	GET(a, "late");
	EQ(option(b, IPPROTO_TCP, TCP_CORK), 1);
}

ROLE(serving_a_file_often)
{
	struct stat st;

	connection(&a, &b);
	OK(close(create("f", "text")));
	for (int i = 0; i < 1000; i++) {
		int fd = OK(open("f", O_RDONLY | O_NONBLOCK));
		off_t at = 0;

		OK(fstat(fd, &st));
		set_option(b, IPPROTO_TCP, TCP_CORK, 1);
		PUT(b, "head");
		EQ(sendfile(b, fd, &at, st.st_size), 4);
		OK(close(fd));
		set_option(b, IPPROTO_TCP, TCP_CORK, 0);
	}
	for (int i = 0; i < 1000; i++)
		GET(a, "headtext");
}
