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
#include <linux/uaccess.h>

/* A bit of the task's state that only the cache knows: it is more than a log. See quick.h. */
#define SAFEFETCH_LISTED	BIT(15)

/* Any scope may hold this much. For more, see safefetch_allowance(). */
#define SAFEFETCH_MIN_ALLOWANCE	SZ_64K
/* The cache and the first buffer of each region share a page. */
#define SAFEFETCH_HEAD_META	1536
#define SAFEFETCH_HEAD_DATA	2048

/* Return addresses, starting in the function that fetched. */
struct safefetch_site {
	unsigned long ip[4];
};

/* Bytes that the scope has fetched, by untagged address. Ranges do not overlap. */
struct safefetch_range {
	unsigned long start, end;
	struct safefetch_range *next;	/* at the next higher address */
	u8 *data;			/* the bytes, or a seal if they were not kept */
	u64 digest;			/* of the bytes, under SAFEFETCH_SEAL_DIGEST */
	struct rb_node node;		/* if there is a tree */
	struct safefetch_site site[];	/* who fetched them, if the cache has sites */
};

/* Fetching a sealed range again fails, */
#define SAFEFETCH_SEAL		((u8 *)1)
/* or fails unless it is as a payload that repeats or is retried, */
#define SAFEFETCH_SEAL_PAYLOAD	((u8 *)2)
/* or fails if the bytes have changed. */
#define SAFEFETCH_SEAL_DIGEST	((u8 *)3)

static inline bool safefetch_is_seal(const u8 *data)
{
	return (unsigned long)data <= (unsigned long)SAFEFETCH_SEAL_DIGEST;
}

/* A reference to a folio that some range's data points into. */
struct safefetch_pin {
	struct safefetch_pin *next;
	struct folio *folio;
	struct obj_cgroup *charged;
};

/* The free part of a region's newest buffer. */
struct safefetch_region {
	u8 *pos, *end;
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

/*
 * The fetches of the current scope. Most scopes end by wiping their bytes, and the
 * next one sets the fields of safefetch_reset() as it needs them. Whatever changes
 * another field sets SAFEFETCH_GROWN, and the end of the scope restores it.
 */
struct safefetch_cache {
	struct safefetch_range *finger;	/* last added or found; searches start here */
	unsigned int nr_ranges;
	struct safefetch_region meta;	/* for ranges and pins */
	struct safefetch_region data;	/* for fetched bytes */

	struct rb_root tree;		/* indexes the list once that is long */
	void **buffers;			/* all but the head, linked by their first words */
	struct safefetch_pin *pins;	/* the newest first */
	u8 *window;			/* see digest.c */
	struct safefetch_range *open;	/* the range whose bytes are in the window */
	size_t allocated, pinned;	/* bytes in the buffers and the window, and in pins */
	unsigned int nr_stale;		/* see stale.c */
	bool no_data, no_window;	/* an allocation of that kind has failed for good */
	bool has_sites;			/* each range is followed by its site */
	struct safefetch_site site;	/* of the fetch in progress, if so */
	struct safefetch_stats stats;	/* valid in a watched scope */

	u8 head_meta[SAFEFETCH_HEAD_META] __aligned(sizeof(long));
	u8 head_data[SAFEFETCH_HEAD_DATA];
	struct safefetch_range list;	/* empty, at 0; the last is safefetch_list_end */
};

/* control.c */
extern bool safefetch_detect;
extern unsigned int safefetch_keep_kb;
extern unsigned int safefetch_limit_kb;
extern unsigned int safefetch_tree_threshold;
extern unsigned int safefetch_zero_copy;
extern atomic_long_t safefetch_nr_sealed, safefetch_nr_refused;
extern atomic_long_t safefetch_nr_changed, safefetch_nr_interrupted;

/* cache.c */
extern struct safefetch_range safefetch_list_end;
struct safefetch_range *safefetch_search(struct safefetch_cache *cache, unsigned long addr);
void safefetch_list_log(struct safefetch_cache *cache);
void safefetch_insert(struct safefetch_cache *cache, struct safefetch_range *prev,
		      unsigned long addr, size_t size, u8 *data);
void safefetch_record(struct safefetch_cache *cache, struct safefetch_range *prev,
		      unsigned long addr, size_t size, u8 *data);
void safefetch_defragment(struct safefetch_cache *cache, unsigned long addr, size_t size);

/* digest.c */
size_t safefetch_digest_miss(struct safefetch_cache *cache, struct safefetch_range *prev,
			     u8 *dst, const u8 __user *src, unsigned long addr, size_t size);
int safefetch_reopen(struct safefetch_cache *cache, struct safefetch_range *range,
		     const u8 __user *src);

/* memory.c */
struct safefetch_cache *safefetch_alloc(void);
size_t safefetch_allowance(void);
bool safefetch_grow_meta(struct safefetch_cache *cache);
bool safefetch_grow_data(struct safefetch_cache *cache);
bool safefetch_may_digest(struct safefetch_cache *cache);
bool safefetch_charge(struct safefetch_pin *pin);

/* stale.c */
int safefetch_compare(const u8 *kept, const u8 __user *src, size_t size);
bool safefetch_check_replay(struct safefetch_cache *cache, const u8 *kept, const u8 __user *src,
			    size_t size);

/* watch.c */
int safefetch_watch(void);
void safefetch_unwatch(void);
void safefetch_watch_open(struct safefetch_cache *cache);
void safefetch_watch_end(struct safefetch_cache *cache, bool whole_call);
void safefetch_watch_site(struct safefetch_cache *cache, unsigned long ip);
void safefetch_watch_hit(struct safefetch_cache *cache, const struct safefetch_range *range,
			 const u8 __user *src, unsigned long addr, size_t size);

/* fetch.c */
size_t safefetch_fetch(u8 *dst, const u8 __user *src, size_t size, unsigned long ip);

/* tests/test_safefetch.c */
bool test_safefetch_should_fail(gfp_t gfp);

static __always_inline size_t safefetch_room(const struct safefetch_region *region)
{
	return region->end - region->pos;
}

static __always_inline size_t safefetch_held(const struct safefetch_cache *cache)
{
	return cache->allocated + cache->pinned;
}

/* Returns how many bytes were read. */
static __always_inline size_t safefetch_read(u8 *dst, const u8 __user *src, size_t size)
{
	return size - raw_copy_from_user_live(dst, src, size);
}

/* Whether there is room for all that one fetch into a gap can add to the metadata. */
static __always_inline bool safefetch_has_meta(const struct safefetch_cache *cache)
{
	return safefetch_room(&cache->meta) >= sizeof(struct safefetch_range) +
	       sizeof(struct safefetch_site) + sizeof(struct safefetch_pin);
}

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
static __always_inline void safefetch_link(struct safefetch_cache *cache,
					   struct safefetch_range *prev,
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
}

/* The same, or let @prev grow. For a cache with neither tree nor sites. */
static __always_inline void safefetch_add(struct safefetch_cache *cache,
					  struct safefetch_range *prev,
					  unsigned long addr, size_t size, u8 *data)
{
	if (safefetch_continues(prev, addr, data)) {
		prev->end += size;
		cache->finger = prev;
	} else {
		safefetch_link(cache, prev, addr, size, data);
	}
}

#endif /* _SECURITY_SAFEFETCH_CACHE_H */
