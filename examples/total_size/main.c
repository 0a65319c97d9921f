// SPDX-License-Identifier: MIT OR Apache-2.0
/* usage: total_size FILE... */
#include <err.h>
#include <fcntl.h>
#include <limen/anycall.h>
#include <stdio.h>

#include "total_size.h"

extern const struct limen_routine total_size_routine;

int main(int argc, char **argv)
{
	int fds[MAX_FILES], count = argc - 1;
	struct limen_run run;
	long total;

	if (count > MAX_FILES)
		errx(2, "at most %d files", MAX_FILES);
	for (int i = 0; i < count; i++) {
		fds[i] = open(argv[i + 1], O_RDONLY);
		if (fds[i] < 0)
			err(1, "%s", argv[i + 1]);
	}

	total = total_size(fds, count);
	if (total < 0)
		err(1, "total_size");
	printf("%ld bytes\n", total);

	total_size_routine.last_run(&run, sizeof(run));
	fprintf(stderr, "system calls: %lu, crossings: %lu (%s)\n", run.syscalls, run.crossings,
		run.why);
	return 0;
}
