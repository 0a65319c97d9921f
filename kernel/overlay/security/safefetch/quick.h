/* SPDX-License-Identifier: GPL-2.0-only */
/* The common fetch: it is small, meets no earlier one, and fits in the cache's head. */
#ifndef _SECURITY_SAFEFETCH_QUICK_H
#define _SECURITY_SAFEFETCH_QUICK_H

#include "cache.h"

/*
 * If this is such a fetch, return the range that it goes after. The region of
 * data then has room for SAFEFETCH_BULK bytes, which @size must not exceed.
 */
static __always_inline struct safefetch_range *quick_gap(struct safefetch_cache *cache,
							 unsigned long addr, size_t size)
{
	unsigned int state = safefetch_state() & ~(SAFEFETCH_PAYLOAD | SAFEFETCH_REVERTED);
	struct safefetch_range *prev;

	if (unlikely(!in_task()))
		return NULL;

	if (state == SAFEFETCH_ARMED && likely(cache)) {
		safefetch_reset(cache);
		safefetch_state() |= SAFEFETCH_USED;
		return &cache->list;
	}

	if (unlikely(state != (SAFEFETCH_ARMED | SAFEFETCH_USED) ||
		     cache->nr_ranges > READ_ONCE(safefetch_tree_threshold) ||
		     safefetch_room(&cache->meta) < sizeof(*prev) ||
		     safefetch_room(&cache->data) < SAFEFETCH_BULK))
		return NULL;

	prev = safefetch_walk(cache, addr);
	return prev->end <= addr && size <= prev->next->start - addr ? prev : NULL;
}

/* Keep the @size bytes that were put at the start of the data region's free part. */
static __always_inline void quick_record(struct safefetch_cache *cache,
					 struct safefetch_range *prev,
					 unsigned long addr, size_t size)
{
	u8 *data = cache->data.pos;

	cache->data.pos += size;
	if (safefetch_continues(prev, addr, data))
		prev->end += size;
	else
		safefetch_link(cache, prev, addr, size, data);
}

#endif /* _SECURITY_SAFEFETCH_QUICK_H */
