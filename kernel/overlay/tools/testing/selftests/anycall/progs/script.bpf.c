// SPDX-License-Identifier: GPL-2.0-only
/* Make each call of a list, whatever the earlier ones return, and store its result. */
#include "kfuncs.h"
#include "../script.h"

/* A number that the kernel can bind is written as a constant, so that tests cover both ways. */
static __s64 syscall(const struct call *call)
{
	__u64 a0 = call->arg[0], a1 = call->arg[1], a2 = call->arg[2], a3 = call->arg[3];

	switch (call->nr) {
#define __BPF_ANYCALL_BOUND(name, nargs, uaddr) \
	case __NR_##name: return bpf_anycall_syscall(__NR_##name, a0, a1, a2, a3);
#include BOUND_CALLS_H
	default:
		return bpf_anycall_syscall(call->nr, a0, a1, a2, a3);
	}
}

static __noinline int make_call(__u64 uaddr)
{
	struct bpf_anycall_ctx *ctx = bpf_anycall_context();
	struct call call;

	if (bpf_copy_from_user(&call, sizeof(call), (void *)uaddr))
		return 1;
	ctx->a4 = call.arg[4];
	ctx->a5 = call.arg[5];
	call.ret = syscall(&call);
	return !!bpf_anycall_copy_to_user(uaddr, &call, sizeof(call));
}

/* Returns how often it failed to reach user memory. */
SEC("anycall")
int script(struct bpf_anycall_ctx *ctx)
{
	struct bpf_iter_anycall it;
	__u8 *pinned = NULL;
	int faults = 0;
	__s64 *i;

	if (ctx->word[SCRIPT_PINNED]) {
		pinned = bpf_anycall_map(ctx->word[SCRIPT_PINNED], SCRIPT_PIN_SIZE);
		if (!pinned)
			return 1;
	}

	bpf_iter_anycall_new(&it, 0, ctx->word[SCRIPT_LEN]);
	while ((i = bpf_iter_anycall_next(&it)))
		faults += make_call(ctx->word[SCRIPT_CALLS] + *i * sizeof(struct call));
	bpf_iter_anycall_destroy(&it);

	if (pinned)
		bpf_anycall_unmap(pinned);
	return faults;
}
