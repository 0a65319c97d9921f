/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * System call arguments and results in the calling thread's slots.
 *
 * Any thread of the process can write to a slot at any time. So nothing here
 * returns a pointer into one: callers parse their own copy.
 */
#ifndef _LINUX_SBPF_UACCESS_H
#define _LINUX_SBPF_UACCESS_H

#include <linux/nospec.h>
#include <linux/sbpf.h>
#include <linux/string.h>

struct sbpf_region;

/* The sysctl. A system call that takes references fails with -EOPNOTSUPP if it is set. */
extern int sbpf_disabled;

/**
 * struct sbpf_claim - A thread's hold on one entry of a region
 * @slots: The kernel's address of the entry, which never faults.
 * @region: Holds a reference, which keeps @slots alive.
 * @index: The entry's number.
 *
 * Only the thread itself uses or frees its claim, so there is no lock.
 */
struct sbpf_claim {
	struct sbpf_slots *slots;
	struct sbpf_region *region;
	u32 index;
};

static inline size_t sbpf_ref_offset(const void __user *ref)
{
	return (u16)((unsigned long)ref >> 16);
}

static inline size_t sbpf_ref_len(const void __user *ref)
{
	return (u16)(unsigned long)ref;
}

/* Check that a range is inside a slot, and keep it there under speculation. */
static __always_inline bool sbpf_range_ok(size_t *offset, size_t *len)
{
	if (unlikely(*len > SBPF_SLOT_SIZE || *offset > SBPF_SLOT_SIZE - *len))
		return false;
	if (!__builtin_constant_p(*len))
		*len = array_index_nospec(*len, SBPF_SLOT_SIZE + 1);
	*offset = array_index_nospec(*offset, SBPF_SLOT_SIZE + 1 - *len);
	return true;
}

/**
 * sbpf_copy_from_user() - Copy from the current thread's argument slot
 * @to: Kernel memory.
 * @offset: Where to start in the slot.
 * @len: How many bytes.
 *
 * Context: Task context. Does not sleep.
 * Return: 0, or -EFAULT with nothing copied if the thread has no slots or the
 * range is not inside one.
 */
static __always_inline __must_check int sbpf_copy_from_user(void *to, size_t offset, size_t len)
{
	const struct sbpf_claim *claim = current->sbpf_claim;

	if (unlikely(!claim) || !sbpf_range_ok(&offset, &len))
		return -EFAULT;
	memcpy(to, claim->slots->args + offset, len);
	/* The compiler must not turn later reads of @to into reads of the slot. */
	barrier_data(to);
	return 0;
}

/**
 * sbpf_copy_to_user() - Copy to the current thread's result slot
 * @offset: Where to start in the slot.
 * @from: Kernel memory.
 * @len: How many bytes.
 *
 * Context: Task context. Does not sleep.
 * Return: As sbpf_copy_from_user().
 */
static __always_inline __must_check int sbpf_copy_to_user(size_t offset, const void *from,
							  size_t len)
{
	const struct sbpf_claim *claim = current->sbpf_claim;

	if (unlikely(!claim) || !sbpf_range_ok(&offset, &len))
		return -EFAULT;
	memcpy(claim->slots->ret + offset, from, len);
	return 0;
}

#endif /* _LINUX_SBPF_UACCESS_H */
