// SPDX-License-Identifier: MIT OR Apache-2.0
/* Arguments and a result that do not fill their registers. */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

int narrow(int a, bool b, signed char c, unsigned short d, long e)
{
	return (a < 0) + 2 * b + 4 * (c < 0) + 8 * (d == 65535) + 16 * (e >> 40) - 100;
}
