// SPDX-License-Identifier: MIT OR Apache-2.0
/* Prints the type and the size of file systems, through slots. This takes the Limen kernel. */
#include <err.h>
#include <limen/sbpf.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
	char message[1024];
	struct limen_sbpf_options options = { sizeof(options), argv[1], message, sizeof(message) };
	struct limen_slots *slots;

	if (argc < 2)
		errx(2, "usage: statfs LIBRARY PATH...");
	if (limen_slots_open(&options, 1, &slots))
		errx(1, "%s", message);

	for (int i = 2; i < argc; i++) {
		struct statfs result;
		int status = limen_slots_statfs(slots, argv[i], &result);

		if (status)
			errx(1, "%s: %s", argv[i], strerror(-status));
		printf("%lx %lu\n", result.f_type, result.f_blocks);
	}
	limen_slots_close(slots);
	return 0;
}
