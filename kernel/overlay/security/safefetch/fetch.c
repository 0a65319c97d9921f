// SPDX-License-Identifier: GPL-2.0-only
/*
 * Fetching through the cache, in general. quick.c has the common cases.
 *
 * A byte goes into the cache first and to the caller from there, because the
 * caller's buffer may be one that user space can write. What cannot be kept is
 * sealed, and what cannot be sealed is not fetched.
 */
#include <linux/minmax.h>
#include <linux/nospec.h>
#include <linux/string.h>

#include "payload.h"

static struct safefetch_cache *open_cache(void)
{
	struct safefetch_cache *cache = current->safefetch ?: safefetch_alloc();

	if (!cache || (safefetch_state() & SAFEFETCH_LISTED))
		return cache;

	if (safefetch_state() & SAFEFETCH_USED) {
		safefetch_list_log(cache);
	} else {
		safefetch_state() |= SAFEFETCH_USED | SAFEFETCH_LISTED;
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

static bool is_starved(void)
{
	return safefetch_state() & SAFEFETCH_STARVED;
}

static size_t out_of_memory(void)
{
	return is_starved() ? 0 : refuse();
}

static bool is_payload(void)
{
	return safefetch_state() & SAFEFETCH_PAYLOAD;
}

static u8 *seal(void)
{
	return is_payload() ? SAFEFETCH_SEAL_PAYLOAD : SAFEFETCH_SEAL;
}

/*
 * With no room for another range, a seal can still be stretched over the gap.
 * That errs on the safe side: the bytes in between can no longer be fetched.
 */
static noinline size_t stretch(struct safefetch_range *prev, u8 *dst, const u8 __user *src,
			       unsigned long addr, size_t size)
{
	if (is_starved() || prev->data != seal())
		return out_of_memory();

	size = safefetch_read(dst, src, size);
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

	if (!safefetch_has_meta(cache) && !safefetch_grow_meta(cache))
		return stretch(prev, dst, src, addr, size);

	if (size >= SAFEFETCH_BULK && zero_copy(cache, dst, &data, true)) {
		size = safefetch_read(dst, src, size);
	} else if (safefetch_room(&cache->data) || safefetch_grow_data(cache)) {
		data = cache->data.pos;
		size = safefetch_read(data, src, min(size, safefetch_room(&cache->data)));
		memcpy(dst, data, size);
		cache->data.pos += size;
		cache->stats.copied += size;
	} else {
		if (!is_starved() && !is_payload() && safefetch_may_digest(cache))
			return safefetch_digest_miss(cache, prev, dst, src, addr, size);
		if (is_starved())
			return 0;
		data = seal();
		size = safefetch_read(dst, src, size);
		atomic_long_inc(&safefetch_nr_sealed);
	}

	if (size)
		safefetch_record(cache, prev, addr, size, data);
	return size;
}

/*
 * Whether this fetch may read again what has been read only as a payload. The kernel
 * has not relied on those bytes, and will not rely on the new ones. Either it is
 * retrying a copy that it has discarded, or they go to another place in the stream,
 * for which user space could as well have named another buffer.
 */
static bool may_read_payload_again(void)
{
	const unsigned int retry = SAFEFETCH_PAGE_CACHE | SAFEFETCH_REVERTED;

	return (safefetch_state() & SAFEFETCH_VECTOR) || (safefetch_state() & retry) == retry;
}

/* Fetch again some of @size bytes that start in @range. Returns how many. */
static noinline size_t hit(struct safefetch_cache *cache, struct safefetch_range *range,
			   u8 *dst, const u8 __user *src, unsigned long addr, size_t size)
{
	/* Nobody waits for bulk data to change. */
	bool may_poll = size < SAFEFETCH_BULK && !is_payload();
	size_t offset = addr - range->start;

	size = min(size, range->end - addr);

	if (range->data == SAFEFETCH_SEAL_PAYLOAD && may_read_payload_again())
		return safefetch_read(dst, src, size);
	/* If the bytes have changed, the range stays sealed. */
	if (range->data == SAFEFETCH_SEAL_DIGEST && safefetch_reopen(cache, range, src) == -EFAULT)
		return 0;

	if (cache->has_sites)
		safefetch_watch_hit(cache, range, src, addr, size);
	if (safefetch_is_seal(range->data))
		return refuse();
	if (may_poll && !safefetch_check_replay(cache, range->data + offset, src, size))
		return refuse();

	/*
	 * User space chooses @addr, and only branches have placed it in @range.
	 * If they were mispredicted, this would load from any kernel address.
	 */
	barrier_nospec();
	memcpy(dst, range->data + offset, size);
	return size;
}

/* As raw_copy_from_user(), in any context. @ip is in the function that fetches. */
noinline size_t safefetch_fetch(u8 *dst, const u8 __user *src, size_t size, unsigned long ip)
{
	unsigned long addr = (unsigned long)untagged_addr(src);
	struct safefetch_cache *cache;
	struct safefetch_range *range;
	size_t left = size, hits = 0, n;

	/* __copy_from_user() also works on kernel addresses, which are never replayed. */
	if (!__safefetch_active() || !size || !__access_ok(src, 1))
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
