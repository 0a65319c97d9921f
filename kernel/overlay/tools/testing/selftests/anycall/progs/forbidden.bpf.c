// SPDX-License-Identifier: GPL-2.0-only
/* Constructs that other program types have and this one has not. */
#include "kfuncs.h"

SEC("anycall")
int other_helper(struct bpf_anycall_ctx *ctx)
{
	return bpf_get_smp_processor_id();
}

SEC("anycall")
int nested_bpf(struct bpf_anycall_ctx *ctx)
{
	__u64 attr = 0;

	return bpf_sys_bpf(BPF_PROG_RUN, &attr, sizeof(attr));
}

SEC("anycall")
int other_kfunc(struct bpf_anycall_ctx *ctx)
{
	bpf_rcu_read_lock();
	bpf_rcu_read_unlock();
	return 0;
}

__noinline int twice(int x)
{
	return 2 * x;
}

SEC("anycall")
int global_function(struct bpf_anycall_ctx *ctx)
{
	return twice(ctx->word[0]);
}

static long step(__u64 index, void *data)
{
	return 0;
}

SEC("anycall")
int callback(struct bpf_anycall_ctx *ctx)
{
	return bpf_loop(3, step, NULL, 0);
}

SEC("anycall")
int kernel_symbol(struct bpf_anycall_ctx *ctx)
{
	ctx->word[0] = (__u64)&bpf_anycall_syscall;
	return 0;
}

SEC("anycall")
int atomic_add(struct bpf_anycall_ctx *ctx)
{
	__u64 *buf = (__u64 *)bpf_anycall_map(ctx->word[0], sizeof(*buf));

	if (buf) {
		__sync_fetch_and_add(buf, 1);
		bpf_anycall_unmap((__u8 *)buf);
	}
	return 0;
}

SEC("anycall")
int compare_and_swap(struct bpf_anycall_ctx *ctx)
{
	__u64 word = ctx->word[0];

	return __sync_val_compare_and_swap(&word, 1, 2);
}

__u64 runs;

SEC("anycall")
int global_variable(struct bpf_anycall_ctx *ctx)
{
	return ++runs;
}

SEC("syscall")
int kfunc_in_another_type(void *ctx)
{
	return bpf_anycall_syscall(__NR_getpid, 0, 0, 0, 0);
}

SEC("syscall")
int loop_in_another_type(void *ctx)
{
	struct bpf_iter_anycall it;

	bpf_iter_anycall_new(&it, 0, 1);
	bpf_iter_anycall_destroy(&it);
	return 0;
}

/* Returns what BPF_PROG_RUN from within the kernel does to the descriptor in @ctx. */
SEC("syscall")
int run_from_the_kernel(__u32 *ctx)
{
	union bpf_attr attr;

	__builtin_memset(&attr, 0, sizeof(attr));
	attr.test.prog_fd = *ctx;
	return bpf_sys_bpf(BPF_PROG_RUN, &attr, sizeof(attr));
}
