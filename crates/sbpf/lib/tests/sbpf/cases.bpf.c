// SPDX-License-Identifier: MIT OR Apache-2.0
/* The programs of the tests. */
#include <limen/sbpf/predictor.h>
#include <limen/sbpf/ring.h>

#define NOINLINE __attribute__((noinline))

uint64_t count_up(uint64_t *region)
{
	return ++*region;
}

uint64_t last_bytes(uint8_t *region, uint8_t *io)
{
	return region[sbpf_region_size() - 1] = io[sbpf_io_size() - 1];
}

uint64_t past_the_region(uint8_t *region)
{
	return region[sbpf_region_size()];
}

uint64_t past_io(uint8_t *region, uint8_t *io)
{
	return io[sbpf_io_size()];
}

uint64_t unchecked_index(uint8_t *region, uint32_t *io)
{
	return region[*io];
}

uint64_t endless(volatile uint64_t *region)
{
	while (*region)
		;
	return 0;
}

static uint64_t variable;

uint64_t uses_variable(void)
{
	return ++variable;
}

uint64_t asks_the_time(void)
{
	return ((uint64_t (*)(void))5)();
}

static NOINLINE uint64_t overwrite_own_frame(uint64_t value)
{
	volatile uint64_t words[8];

	for (int i = 0; i < 8; i++)
		words[i] = ~value;
	return words[7];
}

/* Returns 50 * *io. Its frame is larger than what uBPF gives a function by default. */
uint64_t large_frame(void *region, uint64_t *io)
{
	volatile uint64_t words[50];
	uint64_t sum;

	for (int i = 0; i < 50; i++)
		words[i] = *io;
	sum = overwrite_own_frame(*io) + *io + 1;
	for (int i = 0; i < 50; i++)
		sum += words[i];
	return sum;
}

struct vectors {
	uint64_t offset;
	uint8_t first[3], second[5], third[6], fourth[2];
};

/* Writes two pieces at the offset, and reads them back as two others. */
long vectors(void *region, struct vectors *io)
{
	struct sbpf_iovec out[] = { { io->first, 3 }, { io->second, 5 } };
	struct sbpf_iovec in[] = { { io->third, 6 }, { io->fourth, 2 } };
	struct sbpf_view view;

	return sbpf_view(&view, region, sbpf_region_size()) ?:
	       sbpf_writev(&view, io->offset, out, 2) ?: sbpf_readv(&view, io->offset, in, 2);
}

#define MAX_RECORD 1020

struct record {
	uint64_t len;
	uint8_t bytes[MAX_RECORD];
};

SBPF_INLINE long copy_out(const void *bytes, uint64_t len, void *arg)
{
	struct record *record = arg;
	struct sbpf_view view;

	record->len = len;
	return sbpf_view(&view, record->bytes, sbpf_io_size() - 8) ?:
	       sbpf_write(&view, 0, bytes, len);
}

long take_one(struct sbpf_ring *ring, struct record *record)
{
	return sbpf_ring_drain(ring, sbpf_ring_capacity(), 1, copy_out, record);
}

/* Takes a record only if it holds the next number. */
SBPF_INLINE long in_order(const void *bytes, uint64_t len, void *arg)
{
	uint32_t *next = arg;

	if (len < 4 || SBPF_READ_ONCE(*(const uint32_t *)bytes) != *next)
		return 1;
	++*next;
	return 0;
}

long take_in_order(struct sbpf_ring *ring, uint32_t *next)
{
	return sbpf_ring_drain(ring, sbpf_ring_capacity(), 32, in_order, next);
}

/* A kernel program of the user's own, which learns "no" and returns the new score. */
int64_t learn_no(struct sbpf_model *model, uint64_t *features)
{
	sbpf_update(model, features, 2, 0);
	return sbpf_predict(model, features, 2);
}

/* Counts its runs in the last word of a thread's slots. */
uint64_t count_in_slots(struct sbpf_slots *slots)
{
	return ++*(uint64_t *)&slots->ret[SBPF_SLOT_SIZE - 8];
}
