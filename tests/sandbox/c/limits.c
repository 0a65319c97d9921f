// SPDX-License-Identifier: MIT OR Apache-2.0
/* Limits that the program sets take effect. So do locks and seals on its memory. */
#include <sys/resource.h>
#include <sys/time.h>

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

CASE(file_size)
{
	struct iovec parts[] = { { "ab", 2 }, { "cd", 2 }, { "ef", 2 } };
	int fd = create("f", ""), appender = OK(open("f", O_WRONLY | O_APPEND));

	handle(SIGXFSZ, count_signal, 0);
	limit(RLIMIT_FSIZE, 5, 5);
	PUT(fd, "01");
	EQ(writev(appender, parts, 3), 3);
	EQ(caught[SIGXFSZ], 0);
	FAILS(write(appender, "x", 1), EFBIG);
	FAILS(pwrite(fd, "x", 1, 5), EFBIG);
	FAILS(ftruncate(fd, 6), EFBIG);
	FAILS(truncate("f", 6), EFBIG);
	EQ(caught[SIGXFSZ], 4);
	EQ(write(fd, "ABCDEF", 6), 3);
	HOLDS("f", "01ABC");
}

static void spin(void)
{
	for (;;)
		;
}

CASE(processor_time)
{
	int status = reap(CHILD(limit(RLIMIT_CORE, 0, 0); limit(RLIMIT_CPU, 1, 5); spin()));

	EQ(WTERMSIG(status), SIGXCPU);
}

CASE(usage)
{
	struct rusage before, after;

	OK(getrusage(RUSAGE_SELF, &before));
	memset(map_pages(512), 1, 512 * PAGE);
	OK(getrusage(RUSAGE_SELF, &after));
	CHECK(after.ru_minflt > before.ru_minflt);
	CHECK(after.ru_maxrss >= 2048);
	CHECK(!timercmp(&after.ru_utime, &before.ru_utime, <));
	CHECK(!timercmp(&after.ru_stime, &before.ru_stime, <));
}

CASE(swapping_and_finding_shared_pages)
{
	char *pages = (void *)OK(mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE,
				      MAP_SHARED | MAP_ANONYMOUS, -1, 0));
	/* A struct procmap_query, which older kernels lack. */
	uint64_t query[13] = { sizeof(query), 0, (uintptr_t)pages };

	pages[0] = 'a';
	pages[PAGE] = 'b';
	OK(remap_file_pages(pages, PAGE, 0, 1, 0));
	OK(remap_file_pages(pages + PAGE, PAGE, 0, 0, 0));
	EQ(pages[0], 'b');
	EQ(pages[PAGE], 'a');
	FAILS(remap_file_pages(map_pages(1), PAGE, 0, 0, 0), EINVAL);
	if (!ioctl(OK(open("/proc/self/maps", O_RDONLY)), _IOWR('f', 17, query), query))
		EQ(query[7] + (uintptr_t)pages - query[3], PAGE);
}
