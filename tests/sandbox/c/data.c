// SPDX-License-Identifier: MIT OR Apache-2.0
/* No write that has returned is lost, and no read is stale. data.rs has the other sides. */
#include "case.h"

#define RECORD "0123456789abcde\n"

/* As `printf ... >f.new && mv f.new f`, which does not look at what close() gives. */
ROLE(replace_file)
{
	int fd = OK(open("f.new", O_WRONLY | O_CREAT, 0600));
	bool is_whole = true;

	signal(SIGXFSZ, SIG_IGN);
	for (int i = 0; is_whole && i < 90; i++)
		is_whole = write(fd, buf, 100) == 100;
	close(fd);
	if (is_whole)
		rename("f.new", "f");
}

ROLE(write_after_error)
{
	int fd = OK(open("log", O_WRONLY | O_CREAT | O_APPEND, 0600));
	long accepted = 0;

	signal(SIGXFSZ, SIG_IGN);
	for (int i = 0; i < 200; i++) {
		long len = write(fd, buf, 100);

		if (len > 0)
			accepted += len;
		if (i % 50 == 49)
			nap(5);
	}
	CHECK(accepted < 200 * 100);
	EQ(size_of(fd), accepted);
	OK(ftruncate(fd, 0));
	PUT(fd, "again");
	OK(close(fd));
}

static void overwrite(char byte)
{
	int fd = OK(open("f", O_WRONLY | O_CREAT, 0600));

	memset(buf, byte, sizeof(buf));
	for (int i = 0; i < 16; i++)
		EQ(write(fd, buf, sizeof(buf)), sizeof(buf));
	OK(close(fd));
}

/* Reads as a program that is worth reading ahead for. Then another side changes the file. */
static void read_around_change(int ask, int answer)
{
	int fd = OK(open("f", O_RDONLY));

	for (int i = 0; i < 64; i++)
		GET(fd, "AAAAAAAAAAAAAAAA");
	PUT(ask, "change\n");
	GET(answer, "\n");
	EQ(read(fd, buf, PAGE), PAGE);
	CHECK(!memchr(buf, 'A', PAGE));
}

ROLE(read_what_the_host_wrote)
{
	overwrite('A');
	read_around_change(1, 0);
}

ROLE(read_what_a_child_wrote)
{
	int ask[2], answer[2];
	pid_t child;

	overwrite('A');
	OK(pipe(ask));
	OK(pipe(answer));
	child = CHILD(GET(ask[0], "change\n");
		      overwrite('B');
		      PUT(answer[1], "\n");
		      GET(ask[0], "end"));
	read_around_change(ask[1], answer[0]);
	PUT(ask[1], "end");
	EQ(reap(child), 0);
}

/* A number in the file "count" that changes with no system call. */
static atomic_long *map_count(void)
{
	int fd = create("count", "");

	OK(ftruncate(fd, sizeof(long)));
	return (atomic_long *)OK(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
}

/* These loops end by themselves, should the test that is to kill them be gone. */
static bool goes_on(long turn)
{
	static long deadline;

	if (!turn)
		deadline = now(CLOCK_MONOTONIC) + 120000 * MS;
	return turn % 4096 || now(CLOCK_MONOTONIC) < deadline;
}

static void append_and_count(void)
{
	atomic_long *count = map_count();
	int fd = create("log", "");

	SHOW(getpid());
	for (long i = 0; i < 4 * MIB; i++) {
		PUT(fd, RECORD);
		++*count;
	}
}

ROLE(child_appends)
{
	reap(CHILD(append_and_count()));
}

ROLE(append_and_say)
{
	int fd = create("log", "");

	for (long i = 1; i < 4 * MIB; i++) {
		PUT(fd, RECORD);
		if (i % 1000 == 0)
			printf("%ld\n", i);
	}
}

static void count_up(void)
{
	atomic_long *count = map_count();

	SHOW(getpid());
	for (long i = 0; goes_on(i); i++)
		++*count;
}

ROLE(counts)
{
	count_up();
}

ROLE(child_counts)
{
	reap(CHILD(count_up()));
}
