/* SPDX-License-Identifier: GPL-2.0-only */
/* What progs/script.bpf.c and the tests that run it agree on. */
#ifndef ANYCALL_SCRIPT_H
#define ANYCALL_SCRIPT_H

#include <linux/types.h>

struct call {
	__u64 nr;
	__u64 arg[6];
	__s64 ret;
};

/* The words of the context. */
enum {
	SCRIPT_CALLS,	/* an array of struct call */
	SCRIPT_LEN,	/* its length */
	SCRIPT_PINNED,	/* unless zero, SCRIPT_PIN_SIZE bytes to keep mapped meanwhile */
};

#define SCRIPT_PIN_SIZE (3 * 4096)

#endif /* ANYCALL_SCRIPT_H */
