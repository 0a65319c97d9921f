// SPDX-License-Identifier: MIT OR Apache-2.0
/* The programs of src/slots.rs. */
#include <limen/sbpf/program.h>

#define STATFS_WORDS 15
/* Up to here, a copy does not pay for a call. */
#define SHORT 256

struct argument {
	uint64_t len;
	uint8_t bytes[SBPF_SLOT_SIZE];
};

SBPF_INLINE void copy_words(void *to, const void *from, const int count)
{
#pragma unroll
	for (int i = 0; i < count; i++)
		((volatile uint64_t *)to)[i] = ((const uint64_t *)from)[i];
}

/* Copies the argument, and up to 32 bytes that follow it. */
uint64_t put_argument(struct sbpf_slots *slots, struct argument *argument)
{
	uint64_t len = argument->len;
	struct sbpf_view view;

#pragma unroll
	for (int at = 0; at < SHORT; at += 32) {
		copy_words(slots->args + at, argument->bytes + at, 4);
		if (len <= at + 32)
			return 0;
	}
	if (len > SBPF_SLOT_SIZE)
		return -SBPF_EMSGSIZE;
	return sbpf_view(&view, slots->args, SBPF_SLOT_SIZE) ?:
	       sbpf_write(&view, 0, argument->bytes, len);
}

uint64_t get_statfs(struct sbpf_slots *slots, void *result)
{
	copy_words(result, slots->ret, STATFS_WORDS);
	return 0;
}
