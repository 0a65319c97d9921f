// SPDX-License-Identifier: GPL-2.0-only
/* Programs that load without CAP_PERFMON only thanks to VeriFence, and some that must not load. */
#include "kfuncs.h"

/* Fetch byte word[1] of the 16 at word[0] into word[2]. Its add is the only one of registers. */
SEC("anycall")
__naked void index_mapping(void)
{
	asm volatile ("r6 = r1; r1 = *(u64 *)(r6 + 0); r2 = 16; call bpf_anycall_map;"
		      "if r0 == 0 goto 2f;"
		      "r2 = *(u64 *)(r6 + 8);"
		      "if r2 > 15 goto 1f;"
		      "r1 = r0; r1 += r2;"
		      "r1 = *(u8 *)(r1 + 0); *(u64 *)(r6 + 16) = r1;"
		      "1: r1 = r0; call bpf_anycall_unmap;"
		      "2: r0 = 0; exit");
}

/* Return byte word[0] of word[1], by way of the stack. */
SEC("anycall")
__naked void index_stack(void)
{
	asm volatile ("r0 = *(u64 *)(r1 + 8); *(u64 *)(r10 - 8) = r0;"
		      "r1 = *(u64 *)(r1 + 0); r1 &= 7;"
		      "r2 = r10; r2 += -8; r2 += r1;"
		      "r0 = *(u8 *)(r2 + 0); exit");
}

/* One add has a pointer on one path and a number on the other, which no mask fits. */
#define ADD_TO_EITHER						\
	"r2 = *(u32 *)(r1 + 0); r3 = r10; r4 = r2; r4 &= 8;"	\
	"if r2 == 0 goto 1f;"					\
	"r3 = 0;"						\
	"1: r3 += r4; r0 = 0; exit"

/* Only a misprediction takes this jump, and then for ever. */
#define JUMP_NEVER "r0 = *(u32 *)(r1 + 0); r0 &= 1; 1: if r0 > 1 goto 1b; exit"

#define PROG(type, name, insns)			\
	SEC(type)				\
	__naked void name(void)			\
	{					\
		asm volatile (insns);		\
	}

PROG("anycall", add_to_either, ADD_TO_EITHER)
PROG("socket", add_to_either_in_filter, ADD_TO_EITHER)
PROG("anycall", spill, "r0 = 0; *(u64 *)(r10 - 8) = r1; r1 = *(u64 *)(r10 - 8); exit")
PROG("anycall", jump_never, JUMP_NEVER)
PROG("socket", jump_never_in_filter, JUMP_NEVER)
PROG("anycall", count, "r0 = 0; 1: r0 += 1; if r0 != 100 goto 1b; exit")

/* Only a misprediction leaves r2 unset, and no real path takes the second jump. */
PROG("anycall", unset_at_dead_jump,
	"r0 = *(u32 *)(r1 + 0); r0 &= 1; if r0 > 1 goto 1f; r2 = r0;"
	"1: if r2 > 1 goto 2f; exit; 2: r0 = 2; exit")
/* The real path has one offset, and a misprediction brings another offset. */
PROG("anycall", other_offset_if_mispredicted,
	"r0 = *(u32 *)(r1 + 0); r0 &= 1; r3 = r10; r4 = -16; if r0 > 1 goto 1f; r4 = -8;"
	"1: r3 += r4; *(u8 *)(r3 + 0) = r0; exit")
PROG("anycall", null_if_taken,
	"r1 = 0; r2 = 1; call bpf_anycall_map; if r0 == 0 goto 1f;"
	"r1 = r0; call bpf_anycall_unmap; r0 = 0; exit; 1: r0 ^= 1; exit")
PROG("anycall", null_unless_taken,
	"r1 = 0; r2 = 1; call bpf_anycall_map; if r0 != 0 goto 1f;"
	"r0 ^= 1; exit; 1: r1 = r0; call bpf_anycall_unmap; r0 = 0; exit")
/* The second check is decided, and only its misprediction takes r6 for a number. */
PROG("anycall", null_if_mispredicted,
	"r1 = 0; r2 = 1; call bpf_anycall_map; if r0 == 0 goto 2f;"
	"r6 = r0; if r6 == 0 goto 1f; r6 = 0;"
	"1: r6 ^= 1; r1 = r0; call bpf_anycall_unmap; 2: r0 = 0; exit")

PROG("anycall", endless_jump, "r0 = 0; 1: if r0 == 0 goto 1b; exit")
PROG("anycall", endless_for_some_input,
	"r0 = 0; 1: r2 = *(u64 *)(r1 + 0); if r2 != 0 goto 1b; exit")
PROG("anycall", endless_retry,
	"1: r1 = 0; r2 = 0; r3 = 0; r4 = 0; r5 = 0; call bpf_anycall_syscall;"
	"if r0 != 0 goto 1b; exit")

/* The index is a different constant on each pass, for the table as for the mapping. */
SEC("anycall")
int fill_from_table(struct bpf_anycall_ctx *ctx)
{
	static const char table[] = "abcdefghijklmnopqrstuvwxyz";
	__u8 *buf = bpf_anycall_map(ctx->word[0], 26);
	int i;

	if (!buf)
		return 1;
#pragma nounroll
	for (i = 0; i < 26; i++)
		ACCESS(__u8, buf + 25 - i) = table[i];
	bpf_anycall_unmap(buf);
	return 0;
}

SEC("anycall")
int nested_counted_loops(struct bpf_anycall_ctx *ctx)
{
	int i, j;

#pragma nounroll
	for (i = 0; i < 12; i++) {
#pragma nounroll
		for (j = 0; j < 12; j++)
			bpf_anycall_syscall(__NR_getpid, 0, 0, 0, 0);
	}
	return 0;
}

SEC("anycall")
int counted_loop_overruns(struct bpf_anycall_ctx *ctx)
{
	__u8 *buf = bpf_anycall_map(ctx->word[0], 26);
	int i;

	if (!buf)
		return 1;
#pragma nounroll
	for (i = 0; i <= 26; i++)
		ACCESS(__u8, buf + i) = 0;
	bpf_anycall_unmap(buf);
	return 0;
}
