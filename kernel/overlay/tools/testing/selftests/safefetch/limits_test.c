// SPDX-License-Identifier: GPL-2.0-only
/* Short of memory, a second fetch returns the first one's bytes or fails, and that is counted. */
#include <linux/user_events.h>
#include <sys/resource.h>

#include "common.h"

#define FAILSLAB "/sys/kernel/debug/failslab/"
#define USER_EVENT "/sys/kernel/tracing/events/user_events/safefetch_test/"

TEST(settings_refuse_bad_values)
{
	EXPECT_EQ(-EINVAL, write_file(SYSCTL "keep_kb", "63"));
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

/* A payload that could not be kept is read again where the vector repeats it. */
TEST_WITH(long_writev_to_a_file, SYSCTL "limit_kb", "256")
{
	char *buf = alloc(_metadata, 2 * MIB, 'a');
	struct iovec distinct[] = { { buf, MIB }, { buf + MIB, MIB } };
	struct iovec repeated[] = { { buf, MIB }, { buf, MIB } };
	int fd = memfd_create("file", 0);

	EXPECT_EQ(2 * MIB, writev(fd, distinct, 2));
	EXPECT_EQ(2 * MIB, writev(fd, repeated, 2));
}

/* Past what it keeps, the cache can still tell whether bytes have changed. */
TEST(bytes_past_the_allowance_have_digests)
{
	char *buf = alloc(_metadata, MIB, 'a'), *seen = alloc(_metadata, MIB, 0), kept[8];
	char *changed = buf + 200 * PAGE;
	struct sf_step steps[] = {
		STEP(SF_COPY, buf, MIB, NULL), STEP(SF_COPY, buf, MIB, seen),
		FILL(buf, 8, 'b'), FILL(changed + 7, 1, 'b'), STEP(SF_COPY, buf, 8, kept),
		STEP(SF_GET, changed, 8, NULL), STEP(SF_COPY, changed + PAGE, PAGE, NULL),
	};

	DRIVER(fd);
	RUN(fd, steps);
	EXPECT_EQ(0, steps[1].result);
	EXPECT_TRUE(all(seen, MIB, 'a'));
	EXPECT_TRUE(all(kept, 8, 'a'));
	EXPECT_EQ(-EFAULT, steps[5].result);
	EXPECT_EQ(0, steps[6].result);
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

/* The atomic copies starve, and later the cache does without. */
TEST_WITH(writev_outlasts_failed_allocations, FAIL_INTERVAL, "1")
{
	char *buf = alloc(_metadata, MIB, 0), *seen = alloc(_metadata, MIB, 0);
	struct iovec iov[] = { { buf, MIB / 2 }, { buf + MIB / 2, MIB / 2 }, { buf, PAGE } };
	long sealed = read_number(_metadata, SYSCTL "sealed");
	int fd = memfd_create("file", 0), i;

	for (i = 0; i < MIB; i += 61)
		buf[i] = i >> 8;
	EXPECT_EQ(MIB + PAGE, writev(fd, iov, 3));
	EXPECT_EQ(MIB, pread(fd, seen, MIB, 0));
	EXPECT_EQ(0, memcmp(buf, seen, MIB));
	EXPECT_LT(sealed, read_number(_metadata, SYSCTL "sealed"));
}

/* Neither the number of arguments nor their length needs memory that may be lacking. */
TEST_WITH(exec_with_the_most_arguments, FAIL_INTERVAL, "1")
{
	enum { COUNT = 550000, LONGEST = 32 * PAGE };
	const struct rlimit stack = { 64 * MIB, RLIM_INFINITY };
	char *strings = alloc(_metadata, 2 * MIB, 0), *longest = alloc(_metadata, LONGEST, 'a');
	static char *argv[COUNT + 1];
	int i, status;
	pid_t child;

	for (i = 0; i < COUNT; i++)
		argv[i] = memset(strings + 2 * i, 'a', 1);
	longest[LONGEST - 1] = 0;
	argv[1] = longest;
	ASSERT_EQ(0, setrlimit(RLIMIT_STACK, &stack));
	child = fork();
	if (!child) {
		execv("/bin/true", argv);
		_exit(errno);
	}
	ASSERT_EQ(child, waitpid(child, &status, 0));
	EXPECT_EQ(0, status);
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
		 * The cache's allocations all come before the driver's first copy to user
		 * space, which can be made to fail too. The failures of kmemleak's pass.
		 */
		for (n = 1; ; n++) {
			long counted = read_number(_metadata, SYSCTL "refused");
			int failed = 0;

			ASSERT_GT(50, n);
			memset(buf, 'a', SIZE + PAGE);
			ASSERT_LT(0, pwrite(nth, text, sprintf(text, "%d", n), 0));
			if (ioctl(fd, SF_RUN(ARRAY_SIZE(steps)), steps) || steps[WORDS + 1].result)
				break;
			ASSERT_LT(0, pread(nth, text, sizeof(text), 0));
			ASSERT_EQ('0', text[0]);

			counted = read_number(_metadata, SYSCTL "refused") - counted;
			for (i = 0; i < ARRAY_SIZE(steps); i++)
				failed += steps[i].result == -EFAULT;
			if (!steps[WORDS].result && !steps[WORDS + 2].result)
				EXPECT_TRUE(all(seen, SIZE, 'a'));
			EXPECT_EQ(counted, failed);
			failures[atomic] += failed;
		}
		/* Two pages of ranges and three of bytes */
		EXPECT_LT(5, n);
	}
	/* Not each costs a fetch: the window of a digest can stand in for a page. */
	EXPECT_LE(3, failures[0]);
	/* An atomic fetch gets its memory when the loop around it sleeps. */
	EXPECT_EQ(0, failures[1]);
}

TEST_HARNESS_MAIN
