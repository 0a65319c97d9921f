// SPDX-License-Identifier: MIT OR Apache-2.0
/* usage: cases kernel|native. Prints what each routine returns, or why it cannot run. */
#include "check.h"

#define CASE(name) extern const struct limen_routine case_##name##_routine;
CASES
#undef CASE

static void report(const struct limen_routine *routine, enum limen_engine engine)
{
	char text[4096] = "hello, world";
	const long args[LIMEN_MAX_ARGS] = { (long)text, 10 };
	struct limen_run run;

	if (routine->call(engine, args, &run, sizeof(run)))
		printf("%s\n", run.why);
	else
		printf("%s: %ld\n", routine->name, run.value);
}

int main(int argc, char **argv)
{
	enum limen_engine engine;

	CHECK(argc == 2);
	has_kernel = !strcmp(argv[1], "kernel");
	engine = has_kernel ? LIMEN_ENGINE_KERNEL : LIMEN_ENGINE_NATIVE;
#define CASE(name) report(&case_##name##_routine, engine);
	CASES
	return 0;
}
