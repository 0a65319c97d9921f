// SPDX-License-Identifier: MIT OR Apache-2.0
/* The producer's side of src/ring.rs. */
#include <limen/sbpf/ring.h>

struct batch {
	uint64_t size;
	uint8_t records[];
};

long push(struct sbpf_ring *ring, struct batch *batch)
{
	return sbpf_ring_push(ring, sbpf_ring_capacity(), batch->records, batch->size);
}
