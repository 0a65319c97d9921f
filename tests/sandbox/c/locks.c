// SPDX-License-Identifier: MIT OR Apache-2.0
/* Priority-inheriting and robust mutexes, waits for many futexes, and membarrier(). */
#include <linux/futex.h>
#include <linux/membarrier.h>

#include "case.h"

static pthread_mutex_t *lock;
static long count;

static void *shared_page(void)
{
	return (void *)OK(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

static void make_lock(void *at, int protocol, int robustness)
{
	pthread_mutexattr_t attr;

	lock = at;
	pthread_mutexattr_init(&attr);
	pthread_mutexattr_setprotocol(&attr, protocol);
	pthread_mutexattr_setrobust(&attr, robustness);
	pthread_mutexattr_setpshared(&attr, robustness == PTHREAD_MUTEX_ROBUST);
	EQ(pthread_mutex_init(lock, &attr), 0);
}

static void *increment(void *unused)
{
	for (int round = 0; round < 200; round++) {
		long seen;

		EQ(pthread_mutex_lock(lock), 0);
		seen = count;
		if (round % 20 == 0)
			nap(1);
		count = seen + 1;
		EQ(pthread_mutex_unlock(lock), 0);
	}
	return unused;
}

static void *time_out(void *unused)
{
	struct timespec soon = from_now(CLOCK_REALTIME, 2 * MS);

	FAILS(syscall(SYS_futex, lock, FUTEX_TRYLOCK_PI_PRIVATE, 0, NULL), EAGAIN);
	FAILS(syscall(SYS_futex, lock, FUTEX_UNLOCK_PI_PRIVATE), EPERM);
	return (void *)(long)pthread_mutex_timedlock(lock, &soon);
}

CASE(priority_inheritance_excludes_despite_signals)
{
	pthread_t threads[4];

	make_lock(map_pages(1), PTHREAD_PRIO_INHERIT, PTHREAD_MUTEX_STALLED);
	handle(SIGALRM, count_signal, 0);
	for (int i = 0; i < 4; i++)
		threads[i] = spawn(increment, 0);
	mask(SIG_BLOCK, SIGALRM);
	tick(500);
	for (int i = 0; i < 4; i++)
		join(threads[i]);
	tick(0);
	EQ(count, 800);
	EQ(pthread_mutex_lock(lock), 0);
	EQ(join(spawn(time_out, 0)), ETIMEDOUT);
	FAILS(syscall(SYS_futex, lock, FUTEX_LOCK_PI_PRIVATE, 0, NULL), EDEADLK);
}

static void lose_owner(int protocol, int signal)
{
	int ready[2];
	pid_t owner;

	make_lock(shared_page(), protocol, PTHREAD_MUTEX_ROBUST);
	OK(pipe(ready));
	owner = CHILD(EQ(pthread_mutex_lock(lock), 0); PUT(ready[1], "x"); nap(10); raise(signal));
	GET(ready[0], "x");
	EQ(pthread_mutex_lock(lock), EOWNERDEAD);
	EQ(reap(owner), signal);
}

CASE(another_process_kills_the_owner)
{
	int ready[2];
	pid_t owner;

	make_lock(shared_page(), PTHREAD_PRIO_NONE, PTHREAD_MUTEX_ROBUST);
	OK(pipe(ready));
	owner = CHILD(EQ(pthread_mutex_lock(lock), 0); PUT(ready[1], "x"); pause());
	GET(ready[0], "x");
	OK(kill(owner, SIGKILL));
	EQ(reap(owner), SIGKILL);
	EQ(pthread_mutex_trylock(lock), EOWNERDEAD);
}

CASE(a_signal_ends_the_owner)
{
	lose_owner(PTHREAD_PRIO_NONE, SIGTERM);
	lose_owner(PTHREAD_PRIO_INHERIT, SIGKILL);
}

static uint32_t *words;

static void *wake_the_third(void *flag)
{
	while (!OK(syscall(SYS_futex, words + 2, FUTEX_WAKE | (long)flag, 1)))
		nap(1);
	return NULL;
}

static void wait_for_many(void *page, long flag)
{
	struct timespec soon = from_now(CLOCK_MONOTONIC, MS);
	struct futex_waitv all[4];
	pthread_t waker;

	words = page;
	for (int i = 0; i < 4; i++)
		all[i] = (struct futex_waitv){ 0, (long)(words + i), FUTEX_32 | flag };
	FAILS(syscall(SYS_futex_waitv, all, 4, 0, &soon, CLOCK_MONOTONIC), ETIMEDOUT);
	waker = spawn(wake_the_third, flag);
	EQ(syscall(SYS_futex_waitv, all, 4, 0, NULL, 0), 2);
	join(waker);
	EQ(syscall(SYS_futex, words, FUTEX_WAKE | flag, 1), 0);
	words[3] = 1;
	FAILS(syscall(SYS_futex_waitv, all, 4, 0, NULL, 0), EAGAIN);
}

CASE(waiting_for_many)
{
	wait_for_many(map_pages(1), FUTEX_PRIVATE_FLAG);
	wait_for_many(shared_page(), 0);
}

CASE(shared_futexes_keep_bits_and_queues)
{
	uint32_t *word = shared_page();
	pid_t waiter = CHILD(OK(syscall(SYS_futex, word, FUTEX_WAIT_BITSET, 0, NULL, NULL, 1));
			     OK(syscall(SYS_futex, word + 1, FUTEX_WAIT, 0, NULL)));

	do {
		nap(2);
		EQ(syscall(SYS_futex, word, FUTEX_WAKE_BITSET, 1, NULL, NULL, 2), 0);
	} while (!OK(syscall(SYS_futex, word, FUTEX_WAKE_BITSET, 1, NULL, NULL, 3)));
	while (!OK(syscall(SYS_futex, word + 1, FUTEX_CMP_REQUEUE, 0, 1L, word + 2, 0)))
		nap(1);
	EQ(syscall(SYS_futex, word + 2, FUTEX_WAKE, 1), 1);
	EQ(reap(waiter), 0);
}

static void *spin(void *unused)
{
	while (!__atomic_load_n(&count, __ATOMIC_RELAXED))
		;
	return unused;
}

CASE(barriers_return_while_another_thread_computes)
{
	pthread_t spinner = spawn(spin, 0);

	FAILS(syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0), EPERM);
	OK(syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0));
	for (int round = 0; round < 5; round++)
		OK(syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0));
	SHOW(syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL, 0));
	__atomic_store_n(&count, 1, __ATOMIC_RELAXED);
	join(spinner);
}
