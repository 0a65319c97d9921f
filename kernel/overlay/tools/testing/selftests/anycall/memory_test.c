// SPDX-License-Identifier: GPL-2.0-only
/* Mappings and copies of user memory, at run time. */
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/vfs.h>

#include "common.h"

#define KERNEL_TEXT 0xffffffff81000000

/* Whether @prog could map @addr. It must leave nothing pinned either way. */
static bool maps(struct __test_metadata *_metadata, int prog, __u64 addr)
{
	struct bpf_anycall_out out = run(_metadata, prog, WORDS(addr));

	EXPECT_EQ(0, pinned_pages(_metadata, getpid()));
	return !out.retval;
}

TEST(map_and_store)
{
	int prog = load(_metadata, "memory", "store_int"), ints[] = { 1, 2, 3 };

	EXPECT_TRUE(maps(_metadata, prog, PTR(&ints[1])));
	EXPECT_EQ(1, ints[0]);
	EXPECT_EQ(4, ints[1]);
	EXPECT_EQ(3, ints[2]);
}

TEST(store_across_a_page_boundary)
{
	char *pages = alloc_pages(_metadata, 2, MAP_PRIVATE);

	memset(pages, 0xff, 2 * PAGE);
	EXPECT_TRUE(maps(_metadata, load(_metadata, "memory", "store_int"), PTR(pages + PAGE - 1)));
	EXPECT_EQ(0, memcmp("\xff\4\0\0\0\xff", pages + PAGE - 2, 6));
}

TEST(several_pages_at_an_offset)
{
	int prog = load(_metadata, "memory", "increment_bytes"), i;
	__u8 *pages = alloc_pages(_metadata, 4, MAP_PRIVATE);
	const int start = 123;

	for (i = 0; i < 4 * PAGE; i++)
		pages[i] = i % 251;
	EXPECT_TRUE(maps(_metadata, prog, PTR(pages + start)));
	for (i = 0; i < 4 * PAGE; i++)
		ASSERT_EQ(i % 251 + (i >= start && i < start + 3 * PAGE), pages[i]);
}

TEST(aliases)
{
	__u8 *pages = alloc_pages(_metadata, 2, MAP_PRIVATE);
	long pins = system_pins(_metadata);
	struct bpf_anycall_out out;

	out = run(_metadata, load(_metadata, "memory", "alias"), WORDS(PTR(pages)));
	EXPECT_OUTCOME(out, 0, 0, NONE);
	EXPECT_EQ(11, out.ctx.word[1]);
	EXPECT_EQ(22, out.ctx.word[2]);
	EXPECT_EQ(22, pages[0]);
	EXPECT_EQ(33, pages[PAGE]);
	EXPECT_EQ(0, pinned_pages(_metadata, getpid()));
	EXPECT_EQ(pins, system_pins(_metadata));
}

TEST(size_limits)
{
	__u8 *pages = alloc_pages(_metadata, BPF_ANYCALL_MAP_MAX / PAGE + 1, MAP_PRIVATE);

	EXPECT_FALSE(maps(_metadata, load(_metadata, "memory", "map_too_much"), PTR(pages)));
	EXPECT_TRUE(maps(_metadata, load(_metadata, "memory", "map_largest"), PTR(pages + 1)));
	EXPECT_EQ(1, pages[1]);
	EXPECT_EQ(2, pages[BPF_ANYCALL_MAP_MAX]);
}

TEST(bad_addresses)
{
	int prog = load(_metadata, "memory", "load_int");

	EXPECT_FALSE(maps(_metadata, prog, 0));
	EXPECT_FALSE(maps(_metadata, prog, PTR(bad_address(_metadata))));
	EXPECT_FALSE(maps(_metadata, prog, KERNEL_TEXT));
	EXPECT_FALSE(maps(_metadata, prog, 1ULL << 63));
	EXPECT_FALSE(maps(_metadata, prog, -2));
}

TEST(hole_in_the_range)
{
	int prog = load(_metadata, "memory", "map_four_pages");
	char *pages = alloc_pages(_metadata, 4, MAP_PRIVATE);
	long pins = system_pins(_metadata);

	ASSERT_EQ(0, munmap(pages + 2 * PAGE, PAGE));
	EXPECT_FALSE(maps(_metadata, prog, PTR(pages)));
	EXPECT_EQ(pins, system_pins(_metadata));
}

TEST(read_only_memory)
{
	static const int constant = 1234;
	struct bpf_anycall_out out;

	EXPECT_FALSE(maps(_metadata, load(_metadata, "memory", "store_int"), PTR(&constant)));
	out = run(_metadata, load(_metadata, "memory", "load_int"), WORDS(PTR(&constant)));
	EXPECT_OUTCOME(out, 0, 0, NONE);
	EXPECT_EQ(1234, out.ctx.word[1]);
}

TEST(store_breaks_copy_on_write)
{
	int prog = load(_metadata, "memory", "store_int");
	int *page = alloc_pages(_metadata, 1, MAP_PRIVATE);
	pid_t child;

	*page = 1;
	child = fork_child(_metadata);
	if (!child) {
		EXPECT_TRUE(maps(_metadata, prog, PTR(page)));
		EXPECT_EQ(4, *page);
		exit_child(_metadata);
	}
	EXPECT_EQ(0, wait_status(_metadata, child));
	EXPECT_EQ(1, *page);
}

/* Untouched memory must not be pinned as the zero page, which the call would replace. */
TEST(read_only_mapping_shows_what_a_call_wrote)
{
	char *page = alloc_pages(_metadata, 1, MAP_PRIVATE);
	struct gate gate = new_gate(_metadata);
	struct bpf_anycall_out out;

	open_gate(_metadata, &gate);
	out = run(_metadata, load(_metadata, "memory", "read_under_rdonly"),
		  WORDS(PTR(page), gate.fd[0]));
	EXPECT_OUTCOME(out, 1, 0, NONE);
	EXPECT_EQ('x', out.ctx.word[2]);
}

TEST(shared_file_that_needs_write_back)
{
	char path[] = "anycall-XXXXXX";
	int fd = mkstemp(path), *addr;
	struct statfs fs;

	if (fd < 0)
		SKIP(return, "the working directory is not writable");
	EXPECT_EQ(0, fstatfs(fd, &fs));
	EXPECT_EQ(4, write(fd, "\1\0\0\0", 4));
	addr = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ASSERT_EQ(0, unlink(path));
	ASSERT_NE(MAP_FAILED, addr);
	if (fs.f_type == TMPFS_MAGIC || fs.f_type == RAMFS_MAGIC)
		SKIP(return, "the working directory's file system does no write-back");

	EXPECT_FALSE(maps(_metadata, load(_metadata, "memory", "store_int"), PTR(addr)));
	EXPECT_TRUE(maps(_metadata, load(_metadata, "memory", "load_int"), PTR(addr)));
	EXPECT_EQ(1, *addr);
}

TEST(rlimit_memlock)
{
	int prog = load(_metadata, "memory", "map_four_pages"), script = load_script(_metadata);
	char *pages = alloc_pages(_metadata, 5, MAP_PRIVATE);
	struct rlimit limit = { 4 * PAGE, 4 * PAGE };
	struct gate gate = new_gate(_metadata);
	struct call calls[] = { WAIT_AT(gate) };
	struct runner r;

	ASSERT_EQ(0, setrlimit(RLIMIT_MEMLOCK, &limit));
	set_caps(_metadata, 1 << CAP_IPC_LOCK);
	EXPECT_TRUE(maps(_metadata, prog, PTR(pages + 1)));

	set_caps(_metadata, 0);
	EXPECT_FALSE(maps(_metadata, prog, PTR(pages + 1)));
	EXPECT_TRUE(maps(_metadata, prog, PTR(pages)));

	/* The limit is for all runs of the process together. */
	start_runner(_metadata, &r, script, PINNING_SCRIPT(calls, pages));
	wait_blocked(_metadata, r.tid, __NR_read);
	EXPECT_EQ(1, run(_metadata, prog, WORDS(PTR(pages))).retval);
	EXPECT_EQ(3, pinned_pages(_metadata, getpid()));
	open_gate(_metadata, &gate);
	EXPECT_OUTCOME(join_runner(_metadata, &r), 1, 0, NONE);
	EXPECT_TRUE(maps(_metadata, prog, PTR(pages)));
}

/* Have another thread map @pages and block. Its first byte will be 'o', for old. */
static void block_with(struct __test_metadata *_metadata, struct runner *r, struct gate *gate,
		       char *pages)
{
	pages[0] = 'o';
	start_runner(_metadata, r, load(_metadata, "memory", "use_after_read"),
		     WORDS(PTR(pages), gate->fd[0], PTR(&gate->byte)));
	wait_blocked(_metadata, r->tid, __NR_read);
	EXPECT_EQ(2, pinned_pages(_metadata, getpid()));
}

static char byte_seen(struct __test_metadata *_metadata, struct runner *r, struct gate *gate)
{
	open_gate(_metadata, gate);
	EXPECT_OUTCOME(join_runner(_metadata, r), 1, 0, NONE);
	EXPECT_EQ(0, pinned_pages(_metadata, getpid()));
	return r->out.ctx.word[3];
}

TEST(another_thread_writes)
{
	char *pages = alloc_pages(_metadata, 2, MAP_PRIVATE);
	struct gate gate = new_gate(_metadata);
	struct runner r;

	block_with(_metadata, &r, &gate, pages);
	pages[0] = 'n';
	EXPECT_EQ('n', byte_seen(_metadata, &r, &gate));
	EXPECT_EQ('w', pages[0]);
}

TEST(another_thread_unmaps)
{
	char *pages = alloc_pages(_metadata, 2, MAP_PRIVATE);
	struct gate gate = new_gate(_metadata);
	struct runner r;

	block_with(_metadata, &r, &gate, pages);
	ASSERT_EQ(0, munmap(pages, 2 * PAGE));
	ASSERT_EQ(pages, mmap(pages, 2 * PAGE, PROT_READ | PROT_WRITE,
			      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
	pages[0] = 'n';
	EXPECT_EQ('o', byte_seen(_metadata, &r, &gate));
	EXPECT_EQ('n', pages[0]);
}

TEST(another_thread_truncates)
{
	struct gate gate = new_gate(_metadata);
	int fd = memfd_create("file", 0);
	struct runner r;
	char *pages;

	ASSERT_EQ(0, ftruncate(fd, 2 * PAGE));
	pages = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ASSERT_NE(MAP_FAILED, pages);

	block_with(_metadata, &r, &gate, pages);
	ASSERT_EQ(0, ftruncate(fd, 0));
	ASSERT_EQ(1, write(fd, "n", 1));
	EXPECT_EQ('o', byte_seen(_metadata, &r, &gate));
	EXPECT_EQ('n', pages[0]);
}

TEST(copies)
{
	int prog = load(_metadata, "memory", "copy");
	char dst[] = "................";
	struct bpf_anycall_out out;

	out = run(_metadata, prog, WORDS(PTR("0123456789abcdef"), PTR(dst), 9));
	EXPECT_EQ(0, out.ctx.word[3]);
	EXPECT_EQ(0, out.ctx.word[4]);
	EXPECT_EQ(0xffffffffffffff00 | '8', out.ctx.word[6]);
	EXPECT_STREQ("012345678.......", dst);

	out = run(_metadata, prog, WORDS(0, 0, 0));
	EXPECT_EQ(0, out.ctx.word[3]);
	EXPECT_EQ(0, out.ctx.word[4]);
}

TEST(copies_that_fault)
{
	char *pages = alloc_pages(_metadata, 2, MAP_PRIVATE);
	const __u64 bad[] = { 0, PTR(pages + PAGE), PTR(pages + PAGE - 8), KERNEL_TEXT };
	int prog = load(_metadata, "memory", "copy"), i;
	struct bpf_anycall_out out;

	ASSERT_EQ(0, mprotect(pages + PAGE, PAGE, PROT_NONE));
	for (i = 0; i < ARRAY_SIZE(bad); i++) {
		memset(pages, 1, PAGE);
		out = run(_metadata, prog, WORDS(bad[i], bad[i], 16));
		EXPECT_EQ(-EFAULT, out.ctx.word[3]);
		EXPECT_EQ(-EFAULT, out.ctx.word[4]);
		/* Not even the half that could be read is left. */
		EXPECT_EQ(0, out.ctx.word[5]);
		EXPECT_EQ(0, out.ctx.word[6]);
	}

	out = run(_metadata, prog, WORDS(PTR(pages), PTR("read-only"), 8));
	EXPECT_EQ(0, out.ctx.word[3]);
	EXPECT_EQ(-EFAULT, out.ctx.word[4]);
}

TEST(copies_from_constants_and_read_only_mappings)
{
	struct bpf_anycall_out out;
	char dst[17] = "";

	out = run(_metadata, load(_metadata, "memory", "copy_from_rdonly"),
		  WORDS(PTR(", mapped"), PTR(dst)));
	EXPECT_OUTCOME(out, 0, 0, NONE);
	EXPECT_EQ(0, out.ctx.word[2]);
	EXPECT_EQ(0, out.ctx.word[3]);
	EXPECT_STREQ("constant, mapped", dst);
}

TEST_HARNESS_MAIN
