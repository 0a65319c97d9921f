// SPDX-License-Identifier: MIT OR Apache-2.0
/* Has the running kernel verify the routine that this is linked with. */
#include <limen/anycall.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern const struct limen_routine LIMEN_DESCRIPTOR;

/* Exits with 0 if the routine is accepted, 1 if refused, and 3 if it cannot ask. */
int main(void)
{
	const char *why;

	unsetenv("LIMEN_ENGINE");
	/* Unlike load(), this tries nothing under a seccomp filter. */
	if (LIMEN_DESCRIPTOR.engine(&why) == LIMEN_ENGINE_KERNEL)
		return 0;
	if (!strstr(why, "the verifier refuses"))
		return 3;
	fprintf(stderr, "%s\n", why);
	return 1;
}
