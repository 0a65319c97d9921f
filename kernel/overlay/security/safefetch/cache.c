// SPDX-License-Identifier: GPL-2.0-only
/*
 * The index of a cache.
 *
 * The ranges are always in a sorted list. When a search of a long list cannot
 * be answered at the finger, a tree is built over it. A long run of ascending
 * fetches, such as a write(), therefore never pays for one.
 */
#include <linux/nospec.h>
#include <linux/rbtree.h>
#include <linux/string.h>

#include "cache.h"

struct safefetch_range safefetch_list_end __ro_after_init = {
	.start = ULONG_MAX,
	.end = ULONG_MAX,
};

/* Add to the tree the range that follows @prev in the list. This takes no search. */
void safefetch_index(struct safefetch_cache *cache, struct safefetch_range *prev)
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
			safefetch_index(cache, range);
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

	for (range = first; range->start < end; range = range->next) {
		if (safefetch_is_seal(range->data) ||
		    range->end - first->start > safefetch_room(&cache->data))
			return;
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
