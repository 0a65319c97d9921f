// SPDX-License-Identifier: MIT OR Apache-2.0
/* A trusted image that does nothing, so that a test can act in its place. */
#include <unistd.h>

int main(void)
{
	for (;;)
		pause();
}
