// SPDX-License-Identifier: MIT OR Apache-2.0
/* The AnyCall paper's section 5.3. Its twin is the variant sys-burst. */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

#define MAX_CHUNK 4096

/* src/anycall/search.rs mirrors this. */
struct chunk {
	uint64_t magic[2];
	uint64_t probe[2];
	uint64_t magic_size;
	int64_t offset;
	/* Where each path starts in the text, and where the last one ends. */
	uint32_t starts[MAX_CHUNK + 1];
};

#define SMALL_CHUNK ((4096 - offsetof(struct chunk, starts)) / sizeof(uint32_t) - 1)

static inline long search(struct chunk *chunk, struct chunk *user, const char *text, long count,
			  long limit, int out)
{
	limen_for(i, 0, count) {
		const uint32_t *start;
		long got = -1;
		int fd;

		if (i >= limit)
			return -1;
		start = &chunk->starts[i];
		fd = open(text + start[0], O_RDONLY);
		if (fd < 0)
			return -1;
		if (lseek(fd, chunk->offset, SEEK_SET) >= 0)
			got = read(fd, user->probe, chunk->magic_size);
		close(fd);
		if (got < 0)
			return -1;

		if (chunk->probe[0] == chunk->magic[0] && chunk->probe[1] == chunk->magic[1] &&
		    got == chunk->magic_size && write(out, text + start[0], start[1] - start[0]) < 0)
			return -1;
	}
	return 0;
}

/* Writes each matching path with its NUL to out. Returns 0, or -1 at the first failure. */
long bench_search(struct chunk *user, const char *text, long count, int out)
{
	struct chunk *chunk;
	long result = -1;

	/* One page is far cheaper to map than several. */
	if (count <= SMALL_CHUNK) {
		chunk = map(user, 4096);
		if (chunk) {
			result = search(chunk, user, text, count, SMALL_CHUNK, out);
			unmap(chunk);
		}
	} else {
		chunk = map(user, sizeof(*chunk));
		if (chunk) {
			result = search(chunk, user, text, count, MAX_CHUNK, out);
			unmap(chunk);
		}
	}
	return result;
}
