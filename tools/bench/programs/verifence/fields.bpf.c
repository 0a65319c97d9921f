// SPDX-License-Identifier: MIT OR Apache-2.0
/* Each program reads one field, so its translation shows where the kernel really keeps that. */
#include "common.h"

#define FIELD(kind, type, field)			\
	SEC(#kind) int kind##_##field(struct type *ctx)	\
	{						\
		(void)*(volatile __u32 *)&ctx->field;	\
		return 0;				\
	}

FIELD(xdp, xdp_md, data)
FIELD(xdp, xdp_md, data_end)
FIELD(xdp, xdp_md, data_meta)
FIELD(tc, __sk_buff, data)
FIELD(tc, __sk_buff, data_end)
FIELD(tc, __sk_buff, data_meta)
FIELD(tc, __sk_buff, len)
FIELD(tc, __sk_buff, protocol)
