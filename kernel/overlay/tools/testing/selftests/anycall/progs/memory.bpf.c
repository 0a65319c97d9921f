// SPDX-License-Identifier: GPL-2.0-only
/* Each program returns 1 if it could not map the address in word[0]. */
#include "kfuncs.h"

#define PAGE 4096

SEC("anycall")
int store_int(struct bpf_anycall_ctx *ctx)
{
	int *buf = (int *)bpf_anycall_map(ctx->word[0], sizeof(int));

	if (!buf)
		return 1;
	*buf = 4;
	bpf_anycall_unmap((__u8 *)buf);
	return 0;
}

SEC("anycall")
int load_int(struct bpf_anycall_ctx *ctx)
{
	const int *buf = (int *)bpf_anycall_map_rdonly(ctx->word[0], sizeof(int));

	if (!buf)
		return 1;
	ctx->word[1] = *buf;
	bpf_anycall_unmap((__u8 *)buf);
	return 0;
}

/* Add one to each byte of three pages' worth. */
SEC("anycall")
int increment_bytes(struct bpf_anycall_ctx *ctx)
{
	__u8 *buf = bpf_anycall_map(ctx->word[0], 3 * PAGE);
	struct bpf_iter_anycall it;
	__s64 *next;
	__u64 i;

	if (!buf)
		return 1;
	bpf_iter_anycall_new(&it, 0, 3 * PAGE);
	while ((next = bpf_iter_anycall_next(&it))) {
		i = *next;
		if (i < 3 * PAGE)
			buf[i]++;
	}
	bpf_iter_anycall_destroy(&it);
	bpf_anycall_unmap(buf);
	return 0;
}

static __always_inline int mark_ends(__u64 uaddr, const __u32 size)
{
	__u8 *buf = bpf_anycall_map(uaddr, size);

	if (!buf)
		return 1;
	buf[0] = 1;
	buf[size - 1] = 2;
	bpf_anycall_unmap(buf);
	return 0;
}

SEC("anycall")
int map_four_pages(struct bpf_anycall_ctx *ctx)
{
	return mark_ends(ctx->word[0], 4 * PAGE);
}

SEC("anycall")
int map_largest(struct bpf_anycall_ctx *ctx)
{
	return mark_ends(ctx->word[0], BPF_ANYCALL_MAP_MAX);
}

SEC("anycall")
int map_too_much(struct bpf_anycall_ctx *ctx)
{
	return mark_ends(ctx->word[0], BPF_ANYCALL_MAP_MAX + 1);
}

/* Map one address three times, and release the mappings one by one while using the rest. */
SEC("anycall")
int alias(struct bpf_anycall_ctx *ctx)
{
	__u8 *small, *rdonly, *large;

	small = bpf_anycall_map(ctx->word[0], 8);
	if (!small)
		return 1;
	rdonly = bpf_anycall_map_rdonly(ctx->word[0], 8);
	if (!rdonly) {
		bpf_anycall_unmap(small);
		return 1;
	}
	large = bpf_anycall_map(ctx->word[0], 2 * PAGE);
	if (!large) {
		bpf_anycall_unmap(rdonly);
		bpf_anycall_unmap(small);
		return 1;
	}

	ACCESS(__u8, small) = 11;
	ctx->word[1] = ACCESS(__u8, large);
	bpf_anycall_unmap(small);
	ACCESS(__u8, large) = 22;
	ACCESS(__u8, large + PAGE) = 33;
	bpf_anycall_unmap(large);
	ctx->word[2] = ACCESS(__u8, rdonly);
	bpf_anycall_unmap(rdonly);
	return 0;
}

/* Read a byte from descriptor word[1] to word[2]; then fetch and replace the first byte. */
SEC("anycall")
int use_after_read(struct bpf_anycall_ctx *ctx)
{
	__u8 *buf = bpf_anycall_map(ctx->word[0], 2 * PAGE);

	if (!buf)
		return 1;
	bpf_anycall_syscall(__NR_read, ctx->word[1], ctx->word[2], 1, 0);
	ctx->word[3] = buf[0];
	buf[0] = 'w';
	bpf_anycall_unmap(buf);
	return 0;
}

/* Read a byte from descriptor word[1] to the mapped address, and fetch it. */
SEC("anycall")
int read_under_rdonly(struct bpf_anycall_ctx *ctx)
{
	const __u8 *buf = bpf_anycall_map_rdonly(ctx->word[0], 1);

	if (!buf)
		return 1;
	bpf_anycall_syscall(__NR_read, ctx->word[1], ctx->word[0], 1, 0);
	ctx->word[2] = buf[0];
	bpf_anycall_unmap(buf);
	return 0;
}

/* Copy word[2] bytes, up to 16, from word[0] to word[1] over a buffer full of 0xff. */
SEC("anycall")
int copy(struct bpf_anycall_ctx *ctx)
{
	__u64 buf[2] = { -1, -1 }, size = ctx->word[2];

	if (size > sizeof(buf))
		return 1;
	ctx->word[3] = bpf_copy_from_user(buf, size, (void *)ctx->word[0]);
	ctx->word[4] = bpf_anycall_copy_to_user(ctx->word[1], buf, size);
	ctx->word[5] = buf[0];
	ctx->word[6] = buf[1];
	return 0;
}

/* Copy a constant to word[1], and eight mapped bytes after it. */
SEC("anycall")
int copy_from_rdonly(struct bpf_anycall_ctx *ctx)
{
	static const char text[8] = "constant";
	const __u8 *buf = bpf_anycall_map_rdonly(ctx->word[0], 8);

	if (!buf)
		return 1;
	ctx->word[2] = bpf_anycall_copy_to_user(ctx->word[1], text, sizeof(text));
	ctx->word[3] = bpf_anycall_copy_to_user(ctx->word[1] + 8, buf, 8);
	bpf_anycall_unmap(buf);
	return 0;
}
