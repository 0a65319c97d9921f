// SPDX-License-Identifier: MIT OR Apache-2.0
/* Clocks and sleeping. A busy machine may be late, so only lower bounds are tight. */
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/times.h>

#include "case.h"

CASE(clocks_advance)
{
	const clockid_t clocks[] = { CLOCK_REALTIME,	    CLOCK_MONOTONIC,
				     CLOCK_MONOTONIC_RAW,   CLOCK_BOOTTIME,
				     CLOCK_REALTIME_COARSE, CLOCK_MONOTONIC_COARSE,
				     CLOCK_PROCESS_CPUTIME_ID, CLOCK_THREAD_CPUTIME_ID };
	struct timespec time;

	for (size_t i = 0; i < ARRAY_SIZE(clocks); i++) {
		long start = now(clocks[i]);

		OK(clock_getres(clocks[i], &time));
		CHECK(!time.tv_sec && time.tv_nsec);
		while (now(clocks[i]) < start + MS)
			;
	}
	FAILS(clock_gettime(99, &time), EINVAL);
	FAILS(syscall(SYS_clock_gettime, CLOCK_REALTIME, bad), EFAULT);
}

static void *watch_the_clock(void *unused)
{
	static atomic_long latest;

	for (int i = 0; i < 20000; i++) {
		long seen = latest, time = now(CLOCK_MONOTONIC);

		CHECK(time >= seen);
		latest = time;
	}
	return NULL;
}

CASE(time_never_goes_back)
{
	pthread_t threads[4];

	for (int i = 0; i < 4; i++)
		threads[i] = spawn(watch_the_clock, 0);
	for (int i = 0; i < 4; i++)
		join(threads[i]);
}

CASE(the_date_is_the_hosts)
{
	long before = now(CLOCK_REALTIME) / (1000 * MS), seconds[5];
	struct timeval plain, raw;
	struct stat st;

	OK(fstat(create("f", ""), &st));
	OK(gettimeofday(&plain, NULL));
	OK(syscall(SYS_gettimeofday, &raw, NULL));
	seconds[0] = st.st_mtime;
	seconds[1] = plain.tv_sec;
	seconds[2] = raw.tv_sec;
	seconds[3] = time(NULL);
	seconds[4] = syscall(SYS_time, NULL);
	for (int i = 0; i < 5; i++)
		CHECK(seconds[i] >= before - 1 && seconds[i] <= time(NULL) + 1);
}

CASE(sleeping)
{
	const clockid_t clocks[] = { CLOCK_REALTIME, CLOCK_MONOTONIC, CLOCK_BOOTTIME };
	struct timespec span = { 0, 5 * MS };

	for (int i = 0; i < 3; i++) {
		long start = now(clocks[i]);
		struct timespec deadline = from_now(clocks[i], 5 * MS);

		EQ(clock_nanosleep(clocks[i], TIMER_ABSTIME, &deadline, NULL), 0);
		EQ(clock_nanosleep(clocks[i], TIMER_ABSTIME, &span, NULL), 0);
		EQ(clock_nanosleep(clocks[i], 0, &span, NULL), 0);
		CHECK(now(clocks[i]) - start >= 10 * MS);
	}
	OK(syscall(SYS_nanosleep, &(struct timespec){ 0 }, NULL));
	FAILS(nanosleep(&(struct timespec){ 0, 1000 * MS }, NULL), EINVAL);
	FAILS(nanosleep(&(struct timespec){ -1, 0 }, NULL), EINVAL);
	FAILS(nanosleep(bad, NULL), EFAULT);
	EQ(clock_nanosleep(99, 0, &span, NULL), EINVAL);
}

static void *sleep_for(void *ms)
{
	long start = now(CLOCK_MONOTONIC);

	nap((long)ms);
	return (void *)((now(CLOCK_MONOTONIC) - start) / MS);
}

CASE(many_sleepers)
{
	pthread_t threads[50];

	/* The first to ask sleeps longest, and must not delay the rest. */
	spawn(sleep_for, 1000000);
	for (int i = 0; i < 50; i++)
		threads[i] = spawn(sleep_for, i * 7 % 30);
	for (int i = 0; i < 50; i++)
		CHECK(join(threads[i]) >= i * 7 % 30);
}

static void *work(void *unused)
{
	while (now(CLOCK_THREAD_CPUTIME_ID) < 40 * MS)
		;
	return NULL;
}

CASE(cpu_time)
{
	long own = now(CLOCK_THREAD_CPUTIME_ID), all = now(CLOCK_PROCESS_CPUTIME_ID);
	struct timeval sum;
	struct rusage usage;
	struct tms ticks;

	join(spawn(work, 0));
	CHECK(now(CLOCK_THREAD_CPUTIME_ID) - own < now(CLOCK_PROCESS_CPUTIME_ID) - all);
	CHECK(now(CLOCK_PROCESS_CPUTIME_ID) >= 30 * MS);
	OK(getrusage(RUSAGE_SELF, &usage));
	timeradd(&usage.ru_utime, &usage.ru_stime, &sum);
	CHECK(sum.tv_sec || sum.tv_usec >= 30000);
	OK(times(&ticks));
	CHECK(ticks.tms_utime + ticks.tms_stime > 0);
	OK(getrusage(RUSAGE_CHILDREN, &usage));
	FAILS(getrusage(9, &usage), EINVAL);
}
