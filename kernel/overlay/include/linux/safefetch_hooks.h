/* SPDX-License-Identifier: GPL-2.0-only */
/* What an architecture's fetch primitives call. The rest is in <linux/safefetch.h>. */
#ifndef _LINUX_SAFEFETCH_HOOKS_H
#define _LINUX_SAFEFETCH_HOOKS_H

#include <linux/jump_label.h>
#include <linux/types.h>

#ifdef CONFIG_SAFEFETCH
/* Set before the first user task exists, and never changed after. */
DECLARE_STATIC_KEY_FALSE(safefetch_key);
#define safefetch_enabled() static_branch_unlikely(&safefetch_key)
#else
#define safefetch_enabled() false
#endif

/* Small enough to be returned in registers. */
struct safefetch_word {
	unsigned long val;
	long err;
};

struct safefetch_word safefetch_get(const void __user *src, size_t size);
unsigned long safefetch_copy(void *dst, const void __user *src, unsigned long size);

#endif /* _LINUX_SAFEFETCH_HOOKS_H */
