// SPDX-License-Identifier: GPL-2.0-only
/*
 * Ranges that a scope cannot afford to keep, and of which it keeps a digest. Such
 * a range can be fetched again for as long as user memory holds the same bytes, so
 * only a program that changes them can tell.
 *
 * Each lies within one page of user memory. The one that was used last is open: its
 * bytes are in the window, at their offset in that page. So small fetches that follow
 * each other share a range, and are hashed once. And a loop that faults in the bytes
 * it wants has faulted in all that safefetch_reopen() reads.
 */
#include <linux/minmax.h>
#include <linux/mm.h>
#include <linux/nospec.h>
#include <linux/once.h>
#include <linux/random.h>
#include <linux/siphash.h>
#include <linux/string.h>

#include "cache.h"

/* User space sees neither the key nor a digest, and so cannot look for a collision. */
static u64 digest(const u8 *data, const struct safefetch_range *range)
{
	static siphash_aligned_key_t key;

	get_random_once(&key, sizeof(key));
	return siphash(data, range->end - range->start, &key);
}

static void close_window(struct safefetch_cache *cache)
{
	struct safefetch_range *range = cache->open;

	if (range) {
		range->digest = digest(range->data, range);
		range->data = SAFEFETCH_SEAL_DIGEST;
		cache->open = NULL;
	}
}

/* Fetch some of @size bytes in the gap after @prev, through the window. Returns how many. */
size_t safefetch_digest_miss(struct safefetch_cache *cache, struct safefetch_range *prev,
			     u8 *dst, const u8 __user *src, unsigned long addr, size_t size)
{
	u8 *data = cache->window + offset_in_page(addr);

	/* Fetches from different sites may not share a range. */
	if (prev != cache->open || !safefetch_continues(prev, addr, data) || cache->has_sites)
		close_window(cache);

	size = safefetch_read(data, src, min(size, PAGE_SIZE - offset_in_page(addr)));
	if (!size)
		return 0;
	memcpy(dst, data, size);
	cache->stats.copied += size;

	if (cache->open) {
		prev->end += size;
	} else {
		safefetch_insert(cache, prev, addr, size, data);
		cache->open = prev->next;
		atomic_long_inc(&safefetch_nr_sealed);
	}
	return size;
}

/*
 * Read the bytes of @range into the window again. @src is the address of one of them.
 * Returns 0, -EFAULT if they cannot be read now, or -ESTALE if they have changed.
 */
int safefetch_reopen(struct safefetch_cache *cache, struct safefetch_range *range,
		     const u8 __user *src)
{
	size_t offset = offset_in_page(range->start);
	u8 *data = cache->window + offset;

	close_window(cache);
	/* Only a branch has said that @range has a digest, and so fits in the window. */
	barrier_nospec();
	if (raw_copy_from_user_live(data, src - offset_in_page(src) + offset,
				    range->end - range->start))
		return -EFAULT;
	if (digest(data, range) != range->digest)
		return -ESTALE;

	range->data = data;
	cache->open = range;
	return 0;
}
