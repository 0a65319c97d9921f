/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
#ifndef COPY_FILES_H
#define COPY_FILES_H

#include <limits.h>
#include <sys/stat.h>

#define MAX_FILES 256

/* The part of a batch that the routine itself reads. It only passes on the rest's addresses. */
struct progress {
	long next, count;
	struct stat st;
};

struct batch {
	struct progress progress;
	char names[MAX_FILES][NAME_MAX + 1];
	char buffer[64 << 10];
} __attribute__((aligned(4096)));

/*
 * Copies the files from progress.next on from one folder to another, with their permissions and
 * times. Returns 0, or -1 and errno for the file at progress.next, whose copy may then be partial.
 * A signal can end it early with either result: remove a partial copy, and call it again.
 */
int copy_files(struct batch *batch, int from_folder, int to_folder);

#endif
