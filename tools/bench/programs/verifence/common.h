/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What these programs would take from libbpf's headers. */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>

#define SEC(name)	__attribute__((section(name), used))
#define INLINE		static inline __attribute__((always_inline))
#define be16(x)		__builtin_bswap16(x)

#define MAP(name, kind, key_type, value_type, entries)	\
	struct {					\
		int (*type)[BPF_MAP_TYPE_##kind];	\
		int (*max_entries)[entries];		\
		key_type *key;				\
		value_type *value;			\
	} name SEC(".maps")

#define HELPER(result, name, ...) \
	static result(*const bpf_##name)(__VA_ARGS__) = (void *)BPF_FUNC_##name

HELPER(void *, map_lookup_elem, void *map, const void *key);
HELPER(long, map_update_elem, void *map, const void *key, const void *value, __u64 flags);
HELPER(long, xdp_adjust_head, struct xdp_md *ctx, int delta);
HELPER(__u64, ktime_get_ns, void);
HELPER(__u64, get_current_pid_tgid, void);
HELPER(long, get_current_comm, void *to, __u32 size);
HELPER(long, ringbuf_output, void *ring, const void *from, __u64 size, __u64 flags);

char licence[] SEC("license") = "Dual MIT/GPL";

/* The start of a TCP or UDP packet. Linux's own defences refuse a header of variable length. */
struct headers {
	struct ethhdr eth;
	struct iphdr ip;
	__be16 source, dest;
} __attribute__((packed));

INLINE struct headers *parse(struct xdp_md *ctx)
{
	struct headers *h = (void *)(long)ctx->data;
	void *end = (void *)(long)ctx->data_end;

	if ((void *)(&h->eth + 1) > end || h->eth.h_proto != be16(ETH_P_IP))
		return 0;
	if ((void *)(h + 1) > end || h->ip.ihl != 5)
		return 0;
	return h->ip.protocol == IPPROTO_TCP || h->ip.protocol == IPPROTO_UDP ? h : 0;
}

struct traffic {
	__u64 packets, bytes;
};

INLINE void count(void *map, __u32 index, __u64 bytes)
{
	struct traffic *traffic = bpf_map_lookup_elem(map, &index);

	if (traffic) {
		traffic->packets++;
		traffic->bytes += bytes;
	}
}
