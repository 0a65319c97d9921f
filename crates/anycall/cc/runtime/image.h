/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* A routine's BPF form, as it is described to the code that loads it. */
#ifndef IMAGE_H
#define IMAGE_H

#include <linux/bpf.h>
#include <stddef.h>
#include <stdint.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

/* More than the kernel has for routines. src/stored.rs has the same limit. */
#define MAX_KFUNCS 16

/* The source line of the instructions from insn on. */
struct image_line {
	uint32_t insn;
	uint32_t line;
	const char *file;
};

/* The crate limen-load mirrors this. */
struct image {
	const char *name;
	/* The program's name in the kernel, unique to this build. */
	const char *tag;
	const char *license;
	/*
	 * A kfunc call has an index into kfuncs[] as its immediate, and the
	 * address of a constant lacks its map.
	 */
	const void *insns;
	size_t insn_count;
	const char *const *kfuncs;
	size_t kfunc_count;
	const void *constants;
	size_t constants_size;
	/* In order. There may be none. */
	const struct image_line *lines;
	size_t line_count;
};

#endif /* IMAGE_H */
