// SPDX-License-Identifier: MIT OR Apache-2.0
/* Threads and signals that meet on one descriptor. No byte may be lost or doubled. */
#include <sys/epoll.h>

#include "net.h"

#define THREADS 4
#define RECORDS 20000

static int a, b;
static atomic_char seen[RECORDS];

static long on_threads(void *(*run)(void *))
{
	pthread_t threads[THREADS];
	long sum = 0;

	for (int i = 0; i < THREADS; i++)
		threads[i] = spawn(run, i);
	for (int i = 0; i < THREADS; i++)
		sum += join(threads[i]);
	return sum;
}

static void *write_records(void *first)
{
	for (int record = (long)first; record < RECORDS; record += THREADS)
		EQ(write(a, &record, sizeof(record)), sizeof(record));
	return NULL;
}

static void *read_records(void *unused)
{
	long count = 0;
	int record;

	for (; OK(read(b, &record, sizeof(record))); count++)
		CHECK(record >= 0 && record < RECORDS && !seen[record]++);
	return (void *)count;
}

CASE(threads_share_a_file_offset)
{
	a = create("f", "");
	b = a;
	on_threads(write_records);
	EQ(lseek(a, 0, SEEK_CUR), RECORDS * sizeof(int));
	OK(lseek(a, 0, SEEK_SET));
	EQ(on_threads(read_records), RECORDS);
}

static void *write_bytes(void *index)
{
	char byte = (long)index + 1;

	for (int i = 0; i < RECORDS / THREADS; i++)
		EQ(write(a, &byte, 1), 1);
	return NULL;
}

static void *add_bytes(void *unused)
{
	long sum = 0, count;
	char bytes[7];

	while ((count = OK(read(b, bytes, sizeof(bytes)))))
		while (count--)
			sum += bytes[count];
	return (void *)sum;
}

static void *write_and_close(void *unused)
{
	on_threads(write_bytes);
	return (void *)OK(close(a));
}

CASE(threads_share_a_socket)
{
	int door = listener();

	/* A new connection, so that buffering starts under them. */
	a = OK(socket(AF_INET, SOCK_STREAM, 0));
	OK(connect_to(a, door));
	b = OK(accept(door, NULL, NULL));
	spawn(write_and_close, 0);
	EQ(on_threads(add_bytes), RECORDS * (THREADS + 1) / 2);
}

static void *send_and_close(void *unused)
{
	send_filled(a, 4 * MIB);
	return (void *)OK(close(a));
}

static void transfer_under_signals(void)
{
	handle(SIGALRM, count_signal, SA_RESTART);
	tick(300);
	spawn(send_and_close, 0);
	EQ(receive_filled(b), 4 * MIB);
}

CASE(socket_under_signals)
{
	connection(&a, &b);
	transfer_under_signals();
}

CASE(pipe_under_signals)
{
	int fds[2];

	OK(pipe(fds));
	a = fds[1];
	b = fds[0];
	transfer_under_signals();
}

CASE(files_are_not_interrupted)
{
	handle(SIGALRM, count_signal, 0);
	tick(300);
	for (int i = 0; i < 5; i++) {
		a = create("f", "");
		send_filled(a, MIB);
		OK(fsync(a));
		OK(lseek(a, 0, SEEK_SET));
		EQ(receive_filled(a), MIB);
		OK(close(a));
		OK(rename("f", "g"));
	}
}

static void *call_often(void *door)
{
	mask(SIG_BLOCK, SIGALRM);
	for (int i = 0; i < 100; i++) {
		int fd = OK(socket(AF_INET, SOCK_STREAM, 0));

		while (connect_to(fd, (long)door) && errno != EISCONN)
			EQ(errno, EINTR);
		PUT(fd, "hello");
		OK(close(fd));
	}
	return NULL;
}

CASE(interrupted_accepts_lose_no_connection)
{
	int door = listener();

	spawn(call_often, door);
	handle(SIGALRM, count_signal, 0);
	tick(200);
	for (int served = 0; served < 100;) {
		int fd = accept(door, NULL, NULL), len = 0, count;

		if (fd < 0 && errno == EINTR)
			continue;
		while ((count = read(fd, buf, 100)))
			len += count < 0 && errno == EINTR ? 0 : OK(count);
		EQ(len, 5);
		OK(close(fd));
		served++;
	}
}

static void *read_five(void *fd)
{
	char bytes[5];

	return (void *)read((long)fd, bytes, sizeof(bytes));
}

CASE(a_read_outlives_its_descriptor)
{
	pthread_t reader;

	connection(&a, &b);
	reader = spawn(read_five, b);
	nap(20);
	/* A reader that came late gets the file, and the same count. */
	OK(dup2(create("f", "other"), b));
	send(a, "bytes", 5, MSG_NOSIGNAL);
	EQ(join(reader), 5);
	await(a, POLLRDHUP);
}

static int epoll;
static atomic_int busy[8], handled;

static void *serve_oneshot(void *unused)
{
	struct epoll_event event;
	char byte;

	while (OK(epoll_wait(epoll, &event, 1, -1)) && event.data.u64) {
		int fd = event.data.u64 >> 8, index = event.data.u64 & 0xff;

		CHECK(!busy[index]++);
		EQ(recv(fd, &byte, 1, MSG_DONTWAIT), 1);
		PUT(fd, "!");
		handled++;
		busy[index]--;
		event.events = EPOLLIN | EPOLLONESHOT;
		OK(epoll_ctl(epoll, EPOLL_CTL_MOD, fd, &event));
	}
	return NULL;
}

static void *ask_all(void *unused)
{
	int clients[8];

	for (int i = 0; i < 8; i++) {
		struct epoll_event event = { EPOLLIN | EPOLLONESHOT };

		connection(&clients[i], &b);
		event.data.u64 = b << 8 | i;
		OK(epoll_ctl(epoll, EPOLL_CTL_ADD, b, &event));
	}
	for (int round = 0; round < 100; round++) {
		for (int i = 0; i < 8; i++)
			PUT(clients[i], "??");
		for (int i = 0; i < 8; i++)
			GET(clients[i], "!!");
	}
	/* This one stays ready, and tells every server to stop. */
	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, clients[0], &(struct epoll_event){ EPOLLOUT }));
	return NULL;
}

CASE(a_pool_shares_an_epoll)
{
	epoll = OK(epoll_create1(0));
	spawn(ask_all, 0);
	on_threads(serve_oneshot);
	EQ(handled, 1600);
}

static void *map_own_file(void *index)
{
	char name[] = { 'a' + (long)index, 0 };
	int fd = create(name, name);

	for (int i = 0; i < 100; i++) {
		char *page = (char *)OK(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, fd, 0));

		EQ(page[0], name[0]);
		OK(munmap(page, PAGE));
	}
	return NULL;
}

CASE(threads_map_the_right_files)
{
	EQ(on_threads(map_own_file), 0);
}

static atomic_bool is_over;

/* The host's number for a file that was replaced goes to the next that is opened. */
static void *replace_and_open_others(void *unused)
{
	while (!is_over) {
		int fresh = OK(open("log", O_WRONLY | O_APPEND));

		OK(dup2(fresh, a));
		OK(close(fresh));
		OK(close(OK(open("other", O_WRONLY | O_APPEND))));
	}
	return NULL;
}

CASE(a_log_is_reopened_under_its_writer)
{
	int log = create("log", ""), other = create("other", "");

	a = OK(open("log", O_WRONLY | O_APPEND));
	pthread_t thread = spawn(replace_and_open_others, 0);

	for (int i = 0; i < RECORDS; i++)
		PUT(a, "x");
	is_over = true;
	join(thread);
	EQ(size_of(log), RECORDS);
	EQ(size_of(other), 0);
}

static void *go_back_and_forth(void *unused)
{
	while (!is_over) {
		OK(chdir("../left"));
		OK(close(OK(open("../empty", O_DIRECTORY))));
		OK(chdir("../right"));
	}
	return NULL;
}

CASE(the_working_directory_changes_under_stat)
{
	struct stat st;

	OK(mkdir("empty", 0755));
	OK(mkdir("left", 0755));
	OK(mkdir("right", 0755));
	create("left/f", "");
	create("right/f", "");
	OK(chdir("left"));
	pthread_t thread = spawn(go_back_and_forth, 0);

	for (int i = 0; i < RECORDS / 4; i++)
		OK(stat("f", &st));
	is_over = true;
	join(thread);
}

static void *await_the_file(void *unused)
{
	char byte;

	while (OK(pread(a, &byte, 1, 0)) == 0)
		;
	return (void *)(long)caught[SIGUSR1];
}

CASE(a_signal_is_not_overtaken_by_a_later_write)
{
	handle(SIGUSR1, count_signal, SA_RESTART);
	a = create("f", "");
	pthread_t thread = spawn(await_the_file, 0);

	nap(5);
	EQ(pthread_kill(thread, SIGUSR1), 0);
	nap(1);
	PUT(a, "x");
	EQ(join(thread), 1);
}

static void *send_late(void *unused)
{
	nap(10);
	PUT(a, "late");
	return NULL;
}

CASE(a_duplicate_makes_a_socket_block_again)
{
	connection(&a, &b);
	int copy = OK(dup(b));

	OK(fcntl(b, F_SETFL, O_NONBLOCK));
	FAILS(read(b, buf, 4), EAGAIN);
	OK(fcntl(copy, F_SETFL, 0));
	pthread_t thread = spawn(send_late, 0);

	EQ(read(b, buf, 4), 4);
	join(thread);
}

CASE(ticks_cut_no_read_of_a_device_short)
{
	char *room = map_pages(4 * MIB / PAGE);
	int fd = OK(open("/dev/urandom", O_RDONLY));

	for (int i = 0; i < 8; i++)
		EQ(read(fd, room, 4 * MIB), 4 * MIB);
}
