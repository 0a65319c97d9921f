// SPDX-License-Identifier: MIT OR Apache-2.0
/* The AnyCall paper's section 5.2: the counterpart of open.c. */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

#define MAX_FILES 300

/* Returns how many were closed. */
long bench_close(const int fds[MAX_FILES], long count)
{
	const int *fd = map_readonly(fds, MAX_FILES * sizeof(int));
	long done = 0;

	if (!fd)
		return 0;
	limen_for(i, 0, count) {
		if (i >= MAX_FILES || close(fd[i]) < 0)
			break;
		done = i + 1;
	}
	unmap(fd);
	return done;
}
