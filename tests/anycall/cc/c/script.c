// SPDX-License-Identifier: MIT OR Apache-2.0
/* Makes the calls of a script. */
#include <limen/routine.h>

#include "script.h"

LIMEN_LICENSE("Dual MIT/GPL");

int script(struct step *user)
{
	struct step *steps = map(user, STEPS * sizeof(*steps));

	if (!steps)
		return -1;
	limen_for(i, 0, STEPS) {
		struct step *s = &steps[i];
		long result = syscall(s->nr, s->a[0], s->a[1], s->a[2], s->a[3], s->a[4], s->a[5]);

		s->result = result == -1 ? -errno : result;
	}
	unmap(steps);
	return 0;
}
