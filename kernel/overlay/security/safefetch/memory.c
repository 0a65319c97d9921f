// SPDX-License-Identifier: GPL-2.0-only
/*
 * The memory of a cache: a head that lasts as long as the task, and buffers and
 * pinned folios that last until the scope ends. All of it is charged to the
 * task's memory cgroup.
 */
#include <linux/memcontrol.h>
#include <linux/mm.h>
#include <linux/page_counter.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "cache.h"

/* A scope's allowance is at most this fraction of its cgroup's memory.max. */
#define CGROUP_SHARE		256
/* Digests may take this many allowances more. Each covers 64 times its size. */
#define DIGEST_ALLOWANCES	2
#define WIPE_STEP		64

/*
 * A fetch that may take a page fault may also reclaim. Any other has a caller
 * who copes with a short copy, by faulting the source in and trying again.
 */
static void *alloc_buffer(gfp_t gfp)
{
	bool atomic = faulthandler_disabled() || irqs_disabled();
	void *buffer = NULL;

	gfp = (atomic ? GFP_NOWAIT : gfp) | __GFP_ACCOUNT | __GFP_NOWARN;
	if (!IS_ENABLED(CONFIG_SAFEFETCH_TEST_DRIVER) || !test_safefetch_should_fail(gfp))
		buffer = kmalloc(PAGE_SIZE, gfp);
	safefetch_state() &= ~SAFEFETCH_STARVED;
	if (!buffer && atomic)
		safefetch_state() |= SAFEFETCH_STARVED;
	return buffer;
}

static void use_head(struct safefetch_cache *cache)
{
	memset(cache, 0, offsetof(struct safefetch_cache, site));
	cache->meta.end = cache->head_meta + sizeof(cache->head_meta);
	cache->data.end = cache->head_data + sizeof(cache->head_data);
}

struct safefetch_cache *safefetch_alloc(void)
{
	struct safefetch_cache *cache = alloc_buffer(GFP_KERNEL);

	BUILD_BUG_ON(sizeof(*cache) > PAGE_SIZE);
	if (cache) {
		use_head(cache);
		memset(cache->head_data, 0, sizeof(cache->head_data));
		memset(&cache->list, 0, sizeof(cache->list));
		current->safefetch = cache;
	}
	return cache;
}

void safefetch_task_free(struct task_struct *task)
{
	kfree_sensitive(task->safefetch);
	task->safefetch = NULL;
}

#ifdef CONFIG_MEMCG
static unsigned long cgroup_max_pages(void)
{
	unsigned long pages = PAGE_COUNTER_MAX;
	struct mem_cgroup *memcg;

	if (mem_cgroup_disabled())
		return pages;

	guard(rcu)();
	for (memcg = mem_cgroup_from_task(current); memcg; memcg = parent_mem_cgroup(memcg))
		pages = min(pages, READ_ONCE(memcg->memory.max));
	return pages;
}
#else
static unsigned long cgroup_max_pages(void)
{
	return PAGE_COUNTER_MAX;
}
#endif

static size_t limit(void)
{
	return (size_t)READ_ONCE(safefetch_limit_kb) * SZ_1K;
}

/*
 * How much a scope may hold in order to keep bytes. A call can block for ever, and
 * nothing reclaims this memory, so it is about what a socket's buffer may take.
 */
size_t safefetch_allowance(void)
{
	size_t share = cgroup_max_pages() / CGROUP_SHARE * PAGE_SIZE;

	return clamp_t(size_t, share, SAFEFETCH_MIN_ALLOWANCE,
		       (size_t)READ_ONCE(safefetch_keep_kb) * SZ_1K);
}

/* Whether the head, the buffers and one more page fit in @bytes. */
static bool fits(const struct safefetch_cache *cache, size_t bytes)
{
	return 2 * PAGE_SIZE + cache->allocated <= bytes;
}

static bool grow(struct safefetch_cache *cache, struct safefetch_region *region, gfp_t gfp)
{
	void **buffer = alloc_buffer(gfp);

	if (!buffer)
		return false;
	*buffer = cache->buffers;
	cache->buffers = buffer;
	cache->allocated += PAGE_SIZE;
	region->pos = (u8 *)(buffer + 1);
	region->end = (u8 *)buffer + PAGE_SIZE;
	return true;
}

/* After each of the next three has failed, SAFEFETCH_STARVED says whether that may pass. */
static void start_growing(void)
{
	safefetch_state() = (safefetch_state() | SAFEFETCH_GROWN) & ~SAFEFETCH_STARVED;
}

bool safefetch_grow_meta(struct safefetch_cache *cache)
{
	start_growing();
	return fits(cache, limit()) && grow(cache, &cache->meta, GFP_KERNEL);
}

/* Bytes and digests stay in half of the limit, which leaves room to seal the rest. */
bool safefetch_grow_data(struct safefetch_cache *cache)
{
	gfp_t gfp = GFP_KERNEL;

	start_growing();
	if (cache->no_data || !fits(cache, limit() / 2))
		return false;

	if (safefetch_held(cache) >= SAFEFETCH_MIN_ALLOWANCE) {
		if (safefetch_held(cache) >= safefetch_allowance())
			return false;
		/* A digest will do, so this page is not worth the OOM killer. */
		gfp |= __GFP_RETRY_MAYFAIL;
	}
	if (grow(cache, &cache->data, gfp))
		return true;
	cache->no_data = !(safefetch_state() & SAFEFETCH_STARVED);
	return false;
}

/* Whether there is a window, and the scope can afford a range for one more digest. */
bool safefetch_may_digest(struct safefetch_cache *cache)
{
	start_growing();
	if (cache->no_window || !fits(cache, limit() / 2) ||
	    safefetch_held(cache) >= (1 + DIGEST_ALLOWANCES) * safefetch_allowance())
		return false;
	if (cache->window)
		return true;

	cache->window = alloc_buffer(GFP_KERNEL);
	if (!cache->window) {
		cache->no_window = !(safefetch_state() & SAFEFETCH_STARVED);
		return false;
	}
	cache->allocated += PAGE_SIZE;
	return true;
}

#ifdef CONFIG_MEMCG
/* TCP charges a page only while it is queued, and a pin can outlast that. */
bool safefetch_charge(struct safefetch_pin *pin)
{
	struct obj_cgroup *objcg = current_obj_cgroup();

	if (obj_cgroup_is_root(objcg))
		return true;
	if (obj_cgroup_charge(objcg, GFP_NOWAIT, folio_size(pin->folio)))
		return false;
	obj_cgroup_get(objcg);
	pin->charged = objcg;
	return true;
}

static void uncharge(struct safefetch_pin *pin)
{
	obj_cgroup_uncharge(pin->charged, folio_size(pin->folio));
	obj_cgroup_put(pin->charged);
}
#else
static void uncharge(struct safefetch_pin *pin) { }
#endif

/*
 * The bytes may be a key, which the caller takes care to wipe from its own memory.
 * Most scopes have a few words, for which memset() would cost as much as the fetch.
 */
static __always_inline void wipe_head(struct safefetch_cache *cache, const u8 *end)
{
	u8 *pos = cache->head_data;

	BUILD_BUG_ON(SAFEFETCH_HEAD_DATA % WIPE_STEP);
	if (end <= pos + WIPE_STEP / 2) {
		__builtin_memset(pos, 0, WIPE_STEP / 2);
		return;
	}
	do {
		/* Any larger piece would become a string instruction, which is slow to start. */
		__builtin_memset(pos, 0, WIPE_STEP / 2);
		OPTIMIZER_HIDE_VAR(pos);
		__builtin_memset(pos + WIPE_STEP / 2, 0, WIPE_STEP / 2);
		pos += WIPE_STEP;
	} while (pos < end);
}

static void release(struct safefetch_cache *cache)
{
	const u8 *head_end = cache->head_data + SAFEFETCH_HEAD_DATA;
	struct safefetch_pin *pin;
	void **buffer, **next;

	for (pin = cache->pins; pin; pin = pin->next) {
		if (pin->charged)
			uncharge(pin);
		folio_put(pin->folio);
	}
	for (buffer = cache->buffers; buffer; buffer = next) {
		next = *buffer;
		kfree_sensitive(buffer);
	}
	if (cache->window)
		kfree_sensitive(cache->window);
	wipe_head(cache, cache->data.end == head_end ? cache->data.pos : head_end);
	use_head(cache);
}

static noinline void slow_end(struct safefetch_cache *cache, bool whole_call)
{
	/* The caller resets the state. Until then, a tracer must not fetch into the cache. */
	safefetch_state() += SAFEFETCH_PAUSE;
	if (safefetch_state() & SAFEFETCH_WATCHED)
		safefetch_watch_end(cache, whole_call);
	if (safefetch_state() & SAFEFETCH_USED)
		release(cache);
}

/* The end of a scope that has fetched, or is watched. */
void __safefetch_end(bool whole_call)
{
	struct safefetch_cache *cache = current->safefetch;

	if (unlikely(safefetch_state() & (SAFEFETCH_GROWN | SAFEFETCH_WATCHED)))
		slow_end(cache, whole_call);
	else
		wipe_head(cache, cache->data.pos);
}

/* Loops around atomic fetches come here to sleep. They would spin if all seemed well. */
bool __safefetch_fault_in(void)
{
	struct safefetch_cache *cache = current->safefetch;
	bool ok;

	if ((safefetch_state() & (SAFEFETCH_STARVED | SAFEFETCH_REFUSED)) != SAFEFETCH_STARVED)
		return !(safefetch_state() & SAFEFETCH_REFUSED);

	guard(safefetch_pause)();
	if (cache && !safefetch_room(&cache->data) && !safefetch_grow_data(cache))
		safefetch_may_digest(cache); /* or else the retry seals */
	if (cache)
		ok = safefetch_has_meta(cache) || safefetch_grow_meta(cache);
	else
		ok = safefetch_alloc();
	safefetch_state() &= ~SAFEFETCH_STARVED;
	if (!ok)
		atomic_long_inc(&safefetch_nr_refused);
	return ok;
}
