// SPDX-License-Identifier: GPL-2.0-only
/* Anycall programs get VeriFence's masks and barriers, whoever loads them. */
#include <linux/bpf_verifence.h>

#include "common.h"

static bool mitigations_off(void)
{
	char cmdline[4096];

	read_file("/proc/cmdline", cmdline, sizeof(cmdline));
	return strstr(cmdline, "mitigations=off");
}

/* In the translated program, what precedes the first instruction with @code. */
static struct bpf_insn before(struct __test_metadata *_metadata, int prog, __u8 code)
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
	return insns[i - 1];
}

/* The reason of the barrier there, or 0. */
static int barrier_before(struct __test_metadata *_metadata, int prog, __u8 code)
{
	struct bpf_insn insn = before(_metadata, prog, code);

	return insn.code == BPF_NOSPEC_CODE ? insn.off : 0;
}

#define EXPECT_BARRIER(name, code, reason)			\
	EXPECT_EQ(mitigations_off() ? 0 : (reason),		\
		  barrier_before(_metadata, load(_metadata, "speculation", name), code))

#define ADD_REGISTERS (BPF_ALU64 | BPF_ADD | BPF_X)

TEST(mask_for_indexing_a_mapping)
{
	int prog = load(_metadata, "speculation", "index_mapping");
	char bytes[] = "0123456789abcdefg";

	EXPECT_EQ(!mitigations_off(),
		  before(_metadata, prog, ADD_REGISTERS).code == (BPF_ALU64 | BPF_AND | BPF_X));
	EXPECT_EQ('0', run(_metadata, prog, WORDS(PTR(bytes), 0)).ctx.word[2]);
	EXPECT_EQ('f', run(_metadata, prog, WORDS(PTR(bytes), 15)).ctx.word[2]);
	EXPECT_EQ(0, run(_metadata, prog, WORDS(PTR(bytes), 16)).ctx.word[2]);
}

TEST(mask_for_indexing_the_stack)
{
	int prog = load(_metadata, "speculation", "index_stack");

	EXPECT_EQ(!mitigations_off(),
		  before(_metadata, prog, ADD_REGISTERS).code == (BPF_ALU64 | BPF_AND | BPF_X));
	EXPECT_EQ(0x33, run(_metadata, prog, WORDS(2, 0x44332211)).retval);
}

TEST(barrier_where_paths_disagree)
{
	EXPECT_BARRIER("add_to_either", ADD_REGISTERS, BPF_NOSPEC_POINTER_ALU);
}

TEST(constant_where_only_speculation_disagrees)
{
	struct bpf_insn insn;

	if (mitigations_off())
		SKIP(return, "the kernel was booted with mitigations=off");

	insn = before(_metadata, load(_metadata, "speculation", "other_offset_if_mispredicted"),
		      BPF_ALU64 | BPF_SUB | BPF_X);
	EXPECT_EQ(BPF_ALU | BPF_MOV | BPF_K, insn.code);
	EXPECT_EQ(8, insn.imm);
}

TEST(barrier_outlives_a_dead_jump)
{
	if (mitigations_off())
		SKIP(return, "the kernel was booted with mitigations=off");

	EXPECT_BARRIER("unset_at_dead_jump", BPF_JMP | BPF_JA, BPF_NOSPEC_PATH);
}

TEST(barrier_where_a_pointer_is_taken_for_null)
{
	__u8 xor = BPF_ALU64 | BPF_XOR | BPF_K;

	EXPECT_BARRIER("null_if_taken", xor, BPF_NOSPEC_NULL);
	EXPECT_BARRIER("null_unless_taken", xor, BPF_NOSPEC_NULL);
	EXPECT_BARRIER("null_if_mispredicted", xor, BPF_NOSPEC_PATH);
}

TEST(barrier_against_store_bypass)
{
	EXPECT_BARRIER("spill", BPF_LDX | BPF_MEM | BPF_DW, BPF_NOSPEC_LOAD);
}

TEST(loop_that_only_speculation_enters)
{
	EXPECT_OUTCOME(run(_metadata, load(_metadata, "speculation", "jump_never"), WORDS()),
		       0, 0, NONE);
}

TEST(counted_loop)
{
	int prog = load(_metadata, "speculation", "count");

	EXPECT_EQ(0, barrier_before(_metadata, prog, BPF_JMP | BPF_JNE | BPF_K));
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

	EXPECT_EQ(0, barrier_before(_metadata, prog, ADD_REGISTERS));
	EXPECT_LE(0, try_load(_metadata, "speculation", "jump_never_in_filter"));
}

TEST(other_types_get_it_without_cap_perfmon)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct all[2], some[2];
	int prog;

	ASSERT_EQ(0, syscall(__NR_capget, &header, all));
	memcpy(some, all, sizeof(all));
	some[0].effective = 0;
	some[1].effective = CAP_TO_MASK(CAP_BPF);
	ASSERT_EQ(0, syscall(__NR_capset, &header, some));
	prog = load(_metadata, "speculation", "add_to_either_in_filter");
	EXPECT_LE(0, try_load(_metadata, "speculation", "jump_never_in_filter"));

	/* It takes more than CAP_BPF to see translated code. */
	ASSERT_EQ(0, syscall(__NR_capset, &header, all));
	EXPECT_EQ(mitigations_off() ? 0 : BPF_NOSPEC_POINTER_ALU,
		  barrier_before(_metadata, prog, ADD_REGISTERS));
}

TEST_HARNESS_MAIN
