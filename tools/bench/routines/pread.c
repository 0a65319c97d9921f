// SPDX-License-Identifier: MIT OR Apache-2.0
/* The least that a call can do with a file. */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

/* Reads the start of the file so many times. Returns the bytes read, or -1. */
long bench_pread(int fd, char *buffer, long size, long count)
{
	long total = 0;

	limen_repeat(count) {
		long n = pread(fd, buffer, size, 0);

		if (n < 0)
			return -1;
		total += n;
	}
	return total;
}
