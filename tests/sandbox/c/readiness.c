// SPDX-License-Identifier: MIT OR Apache-2.0
/* Pipes and eventfds, and waiting for them with poll, select and epoll. */
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/select.h>

#include "case.h"

static int in, out, epoll;

static void open_pipe(int flags)
{
	int fds[2];

	OK(pipe2(fds, flags));
	in = fds[0];
	out = fds[1];
}

static void *put_later(void *fd)
{
	nap(10);
	return (void *)OK(eventfd_write((long)fd, 1));
}

CASE(pipe_ends)
{
	open_pipe(O_NONBLOCK);
	EQ(fcntl(out, F_GETFL), O_WRONLY | O_NONBLOCK);
	FAILS(read(in, buf, 1), EAGAIN);
	FAILS(read(out, buf, 1), EBADF);
	FAILS(write(in, buf, 1), EBADF);
	FAILS(lseek(in, 0, SEEK_CUR), ESPIPE);
	FAILS(pwrite(out, buf, 1, 0), ESPIPE);
	EQ(events_now(in), 0);
	PUT(out, "abc");
	EQ(unread(in), 3);
	OK(close(dup(out)));
	EQ(events_now(in), POLLIN);
	OK(close(out));
	EQ(events_now(in), POLLIN | POLLHUP);
	EQ(read(in, buf, 10), 3);
	EQ(events_now(in), POLLHUP);
	EQ(read(in, buf, 10), 0);
	open_pipe(0);
	OK(close(in));
	EQ(events_now(out), POLLOUT | POLLERR);
	FAILS(pipe2((int *)buf, O_APPEND), EINVAL);
}

CASE(pipe_capacity)
{
	open_pipe(O_NONBLOCK);
	EQ(fcntl(out, F_SETPIPE_SZ, 2 * PAGE), 2 * PAGE);
	EQ(fcntl(in, F_GETPIPE_SZ), 2 * PAGE);
	EQ(write(out, buf, 3 * PAGE), 2 * PAGE);
	FAILS(write(out, buf, 1), EAGAIN);
	EQ(events_now(out), 0);
	EQ(read(in, buf, PAGE), PAGE);
	EQ(events_now(out), POLLOUT);
}

static void *write_once_and_close(void *unused)
{
	char *bytes = malloc(3 * MIB);

	fill(bytes, 0, 3 * MIB);
	EQ(write(out, bytes, 3 * MIB), 3 * MIB);
	return (void *)OK(close(out));
}

CASE(blocking_write_is_whole)
{
	open_pipe(0);
	spawn(write_once_and_close, 0);
	EQ(receive_filled(in), 3 * MIB);
}

static void *read_one(void *unused)
{
	char byte;

	return (void *)read(in, &byte, 1);
}

CASE(every_reader_wakes)
{
	pthread_t readers[6];
	long total = 0;

	open_pipe(0);
	for (int i = 0; i < 6; i++)
		readers[i] = spawn(read_one, 0);
	nap(10);
	PUT(out, "abcd");
	OK(close(out));
	for (int i = 0; i < 6; i++)
		total += join(readers[i]);
	EQ(total, 4);
}

CASE(fifo_without_blocking)
{
	OK(mkfifo("fifo", 0600));
	FAILS(open("fifo", O_WRONLY | O_NONBLOCK), ENXIO);
	in = OK(open("fifo", O_RDONLY | O_NONBLOCK));
	EQ(events_now(in), 0);
	EQ(read(in, buf, 1), 0);
	out = OK(open("fifo", O_WRONLY));
	FAILS(read(in, buf, 1), EAGAIN);
	OK(close(out));
	EQ(events_now(in), POLLHUP);
}

CASE(eventfds)
{
	int fd = OK(eventfd(3, EFD_NONBLOCK)), semaphore = OK(eventfd(2, EFD_SEMAPHORE));
	eventfd_t value;

	OK(eventfd_write(fd, 4));
	FAILS(read(fd, buf, 4), EINVAL);
	OK(eventfd_read(fd, &value));
	EQ(value, 7);
	FAILS(eventfd_read(fd, &value), EAGAIN);
	FAILS(eventfd_write(fd, -1), EINVAL);
	OK(eventfd_write(fd, -2));
	FAILS(eventfd_write(fd, 1), EAGAIN);
	EQ(events_now(fd), POLLIN);
	spawn(put_later, semaphore);
	for (int i = 0; i < 3; i++) {
		OK(eventfd_read(semaphore, &value));
		EQ(value, 1);
	}
}

CASE(polling)
{
	int file = create("f", ""), event = OK(eventfd(0, 0));
	struct pollfd fds[] = { { event, POLLIN }, { -1, POLLIN, -1 }, { 99, 0 },
				{ file, POLLIN | POLLOUT }, { file, POLLRDNORM } };
	long start = now(CLOCK_MONOTONIC);

	EQ(poll(fds, 5, -1), 3);
	for (int i = 0; i < 5; i++)
		SHOW(fds[i].revents);
	EQ(poll(fds, 2, 10), 0);
	EQ(poll(NULL, 0, 5), 0);
	EQ(ppoll(fds, 2, &(struct timespec){ 0, 5 * MS }, NULL), 0);
	CHECK(now(CLOCK_MONOTONIC) - start >= 20 * MS);
	FAILS(ppoll(fds, 2, &(struct timespec){ 0, -1 }, NULL), EINVAL);
	FAILS(syscall(SYS_poll, fds, 1L << 30, 0), EINVAL);
	spawn(put_later, event);
	EQ(poll(fds, 2, -1), 1);
}

CASE(selecting)
{
	struct timeval limit = { 0, 10000 };
	fd_set reads, writes;

	open_pipe(0);
	in = OK(dup2(in, 200));
	FD_ZERO(&reads);
	FD_SET(in, &reads);
	FD_ZERO(&writes);
	FD_SET(out, &writes);
	EQ(select(in + 1, &reads, &writes, NULL, NULL), 1);
	CHECK(!FD_ISSET(in, &reads) && FD_ISSET(out, &writes));
	FD_SET(in, &reads);
	EQ(syscall(SYS_select, in + 1, &reads, NULL, NULL, &limit), 0);
	CHECK(!limit.tv_usec && !FD_ISSET(in, &reads));
	FD_SET(in, &reads);
	spawn(put_later, out);
	limit.tv_sec = 100;
	EQ(select(in + 1, &reads, NULL, NULL, &limit), 1);
	CHECK(limit.tv_sec > 0 && limit.tv_sec < 100);
	FD_SET(99, &reads);
	FAILS(select(in + 1, &reads, NULL, NULL, NULL), EBADF);
	FAILS(select(-1, NULL, NULL, NULL, NULL), EINVAL);
}

static int control(int op, int fd, uint32_t events)
{
	return epoll_ctl(epoll, op, fd, &(struct epoll_event){ events, { .u64 = ~(uint64_t)fd } });
}

static void watch_pipe(uint32_t events)
{
	open_pipe(0);
	epoll = OK(epoll_create1(0));
	OK(control(EPOLL_CTL_ADD, in, events));
}

/* The events of the one descriptor that may be ready, or 0. */
static int ready(int fd, int timeout)
{
	struct epoll_event events[2];
	int count = OK(epoll_wait(epoll, events, 2, timeout));

	CHECK(!count || (count == 1 && events[0].data.u64 == ~(uint64_t)fd));
	return count ? events[0].events : 0;
}

CASE(epoll_errors)
{
	watch_pipe(EPOLLIN);
	FAILS(control(EPOLL_CTL_ADD, in, EPOLLIN), EEXIST);
	FAILS(control(EPOLL_CTL_MOD, out, EPOLLIN), ENOENT);
	FAILS(control(EPOLL_CTL_DEL, out, 0), ENOENT);
	FAILS(control(EPOLL_CTL_ADD, epoll, EPOLLIN), EINVAL);
	FAILS(control(EPOLL_CTL_ADD, 99, EPOLLIN), EBADF);
	FAILS(control(EPOLL_CTL_ADD, create("f", ""), EPOLLIN), EPERM);
	FAILS(control(9, in, EPOLLIN), EINVAL);
	FAILS(epoll_ctl(epoll, EPOLL_CTL_ADD, out, bad), EFAULT);
	FAILS(epoll_wait(in, (void *)buf, 1, 0), EINVAL);
	FAILS(epoll_wait(epoll, (void *)buf, 0, 0), EINVAL);
	FAILS(epoll_create(0), EINVAL);
	FAILS(epoll_create1(1), EINVAL);
	FAILS(read(epoll, buf, 8), EINVAL);
	PUT(out, "x");
	FAILS(epoll_wait(epoll, bad, 1, -1), EFAULT);
	OK(epoll_ctl(epoll, EPOLL_CTL_DEL, in, NULL));
	EQ(ready(in, 0), 0);
}

CASE(epoll_level)
{
	long start = now(CLOCK_MONOTONIC);

	watch_pipe(EPOLLIN);
	EQ(ready(in, 10), 0);
	CHECK(now(CLOCK_MONOTONIC) - start >= 10 * MS);
	for (int i = 0; i < 50; i++) {
		PUT(out, "ab");
		EQ(ready(in, 0), EPOLLIN);
		GET(in, "a");
		EQ(ready(in, -1), EPOLLIN);
		GET(in, "b");
		EQ(ready(in, 0), 0);
	}
	OK(control(EPOLL_CTL_MOD, in, 0));
	OK(close(out));
	EQ(ready(in, 0), EPOLLHUP);
}

CASE(epoll_edge)
{
	watch_pipe(EPOLLIN | EPOLLET);
	for (int i = 0; i < 20; i++) {
		PUT(out, "a");
		EQ(ready(in, i % 2 ? 0 : -1), EPOLLIN);
		EQ(ready(in, 0), 0);
	}
	OK(control(EPOLL_CTL_MOD, in, EPOLLIN | EPOLLET));
	EQ(ready(in, 0), EPOLLIN);
	PUT(out, "b");
	EQ(read(in, buf, 100), 21);
	EQ(ready(in, 0), 0);
}

CASE(epoll_oneshot)
{
	watch_pipe(EPOLLIN | EPOLLONESHOT);
	PUT(out, "a");
	EQ(ready(in, -1), EPOLLIN);
	OK(close(out));
	EQ(ready(in, 5), 0);
	OK(control(EPOLL_CTL_MOD, in, EPOLLIN | EPOLLONESHOT));
	EQ(ready(in, 0), EPOLLIN | EPOLLHUP);
	EQ(ready(in, 0), 0);
}

CASE(epoll_follows_the_open_file)
{
	int copy;

	watch_pipe(EPOLLIN);
	copy = dup(in);
	PUT(out, "a");
	OK(close(in));
	EQ(ready(in, 0), EPOLLIN);
	OK(close(copy));
	EQ(ready(in, 0), 0);
	EQ(eventfd(1, 0), in);
	EQ(ready(in, 0), 0);
	OK(control(EPOLL_CTL_ADD, in, EPOLLIN));
	EQ(ready(in, 0), EPOLLIN);
}

CASE(epoll_nested)
{
	int inner;

	watch_pipe(EPOLLIN);
	inner = epoll;
	epoll = OK(epoll_create(1));
	OK(control(EPOLL_CTL_ADD, inner, EPOLLIN));
	FAILS(epoll_ctl(inner, EPOLL_CTL_ADD, epoll, &(struct epoll_event){ EPOLLIN }), ELOOP);
	EQ(events_now(epoll), 0);
	spawn(put_later, out);
	EQ(ready(inner, -1), EPOLLIN);
	EQ(events_now(epoll), POLLIN);
	EQ(read(in, buf, 100), 8);
	EQ(ready(inner, 0), 0);
	spawn(put_later, out);
	await(epoll, POLLIN);
}

CASE(epoll_takes_turns)
{
	bool seen[200] = { false };
	struct epoll_event event;

	epoll = OK(epoll_create1(0));
	for (int i = 0; i < 100; i++)
		OK(control(EPOLL_CTL_ADD, OK(eventfd(1, 0)), EPOLLIN));
	for (int i = 0; i < 100; i++) {
		EQ(epoll_wait(epoll, &event, 1, 0), 1);
		CHECK(!seen[~event.data.u64]);
		seen[~event.data.u64] = true;
	}
	EQ(epoll_pwait2(epoll, (void *)buf, 200, NULL, NULL), 100);
}

static void *wait_for(void *fd)
{
	return (void *)(long)ready((long)fd, -1);
}

CASE(epoll_added_while_threads_wait)
{
	int fd = OK(eventfd(1, 0));
	pthread_t first, second;

	epoll = OK(epoll_create1(0));
	first = spawn(wait_for, fd);
	second = spawn(wait_for, fd);
	nap(20);
	OK(control(EPOLL_CTL_ADD, fd, EPOLLIN));
	EQ(join(first), EPOLLIN);
	EQ(join(second), EPOLLIN);
}

CASE(busy_polling_sees_events)
{
	watch_pipe(EPOLLIN);
	spawn(put_later, out);
	while (!ready(in, 0))
		;
	EQ(unread(in), 8);
}
