// SPDX-License-Identifier: MIT OR Apache-2.0
/* Compares the notes of each build of calls.c, on each engine, with libc's. */
#include "calls.h"
#include "check.h"

extern const struct limen_routine with_locals_routine, with_addresses_routine;
void with_libc(struct area *user);

static struct area expected, got;

static const struct note *skip_unused(const struct note *note, const struct area *area)
{
	while (note < area->notes + SLOTS - 1 && !note->line)
		note++;
	return note;
}

static void compare(const struct limen_routine *routine, enum limen_engine engine)
{
	const struct note *a = expected.notes, *b = got.notes;
	int count = 0;

	memset(&got, 0, sizeof(got));
	enter_new_folder();
	run_on(engine, routine, (long)&got, 0);
	do {
		a = skip_unused(a, &expected);
		b = skip_unused(b, &got);
		if (memcmp(a, b++, sizeof(*a)))
			errx(1, "calls.c:%d: %s on engine %d has %#lx (errno %d), not %#lx (%d)",
			     a->line, routine->name, engine, b[-1].value, b[-1].error, a->value,
			     a->error);
		count++;
	} while (a++->line);
	CHECK(count > 100 && !memcmp(got.far, expected.far, sizeof(got.far)));
}

int main(int argc, char **argv)
{
	start(argc, argv);
	/* First, so that every run gets the same descriptors. */
	with_locals_routine.engine(NULL);
	with_addresses_routine.engine(NULL);

	enter_new_folder();
	with_libc(&expected);
	compare(&with_locals_routine, LIMEN_ENGINE_NATIVE);
	compare(&with_addresses_routine, LIMEN_ENGINE_NATIVE);
	if (has_kernel) {
		compare(&with_locals_routine, LIMEN_ENGINE_KERNEL);
		compare(&with_addresses_routine, LIMEN_ENGINE_KERNEL);
	}
	return 0;
}
