// SPDX-License-Identifier: GPL-2.0-only
/* Programs that misuse a mapping. store_int in memory.bpf.c shows the right use. */
#include "kfuncs.h"

/* A program that does @body with @buf, a mapping that is known not to be NULL. */
#define WITH(map, name, body)					\
	SEC("anycall")						\
	int name(struct bpf_anycall_ctx *ctx)			\
	{							\
		__u8 *buf = map(ctx->word[0], sizeof(int));	\
								\
		if (buf) {					\
			body;					\
		}						\
		return 0;					\
	}

#define WITH_BUF(name, body) WITH(bpf_anycall_map, name, body)
#define WITH_RDONLY_BUF(name, body) WITH(bpf_anycall_map_rdonly, name, body)

SEC("anycall")
int missing_null_check(struct bpf_anycall_ctx *ctx)
{
	__u8 *buf = bpf_anycall_map(ctx->word[0], sizeof(int));

	ACCESS(int, buf) = 4;
	bpf_anycall_unmap(buf);
	return 0;
}

SEC("anycall")
int unmap_without_null_check(struct bpf_anycall_ctx *ctx)
{
	bpf_anycall_unmap(bpf_anycall_map(ctx->word[0], sizeof(int)));
	return 0;
}

WITH_BUF(store_too_wide, ACCESS(long, buf) = 4; bpf_anycall_unmap(buf))
WITH_BUF(load_past_the_end, ctx->word[1] = buf[4]; bpf_anycall_unmap(buf))
WITH_BUF(load_before_the_start, ctx->word[1] = buf[-1]; bpf_anycall_unmap(buf))
WITH_BUF(index_too_large, buf[ctx->word[1] & 7] = 4; bpf_anycall_unmap(buf))
WITH_BUF(index_unbounded, buf[ctx->word[1]] = 4; bpf_anycall_unmap(buf))
WITH_BUF(copy_in_too_much, bpf_copy_from_user(buf, 5, NULL); bpf_anycall_unmap(buf))
WITH_BUF(copy_out_too_much, bpf_anycall_copy_to_user(0, buf, 5); bpf_anycall_unmap(buf))

WITH_BUF(missing_unmap, ACCESS(int, buf) = 4)
WITH_BUF(unmap_on_one_path, ctx->word[1] ? bpf_anycall_unmap(buf) : (void)0)
WITH_BUF(use_after_unmap, bpf_anycall_unmap(buf); ACCESS(int, buf) = 4)
WITH_BUF(copy_after_unmap, bpf_anycall_unmap(buf); bpf_anycall_copy_to_user(0, buf, 4))
WITH_BUF(double_unmap, bpf_anycall_unmap(buf); bpf_anycall_unmap(buf))
WITH_BUF(unmap_at_an_offset, bpf_anycall_unmap(buf + 1))
WITH_BUF(unmap_at_a_variable_offset, bpf_anycall_unmap(buf + (ctx->word[1] & 1)))

WITH_RDONLY_BUF(store_to_read_only, ACCESS(int, buf) = 4; bpf_anycall_unmap(buf))
WITH_RDONLY_BUF(copy_to_read_only, bpf_copy_from_user(buf, 4, NULL); bpf_anycall_unmap(buf))

static __noinline void use_derived(__u8 *buf, __u64 index)
{
	__u8 *derived = buf + (index & 3);

	barrier_var(derived);
	bpf_anycall_unmap(buf);
	*derived = 4;
}

static __noinline void use_spilled(__u8 *buf)
{
	__u8 *slot;

	ACCESS(__u64, &slot) = (__u64)buf;
	bpf_anycall_unmap(buf);
	*(__u8 *)ACCESS(__u64, &slot) = 4;
}

static __noinline void release(__u8 *buf)
{
	bpf_anycall_unmap(buf);
}

WITH_BUF(derived_pointer_after_unmap, use_derived(buf, ctx->word[1]))
WITH_BUF(spilled_pointer_after_unmap, use_spilled(buf))
WITH_BUF(use_after_unmap_in_callee, release(buf); ACCESS(int, buf) = 4)

SEC("anycall")
int unmap_the_stack(struct bpf_anycall_ctx *ctx)
{
	__u8 byte = 0;

	bpf_anycall_unmap(&byte);
	return 0;
}

SEC("anycall")
int unmap_a_loop_value(struct bpf_anycall_ctx *ctx)
{
	struct bpf_iter_anycall it;
	__s64 *i;

	bpf_iter_anycall_new(&it, 0, 1);
	i = bpf_iter_anycall_next(&it);
	if (i)
		bpf_anycall_unmap((__u8 *)i);
	bpf_iter_anycall_destroy(&it);
	return 0;
}

SEC("anycall")
int unmap_null(struct bpf_anycall_ctx *ctx)
{
	bpf_anycall_unmap(NULL);
	return 0;
}

SEC("anycall")
int dereference_user_address(struct bpf_anycall_ctx *ctx)
{
	return *(int *)ctx->word[0];
}

SEC("anycall")
int size_not_constant(struct bpf_anycall_ctx *ctx)
{
	__u8 *buf = bpf_anycall_map(ctx->word[0], (ctx->word[1] & 7) + 1);

	if (buf)
		bpf_anycall_unmap(buf);
	return 0;
}

SEC("anycall")
int size_zero(struct bpf_anycall_ctx *ctx)
{
	__u8 *buf = bpf_anycall_map(ctx->word[0], 0);

	if (buf)
		bpf_anycall_unmap(buf);
	return 0;
}

/* The kfunc would see a size of 4. */
SEC("anycall")
__naked void size_above_32_bits(void)
{
	asm volatile ("r1 = 0; r2 = 0x100000004 ll; call bpf_anycall_map;"
		      "if r0 == 0 goto 1f;"
		      "r1 = *(u8 *)(r0 + 4);"
		      "r1 = r0; call bpf_anycall_unmap;"
		      "1: r0 = 0; exit");
}

/* Both sizes reach one call, and the path that is verified first has the larger. */
SEC("anycall")
__naked void size_depends_on_the_path(void)
{
	asm volatile ("r1 = *(u64 *)(r1 + 0); r2 = 4;"
		      "if r1 == 0 goto 1f;"
		      "r2 = 8;"
		      "1: r1 = 0; call bpf_anycall_map;"
		      "if r0 == 0 goto 2f;"
		      "r1 = *(u8 *)(r0 + 7);"
		      "r1 = r0; call bpf_anycall_unmap;"
		      "2: r0 = 0; exit");
}
