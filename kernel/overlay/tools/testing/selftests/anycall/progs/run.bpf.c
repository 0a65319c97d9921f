// SPDX-License-Identifier: GPL-2.0-only
#include "kfuncs.h"

/* Add 1 to the first word of the context, 2 to the second and so on. */
SEC("anycall")
int add_to_context(struct bpf_anycall_ctx *ctx)
{
	int i;

#pragma unroll
	for (i = 0; i < 8; i++)
		ctx->word[i] += i + 1;
	bpf_anycall_context()->a4 += 9;
	bpf_anycall_context()->a5 += 10;
	return 42;
}

SEC("anycall")
int return_word(struct bpf_anycall_ctx *ctx)
{
	return ctx->word[0];
}

/*
 * Keep word[0] on the stack and in the page at word[1], yield word[2] times,
 * and count in word[3] the steps after which all state was still this run's.
 */
SEC("anycall")
int keep_state(struct bpf_anycall_ctx *ctx)
{
	__u64 *mapped = (__u64 *)bpf_anycall_map(ctx->word[1], sizeof(*mapped));
	struct bpf_iter_anycall it;
	__u64 on_stack;
	__s64 *i;

	if (!mapped)
		return 1;
	*mapped = ctx->word[0];
	bpf_copy_from_user(&on_stack, sizeof(on_stack), (void *)ctx->word[1]);

	bpf_iter_anycall_new(&it, ctx->word[0], ctx->word[0] + ctx->word[2]);
	while ((i = bpf_iter_anycall_next(&it))) {
		bpf_anycall_syscall(__NR_sched_yield, 0, 0, 0, 0);
		if (on_stack == bpf_anycall_context()->word[0] && on_stack == *mapped &&
		    *i == on_stack + ctx->word[3])
			ctx->word[3]++;
	}
	bpf_iter_anycall_destroy(&it);
	bpf_anycall_unmap((__u8 *)mapped);
	return 0;
}
