// SPDX-License-Identifier: MIT OR Apache-2.0
/* Priorities, policies, affinity, and clocks of CPU time. */
#include <sched.h>
#include <sys/resource.h>

#include "case.h"

#define IDLE_IO (3 << 13)

/* A field of /proc/self/stat, which shows what the host's kernel has. */
static long stat_field(int number)
{
	int fd = OK(open("/proc/self/stat", O_RDONLY));
	char *at;

	buf[OK(read(fd, buf, sizeof(buf) - 1))] = 0;
	close(fd);
	at = strrchr(buf, ')');
	for (int field = 2; field < number; field++)
		at = strchr(at + 1, ' ');
	return atol(at);
}

static int last_cpu(void)
{
	cpu_set_t set;
	int cpu = CPU_SETSIZE - 1;

	OK(sched_getaffinity(0, sizeof(set), &set));
	while (!CPU_ISSET(cpu, &set))
		cpu--;
	return cpu;
}

static void pin(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	OK(sched_setaffinity(0, sizeof(set), &set));
}

static int cpu_count(void)
{
	cpu_set_t set;

	OK(sched_getaffinity(0, sizeof(set), &set));
	return CPU_COUNT(&set);
}

CASE(niceness)
{
	OK(setpriority(PRIO_PROCESS, 0, 50));
	EQ(getpriority(PRIO_PROCESS, 0), 19);
	EQ(getpriority(PRIO_PROCESS, getpid()), 19);
	FAILS(getpriority(7, 0), EINVAL);
	FAILS(getpriority(PRIO_PGRP, -1), ESRCH);
	OK(syscall(SYS_ioprio_set, 1, 0, IDLE_IO));
	EQ(syscall(SYS_ioprio_get, 1, 0), IDLE_IO);
	FAILS(syscall(SYS_ioprio_set, 1, 0, 5 << 13), EINVAL);
}

CASE(a_child_inherits_what_the_kernel_applies)
{
	int cpu = last_cpu();

	OK(setpriority(PRIO_PROCESS, 0, 19));
	pin(cpu);
	EQ(reap(CHILD(EQ(stat_field(19), 19); EQ(stat_field(39), cpu); EQ(cpu_count(), 1))), 0);
}

CASE(policies)
{
	struct sched_param zero = { 0 }, one = { 1 };
	uint32_t attr[14] = { 48, SCHED_IDLE };
	struct timespec slice;

	FAILS(sched_setscheduler(0, SCHED_BATCH, &one), EINVAL);
	FAILS(sched_setscheduler(-1, SCHED_BATCH, &zero), EINVAL);
	OK(sched_setscheduler(0, SCHED_BATCH, &zero));
	OK(sched_setparam(0, &zero));
	EQ(sched_getscheduler(0), SCHED_BATCH);
	attr[4] = 19;
	OK(syscall(SYS_sched_setattr, 0, attr, 0));
	OK(syscall(SYS_sched_getattr, 0, attr, sizeof(attr), 0));
	EQ(attr[1], SCHED_IDLE);
	OK(sched_rr_get_interval(0, &slice));
}

static void *pin_self(void *cpu)
{
	pin((long)cpu);
	OK(setpriority(PRIO_PROCESS, 0, 19));
	EQ(cpu_count(), 1);
	EQ(sched_getcpu(), (long)cpu);
	EQ(getpriority(PRIO_PROCESS, 0), 19);
	return NULL;
}

CASE(each_thread_has_its_own)
{
	int cpus = cpu_count(), nice = getpriority(PRIO_PROCESS, 0);

	join(spawn(pin_self, last_cpu()));
	EQ(cpu_count(), cpus);
	EQ(getpriority(PRIO_PROCESS, 0), nice);
}

static void *burn_until_signalled(void *unused)
{
	struct sigevent event = { .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR1 };
	struct itimerspec soon = { .it_value.tv_nsec = 20 * MS };
	timer_t timer;

	event._sigev_un._tid = gettid();
	OK(timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer));
	OK(timer_settime(timer, 0, &soon, NULL));
	while (!caught[SIGUSR1])
		;
	CHECK(now(CLOCK_THREAD_CPUTIME_ID) >= 20 * MS);
	return unused;
}

CASE(timers_of_a_threads_cpu_time)
{
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR2 };
	struct itimerspec late = { .it_value.tv_nsec = 15 * MS };
	struct timespec little = { .tv_nsec = 5 * MS };
	timer_t timer;
	pthread_t burner;

	handle(SIGUSR1, count_signal, SA_RESTART);
	handle(SIGUSR2, count_signal, SA_RESTART);
	OK(timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer));
	OK(timer_settime(timer, 0, &late, NULL));
	burner = spawn(burn_until_signalled, 0);
	EQ(clock_nanosleep(CLOCK_PROCESS_CPUTIME_ID, 0, &little, NULL), 0);
	join(burner);
	/* This thread has only waited. */
	EQ(caught[SIGUSR2], 0);
}
