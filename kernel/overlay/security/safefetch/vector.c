// SPDX-License-Identifier: GPL-2.0-only
/* A vector that names no byte twice is as good as one buffer: its payload need not be kept. */
#include <linux/minmax.h>
#include <linux/uio.h>

#include "cache.h"

/* With more scattered segments, comparing them costs more than copying them twice. */
#define MAX_SCATTERED	256

static unsigned long start_of(const struct iovec *segment)
{
	return (unsigned long)untagged_addr(segment->iov_base);
}

/* Small segments are kept in any case, and often repeat a separator. */
static bool overlap(const struct iovec *a, const struct iovec *b)
{
	return start_of(a) < start_of(b) + b->iov_len && start_of(b) < start_of(a) + a->iov_len &&
	       max(a->iov_len, b->iov_len) >= SAFEFETCH_BULK;
}

static bool may_repeat(const struct iovec *segments, unsigned long count)
{
	unsigned long low = ULONG_MAX, high = 0, i, j;

	for (i = 0; i < count; i++) {
		unsigned long start = start_of(&segments[i]), end = start + segments[i].iov_len;

		/* Most vectors ascend or descend, and never come here. */
		if (start < high && end > low) {
			if (i > MAX_SCATTERED)
				return true;
			for (j = 0; j < i; j++)
				if (overlap(&segments[i], &segments[j]))
					return true;
		}
		low = min(low, start);
		high = max(high, end);
	}
	return false;
}

/* A scope writes from one vector, so this is done once. */
void safefetch_compare_segments(const struct iov_iter *iter)
{
	if (!__safefetch_active())
		return;

	safefetch_state() |= SAFEFETCH_COMPARED;
	if (may_repeat(iter_iov(iter), iter->nr_segs))
		safefetch_state() |= SAFEFETCH_REPEATS;
}
