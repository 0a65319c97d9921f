// SPDX-License-Identifier: GPL-2.0-only
/* The tracepoints, in a tracefs instance of the test's own. */
#include <linux/fs.h>
#include <sys/stat.h>

#include "common.h"

#define INSTANCE "/sys/kernel/tracing/instances/safefetch_test"

static char trace[1 << 16];

static void start_trace(struct __test_metadata *_metadata, const char *event)
{
	char pid[16];

	rmdir(INSTANCE);
	ASSERT_EQ(0, mkdir(INSTANCE, 0700));
	sprintf(pid, "%d", getpid());
	ASSERT_EQ(0, write_file(INSTANCE "/set_event_pid", pid));
	ASSERT_EQ(0, write_file(INSTANCE "/set_event", event));
}

/* Returns the first event that has @text, or NULL. */
static char *end_trace(struct __test_metadata *_metadata, const char *text)
{
	char *line;

	ASSERT_EQ(0, write_file(INSTANCE "/tracing_on", "0"));
	ASSERT_LT(0, read_file(INSTANCE "/trace", trace, sizeof(trace)));
	ASSERT_EQ(0, rmdir(INSTANCE));
	line = strstr(trace, text);
	return line ? strndup(line, strcspn(line, "\n")) : NULL;
}

TEST(only_detect_reports_a_change)
{
	char *buf = alloc(_metadata, PAGE, 'a'), seen[32], expected[64], *event;
	long changed = read_number(_metadata, SYSCTL "changed");
	bool detect = mode_is(_metadata, "detect");
	/* The first word is fetched twice but stays the same. */
	struct sf_step steps[] = {
		STEP(SF_GET, buf, 4, NULL), STEP(SF_GET, buf + 16, 8, NULL),
		FILL(buf + 23, 1, 'b'), STEP(SF_COPY, buf, 32, seen),
	};

	DRIVER(fd);
	start_trace(_metadata, "safefetch_changed");
	RUN(fd, steps);
	event = end_trace(_metadata, "safefetch_changed:");

	EXPECT_TRUE(all(seen, 32, 'a'));
	EXPECT_EQ(changed + detect, read_number(_metadata, SYSCTL "changed"));
	ASSERT_EQ(detect, !!event);
	if (detect) {
		sprintf(expected, "addr=%p size=8 first=take_step+", buf + 16);
		EXPECT_NE(NULL, strstr(event, expected))
			TH_LOG("%s", event);
		EXPECT_NE(NULL, strstr(event, "second=_copy_from_user+"));
	}
}

TEST(dedupe_fetches_its_count_twice)
{
	struct file_dedupe_range range = {};
	int fd = memfd_create("file", 0);
	char expected[64], *event;

	start_trace(_metadata, "safefetch_refetch");
	ioctl(fd, FIDEDUPERANGE, &range);
	sprintf(expected, "nr=%d compat=0 addr=%p size=2 ", SYS_ioctl, &range.dest_count);
	event = end_trace(_metadata, expected);
	ASSERT_NE(NULL, event)
		TH_LOG("%s", trace);
	EXPECT_NE(NULL, strstr(strstr(event, "second="), ",memdup_user+"));
}

TEST(refusal_names_both_sites)
{
	char *buf = alloc(_metadata, PAGE, 'a'), *event;
	struct sf_step steps[] = { STEP(SF_PAGE_CACHE, buf, PAGE, NULL),
				   STEP(SF_GET, buf, 4, NULL) };

	DRIVER(fd);
	start_trace(_metadata, "safefetch_refused");
	RUN(fd, steps);
	event = end_trace(_metadata, "first=copy_folio_from_iter_atomic+");
	ASSERT_NE(NULL, event)
		TH_LOG("%s", trace);
	EXPECT_NE(NULL, strstr(event, "second=take_step+"));
}

TEST(scope_adds_up)
{
	const char *call = "nr=16 compat=0 last=1 ";
	char *buf = alloc(_metadata, 2 * PAGE, 'a'), *event;
	struct sf_step steps[] = {
		STEP(SF_GET, buf, 4, NULL), STEP(SF_COPY, buf, 100, NULL),
		STEP(SF_STAGED, buf + PAGE, PAGE, NULL),
	};

	DRIVER(fd);
	start_trace(_metadata, "safefetch_scope");
	RUN(fd, steps);
	event = end_trace(_metadata, call);
	ASSERT_NE(NULL, event);
	EXPECT_STREQ("fetches=3 refetches=1 bytes=4200 copied=100 memory=4096 pinned=4096",
		     event + strlen(call));
}

/* Segments that do not overlap are not copied again, in whatever order they come. */
TEST(scattered_writev_is_copied_once)
{
	char *buf = alloc(_metadata, 4 * PAGE, 'a'), *event, expected[32];
	struct iovec iov[] = { { buf, PAGE }, { buf + 3 * PAGE, PAGE }, { buf + PAGE, 2 * PAGE } };
	int fd = memfd_create("file", 0);

	start_trace(_metadata, "safefetch_scope");
	EXPECT_EQ(4 * PAGE, writev(fd, iov, 3));
	sprintf(expected, "nr=%d ", SYS_writev);
	event = end_trace(_metadata, expected);
	ASSERT_NE(NULL, event);
	sprintf(expected, " copied=%zu ", sizeof(iov));
	EXPECT_NE(NULL, strstr(event, expected))
		TH_LOG("%s", event);
}

TEST_HARNESS_MAIN
