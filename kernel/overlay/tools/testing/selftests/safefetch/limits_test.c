// SPDX-License-Identifier: GPL-2.0-only
/* Short of memory, a second fetch returns the first one's bytes or fails, and that is counted. */
#include <linux/user_events.h>
#include <sys/stat.h>

#include "common.h"

#define FAILSLAB "/sys/kernel/debug/failslab/"
#define CGROUP "/sys/fs/cgroup/safefetch_test"
#define NO_CGROUP "needs the memory controller in /sys/fs/cgroup"
#define USER_EVENT "/sys/kernel/tracing/events/user_events/safefetch_test/"

TEST(settings_refuse_bad_values)
{
	EXPECT_EQ(-EINVAL, write_file(SYSCTL "limit_kb", "255"));
	EXPECT_EQ(-EINVAL, write_file(SYSCTL "tree_threshold", "-1"));
	EXPECT_EQ(-EINVAL, write_file(SYSCTL "zero_copy", "2"));
	EXPECT_EQ(-EACCES, write_file(SYSCTL "mode", "off"));
	EXPECT_EQ(-EACCES, write_file(SYSCTL "refused", "0"));
}

TEST_WITH(bytes_past_the_limit_are_sealed, SYSCTL "limit_kb", "256")
{
	char *buf = alloc(_metadata, MIB, 'a'), *seen = alloc(_metadata, MIB, 0), kept[8];
	long sealed = read_number(_metadata, SYSCTL "sealed");
	long refused = read_number(_metadata, SYSCTL "refused");
	struct sf_step steps[] = {
		STEP(SF_COPY, buf, MIB, seen), FILL(buf, MIB, 'b'),
		STEP(SF_COPY, buf + 100000, 8, kept), STEP(SF_COPY, buf + 140000, 8, NULL),
	};

	DRIVER(fd);
	RUN(fd, steps);
	EXPECT_TRUE(all(seen, MIB, 'a'));
	EXPECT_TRUE(all(kept, 8, 'a'));
	EXPECT_EQ(-EFAULT, steps[3].result);
	EXPECT_EQ(sealed + 1, read_number(_metadata, SYSCTL "sealed"));
	EXPECT_EQ(refused + 1, read_number(_metadata, SYSCTL "refused"));
}

/* Ascending fetches can always stretch a seal. Descending ones run out of ranges. */
TEST_WITH(ranges_past_the_limit, SYSCTL "limit_kb", "256")
{
	enum { COUNT = 8000 };
	static struct sf_step steps[COUNT];
	char *buf = alloc(_metadata, 16 * PAGE, 'a');
	int descending, i, failed;

	DRIVER(fd);
	for (descending = 0; descending < 2; descending++) {
		long refused = read_number(_metadata, SYSCTL "refused");

		for (i = 0; i < COUNT; i++)
			steps[descending ? COUNT - 1 - i : i] =
				(struct sf_step)STEP(SF_GET, buf + 8 * i, 4, NULL);
		RUN(fd, steps);
		for (i = failed = 0; i < COUNT; i++)
			failed += steps[i].result == -EFAULT;
		EXPECT_EQ(descending, failed > 0);
		EXPECT_EQ(refused + failed, read_number(_metadata, SYSCTL "refused"));
	}
}

/* A refusal must end the loop that faults the source in and tries again. */
TEST_WITH(long_writev_to_a_file, SYSCTL "limit_kb", "256")
{
	char *buf = alloc(_metadata, 2 * MIB, 'a');
	struct iovec distinct[] = { { buf, MIB }, { buf + MIB, MIB } };
	struct iovec repeated[] = { { buf, MIB }, { buf, MIB } };
	int fd = memfd_create("file", 0);
	ssize_t written;

	EXPECT_EQ(2 * MIB, writev(fd, distinct, 2));
	written = writev(fd, repeated, 2);
	EXPECT_LT(MIB, written);
	EXPECT_GT(2 * MIB, written);
}

TEST_WITH(without_zero_copy_all_is_kept, SYSCTL "zero_copy", "0")
{
	char *buf = alloc(_metadata, PAGE, 'a'), seen[PAGE];
	struct sf_step steps[] = {
		STEP(SF_PAGE_CACHE, buf, PAGE, NULL), FILL(buf, PAGE, 'b'),
		STEP(SF_COPY, buf, PAGE, seen),
	};

	DRIVER(fd);
	RUN(fd, steps);
	EXPECT_EQ(0, steps[2].result);
	EXPECT_TRUE(all(seen, PAGE, 'a'));
}

struct sleeper {
	int fd;
	char *buf;
	atomic_uint counter;
};

static void *fetch_and_sleep(void *arg)
{
	struct sleeper *s = arg;
	struct sf_step steps[] = {
		STEP(SF_COPY, s->buf, 2 * MIB, NULL), FILL(s->buf, 1, 'b'),
		STEP(SF_SLEEP, &s->counter, 4, NULL),
	};

	ioctl(s->fd, SF_RUN(3), steps);
	return NULL;
}

static bool enter_cgroup(struct __test_metadata *_metadata)
{
	if (write_file("/sys/fs/cgroup/cgroup.subtree_control", "+memory"))
		return false;
	ASSERT_EQ(0, mkdir(CGROUP, 0755));
	ASSERT_EQ(0, write_file(CGROUP "/cgroup.procs", "0"));
	return true;
}

static void leave_cgroup(struct __test_metadata *_metadata)
{
	EXPECT_EQ(0, write_file("/sys/fs/cgroup/cgroup.procs", "0"));
	EXPECT_EQ(0, rmdir(CGROUP));
}

TEST(memory_is_charged_and_returned)
{
	struct sleeper s = { .buf = alloc(_metadata, 2 * MIB, 'a') };
	long before, during, after;
	pthread_t thread;

	DRIVER(fd);
	s.fd = fd;
	if (!enter_cgroup(_metadata))
		SKIP(return, NO_CGROUP);

	before = read_number(_metadata, CGROUP "/memory.current");
	ASSERT_EQ(0, pthread_create(&thread, NULL, fetch_and_sleep, &s));
	while (*(volatile char *)s.buf != 'b')
		usleep(1000);
	during = read_number(_metadata, CGROUP "/memory.current");
	for (; pthread_tryjoin_np(thread, NULL); s.counter++)
		usleep(1000);
	after = read_number(_metadata, CGROUP "/memory.current");

	/* Each CPU may hold a quarter of a MiB in advance. */
	EXPECT_LT(before + MIB, during);
	EXPECT_GT(during - MIB, after);
	leave_cgroup(_metadata);
}

/* The buffer is charged elsewhere, and the device keeps nothing: only the cache needs memory. */
TEST(a_full_cgroup_seals_and_does_not_kill)
{
	long sealed = read_number(_metadata, SYSCTL "sealed");
	char *buf = alloc(_metadata, 4 * MIB, 'a');
	int sink = open("/dev/urandom", O_WRONLY);

	if (!enter_cgroup(_metadata))
		SKIP(return, NO_CGROUP);
	ASSERT_EQ(0, write_file(CGROUP "/memory.max", "1M"));
	EXPECT_EQ(4 * MIB, write(sink, buf, 4 * MIB));
	EXPECT_EQ(0, write_file(CGROUP "/memory.max", "max"));
	EXPECT_LT(sealed, read_number(_metadata, SYSCTL "sealed"));
	leave_cgroup(_metadata);
}

/* The atomic copies starve, and later the cache does without. */
TEST_WITH(writev_outlasts_failed_allocations, FAIL_INTERVAL, "1")
{
	char *buf = alloc(_metadata, MIB, 0), *seen = alloc(_metadata, MIB, 0);
	struct iovec iov[] = { { buf, MIB / 2 }, { buf + MIB / 2, MIB / 2 } };
	long sealed = read_number(_metadata, SYSCTL "sealed");
	int fd = memfd_create("file", 0), i;

	for (i = 0; i < MIB; i += 61)
		buf[i] = i >> 8;
	EXPECT_EQ(MIB, writev(fd, iov, 2));
	EXPECT_EQ(MIB, pread(fd, seen, MIB, 0));
	EXPECT_EQ(0, memcmp(buf, seen, MIB));
	EXPECT_LT(sealed, read_number(_metadata, SYSCTL "sealed"));
}

/* Its probes copy with page faults off, and never try again. */
TEST_WITH(user_event_needs_no_memory, FAIL_INTERVAL, "1")
{
	int fd = open("/sys/kernel/tracing/user_events_data", O_RDWR);
	__u32 *event = (void *)alloc(_metadata, PAGE, 0), enabled = 0;
	struct user_reg reg = {
		.size = sizeof(reg), .enable_size = sizeof(enabled), .enable_addr = PTR(&enabled),
		.name_args = PTR("safefetch_test u32 first"),
	};

	ASSERT_LE(0, fd) TH_LOG("the kernel lacks CONFIG_USER_EVENTS");
	ASSERT_EQ(0, ioctl(fd, DIAG_IOCSREG, &reg));
	ASSERT_EQ(0, write_file(USER_EVENT "enable", "1"));
	event[0] = reg.write_index;
	EXPECT_EQ(3000, write(fd, event, 3000));
	EXPECT_EQ(0, write_file(USER_EVENT "enable", "0"));
}

/* Fail each allocation of a call in turn, for a fetch that can sleep and one that cannot. */
TEST_WITH(each_allocation_fails, FAILSLAB "ignore-gfp-wait", "N")
{
	enum { SIZE = 3 * PAGE, WORDS = 120 };
	char *buf = alloc(_metadata, SIZE + PAGE, 0), *seen = alloc(_metadata, SIZE, 1), text[16];
	int nth = open("/proc/thread-self/fail-nth", O_RDWR), atomic, n, i, failures[2] = {};
	struct sf_step steps[WORDS + 3];
	int last = 0;

	DRIVER(fd);
	ASSERT_EQ(0, write_file(FAILSLAB "verbose", "0"));
	write_file("/sys/kernel/debug/fail_usercopy/verbose", "0");
	for (atomic = 0; atomic < 2; atomic++) {
		/* These two primitives have no injected failures of their own. */
		enum sf_op op = atomic ? SF_COPY_ATOMIC : SF_NOCACHE;

		for (i = 0; i < WORDS; i++)
			steps[i] = (struct sf_step)STEP(op, buf + SIZE + 8 * i, 4, NULL);
		steps[WORDS] = (struct sf_step)STEP(op, buf, SIZE, NULL);
		steps[WORDS + 1] = (struct sf_step)FILL(buf, SIZE, 'b');
		steps[WORDS + 2] = (struct sf_step)STEP(op, buf, SIZE, seen);

		/*
		 * The cache's five allocations all come before the first copy to user
		 * space. Those of kmemleak come between them, and their failures pass.
		 */
		for (n = 1; atomic ? n <= last : failures[0] < 5 && n <= 20; n++) {
			long counted = read_number(_metadata, SYSCTL "refused");
			int failed = 0;

			memset(buf, 'a', SIZE + PAGE);
			ASSERT_LT(0, pwrite(nth, text, sprintf(text, "%d", n), 0));
			RUN(fd, steps);
			ASSERT_LT(0, pread(nth, text, sizeof(text), 0));
			ASSERT_EQ('0', text[0]);

			for (i = 0; i < ARRAY_SIZE(steps); i++)
				failed += steps[i].result == -EFAULT;
			if (!steps[WORDS].result && !steps[WORDS + 2].result)
				EXPECT_TRUE(all(seen, SIZE, 'a'));
			EXPECT_EQ(counted + failed, read_number(_metadata, SYSCTL "refused"));
			failures[atomic] += failed;
		}
		last = n - 1;
	}
	EXPECT_EQ(5, failures[0]);
	/* An atomic fetch gets its memory when the loop around it sleeps. */
	EXPECT_EQ(0, failures[1]);
}

TEST_HARNESS_MAIN
