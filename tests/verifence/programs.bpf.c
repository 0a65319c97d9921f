// SPDX-License-Identifier: MIT OR Apache-2.0
/* An object for each CASE_. The tests find lines by their comments. */
#include <linux/bpf.h>

#define SEC(name) __attribute__((section(name), used))
#define NUMBER(name, value) int (*name)[value]

char licence[] SEC("license") = "Dual MIT/GPL";

#ifdef CASE_filter
enum mode { HEADER, OPTIONS };

const volatile struct {
	enum mode mode;
	unsigned char small:3;
} rules[2];
const volatile _Bool reckless;

struct {
	NUMBER(type, BPF_MAP_TYPE_ARRAY);
	NUMBER(max_entries, 1);
	NUMBER(key_size, 4);
	NUMBER(value_size, 8);
	NUMBER(pinning, 1);
} pinned SEC(".maps");

SEC("xdp")
int filter(struct xdp_md *ctx)
{
	unsigned char *data = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;

	if (reckless)
		return data[0];
	if (data + 15 > end)
		return XDP_PASS;
	data += (data[14] & 15) * 4;		/* header */
	if (data + 18 > end)
		return XDP_PASS;
	if (data[17])
		return XDP_DROP;
	if (rules[1].mode != OPTIONS || data + 40 > end)
		return XDP_PASS;
	return data[39] ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int pass(struct xdp_md *ctx)
{
	return XDP_PASS;
}
#endif

#ifdef CASE_sockets
struct {
	NUMBER(type, BPF_MAP_TYPE_XSKMAP);
	NUMBER(max_entries, 5);
	NUMBER(key_size, 4);
	NUMBER(value_size, 4);
} sockets SEC(".maps");

struct inner {
	NUMBER(type, BPF_MAP_TYPE_HASH);
	NUMBER(max_entries, 8);
	NUMBER(key_size, 4);
	NUMBER(value_size, 4);
};

struct {
	NUMBER(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	NUMBER(max_entries, 3);
	NUMBER(key_size, 4);
	struct inner *values[];
} tables SEC(".maps");

static void *(*const lookup)(void *map, const void *key) = (void *)BPF_FUNC_map_lookup_elem;

/* The kernel inlines this lookup with a 32-bit bounds check, unlike an array's. */
SEC("xdp")
int has_socket(struct xdp_md *ctx)
{
	int queue = ctx->rx_queue_index;

	return lookup(&sockets, &queue) && lookup(&tables, &queue) ? XDP_PASS : XDP_DROP;
}
#endif

#ifdef CASE_unsafe
SEC("xdp")
int unchecked(struct xdp_md *ctx)
{
	return *(unsigned char *)(long)ctx->data;
}
#endif

#ifdef CASE_tracer
SEC("fentry/no_such_function")
int lost(void *ctx)
{
	return 0;
}

SEC("raw_tp/sys_enter")
int found(void *ctx)
{
	return 0;
}
#endif
