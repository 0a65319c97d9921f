/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Turn the verifier's log into a source line, its complaint, and what to change. */
#ifndef EXPLAIN_H
#define EXPLAIN_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "image.h"

static const char advice_local[] =
	"pass a system call an address from the caller, or a local or constant of up to 1024 bytes by name; for mapped memory pass the address that was mapped; syscall() and fcntl() take only the caller's addresses";
static const char advice_loop[] =
	"write the loop with limen_for() or limen_forever, or give it a small constant bound";
static const char advice_bounds[] =
	"compare the index or size with a constant first, as an unsigned long, so that the access stays inside the object; if there is such a check, put limen_opaque() on the variable before it";
static const char advice_index[] = "keep the index within the array, with a mask or a comparison";
static const char advice_leak[] =
	"a pointer to local, constant or mapped memory is a kernel address, which cannot be stored, compared or returned; use an index, or the caller's address";

/* The first entry whose words are in the complaint applies. */
static const struct {
	const char *words, *advice;
} advice_table[] = {
	{ "access 'scalar'", "reach the caller's memory through map(), limen_get(), limen_put() or limen_for_each()" },
	{ "!read_ok", "use no mapping after its unmap(), and unmap it only once" },
	{ "_or_null", "check the result of map() for NULL before using it" },
	{ "Possibly NULL", "check the result of map() for NULL before using it" },
	{ "Unreleased reference", "call unmap() for this map() on every path to a return" },
	{ "expects referenced", "give unmap() the pointer that map() returned, and only once" },
	{ "must have zero offset", "give unmap() the pointer that map() returned, unchanged" },
	{ "is not a const", "give map() a size that is a compile-time constant" },
	{ "rdonly_mem", "use map() instead of map_readonly() to write" },
	{ "write into map forbidden", "constants cannot be written; copy this one to a local" },
	{ "is not a scalar", advice_local },
	{ "variable-offset", advice_index },
	{ "infinite loop", advice_loop },
	{ "too large. Processed", advice_loop },
	{ "too complex", advice_loop },
	{ "combined stack size", "locals have 512 bytes in all; ask for a large buffer with LIMEN_SCRATCH()" },
	{ "back-edge", advice_loop },
	{ "atomic", "use plain loads and stores, or do the atomic operation in the caller" },
	{ "indirect", "call functions by name" },
	{ "leaks addr", advice_leak },
	{ "pointer comparison", advice_leak },
	{ "pointer -= pointer", advice_leak },
	{ "on pointer prohibited", advice_leak },
	{ " off=", advice_bounds },
	{ "var_off", advice_index },
	/* Locals start as zeros, so this has run past one, or met a pointer. */
	{ "invalid read from stack", "compare the index or size with the local's size first, so that the access stays inside the object; and keep pointers to local or mapped memory out of what is copied to the caller" },
	{ "type=scalar expected", "the local side of a copy must be a local, a constant or mapped memory" },
	{ "invalid access", advice_bounds },
	{ "outside of the allowed", advice_bounds },
	{ "unbounded", advice_bounds },
	{ "negative", advice_bounds },
	{ "out of range", advice_bounds },
	{ "out of bounds", advice_bounds },
	{ "invalid write to stack", advice_bounds },
	{ "", "docs/manual/routines.md has the rules that a routine must keep" },
};

/* Writes "FILE:LINE: " for an instruction, if that is known. Returns its length. */
static size_t write_place(const struct image *image, unsigned long insn, char *to, size_t size)
{
	const struct image_line *at = image->lines;

	if (!image->line_count)
		return 0;
	while (at + 1 < image->lines + image->line_count && at[1].insn <= insn)
		at++;
	snprintf(to, size, "%s:%u: ", at->file, at->line);
	return strlen(to);
}

static bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

/* The verifier's running commentary, as opposed to its complaint. */
static bool is_commentary(const char *line)
{
	return starts_with(line, "from ") || starts_with(line, "processed ") ||
	       starts_with(line, "cur state:") || starts_with(line, "old state:") ||
	       starts_with(line, "caller:") || starts_with(line, "callee:") ||
	       starts_with(line, "returning from") || starts_with(line, "to caller at") ||
	       line[0] == ' ';
}

/*
 * The log has a line "N: ..." for each instruction that the verifier visits, and
 * the complaint follows the last of them. This cuts the log into lines.
 */
static void explain_refusal(const struct image *image, char *log, char *why, size_t size)
{
	static const char * const elsewhere[] = { "alloc_insn=", "detected at insn " };
	char *report = strstr(log, "\nVerification failed:");
	const char *complaint = NULL;
	unsigned long insn = 0;
	size_t entry = 0, used;
	char *line, *rest;

	/* The kernel's own report speaks of registers and kfuncs, not of routines. */
	if (report)
		*report = '\0';

	while ((line = strtok_r(log, "\n", &log))) {
		unsigned long number = strtoul(line, &rest, 10);

		if (rest != line && rest[0] == ':') {
			insn = number;
			complaint = starts_with(rest, ": anycall ") ? rest + 2 : NULL;
		} else if (!complaint && !is_commentary(line)) {
			complaint = line;
		}
	}
	if (!complaint)
		complaint = "no reason given";

	for (size_t i = 0; i < ARRAY_SIZE(elsewhere); i++) {
		rest = strstr(complaint, elsewhere[i]);
		if (rest)
			insn = strtoul(rest + strlen(elsewhere[i]), NULL, 10);
	}
	while (!strstr(complaint, advice_table[entry].words))
		entry++;

	used = write_place(image, insn, why, size);
	snprintf(why + used, size - used, "the verifier refuses %s(): %.300s. To fix it: %s.",
		 image->name, complaint, advice_table[entry].advice);
}

#endif /* EXPLAIN_H */
