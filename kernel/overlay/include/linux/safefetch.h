/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Within a scope, which is usually one system call, each byte of user memory
 * reads the same every time. See Documentation/security/safefetch.rst.
 */
#ifndef _LINUX_SAFEFETCH_H
#define _LINUX_SAFEFETCH_H

#include <linux/bits.h>
#include <linux/cleanup.h>
#include <linux/preempt.h>
#include <linux/safefetch_hooks.h>
#include <linux/sched.h>

struct iov_iter;

/* The rest of task_struct::safefetch_state. */
#define SAFEFETCH_USED		BIT(1)	/* the scope has fetched into the cache */
#define SAFEFETCH_GROWN		BIT(2)	/* the cache holds more than its head */
#define SAFEFETCH_WATCHED	BIT(3)	/* the scope is traced */
#define SAFEFETCH_STAGED	BIT(4)	/* see safefetch_payload() */
#define SAFEFETCH_PAGE_CACHE	BIT(5)	/* likewise */
#define SAFEFETCH_VECTOR	BIT(6)	/* the payload is in segments */
#define SAFEFETCH_REVERTED	BIT(7)	/* an iterator has been moved back */
#define SAFEFETCH_COMPARED	BIT(8)	/* the segments have been compared */
#define SAFEFETCH_REPEATS	BIT(9)	/* and some of them overlap */
#define SAFEFETCH_STARVED	BIT(10)	/* an atomic fetch found no memory */
#define SAFEFETCH_REFUSED	BIT(11)	/* a fetch has failed for good */
#define SAFEFETCH_PAUSE		BIT(16)	/* the unit of SAFEFETCH_PAUSES */

#define SAFEFETCH_PAYLOAD	(SAFEFETCH_STAGED | SAFEFETCH_PAGE_CACHE | SAFEFETCH_VECTOR)

/* From this size on, a payload is worth a pin or a seal rather than a copy. */
#define SAFEFETCH_BULK		512

#ifdef CONFIG_SAFEFETCH
static inline void safefetch_task_init(struct task_struct *task)
{
	task->safefetch_state = 0;
	task->safefetch = NULL;
}

void safefetch_task_free(struct task_struct *task);
#else
static inline void safefetch_task_init(struct task_struct *task) { }
static inline void safefetch_task_free(struct task_struct *task) { }
#endif

extern unsigned int safefetch_initial_state;

void __safefetch_end(bool whole_call);
bool __safefetch_fault_in(void);
void safefetch_compare_segments(const struct iov_iter *iter);
long safefetch_strncpy(char *dst, const char __user *src, long count);
long safefetch_first_string(char *dst, const char __user *src, long count, long len);
long safefetch_strnlen(const char __user *src, long count);
int safefetch_check_zeroed(const void __user *src, size_t size);

static __always_inline bool __safefetch_active(void)
{
	return __safefetch_in_scope() && in_task();
}

/* Whether a fetch from here goes through the cache. */
static __always_inline bool safefetch_active(void)
{
	return safefetch_enabled() && __safefetch_active();
}

/* Whether such a fetch could be a second one, or is traced. */
static __always_inline bool safefetch_may_replay(void)
{
	return safefetch_enabled() &&
	       (safefetch_state() & (SAFEFETCH_USED | SAFEFETCH_WATCHED)) && __safefetch_active();
}

static __always_inline void safefetch_end(bool whole_call)
{
	if (safefetch_state() & (SAFEFETCH_USED | SAFEFETCH_WATCHED))
		__safefetch_end(whole_call);
	safefetch_state() = 0;
}

#define __safefetch_scope(call, whole_call)					\
({										\
	typeof(call) __sf_ret;							\
										\
	safefetch_state() = READ_ONCE(safefetch_initial_state);			\
	__sf_ret = (call);							\
	safefetch_end(whole_call);						\
	__sf_ret;								\
})

/* Evaluate @call, the handler of a system call, in a scope. No scope may be open. */
#define safefetch_syscall(call) (safefetch_enabled() ? __safefetch_scope(call, true) : (call))

/* Empty the cache and leave the scope, if any. Returns what safefetch_resume() needs. */
static __always_inline unsigned int safefetch_suspend(void)
{
	unsigned int state = 0;

	if (safefetch_enabled()) {
		state = safefetch_state();
		safefetch_end(false);
	}
	return state & (SAFEFETCH_ARMED | SAFEFETCH_WATCHED | SAFEFETCH_PAUSES);
}

static __always_inline void safefetch_resume(unsigned int state)
{
	if (safefetch_enabled())
		safefetch_state() = state;
}

/* Forget all fetches so far. Nothing that was checked may be fetched again. */
static __always_inline void safefetch_restart(void)
{
	if (safefetch_enabled())
		safefetch_resume(safefetch_suspend());
}

#define __safefetch_request(call)						\
({										\
	unsigned int __sf_outer = safefetch_suspend();				\
	typeof(call) __sf_result = __safefetch_scope(call, false);		\
										\
	safefetch_resume(__sf_outer);						\
	__sf_result;								\
})

/* Evaluate @call, one request of a batch, in a scope. A scope around it restarts. */
#define safefetch_request(call) (safefetch_enabled() ? __safefetch_request(call) : (call))

/* do_exit() does not return to the end of the scope. */
static __always_inline void safefetch_task_exit(void)
{
	if (safefetch_enabled())
		safefetch_end(true);
}

static __always_inline void __safefetch_pause(int count)
{
	if (safefetch_enabled())
		safefetch_state() += count * SAFEFETCH_PAUSE;
}

/* Under guard(safefetch_pause), fetches see user memory as it is and leave no record. */
DEFINE_LOCK_GUARD_0(safefetch_pause, __safefetch_pause(1), __safefetch_pause(-1))

#define __safefetch_payload(sink, iter, copy)					\
({										\
	const struct iov_iter *__sf_iter = (iter);				\
	typeof(copy) __sf_ret;							\
										\
	safefetch_state() |= (sink);						\
	if (iter_is_iovec(__sf_iter)) {						\
		safefetch_state() |= SAFEFETCH_VECTOR;				\
		if (iov_iter_count(__sf_iter) >= SAFEFETCH_BULK &&		\
		    !(safefetch_state() & SAFEFETCH_COMPARED))			\
			safefetch_compare_segments(__sf_iter);			\
	}									\
	__sf_ret = (copy);							\
	safefetch_state() &= ~SAFEFETCH_PAYLOAD;				\
	__sf_ret;								\
})

/**
 * safefetch_payload() - Spare a large copy from an iterator its second copy
 * @sink: Where the bytes go.
 *	SAFEFETCH_STAGED: to slab memory, or to a folio of the direct map in which
 *	nobody changes them while someone else holds a reference. The cache takes
 *	one, and replays from the folio.
 *	SAFEFETCH_PAGE_CACHE: to memory that the kernel does not trust. The cache
 *	may note only the range, and refuse to fetch it again.
 * @iter: The source.
 * @copy: The expression that copies.
 *
 * The caller must pass the bytes on without relying on what they are.
 *
 * Return: The value of @copy.
 */
#define safefetch_payload(sink, iter, copy)					\
	(safefetch_enabled() ? __safefetch_payload(sink, iter, copy) : (copy))

/* A write that has discarded a copy to the page cache may repeat it. */
static __always_inline void safefetch_reverted(void)
{
	if (safefetch_active())
		safefetch_state() |= SAFEFETCH_REVERTED;
}

/* Prepare to retry an atomic fetch. Returns false if that would fail again. */
static __always_inline bool safefetch_fault_in(void)
{
	return !safefetch_active() || __safefetch_fault_in();
}

#endif /* _LINUX_SAFEFETCH_H */
