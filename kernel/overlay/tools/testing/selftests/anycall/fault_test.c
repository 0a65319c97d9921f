// SPDX-License-Identifier: GPL-2.0-only
/* Fail each allocation and each user copy of a run in turn. */
#include "common.h"

/* Let allocations that may sleep fail too, and quietly. */
static struct {
	const char *path, *value;
	char saved[16];
} knobs[] = {
	{ "failslab/ignore-gfp-wait", "N" },
	{ "failslab/verbose", "0" },
	{ "fail_page_alloc/ignore-gfp-wait", "N" },
	{ "fail_page_alloc/ignore-gfp-highmem", "N" },
	{ "fail_page_alloc/min-order", "0" },
	{ "fail_page_alloc/verbose", "0" },
	{ "fail_usercopy/verbose", "0" },
};

#define NO_INJECTION "the kernel lacks fault injection for slabs, pages and user copies"

/* Returns this thread's fail-nth file, or -1. */
static int start_injection(struct __test_metadata *_metadata)
{
	int i;

	if (enter_fs(_metadata, "debugfs"))
		return -1;
	for (i = 0; i < ARRAY_SIZE(knobs); i++)
		if (read_file(knobs[i].path, knobs[i].saved, sizeof(knobs[i].saved)) <= 0)
			return -1;
	for (i = 0; i < ARRAY_SIZE(knobs); i++)
		ASSERT_EQ(0, write_file(knobs[i].path, knobs[i].value));
	return open("/proc/thread-self/fail-nth", O_RDWR);
}

static void end_injection(struct __test_metadata *_metadata)
{
	int i;

	for (i = 0; i < ARRAY_SIZE(knobs); i++)
		EXPECT_EQ(0, write_file(knobs[i].path, knobs[i].saved));
}

static void fail_nth(struct __test_metadata *_metadata, int fd, int n)
{
	char text[16];
	int len = snprintf(text, sizeof(text), "%d", n);

	ASSERT_EQ(len, pwrite(fd, text, len, 0));
}

/* Stop injecting, and tell whether the failure has happened. */
static bool has_failed(struct __test_metadata *_metadata, int fd)
{
	char text[16] = "";

	/* A failure that is still due can hit the copy in either call. */
	bool failed = pread(fd, text, sizeof(text) - 1, 0) > 0 && !atoi(text);

	while (pwrite(fd, "0", 1, 0) != 1)
		ASSERT_EQ(EFAULT, errno);
	return failed;
}

TEST(map)
{
	int prog = load(_metadata, "memory", "alias"), fd, n, err, refusals = 0;
	__u8 *pages = alloc_pages(_metadata, 2, MAP_PRIVATE);
	struct bpf_anycall_in in = WORDS(PTR(pages));
	long pins = system_pins(_metadata);
	struct bpf_anycall_out out;
	bool failed = true;

	fd = start_injection(_metadata);
	if (fd < 0)
		SKIP(return, NO_INJECTION);

	for (n = 1; failed; n++) {
		/* So that pinning has pages to allocate. */
		ASSERT_EQ(0, madvise(pages, 2 * PAGE, MADV_DONTNEED));
		out.retval = NOT_REACHED;
		fail_nth(_metadata, fd, n);
		err = try_run(prog, &in, &out);
		failed = has_failed(_metadata, fd);

		if (err == -EFAULT) {
			EXPECT_EQ(0, pages[0]);
		} else if (err == -ENODATA) {
			EXPECT_EQ(22, pages[0]);
		} else {
			EXPECT_EQ(0, err);
			EXPECT_EQ(pages[0] == 22 ? 0 : 1, out.retval);
			refusals += out.retval;
		}
		EXPECT_EQ(0, pinned_pages(_metadata, getpid()));
		EXPECT_EQ(pins, system_pins(_metadata));
	}
	end_injection(_metadata);

	/* Three records, two pages and an address range. */
	EXPECT_LE(6, refusals);
	EXPECT_EQ(0, out.retval);
}

TEST(copies)
{
	int prog = load(_metadata, "memory", "copy"), fd, n, i, faults[2] = {};
	__u64 src = 7, dst;
	struct bpf_anycall_in in = WORDS(PTR(&src), PTR(&dst), sizeof(src));
	struct bpf_anycall_out out;
	bool failed = true;
	int err;

	fd = start_injection(_metadata);
	if (fd < 0)
		SKIP(return, NO_INJECTION);

	for (n = 1; failed; n++) {
		dst = NOT_REACHED;
		fail_nth(_metadata, fd, n);
		err = try_run(prog, &in, &out);
		failed = has_failed(_metadata, fd);

		if (err) {
			EXPECT_EQ(dst == NOT_REACHED ? -EFAULT : -ENODATA, err);
			continue;
		}
		for (i = 0; i < 2; i++)
			faults[i] += out.ctx.word[3 + i] == -EFAULT;
		EXPECT_EQ(out.ctx.word[4] ? NOT_REACHED : out.ctx.word[3] ? 0 : src, dst);
	}
	end_injection(_metadata);

	EXPECT_EQ(1, faults[0]);
	EXPECT_EQ(1, faults[1]);
}

/* A verifier that runs short of memory may refuse the program, but not drop its barrier. */
TEST(load_with_barriers)
{
	struct bpf_object *obj = open_prog(_metadata, "speculation", "index_mapping");
	struct bpf_program *prog = bpf_object__find_program_by_name(obj, "index_mapping");
	DECLARE_LIBBPF_OPTS(bpf_prog_load_opts, opts, .prog_flags = BPF_F_SLEEPABLE);
	int fd, n, ret, refusals = 0;
	bool failed = true;
	__u32 size;

	ASSERT_EQ(0, bpf_object__load(obj));
	size = prog_info(_metadata, bpf_program__fd(prog)).xlated_prog_len;
	fd = start_injection(_metadata);
	if (fd < 0)
		SKIP(return, NO_INJECTION);

	for (n = 1; failed; n++) {
		fail_nth(_metadata, fd, n);
		ret = bpf_prog_load(BPF_PROG_TYPE_ANYCALL, NULL, "GPL", bpf_program__insns(prog),
				    bpf_program__insn_cnt(prog), &opts);
		failed = has_failed(_metadata, fd);

		if (ret < 0) {
			refusals++;
			continue;
		}
		EXPECT_EQ(size, prog_info(_metadata, ret).xlated_prog_len);
		close(ret);
	}
	end_injection(_metadata);

	EXPECT_LT(0, refusals);
	EXPECT_LE(0, ret);
}

TEST_HARNESS_MAIN
