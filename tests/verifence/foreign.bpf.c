// SPDX-License-Identifier: MIT OR Apache-2.0
/* An object for each CASE_, as loaders other than libbpf 1.7 take them. */
#include <linux/bpf.h>

#define SEC(name) __attribute__((section(name), used))
#define NUMBER(name, value) int (*name)[value]

char licence[] SEC("license") = "Dual MIT/GPL";

static void *(*const lookup)(void *map, const void *key) = (void *)BPF_FUNC_map_lookup_elem;

#ifdef CASE_legacy
struct definition {
	unsigned int type, key_size, value_size, max_entries, flags, inner, node;
};

static struct definition counts SEC("maps") = { BPF_MAP_TYPE_ARRAY, 4, 8, 64 };
struct definition tables SEC("maps") = { BPF_MAP_TYPE_HASH_OF_MAPS, 4, 4, 8, .inner = 0 };

SEC("socket1")
static int count(void *ctx)
{
	int key = 0;
	void *table = lookup(&tables, &key);
	long *value = lookup(&counts, &key);

	return table && value ? ++*value : 0;
}
#endif

#ifdef CASE_text
static __attribute__((noinline)) int queue(struct xdp_md *ctx)
{
	return ctx->rx_queue_index;
}

int in_text(struct xdp_md *ctx)
{
	return queue(ctx) ? XDP_PASS : XDP_DROP;
}
#endif

#ifdef CASE_untyped
asm(".section xdp, \"ax\"; .globl bare; bare: r0 = 2; exit");
#endif

#ifdef CASE_cilium
struct record {
	long time;
};

struct {
	NUMBER(type, BPF_MAP_TYPE_RINGBUF);
	NUMBER(max_entries, 4096);
	struct record *value;
} events SEC(".maps");

struct {
	NUMBER(type, BPF_MAP_TYPE_HASH);
	NUMBER(pinning, 16);
	NUMBER(colour, 3);
	int *key;
	long *value;
} sizeless SEC(".maps");

SEC("2/7")
int tail(struct __sk_buff *ctx)
{
	int key = ctx->tc_index;

	return !lookup(&sizeless, &key);
}
#endif

#ifdef CASE_sections
static long (*const copy)(void *to, int size, const void *from) = (void *)BPF_FUNC_copy_from_user;

static inline __attribute__((always_inline)) int sleeps(void)
{
	long word;

	copy(&word, sizeof(word), (void *)4096);
	return 0;
}

SEC("tp.s/syscalls/sys_enter_getpid")
int tracepoint(void *ctx)
{
	return sleeps();
}

SEC("raw_tp.s/sys_enter")
int raw(void *ctx)
{
	return sleeps();
}

SEC("tp_btf.s/sys_enter")
int typed(void *ctx)
{
	return sleeps();
}

SEC("fentry.multi/bpf_fentry_test*")
int several(void *ctx)
{
	return 0;
}
#endif

#ifdef CASE_unknown
SEC("connect")
int port(struct bpf_sock_addr *ctx)
{
	return ctx->user_port != 23;
}
#endif
