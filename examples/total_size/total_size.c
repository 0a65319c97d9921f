// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Figure 1 of the AnyCall paper: add up the sizes of open files in one crossing. */
#include <limen/routine.h>

#include "total_size.h"

LIMEN_LICENSE("Dual MIT/GPL");

long total_size(const int fds[MAX_FILES], long count)
{
	const int *fd = map_readonly(fds, MAX_FILES * sizeof(int));
	long total = 0;

	if (!fd)
		return -1;

	limen_for(i, 0, count) {
		struct stat st;

		if (i >= MAX_FILES || fstat(fd[i], &st) < 0) {
			total = -1;
			break;
		}
		total += st.st_size;
	}
	unmap(fd);
	return total;
}
