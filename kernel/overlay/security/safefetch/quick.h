/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The common fetch: it is small, meets no earlier one, and fits in the cache's head.
 *
 * While a scope has made only such fetches, its cache is just a log. The ranges in the
 * head have a start and an end and nothing else, and their bytes follow each other in
 * the same order. Any other fetch first calls safefetch_list_log().
 */
#ifndef _SECURITY_SAFEFETCH_QUICK_H
#define _SECURITY_SAFEFETCH_QUICK_H

#include "cache.h"

/* What matters only to large fetches and to hits. */
#define QUICK_IGNORED \
	(SAFEFETCH_PAYLOAD | SAFEFETCH_REVERTED | SAFEFETCH_COMPARED | SAFEFETCH_REPEATS)

#define QUICK_EMPTY	SAFEFETCH_ARMED
#define QUICK_LOG	(SAFEFETCH_ARMED | SAFEFETCH_USED)
#define QUICK_LIST	(SAFEFETCH_ARMED | SAFEFETCH_USED | SAFEFETCH_LISTED)

/* The state, as far as the quick paths care. An interrupt is in no scope. */
static __always_inline unsigned int quick_state(void)
{
	return likely(in_task()) ? safefetch_state() & ~QUICK_IGNORED : 0;
}

static __always_inline struct safefetch_range *log_last(struct safefetch_cache *cache)
{
	return (struct safefetch_range *)cache->meta.pos - 1;
}

/* Start the log with @size bytes. The caller sets SAFEFETCH_USED. Returns their place. */
static __always_inline u8 *log_start(struct safefetch_cache *cache, unsigned long addr, size_t size)
{
	struct safefetch_range *first = (struct safefetch_range *)cache->head_meta;

	first->start = addr;
	first->end = addr + size;
	cache->meta.pos = (u8 *)(first + 1);
	cache->data.pos = cache->head_data + size;
	return cache->head_data;
}

/* Whether a fetch of less than SAFEFETCH_BULK bytes fits in the log, and meets nothing there. */
static __always_inline bool log_admits(struct safefetch_cache *cache, unsigned long addr,
				       size_t size)
{
	struct safefetch_range *range = (struct safefetch_range *)cache->head_meta;

	if (unlikely(cache->meta.pos > cache->head_meta + SAFEFETCH_HEAD_META - sizeof(*range) ||
		     cache->data.pos > cache->head_data + SAFEFETCH_HEAD_DATA - SAFEFETCH_BULK))
		return false;
	do {
		if (addr < range->end && unlikely(range->start < addr + size))
			return false;
		range++;
	} while ((u8 *)range < cache->meta.pos);
	return true;
}

/* Returns the place for the bytes. */
static __always_inline u8 *log_append(struct safefetch_cache *cache, unsigned long addr,
				      size_t size)
{
	struct safefetch_range *last = log_last(cache);
	u8 *data = cache->data.pos;

	if (last->end != addr) {
		last++;
		last->start = addr;
		cache->meta.pos = (u8 *)(last + 1);
	}
	last->end = addr + size;
	cache->data.pos = data + size;
	return data;
}

#endif /* _SECURITY_SAFEFETCH_QUICK_H */
