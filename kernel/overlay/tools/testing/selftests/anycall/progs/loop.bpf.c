// SPDX-License-Identifier: GPL-2.0-only
#include "kfuncs.h"

#define FOREVER 0x7fffffffffffffffLL

/* Count the values of [word[0], word[1]) in word[2], and add them up in word[3]. */
SEC("anycall")
int sum_range(struct bpf_anycall_ctx *ctx)
{
	struct bpf_iter_anycall it;
	__s64 *i;
	int err;

	err = bpf_iter_anycall_new(&it, ctx->word[0], ctx->word[1]);
	while ((i = bpf_iter_anycall_next(&it))) {
		ctx->word[2]++;
		ctx->word[3] += *i;
	}
	bpf_iter_anycall_destroy(&it);
	return err;
}

/* Store the outer loop's value before and after a step of the inner loop. */
SEC("anycall")
int replace_value(struct bpf_anycall_ctx *ctx)
{
	struct bpf_iter_anycall outer, inner;
	__s64 *i;

	bpf_iter_anycall_new(&outer, 3, 4);
	bpf_iter_anycall_new(&inner, 7, 8);
	i = bpf_iter_anycall_next(&outer);
	if (i) {
		ctx->word[0] = *i;
		bpf_iter_anycall_next(&inner);
		ctx->word[1] = *i;
	}
	bpf_iter_anycall_destroy(&inner);
	bpf_iter_anycall_destroy(&outer);
	return 0;
}

/* Count steps at word[0] in three nested loops that only a signal ends. */
SEC("anycall")
int spin(struct bpf_anycall_ctx *ctx)
{
	__u64 *steps = (__u64 *)bpf_anycall_map(ctx->word[0], sizeof(*steps));
	struct bpf_iter_anycall a, b, c;

	if (!steps)
		return 1;
	bpf_iter_anycall_new(&a, 0, FOREVER);
	while (bpf_iter_anycall_next(&a)) {
		bpf_iter_anycall_new(&b, 0, FOREVER);
		while (bpf_iter_anycall_next(&b)) {
			bpf_iter_anycall_new(&c, 0, FOREVER);
			while (bpf_iter_anycall_next(&c))
				++*steps;
			bpf_iter_anycall_destroy(&c);
		}
		bpf_iter_anycall_destroy(&b);
	}
	bpf_iter_anycall_destroy(&a);
	bpf_anycall_unmap((__u8 *)steps);
	return 0;
}

/*
 * Make call word[1] with the arguments from word[2] on, and then getpid(). Count
 * at word[0] the steps of a loop over [0, 10) and those of an endless one.
 */
SEC("anycall")
int loop_after_call(struct bpf_anycall_ctx *ctx)
{
	__u64 *steps = (__u64 *)bpf_anycall_map(ctx->word[0], 2 * sizeof(*steps));
	struct bpf_iter_anycall it;

	if (!steps)
		return 1;
	bpf_anycall_syscall(ctx->word[1], ctx->word[2], ctx->word[3], ctx->word[4], 0);
	bpf_anycall_syscall(__NR_getpid, 0, 0, 0, 0);

	bpf_iter_anycall_new(&it, 0, 10);
	while (bpf_iter_anycall_next(&it))
		steps[0]++;
	bpf_iter_anycall_destroy(&it);

	bpf_iter_anycall_new(&it, 0, FOREVER);
	while (bpf_iter_anycall_next(&it))
		steps[1]++;
	bpf_iter_anycall_destroy(&it);
	bpf_anycall_unmap((__u8 *)steps);
	return 0;
}

/* Take word[0] steps, and sleep for the timespec at word[1] in the middle one. */
SEC("anycall")
int sleep_midway(struct bpf_anycall_ctx *ctx)
{
	struct bpf_iter_anycall it;
	__s64 *i;

	bpf_iter_anycall_new(&it, 0, ctx->word[0]);
	while ((i = bpf_iter_anycall_next(&it))) {
		if (*i == ctx->word[0] / 2)
			ctx->word[3] = bpf_anycall_syscall(__NR_nanosleep, ctx->word[1], 0, 0, 0);
		ctx->word[2]++;
	}
	bpf_iter_anycall_destroy(&it);
	return 0;
}
