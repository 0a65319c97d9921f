// SPDX-License-Identifier: GPL-2.0-only
/*
 * User memory for anycall programs.
 *
 * A mapping pins the pages and gives the program their kernel address. The
 * verifier bounds each access and sees to it that none follows the unmap. It
 * takes every load for an unknown value, so other threads may write the pages
 * at any time.
 */
#include <linux/btf.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/mm.h>
#include <linux/nospec.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include "run.h"

struct mapping {
	struct list_head node;
	void *addr;
	bool writable;
	u32 nr_pages;
	struct page *pages[] __counted_by(nr_pages);
};

/* A program can block with the pages pinned, so they count as locked. */
static bool charge(u32 nr_pages)
{
	u64 limit = rlimit(RLIMIT_MEMLOCK) >> PAGE_SHIFT;

	if (atomic64_add_return(nr_pages, &current->mm->pinned_vm) <= limit ||
	    capable(CAP_IPC_LOCK))
		return true;
	atomic64_sub(nr_pages, &current->mm->pinned_vm);
	return false;
}

static void uncharge(u32 nr_pages)
{
	atomic64_sub(nr_pages, &current->mm->pinned_vm);
}

/* A read of such a page from user space would raise SIGBUS. From here it is fatal. */
static bool has_poison(const struct mapping *m)
{
	for (u32 i = 0; IS_ENABLED(CONFIG_MEMORY_FAILURE) && i < m->nr_pages; i++) {
		if (is_page_hwpoison(m->pages[i]))
			return true;
	}
	return false;
}

static void *map(u64 uaddr, u32 size, bool writable)
{
	unsigned int flags = FOLL_LONGTERM | (writable ? FOLL_WRITE : 0);
	struct mapping *m;
	u32 nr_pages;
	void *base;
	int pinned;

	/* The verifier may know @size from a branch. Map no less under speculation. */
	barrier_nospec();
	arch_bpf_anycall_clear_branch_history();
	if (!size || size > BPF_ANYCALL_MAP_MAX || !access_ok(u64_to_user_ptr(uaddr), size))
		return NULL;

	nr_pages = DIV_ROUND_UP(offset_in_page(uaddr) + size, PAGE_SIZE);
	if (!charge(nr_pages))
		return NULL;

	m = kvmalloc_flex(*m, pages, nr_pages, GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	if (!m)
		goto err_uncharge;
	m->nr_pages = nr_pages;
	m->writable = writable;

	pinned = pin_user_pages_fast(uaddr & PAGE_MASK, nr_pages, flags, m->pages);
	if (pinned != nr_pages || has_poison(m))
		goto err_unpin;

	/*
	 * find_mapping() needs mappings at one address to cover the same pages,
	 * so several pages get an address of their own even if contiguous.
	 */
	if (nr_pages == 1)
		base = page_address(m->pages[0]);
	else
		base = vmap(m->pages, nr_pages, VM_MAP, PAGE_KERNEL);
	if (!base)
		goto err_unpin;

	m->addr = base + offset_in_page(uaddr);
	list_add(&m->node, &current->bpf_anycall->mappings);
	return m->addr;

err_unpin:
	if (pinned > 0)
		unpin_user_pages(m->pages, pinned);
	kvfree(m);
err_uncharge:
	uncharge(nr_pages);
	return NULL;
}

static void unmap(struct mapping *m)
{
	list_del(&m->node);
	if (m->nr_pages > 1)
		vunmap(PTR_ALIGN_DOWN(m->addr, PAGE_SIZE));
	unpin_user_pages_dirty_lock(m->pages, m->nr_pages, m->writable);
	uncharge(m->nr_pages);
	kvfree(m);
}

/*
 * Two mappings of one page share an address. A writable one goes last, so that
 * the page is marked dirty after the last store that the program could make.
 */
static struct mapping *find_mapping(const void *addr)
{
	struct mapping *m, *found = NULL;

	list_for_each_entry(m, &current->bpf_anycall->mappings, node)
		if (m->addr == addr && (!found || !m->writable))
			found = m;
	return found;
}

void bpf_anycall_unmap_all(struct bpf_anycall_run *run)
{
	struct mapping *m, *next;

	list_for_each_entry_safe(m, next, &run->mappings, node)
		unmap(m);
}

BPF_CALL_3(bpf_anycall_copy_from_user, void *, dst, u32, size, const void __user *, src)
{
	/*
	 * The verifier may know the bound of @size from a branch. The copy must
	 * not start until that branch is resolved.
	 */
	barrier_nospec();
	arch_bpf_anycall_clear_branch_history();
	if (!copy_from_user(dst, src, size))
		return 0;
	memset(dst, 0, size);
	return -EFAULT;
}

/* The helper bpf_copy_from_user(), as programs without CAP_PERFMON can have it. */
const struct bpf_func_proto bpf_anycall_copy_from_user_proto = {
	.func		= bpf_anycall_copy_from_user,
	.might_sleep	= true,
	.ret_type	= RET_INTEGER,
	.arg1_type	= ARG_PTR_TO_UNINIT_MEM,
	.arg2_type	= ARG_MEM_SIZE_OR_ZERO,
	.arg3_type	= ARG_ANYTHING,
};

__bpf_kfunc_start_defs();

/**
 * bpf_anycall_map() - Map user memory for reading and writing
 * @uaddr: The user address.
 * @rdwr_buf_size: The size in bytes: a constant, up to BPF_ANYCALL_MAP_MAX.
 *
 * Return: A pointer to release with bpf_anycall_unmap(), or NULL if the range
 * cannot be pinned for writing or would exceed RLIMIT_MEMLOCK.
 */
__bpf_kfunc u8 *bpf_anycall_map(u64 uaddr, const u32 rdwr_buf_size)
{
	return map(uaddr, rdwr_buf_size, true);
}

/**
 * bpf_anycall_map_rdonly() - Map user memory for reading
 * @uaddr: The user address.
 * @rdonly_buf_size: The size in bytes: a constant, up to BPF_ANYCALL_MAP_MAX.
 *
 * Return: As bpf_anycall_map().
 */
__bpf_kfunc u8 *bpf_anycall_map_rdonly(u64 uaddr, const u32 rdonly_buf_size)
{
	return map(uaddr, rdonly_buf_size, false);
}

/**
 * bpf_anycall_unmap() - Release a mapping
 * @addr: What bpf_anycall_map() or bpf_anycall_map_rdonly() returned.
 */
__bpf_kfunc void bpf_anycall_unmap(const u8 *addr)
{
	struct mapping *m = find_mapping(addr);

	arch_bpf_anycall_clear_branch_history();
	if (!WARN_ON_ONCE(!m))
		unmap(m);
}

/**
 * bpf_anycall_copy_to_user() - The counterpart of bpf_copy_from_user()
 * @uaddr: The user address to write to.
 * @src: The bytes.
 * @src__sz: How many.
 *
 * Return: 0, or -EFAULT if not all of them could be written.
 */
__bpf_kfunc int bpf_anycall_copy_to_user(u64 uaddr, const void *src, u32 src__sz)
{
	/* As in bpf_anycall_copy_from_user(): resolve the check of the size. */
	barrier_nospec();
	arch_bpf_anycall_clear_branch_history();
	return copy_to_user(u64_to_user_ptr(uaddr), src, src__sz) ? -EFAULT : 0;
}

__bpf_kfunc_end_defs();
