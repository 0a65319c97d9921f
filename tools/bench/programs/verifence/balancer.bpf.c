// SPDX-License-Identifier: MIT OR Apache-2.0
/* A load balancer: it keeps each flow on one server, and sends its packets there in a tunnel. */
#include "common.h"

#define SERVERS 12

struct flow {
	__be32 saddr, daddr;
	__be16 source, dest;
	__u32 protocol;
};

MAP(services, HASH, struct flow, __u64, 16);
MAP(flows, HASH, struct flow, __u64, 1024);
MAP(servers, ARRAY, __u32, __u64, SERVERS);
MAP(sent, ARRAY, __u32, struct traffic, SERVERS);

INLINE __u32 choose_server(const struct flow *flow)
{
	__u64 *known = bpf_map_lookup_elem(&flows, flow);
	__u64 server;

	if (known)
		return *known;
	server = ((flow->saddr ^ flow->source) * 0x9e3779b1U >> 16) % SERVERS;
	bpf_map_update_elem(&flows, flow, &server, BPF_ANY);
	return server;
}

INLINE __u16 checksum(const __u16 *words)
{
	__u32 sum = 0;

#pragma unroll
	for (int i = 0; i < sizeof(struct iphdr) / 2; i++)
		sum += words[i];
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

INLINE int encapsulate(struct xdp_md *ctx, const struct flow *flow, __be32 server, __u16 length)
{
	struct ethhdr *eth, *old;
	struct iphdr *ip;

	if (bpf_xdp_adjust_head(ctx, -(int)sizeof(*ip)))
		return XDP_DROP;
	eth = (void *)(long)ctx->data;
	ip = (void *)(eth + 1);
	old = (void *)eth + sizeof(*ip);
	if ((void *)(old + 1) > (void *)(long)ctx->data_end)
		return XDP_DROP;

	__builtin_memcpy(eth->h_dest, old->h_source, ETH_ALEN);
	__builtin_memcpy(eth->h_source, old->h_dest, ETH_ALEN);
	eth->h_proto = be16(ETH_P_IP);
	*ip = (struct iphdr) {
		.version = 4,
		.ihl = 5,
		.tot_len = be16(length + sizeof(*ip)),
		.ttl = 64,
		.protocol = IPPROTO_IPIP,
		.saddr = flow->daddr,
		.daddr = server,
	};
	asm volatile("" ::: "memory");
	ip->check = checksum((void *)ip);
	return XDP_TX;
}

SEC("xdp")
int balancer(struct xdp_md *ctx)
{
	struct headers *h = parse(ctx);
	struct flow flow = {};
	__u64 *address;
	__u32 server;
	__u16 length;

	if (!h)
		return XDP_PASS;
	flow.daddr = h->ip.daddr;
	flow.dest = h->dest;
	flow.protocol = h->ip.protocol;
	if (!bpf_map_lookup_elem(&services, &flow))
		return XDP_PASS;

	flow.saddr = h->ip.saddr;
	flow.source = h->source;
	length = be16(h->ip.tot_len);
	server = choose_server(&flow);
	address = bpf_map_lookup_elem(&servers, &server);
	if (!address)
		return XDP_DROP;
	count(&sent, server, length);
	return encapsulate(ctx, &flow, *address, length);
}
