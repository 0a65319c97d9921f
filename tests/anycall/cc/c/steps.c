// SPDX-License-Identifier: MIT OR Apache-2.0
/* A loop that makes no call, and so cannot learn of a signal. */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

long steps(long count)
{
	long total = 0;

	limen_for(i, 0, count)
		total += i & 1;
	return total;
}
