// SPDX-License-Identifier: MIT OR Apache-2.0
/* Limits that the program sets take effect. So do locks and seals on its memory. */
#include <sys/resource.h>

#include "case.h"

#define SYS_MSEAL 462

static void limit(int resource, long soft, long hard)
{
	struct rlimit new = { soft, hard };

	OK(setrlimit(resource, &new));
}

static void *map(long len)
{
	return mmap(NULL, len, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

CASE(address_space)
{
	void *first;

	limit(RLIMIT_AS, 64 * MIB, 64 * MIB);
	first = (void *)OK(map(40 * MIB));
	FAILS(map(40 * MIB), ENOMEM);
	FAILS(mremap(first, 40 * MIB, 80 * MIB, MREMAP_MAYMOVE), ENOMEM);
	FAILS(sbrk(40 * MIB), ENOMEM);
	OK(munmap(first, 40 * MIB));
	OK(map(40 * MIB));
}

CASE(queued_signals)
{
	mask(SIG_BLOCK, SIGRTMIN);
	limit(RLIMIT_SIGPENDING, 0, 0);
	FAILS(sigqueue(getpid(), SIGRTMIN, (union sigval){ 0 }), EAGAIN);
}

CASE(locking_all_memory)
{
	unsigned char is_resident;
	void *page;

	FAILS(mlockall(0), EINVAL);
	OK(mlockall(MCL_CURRENT | MCL_FUTURE));
	page = map_pages(1);
	OK(mincore(page, PAGE, &is_resident));
	EQ(is_resident & 1, 1);
	OK(munlockall());
}

CASE(sealed_memory)
{
	char *pages = map_pages(3);

	if (syscall(SYS_MSEAL, pages + PAGE, PAGE, 0) && errno == ENOSYS) {
		puts("skipped: this kernel has no mseal");
		return;
	}
	FAILS(munmap(pages, 3 * PAGE), EPERM);
	FAILS(mprotect(pages + PAGE, PAGE, PROT_READ), EPERM);
	FAILS(mremap(pages + PAGE, PAGE, 2 * PAGE, MREMAP_MAYMOVE), EPERM);
	FAILS(mmap(pages + PAGE, PAGE, 0, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), EPERM);
	OK(madvise(pages + PAGE, PAGE, MADV_DONTNEED));
	OK(munmap(pages + 2 * PAGE, PAGE));
	FAILS(syscall(SYS_MSEAL, pages, 3 * PAGE, 0), ENOMEM);
}
