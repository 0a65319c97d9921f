// SPDX-License-Identifier: GPL-2.0-only
/*
 * The index of a cache.
 *
 * Once it is more than a log, its ranges are in a sorted list. When a search of
 * a long list cannot be answered at the finger, a tree is built over it. A long run
 * of ascending fetches, such as a write(), therefore never pays for one.
 */
#include <linux/nospec.h>
#include <linux/rbtree.h>
#include <linux/string.h>

#include "cache.h"

struct safefetch_range safefetch_list_end __ro_after_init = {
	.start = ULONG_MAX,
	.end = ULONG_MAX,
};

/* Turn the log into a list. Each range stays where it is, and so do its bytes. */
void safefetch_list_log(struct safefetch_cache *cache)
{
	const u8 *end = cache->meta.pos;

	safefetch_state() |= SAFEFETCH_LISTED;
	safefetch_reset(cache);
	while (cache->meta.pos < end) {
		const struct safefetch_range *range = (struct safefetch_range *)cache->meta.pos;
		size_t size = range->end - range->start;

		safefetch_link(cache, safefetch_walk(cache, range->start), range->start, size,
			       cache->data.pos);
		cache->data.pos += size;
	}
}

/* Add to the tree the range that follows @prev in the list. This takes no search. */
static void index_next(struct safefetch_cache *cache, struct safefetch_range *prev)
{
	struct safefetch_range *range = prev->next;

	/* If @prev has a right subtree, its old successor is the leftmost node there. */
	if (prev->node.rb_right)
		rb_link_node(&range->node, &range->next->node, &range->next->node.rb_left);
	else
		rb_link_node(&range->node, &prev->node, &prev->node.rb_right);
	rb_insert_color(&range->node, &cache->tree);
}

/* Find the last range that starts at or below @addr. */
struct safefetch_range *safefetch_search(struct safefetch_cache *cache, unsigned long addr)
{
	struct safefetch_range *range, *found = &cache->list;
	struct rb_node *node;

	if (RB_EMPTY_ROOT(&cache->tree)) {
		if (cache->nr_ranges <= READ_ONCE(safefetch_tree_threshold))
			return cache->finger = safefetch_walk(cache, addr);

		safefetch_state() |= SAFEFETCH_GROWN;
		rb_link_node(&cache->list.node, NULL, &cache->tree.rb_node);
		rb_insert_color(&cache->list.node, &cache->tree);
		for (range = &cache->list; range->next != &safefetch_list_end; range = range->next)
			index_next(cache, range);
	}

	for (node = cache->tree.rb_node; node;) {
		range = rb_entry(node, struct safefetch_range, node);
		if (range->start > addr) {
			node = node->rb_left;
		} else {
			found = range;
			node = node->rb_right;
		}
	}
	return cache->finger = found;
}

/* Put a new range in the gap after @prev. The region of metadata has room. */
void safefetch_insert(struct safefetch_cache *cache, struct safefetch_range *prev,
		      unsigned long addr, size_t size, u8 *data)
{
	safefetch_link(cache, prev, addr, size, data);
	if (unlikely(cache->has_sites)) {
		prev->next->site[0] = cache->site;
		cache->meta.pos += sizeof(cache->site);
	}
	if (!RB_EMPTY_ROOT(&cache->tree))
		index_next(cache, prev);
}

/* The same, or let @prev grow. A pinned page may happen to follow the window in memory. */
void safefetch_record(struct safefetch_cache *cache, struct safefetch_range *prev,
		      unsigned long addr, size_t size, u8 *data)
{
	if (safefetch_continues(prev, addr, data) && prev != cache->open &&
	    !(cache->has_sites && memcmp(prev->site, &cache->site, sizeof(cache->site))))
		prev->end += size;
	else
		safefetch_insert(cache, prev, addr, size, data);
}

/*
 * Join the ranges that a fetch has just spanned, so that the next fetch of those
 * bytes is a perfect hit. This only saves time, and so is left undone where it
 * would need a new buffer or lose a seal.
 */
void safefetch_defragment(struct safefetch_cache *cache, unsigned long addr, size_t size)
{
	struct safefetch_range *first = safefetch_search(cache, addr), *range;
	unsigned long end = addr + size;
	u8 *data = cache->data.pos;

	for (range = first; range->start < end; range = range->next)
		if (safefetch_is_seal(range->data) || range == cache->open ||
		    range->end - first->start > safefetch_room(&cache->data))
			return;

	for (range = first; range->start < end; range = range->next) {
		/* User space chooses the offset of this store: resolve its bound first. */
		barrier_nospec();
		memcpy(data + (range->start - first->start), range->data,
		       range->end - range->start);
	}

	while (first->end < end) {
		range = first->next;
		first->end = range->end;
		first->next = range->next;
		cache->nr_ranges--;
		if (!RB_EMPTY_ROOT(&cache->tree))
			rb_erase(&range->node, &cache->tree);
	}
	first->data = data;
	cache->data.pos += first->end - first->start;
}
