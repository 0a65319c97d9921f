/* SPDX-License-Identifier: GPL-2.0-only WITH Linux-syscall-note */
/* The interface of /dev/test_safefetch. It is for tests, and not stable. */
#ifndef _TEST_SAFEFETCH_H
#define _TEST_SAFEFETCH_H

#include <linux/types.h>

#define SF_MAX_SIZE	(2 << 20)
#define SF_MAX_STEPS	0x10000

/* ioctl(fd, SF_RUN(n), steps) takes n steps in one system call. */
#define SF_RUN(n)	(0x5f000000 | (n))

enum sf_op {
	/* These give 0 or -EFAULT. A word has 1, 2, 4 or 8 bytes. */
	SF_GET,			/* get_user() */
	SF_GET_NOCHECK,		/* __get_user() */
	SF_GET_UNSAFE,		/* unsafe_get_user() */
	SF_COPY,		/* copy_from_user() */
	SF_COPY_NOCHECK,	/* __copy_from_user() */
	SF_COPY_ATOMIC,		/* __copy_from_user_inatomic(), in a fault-in loop */
	SF_ITER,		/* copy_from_iter() */
	SF_NOCACHE,		/* copy_from_iter_nocache() */
	SF_FLUSHCACHE,		/* copy_from_user_flushcache() */
	SF_CHECKSUM,		/* csum_and_copy_from_iter_full(); -EBADMSG for a wrong sum */
	SF_STAGED,		/* as a pipe does; up to a page */
	SF_PAGE_CACHE,		/* as a buffered write does; up to a page */
	SF_PAGE_CACHE_RETRY,	/* the same, then revert and copy again */
	SF_NOFAULT,		/* copy_from_user_nofault() */
	/* These give what the function does. */
	SF_IOVEC,		/* iovec_from_user() of size / 16 segments */
	SF_STRNCPY,		/* strncpy_from_user() */
	SF_STRNLEN,		/* strnlen_user(); no bytes */
	SF_ZEROED,		/* check_zeroed_user(); no bytes */
	SF_STRUCT,		/* copy_struct_from_user() to 16 bytes */
	/* These fetch nothing. */
	SF_FILL,		/* write size bytes of value out to addr */
	SF_SPIN,		/* wait until the __u32 at addr has grown by 2 */
	SF_SLEEP,		/* the same, asleep */
	/* These poll the __u32 at addr until it is not 0, as a driver that is not exempt. */
	SF_POLL,		/* asleep until a signal comes; -ETIME after a minute */
	SF_POLL_BUSY,		/* awake, and deaf to signals that do not kill */
	/* These check the kernel, and take no address. */
	SF_KERNEL_ADDRESS,	/* how many unchecked reads of a kernel variable went wrong */
	SF_RESIDUE,		/* how many bytes of earlier calls the cache still holds */
};

struct sf_step {
	__u32 op;
	__u32 size;
	__u64 addr;
	__u64 out;	/* 0, or where to put the bytes that the kernel saw */
	__s64 result;
};

#endif /* _TEST_SAFEFETCH_H */
