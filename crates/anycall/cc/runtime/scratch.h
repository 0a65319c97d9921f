/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The memory behind limen_scratch(). Each run has a buffer to itself, and leaves it
 * for a later one. With no lock, a signal handler or a child of fork() can take one too.
 */
#ifndef SCRATCH_H
#define SCRATCH_H

#include <stdatomic.h>

#include "generated.h"
#include "load.h"

/* More runs than this at once map and unmap their buffers each time. */
#define SPARE_BUFFERS 16

static void *_Atomic spare_buffers[SPARE_BUFFERS];

/* Returns NULL if there is no memory. */
static void *take_scratch(void)
{
	for (int i = 0; i < SPARE_BUFFERS; i++) {
		void *buffer = atomic_exchange(&spare_buffers[i], NULL);

		if (buffer)
			return buffer;
	}
	return allocate(IMAGE_SCRATCH_SIZE);
}

static void return_scratch(void *buffer)
{
	for (int i = 0; i < SPARE_BUFFERS; i++) {
		void *none = NULL;

		if (atomic_compare_exchange_strong(&spare_buffers[i], &none, buffer))
			return;
	}
	munmap(buffer, IMAGE_SCRATCH_SIZE);
}

#endif /* SCRATCH_H */
