/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The common fetch: it is small, meets no earlier one, and fits in the cache's
 * head. Most are also the first of their scope, which takes no search at all.
 */
#ifndef _SECURITY_SAFEFETCH_QUICK_H
#define _SECURITY_SAFEFETCH_QUICK_H

#include "cache.h"

static __always_inline bool state_is(unsigned int state, unsigned int ignored)
{
	ignored |= SAFEFETCH_PAYLOAD | SAFEFETCH_REVERTED;
	return (safefetch_state() & ~ignored) == state && likely(in_task());
}

static __always_inline bool quick_is_first(const struct safefetch_cache *cache)
{
	return state_is(SAFEFETCH_ARMED, 0) && likely(cache);
}

/* Start the cache with the @size bytes that were put in its head. */
static __always_inline void quick_record_first(struct safefetch_cache *cache, unsigned long addr,
					       size_t size)
{
	safefetch_reset(cache);
	safefetch_link(cache, &cache->list, addr, size, cache->head_data);
	cache->data.pos += size;
}

/*
 * Whether a later fetch is a common one. Then it goes after *@prev, and the
 * region of data has room for SAFEFETCH_BULK bytes, which bounds @size.
 */
static __always_inline bool quick_gap(struct safefetch_cache *cache, unsigned long addr,
				      size_t size, struct safefetch_range **prev)
{
	if (unlikely(!state_is(SAFEFETCH_ARMED | SAFEFETCH_USED, 0) ||
		     cache->nr_ranges > READ_ONCE(safefetch_tree_threshold) ||
		     cache->meta.pos > cache->head_meta + SAFEFETCH_HEAD_META - sizeof(**prev) ||
		     cache->data.pos > cache->head_data + SAFEFETCH_HEAD_DATA - SAFEFETCH_BULK))
		return false;

	*prev = safefetch_walk(cache, addr);
	return (*prev)->end <= addr && size <= (*prev)->next->start - addr;
}

/* Keep the @size bytes that were put at the start of the data region's free part. */
static __always_inline void quick_record(struct safefetch_cache *cache,
					 struct safefetch_range *prev,
					 unsigned long addr, size_t size)
{
	u8 *data = cache->data.pos;

	cache->data.pos += size;
	safefetch_add(cache, prev, addr, size, data);
}

#endif /* _SECURITY_SAFEFETCH_QUICK_H */
