/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* A routine's BPF form, as `limen cc` describes it to the code that loads it. */
#ifndef IMAGE_H
#define IMAGE_H

#include <linux/bpf.h>
#include <stddef.h>
#include <stdint.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

/* The source line of the instructions from insn on. */
struct image_line {
	uint32_t insn;
	uint32_t line;
	const char *file;
};

/*
 * The generated part defines:
 *
 * IMAGE_NAME, IMAGE_LICENSE	strings
 * IMAGE_TAG			the program's name in the kernel, unique to this build
 * IMAGE_USES_SCRATCH		0 or 1
 * image_insns[]		uint64_t. A kfunc call has an index into image_kfuncs[]
 *				as its immediate; a constant's address lacks its map.
 * image_kfuncs[]		names
 * image_constants[]		bytes, IMAGE_CONSTANTS_SIZE of them
 * image_lines[]		struct image_line, in order
 */
#include "generated.h"

#endif /* IMAGE_H */
