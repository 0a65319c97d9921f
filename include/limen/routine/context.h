/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* How a routine's BPF form and the code that runs it share the kernel's context. */
#ifndef LIMEN_ROUTINE_CONTEXT_H
#define LIMEN_ROUTINE_CONTEXT_H

#include <linux/bpf_anycall.h>

/* The arguments come in from word 0 on, and the result goes out in word 0. */
#define LIMEN_WORD_RESULT	0
#define LIMEN_WORD_SLOTS	5
#define LIMEN_WORD_ERRNO	6
#define LIMEN_WORD_SCRATCH	7

/*
 * System calls take user addresses only. A local variable or a constant travels
 * through memory on the caller's stack, one slot for each argument.
 */
#define LIMEN_SLOT_SIZE		1024
#define LIMEN_SLOTS_SIZE	(6 * LIMEN_SLOT_SIZE)

#endif /* LIMEN_ROUTINE_CONTEXT_H */
