// SPDX-License-Identifier: MIT OR Apache-2.0
/* A delegate's sends and receives, none of which waits. src/delegate/anycall.rs has the layout. */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

struct transfer {
	long result;		/* not negative, or a negative errno */
	int socket;
	int is_send;
	void *bytes;
	unsigned long size;
};

/* One page is the cheapest thing to map. */
#define PAGE_TRANSFERS 128

_Static_assert(PAGE_TRANSFERS * sizeof(struct transfer) == 4096, "the layout is shared");

/* Makes transfers in order until a signal comes, and returns how many it made. */
long limen_transfer(struct transfer *page, long count, int flags)
{
	struct transfer *all = map(page, PAGE_TRANSFERS * sizeof(*page));
	long made = 0;

	if (!all)
		return 0;
	limen_for(i, 0, count) {
		struct transfer *it;
		long result;

		if ((unsigned long)i >= PAGE_TRANSFERS)
			break;
		it = &all[i];
		result = it->is_send ? send(it->socket, it->bytes, it->size, flags) :
				       recv(it->socket, it->bytes, it->size, flags);
		if (result < 0 && errno == EINTR)
			break;
		it->result = result < 0 ? -errno : result;
		made = i + 1;
	}
	unmap(all);
	return made;
}
