/* SPDX-License-Identifier: GPL-2.0-only */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM safefetch

#if !defined(_TRACE_SAFEFETCH_H) || defined(TRACE_HEADER_MULTI_READ)
#define _TRACE_SAFEFETCH_H

#include <linux/tracepoint.h>

DECLARE_EVENT_CLASS(safefetch_pair,
	TP_PROTO(const struct safefetch_cache *cache, const struct safefetch_site *first,
		 unsigned long addr, size_t size),
	TP_ARGS(cache, first, addr, size),
	TP_STRUCT__entry(
		__field(int, nr)
		__field(bool, compat)
		__field(unsigned long, addr)
		__field(size_t, size)
		__array(unsigned long, first, 4)
		__array(unsigned long, second, 4)
	),
	TP_fast_assign(
		BUILD_BUG_ON(sizeof(__entry->first) != sizeof(*first));
		__entry->nr = cache->stats.nr;
		__entry->compat = cache->stats.compat;
		__entry->addr = addr;
		__entry->size = size;
		memcpy(__entry->first, first, sizeof(*first));
		memcpy(__entry->second, &cache->site, sizeof(*first));
	),
	TP_printk("nr=%d compat=%d addr=%#lx size=%zu first=%pS,%pS,%pS,%pS second=%pS,%pS,%pS,%pS",
		  __entry->nr, __entry->compat, __entry->addr, __entry->size,
		  (void *)__entry->first[0], (void *)__entry->first[1],
		  (void *)__entry->first[2], (void *)__entry->first[3],
		  (void *)__entry->second[0], (void *)__entry->second[1],
		  (void *)__entry->second[2], (void *)__entry->second[3])
);

#define DEFINE_SAFEFETCH_PAIR(name)							\
	DEFINE_EVENT_FN(safefetch_pair, name,						\
		TP_PROTO(const struct safefetch_cache *cache,				\
			 const struct safefetch_site *first, unsigned long addr, size_t size), \
		TP_ARGS(cache, first, addr, size),					\
		safefetch_watch, safefetch_unwatch)

/* Bytes were fetched again, and replayed. */
DEFINE_SAFEFETCH_PAIR(safefetch_refetch);
/* With safefetch=detect: user memory no longer holds the replayed bytes. */
DEFINE_SAFEFETCH_PAIR(safefetch_changed);
/* Bytes were fetched again, and the fetch failed because they were not kept. */
DEFINE_SAFEFETCH_PAIR(safefetch_refused);

/* A scope has ended. Unless it is the last of its system call, it has fetched. */
TRACE_EVENT_FN(safefetch_scope,
	TP_PROTO(const struct safefetch_stats *stats, bool last),
	TP_ARGS(stats, last),
	TP_STRUCT__entry(
		__field(int, nr)
		__field(bool, compat)
		__field(bool, last)
		__field(size_t, fetches)
		__field(size_t, refetches)
		__field(size_t, bytes)
		__field(size_t, copied)
		__field(size_t, memory)
		__field(size_t, pinned)
	),
	TP_fast_assign(
		__entry->nr = stats->nr;
		__entry->compat = stats->compat;
		__entry->last = last;
		__entry->fetches = stats->fetches;
		__entry->refetches = stats->refetches;
		__entry->bytes = stats->bytes;
		__entry->copied = stats->copied;
		__entry->memory = stats->memory;
		__entry->pinned = stats->pinned;
	),
	TP_printk("nr=%d compat=%d last=%d fetches=%zu refetches=%zu bytes=%zu copied=%zu memory=%zu pinned=%zu",
		  __entry->nr, __entry->compat, __entry->last, __entry->fetches,
		  __entry->refetches, __entry->bytes, __entry->copied, __entry->memory,
		  __entry->pinned),
	safefetch_watch, safefetch_unwatch
);

#endif /* _TRACE_SAFEFETCH_H */

#include <trace/define_trace.h>
