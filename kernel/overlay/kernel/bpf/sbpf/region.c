// SPDX-License-Identifier: GPL-2.0-only
/* A blessed region, and the claims of threads on its slots. */
#include <linux/anon_inodes.h>
#include <linux/bpf.h>
#include <linux/file.h>
#include <linux/idr.h>
#include <linux/refcount.h>
#include <linux/sbpf_uaccess.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>

#include "internal.h"

/**
 * struct sbpf_region - What BPF_SBPF_BLESS returns a descriptor for
 * @refs: One for the file, and one for each claim.
 * @map: The memory. Holds a reference.
 * @mm: The process that was blessed. Only compared, and pinned so that no
 *      other can get its address.
 * @claimed: The entries that threads hold. Has its own lock.
 * @has_slots: Whether each entry is a struct sbpf_slots.
 */
struct sbpf_region {
	refcount_t refs;
	struct bpf_map *map;
	struct mm_struct *mm;
	struct ida claimed;
	bool has_slots;
};

static void region_put(struct sbpf_region *region)
{
	if (!refcount_dec_and_test(&region->refs))
		return;
	ida_destroy(&region->claimed);
	mmdrop(region->mm);
	bpf_map_put(region->map);
	kfree(region);
}

static int region_release(struct inode *inode, struct file *file)
{
	region_put(file->private_data);
	return 0;
}

static const struct file_operations region_fops = {
	.release = region_release,
};

int sbpf_region_new_fd(struct bpf_map *map, bool has_slots)
{
	struct sbpf_region *region = kzalloc_obj(*region, GFP_KERNEL_ACCOUNT);
	int fd;

	if (!region)
		return -ENOMEM;
	refcount_set(&region->refs, 1);
	bpf_map_inc(map);
	region->map = map;
	mmgrab(current->mm);
	region->mm = current->mm;
	ida_init(&region->claimed);
	region->has_slots = has_slots;

	fd = anon_inode_getfd("sbpf-region", &region_fops, region, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		region_put(region);
	return fd;
}

void sbpf_release_slots(struct task_struct *task)
{
	struct sbpf_claim *claim = task->sbpf_claim;

	task->sbpf_claim = NULL;
	ida_free(&claim->region->claimed, claim->index);
	region_put(claim->region);
	kfree(claim);
}

static int claim_slots(struct sbpf_region *region)
{
	struct bpf_array *array = container_of(region->map, struct bpf_array, map);
	int index;

	if (current->sbpf_claim && current->sbpf_claim->region == region)
		return current->sbpf_claim->index;

	struct sbpf_claim *claim __free(kfree) = kmalloc_obj(*claim, GFP_KERNEL_ACCOUNT);

	if (!claim)
		return -ENOMEM;
	index = ida_alloc_max(&region->claimed, region->map->max_entries - 1, GFP_KERNEL_ACCOUNT);
	if (index < 0)
		return index;

	refcount_inc(&region->refs);
	claim->region = region;
	claim->index = index;
	claim->slots = (struct sbpf_slots *)array->value + index;
	/* Leave nothing of the thread that had them before. */
	memset(claim->slots, 0, sizeof(*claim->slots));

	if (current->sbpf_claim)
		sbpf_release_slots(current);
	current->sbpf_claim = no_free_ptr(claim);
	return index;
}

int sbpf_claim(const union bpf_attr *attr)
{
	struct sbpf_region *region;

	if (attr->sbpf_claim.flags & ~SBPF_CLAIM_RELEASE)
		return -EINVAL;

	CLASS(fd, f)(attr->sbpf_claim.region_fd);

	if (fd_empty(f) || fd_file(f)->f_op != &region_fops)
		return -EBADF;
	region = fd_file(f)->private_data;
	if (region->mm != current->mm)
		return -EPERM;
	if (!region->has_slots)
		return -EINVAL;

	if (!(attr->sbpf_claim.flags & SBPF_CLAIM_RELEASE))
		return READ_ONCE(sbpf_disabled) ? -EOPNOTSUPP : claim_slots(region);
	if (!current->sbpf_claim || current->sbpf_claim->region != region)
		return -ENOENT;
	sbpf_release_slots(current);
	return 0;
}
