// SPDX-License-Identifier: MIT OR Apache-2.0
/* Writes count dots, one at a time. Then it reads a byte from the file path, if any. */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

long emit(int to, long count, const char *path)
{
	char byte;
	long got;
	int from;

	limen_for(i, 0, count)
		if (write(to, ".", 1) < 0)
			return -1;
	if (!path)
		return count;

	from = open(path, O_RDWR);
	if (from < 0)
		return -1;
	got = read(from, &byte, 1);
	close(from);
	return got < 0 ? -1 : count;
}
