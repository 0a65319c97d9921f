// SPDX-License-Identifier: GPL-2.0-only
/* A driver that polls user memory and is not exempt does not hang. */
#include "common.h"

/* The driver looks, the device writes and sends its only wake-up, and the driver looks again. */
#define POLL_STEPS(op, fence) \
	{ STEP(SF_GET, fence, 4, NULL), FILL(fence, 4, 1), STEP(op, fence, 4, NULL) }

TEST(a_sleeping_poll_starts_again)
{
	long interrupted = read_number(_metadata, SYSCTL "interrupted");
	char *fence = alloc(_metadata, PAGE, 0);
	struct sf_step steps[] = POLL_STEPS(SF_POLL, fence);

	DRIVER(fd);
	RUN(fd, steps);
	EXPECT_EQ(0, steps[2].result);
	EXPECT_EQ(interrupted + PROTECTED, read_number(_metadata, SYSCTL "interrupted"));
}

TEST(a_poll_that_ignores_signals_fails)
{
	char *fence = alloc(_metadata, PAGE, 0);
	struct sf_step steps[] = POLL_STEPS(SF_POLL_BUSY, fence);

	DRIVER(fd);
	RUN(fd, steps);
	EXPECT_EQ(PROTECTED ? -EFAULT : 0, steps[2].result);
}

struct unmapper {
	char *fence;
	atomic_uint begun, counter;
};

static void *unmap_fence(void *arg)
{
	struct unmapper *u = arg;

	while (!u->begun)
		usleep(1000);
	mprotect(u->fence, PAGE, PROT_NONE);
	for (; u->begun; u->counter++)
		usleep(1000);
	return NULL;
}

TEST(a_poll_of_memory_that_has_gone_fails)
{
	struct unmapper u = { alloc(_metadata, PAGE, 0) };
	struct sf_step steps[] = {
		STEP(SF_GET, u.fence, 4, NULL), FILL(&u.begun, 1, 1),
		STEP(SF_SLEEP, &u.counter, 4, NULL), STEP(SF_POLL, u.fence, 4, NULL),
	};
	pthread_t thread;

	DRIVER(fd);
	ASSERT_EQ(0, pthread_create(&thread, NULL, unmap_fence, &u));
	RUN(fd, steps);
	u.begun = 0;
	ASSERT_EQ(0, pthread_join(thread, NULL));
	EXPECT_EQ(-EFAULT, steps[3].result);
}

TEST(bytes_that_stay_the_same_interrupt_nothing)
{
	long interrupted = read_number(_metadata, SYSCTL "interrupted");
	char *buf = alloc(_metadata, PAGE, 'a');
	static struct sf_step steps[2000];
	int i;

	DRIVER(fd);
	for (i = 0; i < ARRAY_SIZE(steps); i++)
		steps[i] = (struct sf_step)STEP(SF_GET, buf, 4, NULL);
	RUN(fd, steps);
	EXPECT_EQ(0, steps[i - 1].result);
	EXPECT_EQ(interrupted, read_number(_metadata, SYSCTL "interrupted"));
}

TEST_HARNESS_MAIN
