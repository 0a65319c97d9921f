// SPDX-License-Identifier: MIT OR Apache-2.0
/* The AnyCall paper's section 5.1. */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

long bench_getpid(long count)
{
	long pid = 0;

	limen_repeat(count)
		pid = getpid();
	return pid;
}
