// SPDX-License-Identifier: GPL-2.0-only
/*
 * Replays of bytes that user memory no longer holds.
 *
 * The second fetch may be the use of a checked value, which must not see the change,
 * or a poll, which would wait for ever if it did not. Nothing here can tell the two
 * apart, so both get the old bytes, and the call is brought to an end instead:
 *
 * - It is interrupted, as by a signal that has no handler. A loop that waits
 *   interruptibly returns, and the call starts again in a new scope.
 * - A loop that takes no notice and goes on fetching gets -EFAULT before long.
 *
 * User space could cause either at any time, with kill() and munmap().
 */
#include <linux/minmax.h>
#include <linux/nospec.h>
#include <linux/sched/signal.h>
#include <linux/string.h>

#include "cache.h"

/* Far more than a call needs that checks its arguments and then uses them. */
#define MAX_STALE	1000

/* Returns 0 if user memory holds the bytes at @kept, -ESTALE if it holds others, or -EFAULT. */
int safefetch_compare(const u8 *kept, const u8 __user *src, size_t size)
{
	u8 now[64] __uninitialized;
	size_t done, n;
	int err = 0;

	/* As in hit(), only branches have bounded the offset of @kept. */
	barrier_nospec();
	for (done = 0; done < size && !err; done += n) {
		n = safefetch_read(now, src + done, min(size - done, sizeof(now)));
		if (!n)
			err = -EFAULT;
		else if (memcmp(now, kept + done, n))
			err = -ESTALE;
	}
	memzero_explicit(now, sizeof(now));
	return err;
}

/* Whether @size bytes at @kept may be replayed for @src, in what may be a poll. */
bool safefetch_check_replay(struct safefetch_cache *cache, const u8 *kept, const u8 __user *src,
			    size_t size)
{
	int err = safefetch_compare(kept, src, size);

	/* Unmapping ends a poll too, but a page that is merely not present says nothing. */
	if (!err || (err == -EFAULT && faulthandler_disabled()))
		return true;

	safefetch_state() |= SAFEFETCH_GROWN;
	if (cache->nr_stale == MAX_STALE)
		return false;
	if (!cache->nr_stale++)
		atomic_long_inc(&safefetch_nr_interrupted);

	/* Nothing would clear the flag of a kernel thread. */
	if (!(current->flags & PF_KTHREAD))
		set_notify_signal(current);
	return true;
}
