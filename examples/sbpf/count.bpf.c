// SPDX-License-Identifier: MIT OR Apache-2.0
/* The kernel's side of the ring examples: count records and their bytes. */
#include <limen/sbpf/ring.h>

struct totals {
	uint64_t records;
	uint64_t bytes;
};

SBPF_INLINE long add(const void *record, uint64_t len, void *arg)
{
	struct totals *totals = arg;

	totals->records++;
	totals->bytes += len;
	return 0;
}

long count(struct sbpf_ring *ring, struct totals *totals)
{
	return sbpf_ring_drain(ring, sbpf_ring_capacity(), 64, add, totals);
}
