// SPDX-License-Identifier: GPL-2.0-only
/* The Spectre defences, and the barriers that stand in where they would refuse a program. */
#include "common.h"

/* BPF_ST | BPF_NOSPEC, which only the kernel's own headers define. */
#define BARRIER (BPF_ST | 0xc0)

static bool mitigations_off(void)
{
	char cmdline[4096];

	read_file("/proc/cmdline", cmdline, sizeof(cmdline));
	return strstr(cmdline, "mitigations=off");
}

/* Whether a barrier stands right before the first instruction with @code, or after it. */
static bool barrier_at(struct __test_metadata *_metadata, int prog, __u8 code, int where)
{
	struct bpf_insn insns[256];
	struct bpf_prog_info info = {
		.xlated_prog_insns = PTR(insns),
		.xlated_prog_len = sizeof(insns),
	};
	__u32 len = sizeof(info), i;

	ASSERT_EQ(0, bpf_prog_get_info_by_fd(prog, &info, &len));
	ASSERT_GE(sizeof(insns), info.xlated_prog_len);
	len = info.xlated_prog_len / sizeof(*insns);
	for (i = 1; i < len - 1 && insns[i].code != code; i++)
		;
	ASSERT_EQ(code, insns[i].code);
	return insns[i + where].code == BARRIER;
}

enum { BEFORE = -1, AFTER = 1 };

#define ADD_REGISTERS (BPF_ALU64 | BPF_ADD | BPF_X)
#define JUMP_UNLESS (BPF_JMP | BPF_JNE | BPF_K)

TEST(barrier_before_indexing_a_mapping)
{
	int prog = load(_metadata, "speculation", "index_mapping");
	char bytes[] = "0123456789abcdefg";

	EXPECT_EQ(!mitigations_off(), barrier_at(_metadata, prog, ADD_REGISTERS, BEFORE));
	EXPECT_EQ('0', run(_metadata, prog, WORDS(PTR(bytes), 0)).ctx.word[2]);
	EXPECT_EQ('f', run(_metadata, prog, WORDS(PTR(bytes), 15)).ctx.word[2]);
	EXPECT_EQ(0, run(_metadata, prog, WORDS(PTR(bytes), 16)).ctx.word[2]);
}

TEST(barrier_where_paths_disagree)
{
	int prog = load(_metadata, "speculation", "add_to_either");

	EXPECT_EQ(!mitigations_off(), barrier_at(_metadata, prog, ADD_REGISTERS, BEFORE));
}

TEST(barrier_where_only_speculation_disagrees)
{
	int prog = load(_metadata, "speculation", "other_offset_if_mispredicted");

	EXPECT_EQ(!mitigations_off(), barrier_at(_metadata, prog, ADD_REGISTERS, BEFORE));
}

TEST(barrier_outlives_a_dead_jump)
{
	if (mitigations_off())
		SKIP(return, "the kernel was booted with mitigations=off");

	EXPECT_TRUE(barrier_at(_metadata, load(_metadata, "speculation", "unset_at_dead_jump"),
			       BPF_JMP | BPF_JA, BEFORE));
}

TEST(barrier_where_a_pointer_is_taken_for_null)
{
	int taken = load(_metadata, "speculation", "null_if_taken");
	int not_taken = load(_metadata, "speculation", "null_unless_taken");
	int mispredicted = load(_metadata, "speculation", "null_if_mispredicted");
	__u8 xor = BPF_ALU64 | BPF_XOR | BPF_K;

	EXPECT_EQ(!mitigations_off(), barrier_at(_metadata, taken, xor, BEFORE));
	EXPECT_EQ(!mitigations_off(), barrier_at(_metadata, not_taken, xor, BEFORE));
	EXPECT_EQ(!mitigations_off(), barrier_at(_metadata, mispredicted, xor, BEFORE));
}

TEST(barrier_against_store_bypass)
{
	int prog = load(_metadata, "speculation", "spill");

	EXPECT_EQ(!mitigations_off(),
		  barrier_at(_metadata, prog, BPF_STX | BPF_MEM | BPF_DW, AFTER));
}

TEST(loop_that_only_speculation_enters)
{
	EXPECT_OUTCOME(run(_metadata, load(_metadata, "speculation", "jump_never"), WORDS()),
		       0, 0, NONE);
}

TEST(counted_loop)
{
	int prog = load(_metadata, "speculation", "count");

	EXPECT_EQ(!mitigations_off(), barrier_at(_metadata, prog, JUMP_UNLESS, BEFORE));
	EXPECT_EQ(100, run(_metadata, prog, WORDS()).retval);
}

TEST(counted_loop_with_indexing)
{
	int prog = load(_metadata, "speculation", "fill_from_table");
	char text[27] = "";

	EXPECT_OUTCOME(run(_metadata, prog, WORDS(PTR(text))), 0, 0, NONE);
	EXPECT_STREQ("zyxwvutsrqponmlkjihgfedcba", text);
}

TEST(nested_counted_loops)
{
	int prog = load(_metadata, "speculation", "nested_counted_loops");

	EXPECT_OUTCOME(run(_metadata, prog, WORDS()), 144, 0, NONE);
}

TEST_REFUSAL(speculation, counted_loop_overruns, EACCES, "mem_size=26 off=26 size=1")
TEST_REFUSAL(speculation, endless_jump, EINVAL, "infinite loop detected")
TEST_REFUSAL(speculation, endless_for_some_input, EINVAL, "infinite loop detected")
TEST_REFUSAL(speculation, endless_retry, EINVAL, "infinite loop detected")

TEST(other_types_get_no_barrier_with_cap_perfmon)
{
	int prog = load(_metadata, "speculation", "add_to_either_in_filter");

	EXPECT_FALSE(barrier_at(_metadata, prog, ADD_REGISTERS, BEFORE));
	EXPECT_LE(0, try_load(_metadata, "speculation", "jump_never_in_filter"));
}

TEST(other_types_are_refused_without_cap_perfmon)
{
	if (mitigations_off())
		SKIP(return, "the kernel was booted with mitigations=off");

	set_caps(_metadata, 1ULL << CAP_BPF);
	expect_refusal(_metadata, try_load(_metadata, "speculation", "add_to_either_in_filter"),
		       EACCES, "from different maps, paths or scalars");
	expect_refusal(_metadata, try_load(_metadata, "speculation", "jump_never_in_filter"),
		       EINVAL, "infinite loop detected");
}

TEST_HARNESS_MAIN
