// SPDX-License-Identifier: MIT OR Apache-2.0
#include <linux/bpf.h>

__attribute__((section("xdp"))) int filter(struct xdp_md *ctx)
{
	unsigned char *data = (void *)(long)ctx->data;

#ifndef UNCHECKED
	if (data + 24 > (unsigned char *)(long)ctx->data_end)
		return XDP_PASS;
#endif
	return data[23] == 17 ? XDP_DROP : XDP_PASS;
}

__attribute__((section("license"))) char _license[] = "GPL";
