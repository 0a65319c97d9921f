// SPDX-License-Identifier: MIT OR Apache-2.0
/* The futex call itself. */
#include <limits.h>
#include <linux/futex.h>

#include "case.h"

static int word, other;

static long futex(void *address, int op, int value, const void *timeout, int *second, int third)
{
	return syscall(SYS_futex, address, op, value, timeout, second, third);
}

static long requeue(int *from, int *to, int wake, long move)
{
	return futex(from, FUTEX_CMP_REQUEUE_PRIVATE, wake, (void *)move, to, *from);
}

static long wake(int *address, int count)
{
	return futex(address, FUTEX_WAKE_PRIVATE, count, NULL, NULL, 0);
}

static void *wait_with(void *bits)
{
	return (void *)futex(&word, FUTEX_WAIT_BITSET_PRIVATE, 0, NULL, NULL, (long)bits);
}

/* Leaves `count` threads waiting on `other`, thread i with bit i. Moving them counts them. */
static void park(pthread_t *threads, int count)
{
	for (int i = 0; i < count; i++)
		threads[i] = spawn(wait_with, 1 << i);
	for (int moved = 0; moved < count; nap(1))
		moved += OK(requeue(&word, &other, 0, INT_MAX));
}

CASE(odd_arguments)
{
	struct timespec zero = { 0 };

	FAILS(futex(&word, FUTEX_WAIT, 1, NULL, NULL, 0), EAGAIN);
	FAILS(futex(&word, FUTEX_WAIT, 0, &zero, NULL, 0), ETIMEDOUT);
	FAILS(futex((char *)&word + 1, FUTEX_WAIT, 0, NULL, NULL, 0), EINVAL);
	FAILS(futex((char *)&word + 1, FUTEX_WAKE, 1, NULL, NULL, 0), EINVAL);
	FAILS(futex(bad, FUTEX_WAIT, 0, NULL, NULL, 0), EFAULT);
	FAILS(futex(&word, FUTEX_WAIT, 0, bad, NULL, 0), EFAULT);
	FAILS(futex(&word, FUTEX_WAIT, 0, &(struct timespec){ -1, 0 }, NULL, 0), EINVAL);
	FAILS(futex(&word, FUTEX_WAIT, 0, &(struct timespec){ 0, 1000 * MS }, NULL, 0), EINVAL);
	FAILS(futex(&word, FUTEX_WAIT_BITSET, 0, NULL, NULL, 0), EINVAL);
	FAILS(futex(&word, FUTEX_WAKE_BITSET, 1, NULL, NULL, 0), EINVAL);
	FAILS(futex(&word, FUTEX_WAKE | FUTEX_CLOCK_REALTIME, 1, NULL, NULL, 0), ENOSYS);
	FAILS(futex(&word, 99, 0, NULL, NULL, 0), ENOSYS);
	FAILS(futex(&word, FUTEX_CMP_REQUEUE, 1, NULL, &other, 1), EAGAIN);
	FAILS(requeue(&word, &other, -1, 1), EINVAL);
	FAILS(requeue(&word, &other, 1, -1), EINVAL);
	FAILS(futex(&word, FUTEX_WAKE_OP, 1, NULL, bad, 0), EFAULT);
	EQ(wake(bad, 1), 0);
	EQ(wake(&word, -1), 0);
}

CASE(timeouts)
{
	const clockid_t clocks[] = { CLOCK_MONOTONIC, CLOCK_REALTIME };
	long start = now(CLOCK_MONOTONIC);

	FAILS(futex(&word, FUTEX_WAIT, 0, &(struct timespec){ 0, 10 * MS }, NULL, 0), ETIMEDOUT);
	CHECK(now(CLOCK_MONOTONIC) - start >= 10 * MS);
	for (int i = 0; i < 2; i++) {
		int op = FUTEX_WAIT_BITSET | (i ? FUTEX_CLOCK_REALTIME : 0);
		struct timespec deadline;

		start = now(clocks[i]);
		deadline = from_now(clocks[i], 10 * MS);
		FAILS(futex(&word, op, 0, &deadline, NULL, -1), ETIMEDOUT);
		CHECK(now(clocks[i]) - start >= 10 * MS);
		FAILS(futex(&word, op, 0, &(struct timespec){ 0, 1 }, NULL, -1), ETIMEDOUT);
	}
	EQ(futex(&word, FUTEX_WAKE, 1, NULL, NULL, 0), 0);
}

CASE(the_longest_timeout_is_interrupted)
{
	handle(SIGALRM, count_signal, 0);
	tick(5000);
	FAILS(futex(&word, FUTEX_WAIT, 0, &(struct timespec){ LONG_MAX, 9 }, NULL, 0), EINTR);
	FAILS(futex(&word, FUTEX_WAIT, 0, NULL, NULL, 0), EINTR);
}

CASE(waking_and_requeueing)
{
	pthread_t threads[8];

	park(threads, 8);
	EQ(wake(&word, INT_MAX), 0);
	EQ(wake(&other, 2), 2);
	EQ(requeue(&other, &word, 1, 2), 3);
	EQ(futex(&other, FUTEX_REQUEUE_PRIVATE, 0, (void *)1, &word, 0), 1);
	EQ(wake(&word, INT_MAX), 3);
	EQ(requeue(&other, &other, 0, INT_MAX), 2);
	EQ(wake(&other, INT_MAX), 2);
	for (int i = 0; i < 8; i++)
		EQ(join(threads[i]), 0);
}

CASE(bitsets)
{
	pthread_t threads[4];

	park(threads, 4);
	for (int i = 3; i >= 0; i--) {
		EQ(futex(&other, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, NULL, NULL, ~0U << i), 1);
		EQ(join(threads[i]), 0);
	}
}

static long wake_op(int op)
{
	return futex(&word, FUTEX_WAKE_OP_PRIVATE, 1, (void *)1, &other, op);
}

CASE(wake_with_an_operation)
{
	pthread_t thread;

	park(&thread, 1);
	EQ(wake_op(FUTEX_OP(FUTEX_OP_ADD, -3, FUTEX_OP_CMP_NE, 0)), 0);
	EQ(other, -3);
	EQ(wake_op(FUTEX_OP(FUTEX_OP_SET, 7, FUTEX_OP_CMP_LT, -2)), 1);
	EQ(wake_op(FUTEX_OP((FUTEX_OP_OR | FUTEX_OP_OPARG_SHIFT), 4, FUTEX_OP_CMP_EQ, 0)), 0);
	EQ(other, 23);
	FAILS(wake_op(FUTEX_OP(7, 0, 0, 0)), ENOSYS);
	EQ(join(thread), 0);
}

static pthread_mutex_t mutex;
static atomic_int held;

static void *hold(void *release)
{
	EQ(pthread_mutex_lock(&mutex), 0);
	held = 1;
	nap(10);
	return (void *)(long)(release ? pthread_mutex_unlock(&mutex) : 0);
}

static int lock_after(pthread_mutexattr_t *attributes, bool release)
{
	EQ(pthread_mutex_init(&mutex, attributes), 0);
	spawn(hold, release);
	while (!held)
		nap(1);
	return pthread_mutex_lock(&mutex);
}

CASE(robust_mutex)
{
	pthread_mutexattr_t attributes;

	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	EQ(lock_after(&attributes, false), EOWNERDEAD);
	EQ(pthread_mutex_consistent(&mutex), 0);
	EQ(pthread_mutex_unlock(&mutex), 0);
}

static void *leave_with_list(void *head)
{
	FAILS(syscall(SYS_set_robust_list, head, 1L), EINVAL);
	return (void *)OK(syscall(SYS_set_robust_list, head, sizeof(struct robust_list_head)));
}

CASE(broken_robust_lists)
{
	static struct robust_list circle = { &circle };
	static struct robust_list_head head = { { &circle } };

	EQ(join(spawn(leave_with_list, (long)bad)), 0);
	EQ(join(spawn(leave_with_list, (long)&head)), 0);
}
