// SPDX-License-Identifier: MIT OR Apache-2.0
/* A packet filter: it drops by source address and by port, and counts its verdicts. */
#include "common.h"

MAP(sources, HASH, __u64, __u64, 1024);
MAP(ports, ARRAY, __u32, __u64, 1024);
MAP(verdicts, ARRAY, __u32, struct traffic, XDP_REDIRECT + 1);

INLINE int is_blocked(const struct headers *h)
{
	__u64 source = h->ip.saddr, *rule;
	__u32 port = be16(h->dest);

	rule = bpf_map_lookup_elem(&sources, &source);
	if (!rule)
		rule = bpf_map_lookup_elem(&ports, &port);
	return rule && *rule;
}

SEC("xdp")
int filter(struct xdp_md *ctx)
{
	struct headers *h = parse(ctx);
	int verdict = h && is_blocked(h) ? XDP_DROP : XDP_PASS;

	count(&verdicts, verdict, h ? be16(h->ip.tot_len) : 0);
	return verdict;
}
