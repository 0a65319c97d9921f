// SPDX-License-Identifier: GPL-2.0-only
/*
 * What the fetch primitives call. The common cases end here, in functions that call
 * nothing unless they give up, and so have few registers to save.
 *
 * User memory is read with fetches paused: a fault handler, or a tracer of one, must
 * not fetch into a cache that is half changed.
 */
#include <linux/export.h>
#include <linux/string.h>
#include <asm/safefetch.h>

#include "payload.h"
#include "quick.h"

static size_t copy_large(u8 *dst, const u8 __user *src, size_t size, unsigned long ip);

static noinline size_t list_and_copy_large(u8 *dst, const u8 __user *src, size_t size,
					   unsigned long ip)
{
	safefetch_list_log(current->safefetch);
	return copy_large(dst, src, size, ip);
}

/* A payload arrives a page at a time, each just above the finger. */
static noinline size_t copy_large(u8 *dst, const u8 __user *src, size_t size, unsigned long ip)
{
	unsigned long addr = (unsigned long)untagged_addr(src);
	struct safefetch_cache *cache = current->safefetch;
	struct safefetch_range *prev;
	size_t left;
	u8 *data;

	if ((quick_state() & ~SAFEFETCH_GROWN) != QUICK_LIST) {
		if (quick_state() == QUICK_LOG)
			return list_and_copy_large(dst, src, size, ip);
		if (quick_state() != QUICK_EMPTY || !cache)
			goto slow;
		safefetch_state() |= SAFEFETCH_USED | SAFEFETCH_LISTED;
		safefetch_reset(cache);
	}

	/* A vector's payload may lie below the vector. */
	prev = cache->finger;
	if (addr < prev->start)
		prev = &cache->list;
	if (addr < prev->end || addr + size > prev->next->start || !RB_EMPTY_ROOT(&cache->tree) ||
	    !safefetch_has_meta(cache) || !zero_copy(cache, dst, &data, false))
		goto slow;

	safefetch_state() += SAFEFETCH_PAUSE;
	left = raw_copy_from_user_live(dst, src, size);
	safefetch_state() -= SAFEFETCH_PAUSE;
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

/*
 * safefetch_copy() has logged more than it could read. Take back the last @size
 * bytes, end its pause, and leave them to the general path.
 */
static noinline size_t retract(u8 *dst, const u8 __user *src, size_t size, unsigned long ip)
{
	struct safefetch_cache *cache = current->safefetch;
	struct safefetch_range *last = log_last(cache);

	last->end -= size;
	if (last->end == last->start)
		cache->meta.pos = (u8 *)last;
	safefetch_list_log(cache);
	safefetch_state() -= SAFEFETCH_PAUSE;
	return safefetch_fetch(dst, src, size, ip);
}

/* Fill @data, the place that the log has just given, and end the pause. */
static __always_inline size_t copy_logged(u8 *dst, u8 *data, const u8 __user *src, size_t size)
{
	size_t done;

	if (unlikely(arch_safefetch_copy(dst, data, src, size, &done)))
		return retract(dst + done, src + done, size - done, _RET_IP_);
	safefetch_state() -= SAFEFETCH_PAUSE;
	return 0;
}

/* raw_copy_from_user() when SafeFetch is on. The caller has checked or masked @src. */
unsigned long safefetch_copy(void *dst, const void __user *src, unsigned long size)
{
	unsigned long addr = (unsigned long)untagged_addr(src);
	struct safefetch_cache *cache = current->safefetch;
	unsigned int state;
	u8 *data;

	if (unlikely(!size || size >= SAFEFETCH_BULK))
		return size ? copy_large(dst, src, size, _RET_IP_) : 0;

	state = quick_state();
	if (likely(state == QUICK_EMPTY && cache)) {
		data = log_start(cache, addr, size);
		safefetch_state() += SAFEFETCH_USED + SAFEFETCH_PAUSE;
		return copy_logged(dst, data, src, size);
	}
	if (likely(state == QUICK_LOG && log_admits(cache, addr, size))) {
		data = log_append(cache, addr, size);
		safefetch_state() += SAFEFETCH_PAUSE;
		return copy_logged(dst, data, src, size);
	}
	return safefetch_fetch(dst, src, size, _RET_IP_);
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

static __always_inline struct safefetch_word read_word_paused(const void __user *src, size_t size)
{
	struct safefetch_word word;

	safefetch_state() += SAFEFETCH_PAUSE;
	word = read_word(src, size);
	safefetch_state() -= SAFEFETCH_PAUSE;
	return word;
}

/* get_user() and its kin when SafeFetch is on. @src need not have been checked. */
struct safefetch_word safefetch_get(const void __user *src, size_t size)
{
	unsigned long addr = (unsigned long)untagged_addr(src);
	struct safefetch_cache *cache = current->safefetch;
	unsigned int state = quick_state();
	struct safefetch_word word;

	/* The head has room for a whole word, and the bytes past @size are zeros. */
	if (state == QUICK_LOG && log_admits(cache, addr, size)) {
		word = read_word_paused(src, size);
		if (likely(!word.err))
			memcpy(log_append(cache, addr, size), &word.val, sizeof(word.val));
	} else if (state == QUICK_EMPTY && likely(cache)) {
		word = read_word_paused(src, size);
		if (likely(!word.err)) {
			safefetch_state() |= SAFEFETCH_USED;
			memcpy(log_start(cache, addr, size), &word.val, sizeof(word.val));
		}
	} else if (!__safefetch_active()) {
		word = read_word(src, size);
	} else {
		word = slow_get(src, size, _RET_IP_);
	}
	return word;
}
EXPORT_SYMBOL(safefetch_get);
