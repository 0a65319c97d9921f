/* SPDX-License-Identifier: GPL-2.0-only */
/* What an architecture's fetch primitives call. The rest is in <linux/safefetch.h>. */
#ifndef _LINUX_SAFEFETCH_HOOKS_H
#define _LINUX_SAFEFETCH_HOOKS_H

#include <linux/bits.h>
#include <linux/jump_label.h>
#include <linux/types.h>

/*
 * task_struct::safefetch_state. Only the task writes it, and its interrupts,
 * which leave it as they found it. <linux/safefetch.h> has the other bits.
 */
#define SAFEFETCH_ARMED		BIT(0)		/* in a scope */
#define SAFEFETCH_PAUSES	GENMASK(31, 16)	/* how many guards have paused it */

#ifdef CONFIG_SAFEFETCH
/* Set before the first user task exists, and never changed after. */
DECLARE_STATIC_KEY_FALSE(safefetch_key);
#define safefetch_enabled()	static_branch_unlikely(&safefetch_key)
#define safefetch_state()	(current->safefetch_state)
#else
/* Named only in code that the compiler drops. */
extern unsigned int __safefetch_no_state;
#define safefetch_enabled()	false
#define safefetch_state()	__safefetch_no_state
#endif

#define __safefetch_in_scope() \
	((safefetch_state() & (SAFEFETCH_ARMED | SAFEFETCH_PAUSES)) == SAFEFETCH_ARMED)

/* Whether the task is in a scope and not paused. This holds in its interrupts too. */
#define safefetch_in_scope()	(safefetch_enabled() && __safefetch_in_scope())

/* Small enough to be returned in registers. */
struct safefetch_word {
	unsigned long val;
	long err;
};

struct safefetch_word safefetch_get(const void __user *src, size_t size);
unsigned long safefetch_copy(void *dst, const void __user *src, unsigned long size);

#endif /* _LINUX_SAFEFETCH_HOOKS_H */
