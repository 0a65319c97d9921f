// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * The small workloads of `limen bench libos`.
 *
 * usage: workloads MILLISECONDS NAME:NUMBER...
 *
 * Runs each for about that long, and prints a line with its operations and its
 * nanoseconds. NUMBER counts threads, or for "write" and "read" the bytes of a call.
 * The working directory has a file "input".
 */
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MAX_THREADS 64
/* The most operations between two looks at the clock. */
#define BATCH 256
/* A written file stops here, so that the disk plays no part. */
#define MAX_FILE (64L << 20)

#define CHECK(condition)					\
	do {							\
		if (!(condition))				\
			err(1, "not %s", #condition);		\
	} while (0)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turn_changed = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t start_line;
static long start, deadline, counter;
static bool finished;
static char data[1 << 20] __attribute__((aligned(4096)));

static long now(void)
{
	struct timespec time;

	CHECK(!clock_gettime(CLOCK_MONOTONIC, &time));
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

/* Looks more often at first, or one batch could outlast the time where calls are slow. */
static bool time_is_up(long count)
{
	return (!(count % BATCH) || !(count & (count - 1))) && now() >= deadline;
}

static void call_getppid(int input)
{
	getppid();
}

/* In an enclave this is one exit, with almost nothing to do outside. */
static void read_cpu_clock(int input)
{
	struct timespec time;

	CHECK(!clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time));
}

static void call_fstat(int input)
{
	struct stat st;

	CHECK(!fstat(input, &st));
}

static void open_and_close(int input)
{
	CHECK(!close(open("input", O_RDONLY)));
}

static void increment(int input)
{
	pthread_mutex_lock(&mutex);
	counter++;
	pthread_mutex_unlock(&mutex);
}

static long repeat(void (*operation)(int input), int input)
{
	long count = 0;

	do
		operation(input);
	while (!time_is_up(++count));
	return count;
}

/* Each of two threads gives the turn away and waits for it. Every turn is a switch. */
static long take_turns(long own)
{
	long count = 0;

	pthread_mutex_lock(&mutex);
	while (!finished) {
		if (counter % 2 != own) {
			pthread_cond_wait(&turn_changed, &mutex);
			continue;
		}
		counter++;
		finished = time_is_up(++count);
		pthread_cond_signal(&turn_changed);
	}
	pthread_mutex_unlock(&mutex);
	return count;
}

struct worker {
	pthread_t thread;
	/* NULL to take turns. */
	void (*operation)(int input);
	long index, count;
	int input;
};

static void *work(void *argument)
{
	struct worker *self = argument;

	pthread_barrier_wait(&start_line);
	self->count = self->operation ? repeat(self->operation, self->input) :
					take_turns(self->index);
	return NULL;
}

static void start_clock(long span)
{
	start = now();
	deadline = start + span;
}

static long on_threads(void (*operation)(int input), long threads, long span)
{
	struct worker workers[MAX_THREADS];
	long count = 0;

	CHECK(threads <= MAX_THREADS && !pthread_barrier_init(&start_line, NULL, threads + 1));
	finished = false;
	for (long i = 0; i < threads; i++) {
		workers[i] = (struct worker){ .operation = operation, .index = i };
		workers[i].input = open("input", O_RDONLY);
		CHECK(!pthread_create(&workers[i].thread, NULL, work, &workers[i]));
	}
	start_clock(span);
	pthread_barrier_wait(&start_line);
	for (long i = 0; i < threads; i++) {
		CHECK(!pthread_join(workers[i].thread, NULL) && !close(workers[i].input));
		count += workers[i].count;
	}
	pthread_barrier_destroy(&start_line);
	return count;
}

/* The time includes the close, which waits for whatever was written behind. */
static long write_file(long size, long span)
{
	int fd = open("output", O_WRONLY | O_CREAT | O_EXCL, 0600);
	long count = 0;

	start_clock(span);
	do
		CHECK(write(fd, data, size) == size);
	while (++count * size < MAX_FILE && !time_is_up(count));
	CHECK(!close(fd));
	return count;
}

static void remove_output(long size)
{
	struct stat st;

	CHECK(!stat("output", &st) && st.st_size == size && !unlink("output"));
}

static long read_file(long size, long span)
{
	int fd = open("input", O_RDONLY);
	long count = 0, got;

	start_clock(span);
	do {
		while (!(got = read(fd, data, size)))
			CHECK(!lseek(fd, 0, SEEK_SET));
		CHECK(got == size);
	} while (!time_is_up(++count));
	CHECK(!close(fd));
	return count;
}

/* Each child runs the program, or exits at once if there is none. */
static long fork_children(const char *program, long span)
{
	long count = 0;
	int status;

	start_clock(span);
	do {
		pid_t child = fork();

		if (!child)
			_exit(program ? execl(program, program, NULL) : 0);
		CHECK(child > 0 && waitpid(child, &status, 0) == child && !status);
		count++;
	} while (now() < deadline);
	return count;
}

static void *wait_for_byte(void *pipe_end)
{
	char byte;

	__atomic_add_fetch(&counter, 1, __ATOMIC_RELAXED);
	CHECK(read(*(int *)pipe_end, &byte, 1) == 1);
	return NULL;
}

static long wake_threads(long count)
{
	pthread_t *threads = calloc(count, sizeof(*threads));
	pthread_attr_t small_stack;
	int ends[2];

	CHECK(threads && !pipe(ends) && !pthread_attr_init(&small_stack));
	CHECK(!pthread_attr_setstacksize(&small_stack, 64 << 10));
	counter = 0;
	for (long i = 0; i < count; i++)
		CHECK(!pthread_create(&threads[i], &small_stack, wait_for_byte, &ends[0]));
	while (__atomic_load_n(&counter, __ATOMIC_RELAXED) < count)
		usleep(1000);
	/* The last of them have yet to reach the call. */
	usleep(20000);

	start = now();
	for (long i = 0; i < count; i++)
		CHECK(write(ends[1], data, 1) == 1);
	for (long i = 0; i < count; i++)
		CHECK(!pthread_join(threads[i], NULL));
	CHECK(!close(ends[0]) && !close(ends[1]));
	free(threads);
	return count;
}

static long run(const char *name, long number, long span)
{
	if (!strcmp(name, "getppid"))
		return on_threads(call_getppid, number, span);
	if (!strcmp(name, "exit"))
		return on_threads(read_cpu_clock, number, span);
	if (!strcmp(name, "fstat"))
		return on_threads(call_fstat, number, span);
	if (!strcmp(name, "open-close"))
		return on_threads(open_and_close, number, span);
	if (!strcmp(name, "mutex"))
		return on_threads(increment, number, span);
	if (!strcmp(name, "switch") && number == 2)
		return on_threads(NULL, number, span);
	if (!strcmp(name, "wake"))
		return wake_threads(number);
	if (!strcmp(name, "write"))
		return write_file(number, span);
	if (!strcmp(name, "read"))
		return read_file(number, span);
	if (!strcmp(name, "fork") && number == 1)
		return fork_children(NULL, span);
	if (!strcmp(name, "fork-exec") && number == 1)
		return fork_children("/bin/true", span);
	errx(2, "no workload %s:%ld", name, number);
}

static void measure(const char *name, long number, long span, bool print)
{
	long count = run(name, number, span), time = now() - start;

	if (!strcmp(name, "write"))
		remove_output(count * number);
	if (print)
		printf("%ld %ld\n", count, time);
}

int main(int argc, char **argv)
{
	long span = argc > 1 ? atol(argv[1]) * 1000000 : 0, number;
	char name[16];

	memset(data, 'x', sizeof(data));
	for (int i = 2; i < argc; i++) {
		if (sscanf(argv[i], "%15[^:]:%ld", name, &number) != 2 || number < 1 ||
		    number > (long)sizeof(data))
			errx(2, "%s is not NAME:NUMBER", argv[i]);
		measure(name, number, span / 4, false);
		measure(name, number, span, true);
	}
	return 0;
}
