// SPDX-License-Identifier: MIT OR Apache-2.0
/* The kernel's side of the ring benchmark: add up as many as 256 ints. */
#include <limen/sbpf/ring.h>

SBPF_INLINE long add(const void *record, uint64_t len, void *sum)
{
	if (len < sizeof(uint32_t))
		return 1;
	*(uint64_t *)sum += SBPF_READ_ONCE(*(const uint32_t *)record);
	return 0;
}

uint64_t sum(struct sbpf_ring *ring)
{
	uint64_t sum = 0;

	sbpf_ring_drain(ring, sbpf_ring_capacity(), 256, add, &sum);
	return sum;
}
