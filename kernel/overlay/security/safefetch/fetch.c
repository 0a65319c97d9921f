// SPDX-License-Identifier: GPL-2.0-only
/*
 * Fetching through the cache.
 *
 * A byte is read from user memory at most once in a scope. It goes into the
 * cache first and to the caller from there, because the caller's buffer may be
 * one that user space can write. What cannot be kept is sealed, and what cannot
 * be sealed is not fetched.
 */
#include <linux/export.h>
#include <linux/memcontrol.h>
#include <linux/minmax.h>
#include <linux/mm.h>
#include <linux/nospec.h>
#include <linux/string.h>
#include <linux/uaccess.h>

#include "quick.h"

static struct safefetch_cache *open_cache(void)
{
	struct safefetch_cache *cache = current->safefetch ?: safefetch_alloc();

	if (cache && !(safefetch_state() & SAFEFETCH_USED)) {
		safefetch_reset(cache);
		if (safefetch_state() & SAFEFETCH_WATCHED)
			safefetch_watch_open(cache);
	}
	return cache;
}

static size_t refuse(void)
{
	safefetch_state() |= SAFEFETCH_REFUSED;
	atomic_long_inc(&safefetch_nr_refused);
	return 0;
}

static size_t out_of_memory(void)
{
	return safefetch_state() & SAFEFETCH_STARVED ? 0 : refuse();
}

static __always_inline size_t read_user(u8 *dst, const u8 __user *src, size_t size)
{
	return size - raw_copy_from_user_live(dst, src, size);
}

static __always_inline void record(struct safefetch_cache *cache, struct safefetch_range *prev,
				   unsigned long addr, size_t size, u8 *data)
{
	if (safefetch_continues(prev, addr, data) &&
	    !(cache->has_sites && memcmp(prev->site, &cache->site, sizeof(cache->site)))) {
		prev->end += size;
		return;
	}

	safefetch_link(cache, prev, addr, size, data);
	if (unlikely(cache->has_sites)) {
		prev->next->site[0] = cache->site;
		cache->meta.pos += sizeof(cache->site);
	}
	if (!RB_EMPTY_ROOT(&cache->tree))
		safefetch_index(cache, prev);
}

static __always_inline u8 *seal(void)
{
	return safefetch_state() & SAFEFETCH_PAGE_CACHE ? SAFEFETCH_SEAL_PAGE_CACHE :
							  SAFEFETCH_SEAL;
}

/*
 * Whether a payload can go straight to @dst, which is then pinned or else the
 * range sealed: *@data says which. The region of metadata has room for a pin.
 */
static __always_inline bool zero_copy(struct safefetch_cache *cache, u8 *dst, u8 **data,
				      bool may_charge)
{
	struct safefetch_pin *pin = (struct safefetch_pin *)cache->meta.pos;
	struct folio *folio;

	if (!READ_ONCE(safefetch_zero_copy))
		return false;
	if (!(safefetch_state() & SAFEFETCH_STAGED))
		goto no_pin;

	/* Unlike virt_to_folio(), this need not allow for the kernel's image. */
	folio = pfn_folio(PHYS_PFN((unsigned long)dst - PAGE_OFFSET));
	*data = dst;
	if (cache->pins && cache->pins->folio == folio)
		return true;
	/* A reference would not keep kmalloc() memory from being reused. */
	if (page_has_type(&folio->page) || cache->pinned >= SAFEFETCH_MAX_PINNED)
		goto no_pin;

	*pin = (struct safefetch_pin){ .next = cache->pins, .folio = folio };
	if (memcg_kmem_online() && !folio_memcg_kmem(folio) &&
	    !(may_charge && safefetch_charge(pin)))
		return false;

	folio_get(folio);
	cache->meta.pos += sizeof(*pin);
	cache->pins = pin;
	cache->pinned += folio_size(folio);
	safefetch_state() |= SAFEFETCH_GROWN;
	return true;
no_pin:
	*data = seal();
	return safefetch_state() & SAFEFETCH_LINEAR;
}

/*
 * With no room for another range, a seal can still be stretched over the gap.
 * That errs on the safe side: the bytes in between can no longer be fetched.
 */
static noinline size_t stretch(struct safefetch_range *prev, u8 *dst, const u8 __user *src,
			       unsigned long addr, size_t size)
{
	if ((safefetch_state() & SAFEFETCH_STARVED) || prev->data != seal())
		return out_of_memory();

	size = read_user(dst, src, size);
	if (size) {
		prev->end = addr + size;
		atomic_long_inc(&safefetch_nr_sealed);
	}
	return size;
}

/* Fetch some of @size bytes in the gap after @prev. Returns how many. */
static __always_inline size_t miss(struct safefetch_cache *cache, struct safefetch_range *prev,
				   u8 *dst, const u8 __user *src, unsigned long addr, size_t size)
{
	u8 *data;

	if (!safefetch_has_meta(cache) && !safefetch_grow(cache, &cache->meta))
		return stretch(prev, dst, src, addr, size);

	if (size >= SAFEFETCH_BULK && zero_copy(cache, dst, &data, true)) {
		size = read_user(dst, src, size);
	} else if (safefetch_room(&cache->data) || safefetch_grow(cache, &cache->data)) {
		data = cache->data.pos;
		size = read_user(data, src, min(size, safefetch_room(&cache->data)));
		memcpy(dst, data, size);
		cache->data.pos += size;
		cache->stats.copied += size;
	} else {
		if (safefetch_state() & SAFEFETCH_STARVED)
			return 0;
		data = seal();
		size = read_user(dst, src, size);
		atomic_long_inc(&safefetch_nr_sealed);
	}

	if (size)
		record(cache, prev, addr, size, data);
	return size;
}

/* Fetch again some of @size bytes that start in @range. Returns how many. */
static noinline size_t hit(struct safefetch_cache *cache, const struct safefetch_range *range,
			   u8 *dst, const u8 __user *src, unsigned long addr, size_t size)
{
	const unsigned int retry = SAFEFETCH_PAGE_CACHE | SAFEFETCH_REVERTED;

	size = min(size, range->end - addr);

	/* The kernel has not relied on these bytes, and will not rely on the new ones. */
	if (range->data == SAFEFETCH_SEAL_PAGE_CACHE && (safefetch_state() & retry) == retry)
		return read_user(dst, src, size);

	if (cache->has_sites)
		safefetch_watch_hit(cache, range, src, addr, size);
	if (safefetch_is_seal(range->data))
		return refuse();

	/*
	 * User space chooses @addr, and only branches have placed it in @range.
	 * If they were mispredicted, this would load from any kernel address.
	 */
	barrier_nospec();
	memcpy(dst, range->data + (addr - range->start), size);
	return size;
}

/* As raw_copy_from_user(), in any context. @ip is in the function that fetches. */
noinline size_t safefetch_fetch(u8 *dst, const u8 __user *src, size_t size, unsigned long ip)
{
	unsigned long addr = (unsigned long)untagged_addr(src);
	struct safefetch_cache *cache;
	struct safefetch_range *range;
	size_t left = size, hits = 0, n;

	if (!__safefetch_active() || !size)
		return raw_copy_from_user_live(dst, src, size);

	safefetch_state() += SAFEFETCH_PAUSE;
	cache = open_cache();
	if (unlikely(!cache)) {
		out_of_memory();
		goto out;
	}
	if (unlikely(cache->has_sites))
		safefetch_watch_site(cache, ip);

	do {
		range = cache->finger;
		if (addr < range->start || addr >= range->next->start)
			range = safefetch_search(cache, addr);

		if (addr < range->end) {
			n = hit(cache, range, dst, src, addr, left);
			hits++;
		} else {
			n = miss(cache, range, dst, src, addr,
				 min(left, range->next->start - addr));
		}
		dst += n;
		src += n;
		addr += n;
		left -= n;
	} while (left && n);

	/* Joined ranges would have one site. */
	if (hits > 1 && !left && !cache->has_sites)
		safefetch_defragment(cache, addr - size, size);

	if (unlikely(safefetch_state() & SAFEFETCH_WATCHED)) {
		cache->stats.fetches++;
		cache->stats.refetches += !!hits;
		cache->stats.bytes += size - left;
	}
out:
	safefetch_state() -= SAFEFETCH_PAUSE;
	return left;
}

/* A fault handler, or a tracer of one, must not fetch into a cache that is half changed. */
static __always_inline size_t copy_paused(u8 *dst, const u8 __user *src, size_t size)
{
	safefetch_state() += SAFEFETCH_PAUSE;
	size = raw_copy_from_user_live(dst, src, size);
	safefetch_state() -= SAFEFETCH_PAUSE;
	return size;
}

static noinline size_t copy_small(u8 *dst, const u8 __user *src, size_t size, unsigned long ip)
{
	unsigned long addr = (unsigned long)untagged_addr(src);
	struct safefetch_cache *cache = current->safefetch;
	struct safefetch_range *prev;
	u8 *data;

	if (quick_is_first(cache)) {
		data = cache->head_data;
		if (unlikely(copy_paused(data, src, size)))
			goto slow;
		quick_record_first(cache, addr, size);
	} else {
		if (!quick_gap(cache, addr, size, &prev))
			goto slow;
		data = cache->data.pos;
		if (unlikely(copy_paused(data, src, size)))
			goto slow;
		quick_record(cache, prev, addr, size);
	}
	memcpy(dst, data, size);
	return 0;
slow:
	return safefetch_fetch(dst, src, size, ip);
}

/*
 * A payload arrives a page at a time, each just above the finger. This calls
 * nothing unless it gives up, and so has few registers to save.
 */
static noinline size_t copy_large(u8 *dst, const u8 __user *src, size_t size, unsigned long ip)
{
	unsigned long addr = (unsigned long)untagged_addr(src);
	struct safefetch_cache *cache = current->safefetch;
	struct safefetch_range *prev;
	size_t left;
	u8 *data;

	if (!state_is(SAFEFETCH_ARMED | SAFEFETCH_USED, SAFEFETCH_GROWN)) {
		if (!quick_is_first(cache))
			goto slow;
		safefetch_reset(cache);
	}

	prev = cache->finger;
	if (addr < prev->end || addr + size > prev->next->start || !RB_EMPTY_ROOT(&cache->tree) ||
	    !safefetch_has_meta(cache) || !zero_copy(cache, dst, &data, false))
		goto slow;

	left = copy_paused(dst, src, size);
	if (unlikely(left == size))
		return left;
	/* One pinned page seldom continues another. */
	if (data == dst)
		safefetch_link(cache, prev, addr, size - left, data);
	else
		safefetch_add(cache, prev, addr, size - left, data);
	return left;
slow:
	return safefetch_fetch(dst, src, size, ip);
}

/* raw_copy_from_user() when SafeFetch is on. The caller has checked or masked @src. */
unsigned long safefetch_copy(void *dst, const void __user *src, unsigned long size)
{
	if (size >= SAFEFETCH_BULK)
		return copy_large(dst, src, size, _RET_IP_);
	return size ? copy_small(dst, src, size, _RET_IP_) : 0;
}
EXPORT_SYMBOL(safefetch_copy);

static noinline struct safefetch_word slow_get(const void __user *src, size_t size,
					       unsigned long ip)
{
	unsigned long val = 0;

	BUILD_BUG_ON(!IS_ENABLED(CONFIG_X86_64)); /* words are little-endian */
	if (safefetch_fetch((u8 *)&val, mask_user_address(src), size, ip))
		return (struct safefetch_word){ .err = -EFAULT };
	return (struct safefetch_word){ .val = val };
}

static __always_inline struct safefetch_word read_word(const void __user *src, size_t size)
{
	unsigned long val;

	src = masked_user_read_access_begin(src);
	if (size == 8)
		unsafe_get_user_live(val, (const u64 __user *)src, fault);
	else if (size == 4)
		unsafe_get_user_live(val, (const u32 __user *)src, fault);
	else if (size == 2)
		unsafe_get_user_live(val, (const u16 __user *)src, fault);
	else
		unsafe_get_user_live(val, (const u8 __user *)src, fault);
	user_read_access_end();
	return (struct safefetch_word){ .val = val };
fault:
	user_read_access_end();
	return (struct safefetch_word){ .err = -EFAULT };
}

/* @data has room for a whole word. */
static __always_inline struct safefetch_word keep_word(u8 *data, const void __user *src,
						       size_t size)
{
	struct safefetch_word word;

	safefetch_state() += SAFEFETCH_PAUSE;
	word = read_word(src, size);
	safefetch_state() -= SAFEFETCH_PAUSE;
	memcpy(data, &word.val, sizeof(word.val));
	return word;
}

/* get_user() and its kin when SafeFetch is on. @src need not have been checked. */
struct safefetch_word safefetch_get(const void __user *src, size_t size)
{
	unsigned long addr = (unsigned long)untagged_addr(src);
	struct safefetch_cache *cache = current->safefetch;
	struct safefetch_range *prev;
	struct safefetch_word word;

	if (quick_gap(cache, addr, size, &prev)) {
		word = keep_word(cache->data.pos, src, size);
		if (likely(!word.err))
			quick_record(cache, prev, addr, size);
	} else if (quick_is_first(cache)) {
		word = keep_word(cache->head_data, src, size);
		if (likely(!word.err))
			quick_record_first(cache, addr, size);
	} else if (!__safefetch_active()) {
		/* rseq and futexes come here often. */
		word = read_word(src, size);
	} else {
		word = slow_get(src, size, _RET_IP_);
	}
	return word;
}
EXPORT_SYMBOL(safefetch_get);
