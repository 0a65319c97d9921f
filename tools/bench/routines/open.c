// SPDX-License-Identifier: MIT OR Apache-2.0
/* The AnyCall paper's section 5.2: unnamed temporary files. */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

#define MAX_FILES 300

/* Returns how many were opened. */
long bench_open(const char *folder, int fds[MAX_FILES], long count)
{
	int *fd = map(fds, MAX_FILES * sizeof(int));
	long done = 0;

	if (!fd)
		return 0;
	limen_for(i, 0, count) {
		int opened;

		if (i >= MAX_FILES)
			break;
		opened = open(folder, O_TMPFILE | O_RDWR, 0600);
		if (opened < 0)
			break;
		fd[i] = opened;
		done = i + 1;
	}
	unmap(fd);
	return done;
}
