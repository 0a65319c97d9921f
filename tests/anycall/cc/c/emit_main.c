// SPDX-License-Identifier: MIT OR Apache-2.0
/* usage: emit [FILE]. Has emit() write three dots and read the file, and says how that went. */
#include "check.h"

extern const struct limen_routine emit_routine;
long emit(int to, long count, const char *path);

int main(int argc, char **argv)
{
	long result = emit(STDOUT_FILENO, 3, argc > 1 ? argv[1] : NULL);
	const char *outcome = result < 0 ? strerror(errno) : "done";
	struct limen_run run;

	emit_routine.last_run(&run, sizeof(run));
	printf(" %s, %s\n", run.engine == LIMEN_ENGINE_KERNEL ? "kernel" : "twin", outcome);
	return 0;
}
