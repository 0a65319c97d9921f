// SPDX-License-Identifier: MIT OR Apache-2.0
/* The program's side of the tests of an enclave. */
#include <cpuid.h>
#include <dirent.h>
#include <setjmp.h>
#include <sys/eventfd.h>
#include <x86intrin.h>

#include "case.h"

static void confess(int signal)
{
	PUT(1, "handler\n");
	_exit(signal);
}

/* Computes until the run is ended, and says so if any handler runs. */
ROLE(wary)
{
	int signals[] = { SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTERM, SIGUSR1, SIGWINCH };

	for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
		handle(signals[i], confess, 0);
	puts("ready");
	while (now(CLOCK_PROCESS_CPUTIME_ID) < 30000 * MS)
		for (volatile int i = 0; i < 1000000; i++)
			;
}

/* All that a host could spoil at an entry: flags, the FPU's modes, and fresh memory. */
ROLE(clean)
{
	volatile long double long_three = 3;
	volatile double three = 3;

	for (int i = 0; i < 50; i++) {
		char *page = map_pages(4);

		for (long at = 0; at < 4 * PAGE; at++)
			EQ(page[at], 0);
		memset(page, 1, 4 * PAGE);
		OK(munmap(page, 4 * PAGE));
		EQ(_mm_getcsr() & ~0x3f, 0x1f80);
		EQ(__readeflags() & 0x40400, 0);
		CHECK(5 / three == 5.0 / 3 && 1 / long_three == 1.0L / 3);
	}
}

ROLE(time_goes_forward)
{
	long last[2] = { 0 };

	for (int i = 0; i < 400; i++) {
		long time = now(i % 2 ? CLOCK_MONOTONIC : CLOCK_REALTIME);

		CHECK(time >= last[i % 2]);
		last[i % 2] = time;
		/* This one takes an exit, after which the host shows another time. */
		if (i % 3)
			now(CLOCK_PROCESS_CPUTIME_ID);
	}
}

ROLE(forbidden_instructions)
{
	unsigned int most, vendor[3], processor;
	unsigned long last = 0;

	for (int i = 0; i < 500; i++) {
		unsigned long count = i % 2 ? __rdtsc() : __rdtscp(&processor);

		CHECK(count >= last);
		last = count;
	}
	__cpuid(0, most, vendor[0], vendor[2], vendor[1]);
	printf("%u %.12s\n", most, (char *)vendor);
}

ROLE(talks_to_itself)
{
	int ends[2], counter = OK(eventfd(0, 0)), noise = OK(open("/dev/urandom", O_RDONLY));
	uint64_t value, last = 0;

	OK(pipe(ends));
	for (int i = 1; i <= 1000; i++) {
		PUT(ends[1], "secret");
		GET(ends[0], "secret");
		OK(eventfd_write(counter, i));
		OK(eventfd_read(counter, &value));
		EQ(value, i);
		EQ(read(noise, &value, 8), 8);
		CHECK(value != last);
		last = value;
	}
}

/* Prints how many MiB it could have. */
ROLE(greedy)
{
	int count = 0;

	while (mmap(NULL, MIB, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
		count++;
	EQ(errno, ENOMEM);
	printf("%d\n", count);
}

ROLE(touches_pages)
{
	for (int i = 0; i < 256; i++)
		memset(map_pages(8), 1, 8 * PAGE);
}

/* Leaves more boundaries between pages than a process can have mappings, but never at once. */
ROLE(moves_a_boundary)
{
	long count = 66000;
	char *pages = mmap(NULL, count * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(pages != MAP_FAILED);
	for (long i = 0; i < count; i += 2) {
		OK(mprotect(pages + i * PAGE, PAGE, PROT_READ | PROT_WRITE));
		OK(mprotect(pages + i * PAGE, PAGE, PROT_NONE));
	}
}

/* What glibc reserves for a thread's heap. */
ROLE(reserves_little)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

	FAILS(mmap(NULL, 128 * MIB, PROT_NONE, flags, -1, 0), ENOMEM);
	FAILS(mmap(NULL, 64 * MIB, PROT_NONE, flags, -1, 0), ENOMEM);
}

/* As a runtime does that tries for more than it needs. */
ROLE(makes_do)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS;

	FAILS(mmap(NULL, 4096L * MIB, PROT_NONE, flags, -1, 0), ENOMEM);
	OK(mmap(NULL, MIB, PROT_NONE, flags, -1, 0));
}

ROLE(makes_do_in_vain)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS;

	FAILS(mmap(NULL, 4096L * MIB, PROT_NONE, flags, -1, 0), ENOMEM);
	OK(mmap(NULL, MIB, PROT_NONE, flags, -1, 0));
	abort();
}

ROLE(reserves_much)
{
	FAILS(mmap(NULL, 10240L * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), ENOMEM);
}

static long enclu(long leaf, void *rbx, void *rcx, void *rdx)
{
	asm volatile("enclu" : "+a"(leaf) : "b"(rbx), "c"(rcx), "d"(rdx) : "memory", "cc");
	return leaf;
}

/* Prints its product and version, then the signer's key for versions 1 to 3, or the error. */
ROLE(derives_keys)
{
	static _Alignas(512) unsigned char zeroes[512], report[512], request[512], key[16];

	enclu(0, zeroes, zeroes, report);
	printf("%d %d\n", report[256], report[258]);
	request[0] = 4;
	request[2] = 2;
	for (request[4] = 1; request[4] <= 3; request[4]++) {
		long error = enclu(1, request, key, NULL);

		printf("%lx\n", error ? error : *(long *)key);
	}
}

static long attestation_file(const char *name, int flags)
{
	char path[64];

	snprintf(path, sizeof(path), "/dev/attestation/%s", name);
	return open(path, flags, 0);
}

/* Prints a quote that holds "mine". */
ROLE(attests)
{
	int data = OK(attestation_file("user_report_data", O_WRONLY | O_CREAT | O_TRUNC));
	static char target[512], report[433], quote[8192];
	DIR *folder = opendir("/dev/attestation");
	struct stat status;
	long count = 0;

	CHECK(folder);
	while (readdir(folder))
		count++;
	EQ(count, 6);
	OK(stat("/dev/attestation/quote", &status));
	GET(OK(openat(dirfd(folder), "attestation_type", O_RDONLY)), "dcap");
	FAILS(attestation_file("other", O_RDONLY), ENOENT);
	FAILS(attestation_file("quote", O_WRONLY), EACCES);

	FAILS(write(data, quote, 65), EFBIG);
	PUT(data, "Limen's secret ");
	FAILS(write(data, "exchange", 8), EPERM);
	EQ(pwrite(data, "mine", 4, 0), 4);
	EQ(read(OK(attestation_file("my_target_info", O_RDONLY)), target, 512), 512);
	EQ(write(OK(attestation_file("target_info", O_WRONLY)), target, 512), 512);
	EQ(read(OK(attestation_file("report", O_RDONLY)), report, 433), 432);
	CHECK(!memcmp(report + 64, target, 32) && !strcmp(report + 320, "mine"));
	count = OK(read(OK(attestation_file("quote", O_RDONLY)), quote, sizeof(quote)));
	EQ(write(1, quote, count), count);
}

ROLE(impossible)
{
	FAILS(fork(), ENOSYS);
	FAILS(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, create("mapped", "x"), 0), ENODEV);
}

static sigjmp_buf recovery;

static void recover(int signal)
{
	siglongjmp(recovery, 1);
}

static bool is_writable(char *address)
{
	if (sigsetjmp(recovery, 1))
		return false;
	*(volatile char *)address = 1;
	return true;
}

/* Random changes to a range. Calls and the CPU must agree on each page, and Linux with both. */
ROLE(reshapes_memory)
{
	int protections[] = { PROT_NONE, PROT_READ, PROT_READ | PROT_WRITE };
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
	char *base = map_pages(16);
	uint64_t seed = 8;

	handle(SIGSEGV, recover, 0);
	for (int i = 0; i < 600; i++) {
		long first = draw(&seed, 16), len = PAGE * (1 + draw(&seed, 16 - first));
		int protection = protections[draw(&seed, 3)];
		char *start = base + PAGE * first, *probe = base + PAGE * draw(&seed, 16);
		bool writable;

		switch (draw(&seed, 3)) {
		case 0:
			OK(mmap(start, len, protection, flags, -1, 0));
			break;
		case 1:
			OK(mprotect(start, len, protection));
			break;
		default:
			OK(madvise(start, len, MADV_DONTNEED));
		}
		writable = !syscall(SYS_getcpu, probe + 8, NULL, NULL);
		printf("%d", writable ? *probe : 2);
		EQ(is_writable(probe), writable);
	}
}
