// SPDX-License-Identifier: GPL-2.0-only
/*
 * The memory of a cache: a head that lasts as long as the task, and buffers and
 * pinned folios that last until the scope ends. All of it is charged to the
 * task's memory cgroup.
 */
#include <linux/memcontrol.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "cache.h"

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

/* Give @region a new buffer. After a failure, SAFEFETCH_STARVED says that it may pass. */
bool safefetch_grow(struct safefetch_cache *cache, struct safefetch_region *region)
{
	size_t limit = (size_t)READ_ONCE(safefetch_limit_kb) * SZ_1K;
	bool bytes = region == &cache->data;
	void **buffer;

	safefetch_state() = (safefetch_state() | SAFEFETCH_GROWN) & ~SAFEFETCH_STARVED;
	/* Bytes are kept in half of the limit, which leaves room to seal the rest. */
	if (2 * PAGE_SIZE + cache->allocated > (bytes ? limit / 2 : limit) ||
	    (bytes && cache->no_data))
		return false;

	/* A payload is better sealed than killed for. Arguments, such as exec's, must be kept. */
	buffer = alloc_buffer(bytes && cache->allocated >= SZ_64K ?
			      GFP_KERNEL | __GFP_RETRY_MAYFAIL : GFP_KERNEL);
	if (!buffer) {
		cache->no_data |= bytes && !(safefetch_state() & SAFEFETCH_STARVED);
		return false;
	}
	*buffer = cache->buffers;
	cache->buffers = buffer;
	cache->allocated += PAGE_SIZE;
	region->pos = (u8 *)(buffer + 1);
	region->end = (u8 *)buffer + PAGE_SIZE;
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

void safefetch_release(struct safefetch_cache *cache)
{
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
	use_head(cache);
}

/* Loops around atomic fetches come here to sleep. They would spin if all seemed well. */
bool __safefetch_fault_in(void)
{
	struct safefetch_cache *cache = current->safefetch;
	bool ok;

	if ((safefetch_state() & (SAFEFETCH_STARVED | SAFEFETCH_REFUSED)) != SAFEFETCH_STARVED)
		return !(safefetch_state() & SAFEFETCH_REFUSED);

	guard(safefetch_pause)();
	if (cache && !safefetch_room(&cache->data))
		safefetch_grow(cache, &cache->data); /* or else the retry seals */
	if (cache)
		ok = safefetch_has_meta(cache) || safefetch_grow(cache, &cache->meta);
	else
		ok = safefetch_alloc();
	safefetch_state() &= ~SAFEFETCH_STARVED;
	if (!ok)
		atomic_long_inc(&safefetch_nr_refused);
	return ok;
}
