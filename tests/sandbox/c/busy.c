// SPDX-License-Identifier: MIT OR Apache-2.0
/* A known number of calls, to check the counts of --stats. */
#include "case.h"

/* Makes eight calls for each round that stdin asks for. */
ROLE(rounds)
{
	int fd = create("f", "");

	for (int rounds = atoi(fgets(buf, 20, stdin)); rounds--;) {
		getppid();
		PUT(fd, "x");
		EQ(read(fd, buf, 1), 0);
		CHECK(size_of(fd));
		OK(close(OK(dup(fd))));
		mask(SIG_BLOCK, SIGHUP);
		OK(syscall(SYS_getuid));
	}
}
