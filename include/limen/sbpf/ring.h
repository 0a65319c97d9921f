/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * A ring from user space to BPF in the kernel, for SBPF programs and any other BPF.
 *
 * A record is a 32-bit length, that many bytes, and padding to a multiple of four.
 * The data area is twice the capacity. What wraps around is written both past the
 * end and at the start, so each record is in one piece wherever it begins.
 */
#ifndef LIMEN_SBPF_RING_H
#define LIMEN_SBPF_RING_H

#include <limen/sbpf/program.h>

struct sbpf_ring {
	/* Bytes ever pushed. Only the producer writes it. */
	uint64_t head;
	/* Bytes ever drained. Only the holder of @draining writes it. */
	uint64_t tail __attribute__((aligned(64)));
	uint64_t draining;
	uint8_t data[] __attribute__((aligned(64)));
};

/* In an SBPF program, the capacity of the ring that is its region. */
SBPF_INLINE uint64_t sbpf_ring_capacity(void)
{
	return (sbpf_region_size() - sizeof(struct sbpf_ring)) / 2;
}

/*
 * Appends @size bytes of whole records, all or none. Returns 0, -SBPF_EAGAIN if the
 * ring is too full, -SBPF_EMSGSIZE if it is too small, or -SBPF_EBADMSG if it is damaged.
 */
SBPF_INLINE long sbpf_ring_push(struct sbpf_ring *ring, uint64_t capacity, const void *records,
				uint64_t size)
{
	uint64_t head = SBPF_READ_ONCE(ring->head);
	uint64_t used = head - SBPF_READ_ONCE(ring->tail);
	uint64_t at = head & (capacity - 1), spill;
	struct sbpf_view data;

	sbpf_opaque(size);
	if (size > capacity)
		return -SBPF_EMSGSIZE;
	if (used > capacity)
		return -SBPF_EBADMSG;
	if (used + size > capacity)
		return -SBPF_EAGAIN;

	/* The call also keeps the writes behind the load of the tail, which freed the space. */
	if (sbpf_view(&data, ring->data, 2 * capacity) || sbpf_write(&data, at, records, size))
		return -SBPF_EBADMSG;
	/* If nothing went past the end, this is huge. */
	spill = at + size - capacity;
	sbpf_opaque(spill);
	if (spill <= capacity && sbpf_write(&data, 0, ring->data + capacity, spill))
		return -SBPF_EBADMSG;

	/* The consumer must see the records before the head that covers them. */
	sbpf_barrier();
	SBPF_WRITE_ONCE(ring->head, head + size);
	return 0;
}

/*
 * Takes one record. Its bytes are still in the region, where user space can change them:
 * read each once. Any result but 0 ends the drain and leaves this record in the ring.
 */
typedef long (*sbpf_ring_fn)(const void *record, uint64_t len, void *arg);

/*
 * Gives up to @max records to @fn. @max is a constant of a few hundred at most, as the
 * loop is unrolled. Returns how many were taken, -SBPF_EBUSY during another drain, or
 * -SBPF_EBADMSG if the next record is damaged.
 */
SBPF_INLINE long sbpf_ring_drain(struct sbpf_ring *ring, uint64_t capacity, const long max,
				 sbpf_ring_fn fn, void *arg)
{
	uint64_t head, tail;
	long taken, err = 0;

	if (__sync_lock_test_and_set(&ring->draining, 1))
		return -SBPF_EBUSY;
	tail = SBPF_READ_ONCE(ring->tail);
	head = SBPF_READ_ONCE(ring->head);
	/* Records are read after the head that covers them; see sbpf_ring_push(). */
	sbpf_barrier();

	/* Without CAP_PERFMON, the verifier would follow a mispredicted loop for ever. */
#pragma unroll
	for (taken = 0; taken < max; taken++) {
		const uint8_t *record = &ring->data[(capacity - 4) & tail];
		uint64_t len, size;

		/* If the compiler merges this test with the last, it loses the count. */
		sbpf_opaque(tail);
		if (tail == head)
			break;
		len = SBPF_READ_ONCE(*(const uint32_t *)record);
		sbpf_opaque(len);
		size = (len + 7) & ~3ULL;
		if (len > capacity - 4 || size > head - tail || head - tail > capacity) {
			err = -SBPF_EBADMSG;
			break;
		}
		if (fn(record + 4, len, arg))
			break;
		tail += size;
	}

	/* The producer may reuse the space only when we have read it. */
	sbpf_barrier();
	SBPF_WRITE_ONCE(ring->tail, tail);
	SBPF_WRITE_ONCE(ring->draining, 0);
	return taken ?: err;
}

#endif /* LIMEN_SBPF_RING_H */
