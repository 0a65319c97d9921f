// SPDX-License-Identifier: MIT OR Apache-2.0
/* Takes processes or descriptors until it is refused, and tells how many and why. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static long take(char what)
{
	long pid;

	if (what == 'd')
		return dup(0);
	pid = fork();
	if (!pid)
		_exit(0);
	return pid;
}

int main(int argc, char **argv)
{
	int count = 0;

	while (count < 50 && take(*argv[1]) != -1)
		count++;
	take(*argv[1]);
	printf("%d %s\n", count, strerrorname_np(errno));
	return 0;
}
