// SPDX-License-Identifier: MIT OR Apache-2.0
/* A little of everything, for each C library and each way to link. */
#include <dirent.h>
#include <math.h>

#include "net.h"

static __thread int own = 7;
static volatile int initialised = 3;
static char zeroed[3 * MIB];

CASE(image)
{
	EQ(initialised, 3);
	EQ(own, 7);
	for (size_t i = 0; i < sizeof(zeroed); i += i < 2 * PAGE ? 1 : PAGE)
		EQ(zeroed[i]++, 0);
	printf("%s %.6f %.3Lf\n", program_invocation_name, sin(initialised), 1.0L / initialised);
}

CASE(heap)
{
	static char *blocks[200];
	static long sizes[200];
	uint64_t seed = 1;

	for (int round = 0; round < 1000; round++) {
		long i = draw(&seed, 200), size = 1 + draw(&seed, MIB >> draw(&seed, 16));

		blocks[i] = realloc(blocks[i], size);
		CHECK(is_filled(blocks[i], i, size < sizes[i] ? size : sizes[i]));
		sizes[i] = size < 1000 ? size : 1000;
		fill(blocks[i], i, sizes[i]);
	}
}

CASE(standard_io)
{
	FILE *file = fopen("f", "w+");
	DIR *dir = opendir(".");
	long sum = 0, number;

	for (int i = 0; i < 50000; i++)
		fprintf(file, "%d\n", i);
	rewind(file);
	while (fscanf(file, "%ld", &number) == 1)
		sum += number;
	EQ(sum, 50000L * 49999 / 2);
	EQ(fclose(file), 0);
	CHECK(readdir(dir) && readdir(dir) && readdir(dir) && !readdir(dir));
}

static void *echo(void *fd)
{
	char byte;

	while (OK(read((long)fd, &byte, 1)))
		own += OK(write((long)fd, &byte, 1));
	return (void *)(long)own;
}

CASE(threads_and_sockets)
{
	int client, server;
	pthread_t thread;

	connection(&client, &server);
	thread = spawn(echo, server);
	for (int i = 0; i < 100; i++) {
		PUT(client, "x");
		GET(client, "x");
	}
	OK(close(client));
	EQ(join(thread), 107);
	EQ(own, 7);
}

/* musl decides whether to cancel by the address at which the signal finds the thread. */
CASE(cancelling_a_read)
{
	int fds[2];

	OK(pipe(fds));
	for (int i = 0; i < 20; i++) {
		pthread_t thread = spawn(echo, fds[0]);

		nap(1);
		EQ(pthread_cancel(thread), 0);
		EQ(join(thread), PTHREAD_CANCELED);
	}
}

static void *nothing(void *unused)
{
	return NULL;
}

/* musl's detached threads unmap their own stacks, and then make one more call. */
CASE(detached_threads)
{
	for (int i = 0; i < 100; i++)
		EQ(pthread_detach(spawn(nothing, 0)), 0);
	nap(20);
}

CASE(signals_and_time)
{
	long start = now(CLOCK_MONOTONIC);

	handle(SIGALRM, count_signal, 0);
	tick(1000);
	while (caught[SIGALRM] < 20)
		FAILS(pause(), EINTR);
	tick(0);
	CHECK(now(CLOCK_MONOTONIC) - start >= 20 * MS);
}

FATAL_CASE(aborting, SIGABRT)
{
	abort();
}
