// SPDX-License-Identifier: GPL-2.0-only
/*
 * A driver that fetches user memory as it is told to, with any primitive and
 * any number of times in one system call, and hands back what it saw.
 */
#include <linux/delay.h>
#include <linux/fs.h>
#include <linux/init.h>
#include <linux/miscdevice.h>
#include <linux/moduleparam.h>
#include <linux/pagemap.h>
#include <linux/safefetch.h>
#include <linux/sched/signal.h>
#include <linux/skbuff.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/uio.h>
#include <net/checksum.h>

#include "../cache.h"
#include "test_safefetch.h"

static bool enable __initdata;

static int __init parse_enable(char *arg)
{
	return !kstrtobool(arg, &enable);
}
__setup("test_safefetch.enable=", parse_enable);

static unsigned int fail_interval;
/* sparse 0.6.4 cannot read module_param(). */
module_param_cb(fail_interval, &param_ops_uint, &fail_interval, 0600);

/*
 * Unlike failslab, this spares the rest of the kernel, and a page that the
 * allocator would find at any price. So correct programs must still work.
 */
bool test_safefetch_should_fail(gfp_t gfp)
{
	unsigned int interval = READ_ONCE(fail_interval);
	static atomic_t count;

	if (!interval || (gfpflags_allow_blocking(gfp) && !(gfp & __GFP_RETRY_MAYFAIL)))
		return false;
	return !((unsigned int)atomic_inc_return(&count) % interval);
}

#define GET_WORD(get, buf, src, size)						\
	((size) == 1 ? get(*(u8 *)(buf), (u8 __user *)(src)) :			\
	 (size) == 2 ? get(*(u16 *)(buf), (u16 __user *)(src)) :		\
	 (size) == 4 ? get(*(u32 *)(buf), (u32 __user *)(src)) :		\
	 (size) == 8 ? get(*(u64 *)(buf), (u64 __user *)(src)) : -EINVAL)

static int copy_atomic(void *buf, const void __user *src, size_t size)
{
	size_t left = size, done;

	while (left) {
		done = size - left;
		scoped_guard(pagefault)
			left = __copy_from_user_inatomic(buf + done, src + done, left);
		if (left && fault_in_readable(src + size - left, left) == left)
			return -EFAULT;
		if (fatal_signal_pending(current))
			return -EINTR;
	}
	return 0;
}

static int copy_with_checksum(void *buf, size_t size, struct iov_iter *iter)
{
	__wsum sum = 0;

	if (!csum_and_copy_from_iter_full(buf, size, &sum, iter))
		return -EFAULT;
	/* Either form of zero will do. */
	return (u16 __force)csum_fold(sum) % 0xffff ==
	       (u16 __force)csum_fold(csum_partial(buf, size, 0)) % 0xffff ? 0 : -EBADMSG;
}

static int copy_through_folio(u32 op, void *buf, size_t size, struct iov_iter *iter)
{
	struct folio *folio;
	size_t done;

	if (size > PAGE_SIZE)
		return -EINVAL;
	folio = folio_alloc(GFP_KERNEL, 0);
	if (!folio)
		return -ENOMEM;

	if (op == SF_STAGED)
		done = safefetch_payload(SAFEFETCH_STAGED, iter,
					 copy_page_from_iter(&folio->page, 0, size, iter));
	else
		done = copy_folio_from_iter_atomic(folio, 0, size, iter);
	if (op == SF_PAGE_CACHE_RETRY) {
		iov_iter_revert(iter, done);
		done = copy_folio_from_iter_atomic(folio, 0, size, iter);
	}
	memcpy(buf, folio_address(folio), done);
	/* User space may write to the page cache at any time. */
	if (op != SF_STAGED)
		memset(folio_address(folio), 0xee, size);
	folio_put(folio);
	return done == size ? 0 : -EFAULT;
}

/* The second step of the counter began after this call, so all of it came in between. */
static int wait_for_change(const u32 __user *counter, bool sleep)
{
	u32 first, now;

	if (get_user_live(first, counter))
		return -EFAULT;
	do {
		if (fatal_signal_pending(current))
			return -EINTR;
		if (sleep)
			schedule_timeout_uninterruptible(1);
		cond_resched();
		cpu_relax();
		if (get_user_live(now, counter))
			return -EFAULT;
	} while (now - first < 2);
	return 0;
}

/* The device has already sent its one wake-up. */
static int poll_word(const u32 __user *word, bool sleep)
{
	u32 value;

	for (;;) {
		if (get_user(value, word))
			return -EFAULT;
		if (value)
			return 0;
		if (sleep ? signal_pending(current) : fatal_signal_pending(current))
			return -ERESTARTSYS;
		if (sleep && !schedule_timeout_interruptible(60 * HZ))
			return -ETIME;
		cond_resched();
	}
}

/* As the #VC handler of an SEV guest does. */
static int read_kernel_address(u64 *variable)
{
	const u64 __user *src = (__force const u64 __user *)variable;
	int wrong = 0;
	u64 i, seen;

	for (i = 1; i <= 3; i++) {
		WRITE_ONCE(*variable, i);
		wrong += __get_user(seen, src) || seen != i;
		wrong += __copy_from_user(&seen, src, sizeof(seen)) || seen != i;
		scoped_guard(safefetch_pause)
			wrong += __get_user(seen, src) || seen != i;
		wrong += get_user(seen, src) != -EFAULT;
	}
	return wrong;
}

static int count_residue(const struct safefetch_cache *cache)
{
	int count = 0, i;

	for (i = 0; cache && i < SAFEFETCH_HEAD_DATA; i++)
		count += !!cache->head_data[i];
	return count;
}

static noinline long take_step(const struct sf_step *step, void *buf)
{
	void __user *src = u64_to_user_ptr(step->addr);
	size_t size = step->size;
	struct iov_iter iter;

	if (step->op != SF_GET && step->op != SF_COPY && import_ubuf(ITER_SOURCE, src, size, &iter))
		return -EFAULT;

	switch (step->op) {
	case SF_GET:
		return GET_WORD(get_user, buf, src, size);
	case SF_GET_NOCHECK:
		return GET_WORD(__get_user, buf, src, size);
	case SF_GET_UNSAFE:
		return GET_WORD(get_user_inline, buf, src, size);
	case SF_COPY:
		return copy_from_user(buf, src, size) ? -EFAULT : 0;
	case SF_COPY_NOCHECK:
		return __copy_from_user(buf, src, size) ? -EFAULT : 0;
	case SF_COPY_ATOMIC:
		return copy_atomic(buf, src, size);
	case SF_ITER:
		return copy_from_iter(buf, size, &iter) == size ? 0 : -EFAULT;
	case SF_NOCACHE:
		return copy_from_iter_nocache(buf, size, &iter) == size ? 0 : -EFAULT;
	case SF_FLUSHCACHE:
		return copy_from_user_flushcache(buf, src, size) ? -EFAULT : 0;
	case SF_CHECKSUM:
		return copy_with_checksum(buf, size, &iter);
	case SF_STAGED:
	case SF_PAGE_CACHE:
	case SF_PAGE_CACHE_RETRY:
		return copy_through_folio(step->op, buf, size, &iter);
	case SF_NOFAULT:
		return copy_from_user_nofault(buf, src, size);
	case SF_IOVEC:
		return PTR_ERR_OR_ZERO(iovec_from_user(src, size / sizeof(struct iovec),
						       UIO_MAXIOV, buf, false));
	case SF_STRNCPY:
		memset(buf, 0, size);
		return strncpy_from_user(buf, src, size);
	case SF_STRNLEN:
		return strnlen_user(src, size);
	case SF_ZEROED:
		return check_zeroed_user(src, size);
	case SF_STRUCT:
		memset(buf, 0, size);
		return copy_struct_from_user(buf, 16, src, size);
	case SF_FILL:
		memset(buf, step->out, size);
		return copy_to_user(src, buf, size) ? -EFAULT : 0;
	case SF_SPIN:
	case SF_SLEEP:
		return wait_for_change(src, step->op == SF_SLEEP);
	case SF_POLL:
	case SF_POLL_BUSY:
		return poll_word(src, step->op == SF_POLL);
	case SF_KERNEL_ADDRESS:
		return read_kernel_address(buf);
	case SF_RESIDUE:
		return count_residue(current->safefetch);
	default:
		return -EINVAL;
	}
}

static long test_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	struct sf_step __user *next = (struct sf_step __user *)arg;
	unsigned int steps = cmd ^ SF_RUN(0);
	void *buf = file->private_data;
	struct sf_step step;
	long result;

	if (steps > SF_MAX_STEPS)
		return -ENOTTY;

	for (; steps; steps--, next++) {
		/* The script stays out of the cache that it tests. */
		if (raw_copy_from_user_live(&step, mask_user_address(next), sizeof(step)))
			return -EFAULT;
		if (step.size > SF_MAX_SIZE)
			return -E2BIG;
		result = take_step(&step, buf);
		if (result == -ERESTARTSYS)
			return result;
		if (put_user(result, &next->result))
			return -EFAULT;
		if (step.out && step.op < SF_FILL &&
		    copy_to_user(u64_to_user_ptr(step.out), buf, step.size))
			return -EFAULT;
		if (fatal_signal_pending(current))
			return -EINTR;
	}
	return 0;
}

static int test_open(struct inode *inode, struct file *file)
{
	file->private_data = kvzalloc(SF_MAX_SIZE, GFP_KERNEL_ACCOUNT);
	return file->private_data ? 0 : -ENOMEM;
}

static int test_release(struct inode *inode, struct file *file)
{
	kvfree(file->private_data);
	return 0;
}

static const struct file_operations test_fops = {
	.open		= test_open,
	.release	= test_release,
	.unlocked_ioctl	= test_ioctl,
	.compat_ioctl	= compat_ptr_ioctl,
};

static struct miscdevice test_device = {
	.minor	= MISC_DYNAMIC_MINOR,
	.name	= "test_safefetch",
	.fops	= &test_fops,
	.mode	= 0600,
};

static int __init test_safefetch_init(void)
{
	return enable ? misc_register(&test_device) : 0;
}
device_initcall(test_safefetch_init);
