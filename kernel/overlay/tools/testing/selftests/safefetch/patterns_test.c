// SPDX-License-Identifier: GPL-2.0-only
/*
 * The shapes of past double-fetch bugs. In every try a second thread rewrites
 * the buffer between the fetches. SAFEFETCH_TRIES sets the number of tries.
 */
#include "common.h"

#define SIZE 64

struct fetch {
	enum sf_op op;
	unsigned int at, size;
};

struct pattern {
	struct fetch checks[3];	/* what the bug checks */
	struct fetch use;	/* and what it then uses */
	long place;		/* the buffer's offset in its page */
	bool sleeps;
};

struct racer {
	char *buf;
	atomic_uint changes;
	atomic_bool stop;
};

/* Each round gives every byte a new value, and moves the first NUL. The tail is zero or not. */
static void *race(void *arg)
{
	struct racer *racer = arg;
	unsigned int round;

	for (round = 0; !racer->stop; round++) {
		memset(racer->buf, 1 + round % 251, SIZE);
		racer->buf[8 + round % 7] = 0;
		if (round % 3)
			memset(racer->buf + 16, 0, SIZE - 16);
		racer->changes++;
		__builtin_ia32_pause();
	}
	return NULL;
}

/* Whether @use contradicts @check. Their bytes are at their offsets in the buffer. */
static bool differs(const struct sf_step *check, const struct sf_step *use)
{
	const char *checked = (char *)check->out,
		   *used = (char *)use->out + (check->addr - use->addr);

	if (check->op == SF_STRNLEN)
		return check->result != strnlen(used, use->size) + 1;
	if (check->op == SF_ZEROED)
		return check->result != (use->result == 0);
	return !use->result && memcmp(checked, used, check->size);
}

static void try_pattern(struct __test_metadata *_metadata, const struct pattern *pattern)
{
	const char *wanted = getenv("SAFEFETCH_TRIES");
	long tries = wanted ? atol(wanted) : 125000, differences = 0, i;
	struct racer racer = { .buf = alloc(_metadata, 2 * PAGE, 1) + pattern->place };
	struct sf_step steps[5];
	char seen[4][SIZE];
	pthread_t thread;
	int checks, n;

	DRIVER(fd);

	for (checks = 0; checks < 3 && pattern->checks[checks].size; checks++) {
		const struct fetch *check = &pattern->checks[checks];

		steps[checks] = (struct sf_step)STEP(check->op, racer.buf + check->at, check->size,
						     seen[checks]);
	}
	steps[checks] = (struct sf_step)STEP(SF_SPIN, &racer.changes, 4, NULL);
	steps[checks + 1] = (struct sf_step)STEP(pattern->use.op, racer.buf + pattern->use.at,
						 pattern->use.size, seen[3]);

	/* A few tries are enough to see the bug. */
	if (!PROTECTED)
		tries = 1000;

	ASSERT_EQ(0, pthread_create(&thread, NULL, race, &racer));
	for (i = 0; i < tries; i++) {
		bool different = false;

		/* A sleep takes a timer tick. */
		steps[checks].op = pattern->sleeps && i < 200 ? SF_SLEEP : SF_SPIN;
		ASSERT_EQ(0, ioctl(fd, SF_RUN(checks + 2), steps));
		for (n = 0; n < checks + 2; n++)
			if (steps[n].result < 0 && steps[n].op != SF_STRUCT)
				ASSERT_EQ(0, steps[n].result);
		for (n = 0; n < checks; n++)
			different |= differs(&steps[n], &steps[checks + 1]);
		differences += different;
	}
	racer.stop = true;
	ASSERT_EQ(0, pthread_join(thread, NULL));

	TH_LOG("%ld differences in %ld tries", differences, tries);
	EXPECT_LE(2 * tries, racer.changes);
	EXPECT_EQ(PROTECTED, differences == 0);
}

#define PATTERN(name, ...)						\
	TEST(name)							\
	{								\
		try_pattern(_metadata, &(struct pattern){ __VA_ARGS__ }); \
	}

/* CVE-2016-6516 */
PATTERN(count_then_structure, { { SF_GET, 4, 2 } }, { SF_COPY, 0, 56 })
/* CVE-2016-6480 */
PATTERN(header_then_whole, { { SF_COPY, 0, 16 } }, { SF_COPY, 0, SIZE })
/* CVE-2016-6156 */
PATTERN(header_across_pages, { { SF_COPY, 0, 16 } }, { SF_COPY, 0, SIZE }, .place = PAGE - 6)
/* CVE-2016-5728 */
PATTERN(pieces_then_whole, { { SF_GET, 2, 1 }, { SF_GET_UNSAFE, 40, 8 }, { SF_COPY, 6, 12 } },
	{ SF_COPY, 0, SIZE })
/* CVE-2020-12652 */
PATTERN(sleep_between, { { SF_COPY, 0, 12 } }, { SF_COPY, 0, 32 }, .sleeps = true)
/* CVE-2016-6136 */
PATTERN(length_then_string, { { SF_STRNLEN, 0, SIZE } }, { SF_COPY, 0, SIZE })
PATTERN(size_then_extensible_structure, { { SF_GET, 0, 4 } }, { SF_STRUCT, 0, 32 })
PATTERN(zero_tail_then_extensible_structure, { { SF_ZEROED, 16, 16 } }, { SF_STRUCT, 0, 32 })

/* No second thread is needed if the call's output lies over its input. */
TEST(output_over_input)
{
	char *buf = alloc(_metadata, PAGE, 'a'), checked[8], used[16];
	struct sf_step steps[] = {
		STEP(SF_COPY, buf, 8, checked), FILL(buf, 16, 'b'), STEP(SF_COPY, buf, 16, used),
	};

	DRIVER(fd);
	RUN(fd, steps);
	EXPECT_TRUE(all(checked, 8, 'a'));
	EXPECT_TRUE(all(used, 8, PROTECTED ? 'a' : 'b'));
	/* Only what was fetched is frozen, and user space sees the output. */
	EXPECT_TRUE(all(used + 8, 8, 'b'));
	EXPECT_TRUE(all(buf, 16, 'b'));
}

/* recvmsg() fetches msg_namelen before and after it stores the data. */
TEST(output_over_input_of_recvmsg)
{
	struct sockaddr self = { AF_UNIX }, from = {};
	struct msghdr msg = { .msg_name = &from, .msg_namelen = sizeof(from), .msg_iovlen = 1 };
	struct iovec iov = { &msg.msg_namelen, sizeof(msg.msg_namelen) };
	socklen_t zero = 0;
	int fds[2];

	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_DGRAM, 0, fds));
	ASSERT_EQ(0, bind(fds[0], &self, sizeof(self.sa_family)));
	ASSERT_EQ(sizeof(zero), write(fds[0], &zero, sizeof(zero)));
	msg.msg_iov = &iov;
	ASSERT_EQ(sizeof(zero), recvmsg(fds[1], &msg, 0));
	EXPECT_EQ(PROTECTED ? AF_UNIX : 0, from.sa_family);
}

TEST_HARNESS_MAIN
