// SPDX-License-Identifier: GPL-2.0-only
/*
 * Tracing. A scope is watched from its start or not at all, and then all its
 * fetches take the slow path. The quick one has no test for any of this.
 */
#include <linux/compat.h>
#include <linux/sched/task_stack.h>
#include <linux/stacktrace.h>
#include <linux/string.h>
#include <asm/syscall.h>

#include "cache.h"

#define CREATE_TRACE_POINTS
#include <trace/events/safefetch.h>

/* Both are written under tracepoints_mutex, or before there are tracers. */
unsigned int safefetch_initial_state __read_mostly = SAFEFETCH_ARMED;
static unsigned int watchers;

int safefetch_watch(void)
{
	watchers++;
	WRITE_ONCE(safefetch_initial_state, SAFEFETCH_ARMED | SAFEFETCH_WATCHED);
	return 0;
}

void safefetch_unwatch(void)
{
	if (!--watchers)
		WRITE_ONCE(safefetch_initial_state, SAFEFETCH_ARMED);
}

static struct safefetch_stats new_stats(void)
{
	return (struct safefetch_stats){
		.nr = syscall_get_nr(current, current_pt_regs()),
		.compat = in_compat_syscall(),
	};
}

void safefetch_watch_open(struct safefetch_cache *cache)
{
	safefetch_state() |= SAFEFETCH_GROWN;
	cache->stats = new_stats();
	cache->has_sites = safefetch_detect || trace_safefetch_refetch_enabled() ||
			   trace_safefetch_refused_enabled();
}

/* One address would mostly name copy_from_user() or memdup_user(), so take several. */
void safefetch_watch_site(struct safefetch_cache *cache, unsigned long ip)
{
	unsigned long stack[10];
	unsigned int depth = stack_trace_save(stack, ARRAY_SIZE(stack), 0), i = 0, n;

	while (i < depth && stack[i] != ip)
		i++;
	cache->site = (struct safefetch_site){ .ip[0] = ip };
	for (n = 1; n < ARRAY_SIZE(cache->site.ip) && i + n < depth; n++)
		cache->site.ip[n] = stack[i + n];
}

void safefetch_watch_hit(struct safefetch_cache *cache, const struct safefetch_range *range,
			 const u8 __user *src, unsigned long addr, size_t size)
{
	if (safefetch_is_seal(range->data)) {
		trace_safefetch_refused(cache, range->site, addr, size);
		return;
	}

	trace_safefetch_refetch(cache, range->site, addr, size);
	if (safefetch_detect &&
	    safefetch_compare(range->data + (addr - range->start), src, size) == -ESTALE) {
		atomic_long_inc(&safefetch_nr_changed);
		trace_safefetch_changed(cache, range->site, addr, size);
	}
}

void safefetch_watch_end(struct safefetch_cache *cache, bool whole_call)
{
	struct safefetch_stats stats;

	if (safefetch_state() & SAFEFETCH_USED) {
		stats = cache->stats;
		stats.memory = PAGE_SIZE + cache->allocated;
		stats.pinned = cache->pinned;
	} else if (whole_call) {
		stats = new_stats();
	} else {
		return;
	}
	trace_safefetch_scope(&stats, whole_call);
}
