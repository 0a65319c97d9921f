/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A task's cache. Only that task touches it, in task context and with fetches
 * paused, so neither an interrupt nor a fault handler finds it half changed.
 */
#ifndef _SECURITY_SAFEFETCH_CACHE_H
#define _SECURITY_SAFEFETCH_CACHE_H

#include <linux/atomic.h>
#include <linux/rbtree_types.h>
#include <linux/safefetch.h>
#include <linux/sizes.h>

/* From this size on, a payload is worth a pin or a seal rather than a copy. */
#define SAFEFETCH_BULK		512
/* A scope pins no more than this, so that a long write lets go of its pages. */
#define SAFEFETCH_MAX_PINNED	SZ_1M
/* The cache and the first buffer of each region share a page. */
#define SAFEFETCH_HEAD_META	1536
#define SAFEFETCH_HEAD_DATA	2048

/* Return addresses, starting in the function that fetched. */
struct safefetch_site {
	unsigned long ip[4];
};

/**
 * struct safefetch_range - Bytes that the scope has fetched
 * @start: The untagged address of the first.
 * @end: The address after the last. Ranges do not overlap.
 * @next: The range at the next higher address.
 * @data: The bytes, or a seal if they were not kept.
 * @node: In the tree, if there is one.
 * @site: Who fetched them, if the cache has sites.
 */
struct safefetch_range {
	unsigned long start;
	unsigned long end;
	struct safefetch_range *next;
	u8 *data;
	struct rb_node node;
	struct safefetch_site site[];
};

/* Fetching a sealed range fails, except to retry a copy to the page cache. */
#define SAFEFETCH_SEAL			((u8 *)1)
#define SAFEFETCH_SEAL_PAGE_CACHE	((u8 *)2)

static inline bool safefetch_is_seal(const u8 *data)
{
	return (unsigned long)data <= (unsigned long)SAFEFETCH_SEAL_PAGE_CACHE;
}

/* A reference to a folio that some range's data points into. */
struct safefetch_pin {
	struct safefetch_pin *next;
	struct folio *folio;
	struct obj_cgroup *charged;
};

/* The free part of a region's newest buffer. */
struct safefetch_region {
	u8 *pos;
	u8 *end;
};

/* What the tracepoints report. */
struct safefetch_stats {
	int nr;
	bool compat;
	size_t fetches;		/* calls of a primitive */
	size_t refetches;	/* those that met an earlier one */
	size_t bytes;		/* what all of them returned */
	size_t copied;		/* bytes that were copied a second time */
	size_t memory;		/* the head and the buffers */
	size_t pinned;
};

/**
 * struct safefetch_cache - The fetches of the current scope
 * @finger: The range that was last added or found, where searches start.
 * @nr_ranges: The length of the list.
 * @meta: The region of ranges and pins.
 * @data: The region of fetched bytes.
 * @tree: Indexes the list once that is long, or is empty.
 * @buffers: The regions' other buffers, linked through their first words.
 * @pins: The newest pin.
 * @pin_addr: An address in its folio.
 * @pin_size: The size of that folio, or 0.
 * @allocated: Bytes in @buffers.
 * @pinned: Bytes in @pins.
 * @no_data: An allocation for @data has failed, and is not tried again.
 * @has_sites: Each range is followed by its site.
 * @site: The site of the fetch in progress, if @has_sites.
 * @stats: Valid in a watched scope.
 * @head_meta: The first buffer of @meta.
 * @head_data: The first buffer of @data.
 * @list: An empty range at 0. The list ends in safefetch_list_end.
 *
 * Most scopes end without touching the cache: the next one's first fetch resets
 * @finger, @nr_ranges, @list and the regions' positions. Whatever changes another
 * field sets SAFEFETCH_GROWN, and safefetch_release() restores it.
 */
struct safefetch_cache {
	struct safefetch_range *finger;
	unsigned int nr_ranges;
	struct safefetch_region meta;
	struct safefetch_region data;

	struct rb_root tree;
	void **buffers;
	struct safefetch_pin *pins;
	unsigned long pin_addr;
	size_t pin_size;
	size_t allocated;
	size_t pinned;
	bool no_data;
	bool has_sites;
	struct safefetch_site site;
	struct safefetch_stats stats;

	u8 head_meta[SAFEFETCH_HEAD_META] __aligned(sizeof(long));
	u8 head_data[SAFEFETCH_HEAD_DATA];
	struct safefetch_range list;
};

/* control.c */
extern bool safefetch_detect;
extern unsigned int safefetch_limit_kb;
extern unsigned int safefetch_tree_threshold;
extern unsigned int safefetch_zero_copy;
extern atomic_long_t safefetch_nr_sealed, safefetch_nr_refused, safefetch_nr_changed;

/* cache.c */
extern struct safefetch_range safefetch_list_end;
struct safefetch_range *safefetch_search(struct safefetch_cache *cache, unsigned long addr);
void safefetch_index(struct safefetch_cache *cache, struct safefetch_range *prev);
void safefetch_defragment(struct safefetch_cache *cache, unsigned long addr, size_t size);

/* memory.c */
struct safefetch_cache *safefetch_alloc(void);
bool safefetch_grow(struct safefetch_cache *cache, struct safefetch_region *region);
bool safefetch_charge(struct safefetch_pin *pin);
void safefetch_release(struct safefetch_cache *cache);

/* watch.c */
int safefetch_watch(void);
void safefetch_unwatch(void);
void safefetch_watch_open(struct safefetch_cache *cache);
void safefetch_watch_site(struct safefetch_cache *cache, unsigned long ip);
void safefetch_watch_hit(struct safefetch_cache *cache, const struct safefetch_range *range,
			 const u8 __user *src, unsigned long addr, size_t size);

/* fetch.c */
size_t safefetch_fetch(u8 *dst, const u8 __user *src, size_t size, unsigned long ip);

static __always_inline size_t safefetch_room(const struct safefetch_region *region)
{
	return region->end - region->pos;
}

/* The most that one fetch into a gap takes from the region of metadata. */
#define SAFEFETCH_META_STEP \
	(sizeof(struct safefetch_range) + sizeof(struct safefetch_site) + sizeof(struct safefetch_pin))

static __always_inline void safefetch_reset(struct safefetch_cache *cache)
{
	cache->finger = &cache->list;
	cache->list.next = &safefetch_list_end;
	cache->nr_ranges = 0;
	cache->meta.pos = cache->head_meta;
	cache->data.pos = cache->head_data;
}

/* Find, in the list, the last range that starts at or below @addr. */
static __always_inline struct safefetch_range *
safefetch_walk(struct safefetch_cache *cache, unsigned long addr)
{
	struct safefetch_range *range = cache->finger;

	if (range->start > addr)
		range = &cache->list;
	/* Unlike "<= addr", this never passes the end of the list. */
	while (range->next->start < addr + 1)
		range = range->next;
	return range;
}

/* Whether @size bytes at @addr, kept at @data, can become the tail of @prev. */
static __always_inline bool safefetch_continues(const struct safefetch_range *prev,
						unsigned long addr, const u8 *data)
{
	return prev->end == addr &&
	       data == prev->data + (safefetch_is_seal(prev->data) ? 0 : addr - prev->start);
}

/* Put a range after @prev in the list. The region of metadata has room. */
static __always_inline struct safefetch_range *
safefetch_link(struct safefetch_cache *cache, struct safefetch_range *prev,
	       unsigned long addr, size_t size, u8 *data)
{
	struct safefetch_range *range = (struct safefetch_range *)cache->meta.pos;

	cache->meta.pos += sizeof(*range);
	cache->nr_ranges++;
	cache->finger = range;
	range->start = addr;
	range->end = addr + size;
	range->data = data;
	range->next = prev->next;
	prev->next = range;
	return range;
}

/* The same, or let @prev grow. For a cache with neither tree nor sites. */
static __always_inline void safefetch_add(struct safefetch_cache *cache,
					  struct safefetch_range *prev,
					  unsigned long addr, size_t size, u8 *data)
{
	if (safefetch_continues(prev, addr, data))
		prev->end += size;
	else
		safefetch_link(cache, prev, addr, size, data);
}

#endif /* _SECURITY_SAFEFETCH_CACHE_H */
