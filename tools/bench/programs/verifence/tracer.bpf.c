// SPDX-License-Identifier: MIT OR Apache-2.0
/* A tracer: it keeps a histogram of the time between a thread's system calls, and reports each. */
#include "common.h"

#define BUCKETS 27

struct event {
	__u64 thread, gap;
	__u64 call;
	char name[16];
};

MAP(last, HASH, __u64, __u64, 1024);
MAP(histogram, ARRAY, __u32, struct traffic, BUCKETS);

struct {
	int (*type)[BPF_MAP_TYPE_RINGBUF];
	int (*max_entries)[1 << 16];
} events SEC(".maps");

INLINE __u32 bucket(__u64 gap)
{
	__u32 log = 0;

#pragma unroll
	for (int step = 16; step; step /= 2) {
		__u32 shift = gap >> step ? step : 0;

		gap >>= shift;
		log += shift;
	}
	return log < BUCKETS ? log : BUCKETS - 1;
}

/* Returns whether it has reported the call. */
SEC("raw_tp/sys_enter")
int tracer(struct bpf_raw_tracepoint_args *ctx)
{
	struct event event = { .thread = bpf_get_current_pid_tgid(), .call = ctx->args[1] };
	__u64 now = bpf_ktime_get_ns(), *before = bpf_map_lookup_elem(&last, &event.thread);

	if (!before) {
		bpf_map_update_elem(&last, &event.thread, &now, BPF_ANY);
		return 0;
	}
	event.gap = now - *before;
	*before = now;
	count(&histogram, bucket(event.gap), event.gap);
	bpf_get_current_comm(event.name, sizeof(event.name));
	return !bpf_ringbuf_output(&events, &event, sizeof(event), 0);
}
