// SPDX-License-Identifier: GPL-2.0-only
/* statfs(2) with its path and its result in the calling thread's SBPF slots. */
#include <linux/audit.h>
#include <linux/fs.h>
#include <linux/namei.h>
#include <linux/sbpf_uaccess.h>
#include <linux/slab.h>
#include <linux/statfs.h>

#include "internal.h"

/* A shorter path is copied to the stack. */
#define SHORT_PATH	256

static __always_inline int copy_path(char *to, size_t offset, size_t len)
{
	if (sbpf_copy_from_user(to, offset, len))
		return -EFAULT;
	to[len] = '\0';
	return to[0] ? 0 : -ENOENT;
}

static __always_inline int statfs_by_name(struct filename *name, struct kstatfs *st)
{
	unsigned int flags = LOOKUP_FOLLOW | LOOKUP_AUTOMOUNT;
	struct path path;
	int err;

	for (;;) {
		err = filename_lookup(AT_FDCWD, name, flags, &path, NULL);
		if (err)
			return err;
		err = vfs_statfs(&path, st);
		path_put(&path);
		if (!retry_estale(err, flags))
			return err;
		flags |= LOOKUP_REVAL;
	}
}

static noinline int statfs_by_heap_name(size_t offset, size_t len, struct kstatfs *st)
{
	int err;

	/* A NUL can end the path early, so getname_kernel() judges its length. */
	if (len > SBPF_SLOT_SIZE)
		return -EFAULT;

	char *copy __free(kfree) = kmalloc(len + 1, GFP_KERNEL);

	if (!copy)
		return -ENOMEM;
	err = copy_path(copy, offset, len);
	if (err)
		return err;

	CLASS(filename_kernel, name)(copy);

	return statfs_by_name(name, st);
}

/*
 * A reference comes with its length, so unlike getname() this needs no search
 * for the end, and knows beforehand whether the stack will do. Only audit
 * keeps a name beyond the lookup.
 */
static __always_inline int statfs_by_ref(const char __user *ref, struct kstatfs *st)
{
	size_t offset = sbpf_ref_offset(ref), len = sbpf_ref_len(ref);
	char copy[SHORT_PATH] __uninitialized;
	struct filename name __uninitialized;
	int err;

	if (unlikely(len >= SHORT_PATH || !audit_dummy_context()))
		return statfs_by_heap_name(offset, len, st);

	err = copy_path(copy, offset, array_index_nospec(len, SHORT_PATH));
	if (err)
		return err;
	name.name = copy;
	name.refcnt = 1;
	name.aname = NULL;
	return statfs_by_name(&name, st);
}

long sbpf_statfs(const char __user *pathname, struct statfs __user *buf)
{
	/* vfs_statfs() clears it, and file systems read it back, so it is not the slot. */
	struct kstatfs st __uninitialized;
	int err;

	/* do_statfs_native() too takes this to mean that they are laid out alike. */
	BUILD_BUG_ON(sizeof(st) != sizeof(*buf));

	if (unlikely(READ_ONCE(sbpf_disabled)))
		return -EOPNOTSUPP;
	err = statfs_by_ref(pathname, &st);
	if (err)
		return err;
	if (unlikely(!sbpf_is_ref(buf) || sbpf_ref_len(buf) < sizeof(st)))
		return -EFAULT;
	return sbpf_copy_to_user(sbpf_ref_offset(buf), &st, sizeof(st));
}
