// SPDX-License-Identifier: GPL-2.0-only
/* Every primitive shares the cache with every other, and otherwise does what it always did. */
#include "common.h"

#define for_each_reader(op) for (op = SF_GET; op <= SF_STRNCPY; op += 1 + (op + 1 == SF_NOFAULT))

static size_t size_for(int op)
{
	return op <= SF_GET_UNSAFE ? 8 : 16;
}

TEST(every_pair)
{
	char *buf = alloc(_metadata, PAGE, 0), seen[2][16];
	bool protected = PROTECTED;
	int first, second;

	DRIVER(fd);
	for_each_reader(first) {
		for_each_reader(second) {
			struct sf_step steps[] = {
				STEP(first, buf, size_for(first), seen[0]),
				FILL(buf, 16, 'b'),
				STEP(second, buf, size_for(second), seen[1]),
			};

			memset(buf, 'a', 16);
			RUN(fd, steps);
			EXPECT_TRUE(steps[0].result >= 0 && steps[2].result >= 0 &&
				    all(seen[0], size_for(first), 'a') &&
				    all(seen[1], 8, protected ? 'a' : 'b'))
				TH_LOG("primitive %d, then %d", first, second);
		}
	}
}

TEST(word_sizes)
{
	char *buf = alloc(_metadata, PAGE, 0), word[8], after[16];
	int op, size;

	DRIVER(fd);
	for (op = SF_GET; op <= SF_GET_UNSAFE; op++) {
		for (size = 1; size <= 8; size *= 2) {
			struct sf_step steps[] = {
				STEP(op, buf + 1, size, word), FILL(buf, 16, 'b'),
				STEP(SF_COPY, buf, 16, after),
			};

			memset(buf, 0x99, 16);
			RUN(fd, steps);
			EXPECT_TRUE(all(word, size, 0x99));
			EXPECT_EQ('b', after[0]);
			EXPECT_TRUE(all(after + 1, size, PROTECTED ? 0x99 : 'b'));
			EXPECT_EQ('b', after[1 + size]);
		}
	}
}

/* The NUL is frozen with the string, and the byte after it is not. */
TEST(strings_end_where_they_did)
{
	char *buf = alloc(_metadata, PAGE, 0), seen[2][PAGE];
	const int lengths[] = { 0, 3, 8, 255, 256, 511, 512, 2000 };
	int op, i;

	DRIVER(fd);
	for (op = SF_STRNCPY; op <= SF_STRNLEN; op++) {
		for (i = 0; i < ARRAY_SIZE(lengths); i++) {
			int len = lengths[i];
			struct sf_step steps[] = {
				STEP(op, buf, PAGE, NULL), FILL(buf, PAGE - 1, 'b'),
				STEP(SF_COPY, buf + len + 1, 1, seen[1]),
				STEP(SF_STRNCPY, buf, PAGE, seen[0]),
				STEP(SF_STRNLEN, buf, PAGE, NULL),
			};

			memset(buf, 'a', PAGE - 1);
			buf[len] = 0;
			RUN(fd, steps);
			EXPECT_EQ(len + (op == SF_STRNLEN), steps[0].result);
			EXPECT_EQ('b', seen[1][0]);
			EXPECT_EQ(PROTECTED ? len : PAGE - 1, steps[3].result);
			EXPECT_EQ(steps[3].result, strspn(seen[0], PROTECTED ? "a" : "b"));
			EXPECT_EQ(steps[3].result + 1, steps[4].result);
		}
	}
}

TEST(results_at_the_edge_of_memory)
{
	char *end = alloc(_metadata, PAGE, 'a') + PAGE, *zeros = alloc(_metadata, PAGE, 0) + PAGE;
	const struct {
		struct sf_step step;
		long result;
	} cases[] = {
		{ STEP(SF_STRNCPY, end - 5, 5, NULL), 5 },
		{ STEP(SF_STRNCPY, end - 5, 6, NULL), -EFAULT },
		{ STEP(SF_STRNCPY, zeros - 1, 64, NULL), 0 },
		{ STEP(SF_STRNLEN, end - 300, 300, NULL), 301 },
		{ STEP(SF_STRNLEN, end - 300, 400, NULL), 0 },
		{ STEP(SF_STRNLEN, zeros - 1, 64, NULL), 1 },
		{ STEP(SF_ZEROED, zeros - 300, 300, NULL), 1 },
		{ STEP(SF_ZEROED, zeros - 300, 301, NULL), -EFAULT },
		{ STEP(SF_ZEROED, end - 8, 64, NULL), 0 },
		{ STEP(SF_STRUCT, end - 32, 32, NULL), -E2BIG },
		{ STEP(SF_COPY, end, 0, NULL), 0 },
		{ STEP(SF_COPY, -PAGE, 8, NULL), -EFAULT },
		{ STEP(SF_GET, -1L, 1, NULL), -EFAULT },
		{ STEP(SF_GET, 0xffffffff81000000, 8, NULL), -EFAULT },
		{ STEP(SF_GET, NULL, 4, NULL), -EFAULT },
	};
	int i, op;

	DRIVER(fd);
	/* As a call's first fetch, and again as its second. */
	for (i = 0; i < ARRAY_SIZE(cases); i++) {
		struct sf_step steps[] = { cases[i].step, cases[i].step };

		RUN(fd, steps);
		EXPECT_TRUE(steps[0].result == cases[i].result &&
			    steps[1].result == cases[i].result)
			TH_LOG("case %d gave %lld, then %lld", i, steps[0].result, steps[1].result);
	}
	for_each_reader(op) {
		struct sf_step steps[] = { STEP(op, end - 4, size_for(op), NULL) };

		RUN(fd, steps);
		EXPECT_EQ(-EFAULT, steps[0].result)
			TH_LOG("primitive %d", op);
	}
}

TEST(unchecked_accessors_take_kernel_addresses)
{
	char *buf = alloc(_metadata, PAGE, 'a');
	struct sf_step first[] = { STEP(SF_KERNEL_ADDRESS, NULL, 0, NULL) };
	struct sf_step later[] = { STEP(SF_GET, buf, 4, NULL), first[0] };

	DRIVER(fd);
	RUN(fd, first);
	RUN(fd, later);
	EXPECT_EQ(0, first[0].result);
	EXPECT_EQ(0, later[1].result);
}

/* The quick copy moves words of each size, and may meet a fault at any of them. */
TEST(short_copies_of_each_size)
{
	char *buf = alloc(_metadata, PAGE, 0), *end = buf + PAGE, saved[64], seen[2][64];
	int size, later, i;

	DRIVER(fd);
	for (size = 1; size < 64; size++) {
		for (later = 0; later < 2; later++) {
			char *src = end - size;
			struct sf_step steps[] = {
				STEP(SF_COPY, buf, later, NULL),
				STEP(SF_COPY, src, size + 1, seen[0]),
				FILL(src, size, 'b'), STEP(SF_COPY, src, size, seen[1]),
			};

			for (i = 0; i < 2; i++, steps[1].size--) {
				for (int at = 0; at < size; at++)
					src[at] = saved[at] = 128 + at;
				RUN(fd, steps);
				EXPECT_EQ(i ? 0 : -EFAULT, steps[1].result);
				EXPECT_EQ(0, memcmp(saved, seen[0], size));
				EXPECT_EQ(0, memcmp(PROTECTED ? saved : src, seen[1], size));
			}
		}
	}
}

/* The source is the page being written, so a byte that was read twice would have changed. */
TEST(write_from_just_above_the_target)
{
	int fd = memfd_create("overlap", 0), size, shift, at;
	char *file, wanted[64];

	ASSERT_EQ(0, ftruncate(fd, PAGE));
	file = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ASSERT_NE(MAP_FAILED, file);
	for (size = 1; size < 64; size++) {
		for (shift = 1; shift <= 16; shift++) {
			for (at = 0; at < size + shift; at++)
				file[at] = at;
			memcpy(wanted, file + shift, size);
			ASSERT_EQ(size, pwrite(fd, file + shift, size, 0));
			ASSERT_EQ(0, memcmp(wanted, file, size));
		}
	}
}

TEST(negative_iovec_length)
{
	struct iovec iov[2] = { { iov, 1 }, { iov, -1 } };

	EXPECT_EQ(-1, writev(open("/dev/null", O_WRONLY), iov, 2));
	EXPECT_EQ(EINVAL, errno);
}

/* A tracer sees memory as it is, and what it saw binds nobody. */
TEST(nofault_is_live)
{
	char *buf = alloc(_metadata, PAGE, 'a'), seen[2][8];
	struct sf_step steps[] = {
		STEP(SF_NOFAULT, buf, 8, NULL), FILL(buf, 8, 'b'),
		STEP(SF_COPY, buf, 8, seen[0]), FILL(buf, 8, 'c'),
		STEP(SF_NOFAULT, buf, 8, seen[1]),
	};

	DRIVER(fd);
	RUN(fd, steps);
	EXPECT_TRUE(all(seen[0], 8, 'b'));
	EXPECT_TRUE(all(seen[1], 8, 'c'));
}

TEST(entry_for_32_bits)
{
	char *buf = alloc(_metadata, PAGE, 'a'), seen[8];
	const struct sf_step script[] = {
		STEP(SF_GET, buf, 8, NULL), FILL(buf, 8, 'b'), STEP(SF_COPY, buf, 8, seen),
	};
	void *steps = memcpy(buf + 1024, script, sizeof(script));
	long ret = 54; /* ioctl */

	DRIVER(fd);
	asm volatile("int $0x80" : "+a"(ret) : "b"(fd), "c"(SF_RUN(3)), "d"(steps)
		     : "memory", "r8", "r9", "r10", "r11");
	ASSERT_EQ(0, ret);
	EXPECT_TRUE(all(seen, 8, PROTECTED ? 'a' : 'b'));
}

TEST_HARNESS_MAIN
