// SPDX-License-Identifier: MIT OR GPL-2.0-only
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

/* What has been read and not yet written. It lets the caller resume after a signal. */
struct pending {
	unsigned long start, end;
	char bytes[4096];
};

/* Copies to the end of the input. Returns 0, or -1 and errno. */
int copy(int from, int to, struct pending *user)
{
	struct pending *pending = map(user, sizeof(*pending));
	long n = -1;

	if (!pending)
		return -1;
	limen_repeat(LONG_MAX) {
		if (pending->start < pending->end) {
			n = write(to, user->bytes + pending->start, pending->end - pending->start);
			if (n < 0)
				break;
			pending->start += n;
		} else {
			n = read(from, user->bytes, sizeof(user->bytes));
			if (n <= 0)
				break;
			pending->start = 0;
			pending->end = n;
		}
	}
	unmap(pending);
	return n ? -1 : 0;
}
