// SPDX-License-Identifier: GPL-2.0-only
/* Each makes one call word[0] times. */
#include "kfuncs.h"

static __always_inline int repeat(__u64 count, __u64 nr)
{
	struct bpf_iter_anycall it;

	bpf_iter_anycall_new(&it, 0, count);
	while (bpf_iter_anycall_next(&it))
		bpf_anycall_syscall(nr, 0, 0, 0, 0);
	bpf_iter_anycall_destroy(&it);
	return 0;
}

SEC("anycall")
int constant_number(struct bpf_anycall_ctx *ctx)
{
	return repeat(ctx->word[0], __NR_getpid);
}

/* Its lower half is the number of a call that can be bound. */
SEC("anycall")
int wide_number(struct bpf_anycall_ctx *ctx)
{
	return bpf_anycall_syscall(1ULL << 32 | __NR_getpid, 0, 0, 0, 0);
}

SEC("anycall")
int any_number(struct bpf_anycall_ctx *ctx)
{
	return repeat(ctx->word[0], ctx->word[1]);
}
