// SPDX-License-Identifier: GPL-2.0-only
/*
 * Fetches whose length depends on the bytes.
 *
 * The functions in lib/ read whole words, and so past the end of a string. That
 * would freeze the bytes of whatever lies next to it. Here a look at live memory
 * says how much to fetch, and only what the cache returns decides the result.
 */
#include <linux/minmax.h>
#include <linux/string.h>
#include <linux/uaccess.h>
#include <linux/unaligned.h>
#include <asm/word-at-a-time.h>

#include "quick.h"

#define CHUNK 256

/* @words has a NUL. */
static size_t length(const unsigned long *words)
{
	const struct word_at_a_time constants = WORD_AT_A_TIME_CONSTANTS;
	unsigned long bits;
	size_t i = 0;

	while (!has_zero(words[i], &bits, &constants))
		i++;
	bits = create_zero_mask(prep_zero_mask(words[i], bits, &constants));
	return i * sizeof(*words) + find_zero(bits);
}

/* Only a tracer wants to know @ip, and safefetch_copy() is quicker. */
static size_t fetch_chunk(char *chunk, const char __user *src, size_t size, unsigned long ip)
{
	if (unlikely(safefetch_state() & SAFEFETCH_WATCHED))
		return safefetch_fetch(chunk, src, size, ip);
	return safefetch_copy(chunk, src, size);
}

/* As strncpy_from_user(), but @dst may be NULL. */
static long fetch_string(char *dst, const char __user *src, long count, unsigned long ip)
{
	unsigned long words[CHUNK / sizeof(long) + 1] __uninitialized;
	char *chunk = (char *)words;
	long done, size, got, len;

	src = mask_user_address(src);
	for (done = 0; done < count; done += size) {
		size = min(count - done, CHUNK);
		scoped_guard(safefetch_pause)
			len = strnlen_user(src + done, size);
		if (len)
			size = min(size, len);

		got = size - fetch_chunk(chunk, src + done, size, ip);
		memset(chunk + got, 0, sizeof(long));
		len = length(words);
		if (dst)
			memcpy(dst + done, chunk, min(len + 1, got));
		/* The string may be a password. */
		memzero_explicit(chunk, got);
		if (len < got)
			return done + len;
		if (got < size)
			return -EFAULT;
	}
	return count;
}

long safefetch_strncpy(char *dst, const char __user *src, long count)
{
	return fetch_string(dst, src, count, _RET_IP_);
}

long safefetch_strnlen(const char __user *src, long count)
{
	long len = fetch_string(NULL, src, count, _RET_IP_);

	return len < 0 ? 0 : len + 1;
}

static noinline long refetch_string(char *dst, const char __user *src, long count, long len,
				    unsigned long ip)
{
	if (!__safefetch_active())
		return len;
	memset(dst, 0, len < 0 ? count : min(len + 1, count));
	return fetch_string(dst, src, count, ip);
}

/*
 * As a scope's first fetch, strncpy_from_user() has copied @src to @dst and is
 * about to return @len. Nobody has seen the string yet: keep it if that is quick,
 * and otherwise wipe it and fetch it in the ordinary way.
 */
long safefetch_first_string(char *dst, const char __user *src, long count, long len)
{
	struct safefetch_cache *cache = current->safefetch;
	long i;

	/* The word that has the NUL must lie within @dst, and within the head. */
	if (unlikely((unsigned long)len >= SAFEFETCH_HEAD_DATA ||
		     (len | (sizeof(long) - 1)) >= count ||
		     quick_state() != QUICK_EMPTY || !cache))
		return refetch_string(dst, src, count, len, _RET_IP_);

	safefetch_state() |= SAFEFETCH_USED;
	log_start(cache, (unsigned long)untagged_addr(src), len + 1);
	for (i = 0; i <= len; i += sizeof(long))
		*(long *)(cache->head_data + i) = get_unaligned((long *)(dst + i));
	return len;
}

int safefetch_check_zeroed(const void __user *src, size_t size)
{
	u8 chunk[CHUNK] __uninitialized;
	size_t n, left;

	if (!access_ok(src, size))
		return -EFAULT;

	for (src = mask_user_address(src); size; src += n, size -= n) {
		n = min(size, CHUNK);
		left = safefetch_fetch(chunk, src, n, _RET_IP_);
		if (memchr_inv(chunk, 0, n - left))
			return 0;
		if (left)
			return -EFAULT;
	}
	return 1;
}
