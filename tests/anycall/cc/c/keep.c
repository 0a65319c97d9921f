// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Keeps a value at the far end of its scratch buffer while it waits for a byte.
 * The run-time code has a static function of the same name.
 */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

#define LONGS 4096

LIMEN_SCRATCH(LONGS * sizeof(long));

long keep(long value, int ready, int go)
{
	long *buffer = limen_scratch();

	if (limen_put(&buffer[LONGS - 1], value) || write(ready, "", 1) != 1 ||
	    read(go, buffer, 1) != 1 || limen_get(value, &buffer[LONGS - 1]))
		return -1;
	return value;
}
