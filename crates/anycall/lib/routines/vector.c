// SPDX-License-Identifier: MIT OR Apache-2.0
/* One operation on many files. src/batch/item.rs mirrors the layout. */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

enum operation { OPEN, CLOSE, STAT, READ };

struct item {
	long result;		/* not negative, or a negative errno */
	int fd;			/* the one to close, or the folder that path starts from */
	int flags;
	const char *path;
	void *buffer;		/* a struct stat, or the bytes to read */
	unsigned long size;	/* of the bytes to read; for OPEN, the mode */
	long offset;
	long padding[2];
};

/* Items come in whole pages, as one page is the cheapest thing to map. */
#define PAGE_ITEMS 64

struct page {
	struct item items[PAGE_ITEMS];
};

_Static_assert(sizeof(struct page) == 4096, "the layout is shared");

static long or_errno(long result)
{
	return result < 0 ? -errno : result;
}

static long read_file(const struct item *item)
{
	int fd = openat(item->fd, item->path, item->flags);
	long result;

	if (fd < 0)
		return -errno;
	result = or_errno(pread(fd, item->buffer, item->size, item->offset));
	close(fd);
	return result;
}

static long perform(enum operation operation, const struct item *item)
{
	switch (operation) {
	case OPEN:
		return or_errno(openat(item->fd, item->path, item->flags, item->size));
	case CLOSE:
		return or_errno(close(item->fd));
	case STAT:
		return or_errno(fstatat(item->fd, item->path, item->buffer, item->flags));
	default:
		return read_file(item);
	}
}

/*
 * Works on the items from next up to count, and returns where to go on from. It
 * stops early at an item that a signal interrupted, and can be called again.
 * Returns -1 if it could map nothing.
 */
long limen_vector(enum operation operation, struct page *pages, long next, long count)
{
	const long start = next;

	limen_for(p, (unsigned long)start / PAGE_ITEMS, LONG_MAX) {
		struct page *page;
		long end = count - p * PAGE_ITEMS;

		if (end <= 0)
			break;
		page = map(&pages[p], sizeof(*page));
		if (!page)
			return next > start ? next : -1;

		limen_for(i, next - p * PAGE_ITEMS, end) {
			struct item *item;

			if ((unsigned long)i >= PAGE_ITEMS)
				break;
			item = &page->items[i];
			item->result = perform(operation, item);
			/* A close() takes the descriptor away whatever it returns. */
			if (item->result == -EINTR && operation != CLOSE)
				break;
			next = p * PAGE_ITEMS + i + 1;
		}
		unmap(page);
		if (next != (p + 1) * PAGE_ITEMS)
			break;
	}
	return next;
}
