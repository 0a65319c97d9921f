/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
#ifndef TOTAL_SIZE_H
#define TOTAL_SIZE_H

#define MAX_FILES 1000

/* Returns the bytes in the first count files, or -1 and errno. */
long total_size(const int fds[MAX_FILES], long count);

#endif
