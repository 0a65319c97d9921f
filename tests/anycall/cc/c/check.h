/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What the test programs share. Their usage is: PROGRAM kernel|native EMPTY-FOLDER */
#ifndef CHECK_H
#define CHECK_H

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <limen/anycall.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

#define CHECK(condition)								\
	do {										\
		if (!(condition))							\
			err(1, "%s:%d: not %s; errno", __func__, __LINE__, #condition);	\
	} while (0)

/* Whether the kernel has AnyCall and this is root. */
static bool has_kernel;

static inline void start(int argc, char **argv)
{
	CHECK(argc == 3 && !chdir(argv[2]));
	has_kernel = !strcmp(argv[1], "kernel");
	if (!has_kernel)
		setenv("LIMEN_ENGINE", "native", 1);
}

/* Go from the folder of one run to a new one beside it. */
static inline void enter_new_folder(void)
{
	static int count;
	char name[32];

	snprintf(name, sizeof(name), "%s%d", count ? "../" : "", count);
	count++;
	CHECK(!mkdir(name, 0700) && !chdir(name));
}

static inline void run_on(enum limen_engine engine, const struct limen_routine *routine, long a0,
			  long a1)
{
	const long args[LIMEN_MAX_ARGS] = { a0, a1 };
	struct limen_run run;

	if (routine->call(engine, args, &run, sizeof(run)))
		errx(1, "%s", run.why);
	CHECK(run.engine == (int)engine && !run.value && !run.stopped);
}

#endif /* CHECK_H */
