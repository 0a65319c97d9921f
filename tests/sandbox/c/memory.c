// SPDX-License-Identifier: MIT OR Apache-2.0
/* The address space. */
#include <semaphore.h>

#include "case.h"

#define RW (PROT_READ | PROT_WRITE)
#define ANON (MAP_PRIVATE | MAP_ANONYMOUS)

static char *map_file(int fd, long len, int flags, long offset)
{
	return (char *)OK(mmap(NULL, len, RW, flags, fd, offset));
}

CASE(anonymous)
{
	char *p = map_pages(4);

	memset(p, 1, 4 * PAGE);
	EQ(mmap(p + PAGE, PAGE, RW, ANON | MAP_FIXED, -1, 0), p + PAGE);
	OK(madvise(p + 2 * PAGE, PAGE, MADV_DONTNEED));
	CHECK(p[0] && !p[PAGE] && !p[2 * PAGE] && p[3 * PAGE]);
	FAILS(mmap(p, PAGE, RW, ANON | MAP_FIXED_NOREPLACE, -1, 0), EEXIST);
	OK(munmap(p + PAGE, PAGE));
	OK(munmap(p + PAGE, PAGE));
	FAILS(mprotect(p, 3 * PAGE, RW), ENOMEM);
	FAILS(msync(p + PAGE, PAGE, MS_SYNC), ENOMEM);
	EQ(mmap(p + PAGE, PAGE, RW, ANON | MAP_FIXED_NOREPLACE, -1, 0), p + PAGE);
	OK(mincore(p, PAGE, (unsigned char *)buf));
	EQ(buf[0] & 1, 1);
}

CASE(bad_arguments)
{
	int fd = create("f", "text");
	char *p = map_pages(1);

	FAILS(mmap(NULL, 0, RW, ANON, -1, 0), EINVAL);
	FAILS(mmap(NULL, PAGE, RW, MAP_ANONYMOUS, -1, 0), EINVAL);
	FAILS(mmap(NULL, -PAGE, RW, ANON, -1, 0), ENOMEM);
	FAILS(mmap(p + 1, PAGE, RW, ANON | MAP_FIXED, -1, 0), EINVAL);
	FAILS(mmap(NULL, PAGE, RW, MAP_PRIVATE, 77, 0), EBADF);
	FAILS(syscall(SYS_mmap, NULL, PAGE, RW, MAP_PRIVATE, fd, 1L), EINVAL);
	FAILS(mmap(NULL, PAGE, RW, MAP_SHARED, OK(open("f", O_RDONLY)), 0), EACCES);
	FAILS(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, OK(open("f", O_WRONLY)), 0), EACCES);
	FAILS(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, OK(open(".", O_RDONLY)), 0), ENODEV);
	FAILS(munmap(p + 1, PAGE), EINVAL);
	FAILS(munmap(p, 0), EINVAL);
	FAILS(mprotect(p + 1, PAGE, RW), EINVAL);
	FAILS(madvise(p, PAGE, 9999), EINVAL);
	FAILS(mremap(p, PAGE, 0, 0), EINVAL);
}

CASE(huge_reservation)
{
	long len = 1L << 40;
	char *p = (char *)OK(mmap(NULL, len, PROT_NONE, ANON | MAP_NORESERVE, -1, 0));

	for (long offset = 0; offset < len; offset += len / 16) {
		OK(mprotect(p + offset, MIB, RW));
		EQ(p[offset + 5]++, 0);
	}
	OK(munmap(p, len));
}

CASE(remapping)
{
	char *p = map_pages(4), *target = map_pages(64);

	fill(p, 0, 4 * PAGE);
	FAILS(mremap(p, PAGE, 2 * PAGE, 0), ENOMEM);
	EQ(mremap(p, 4 * PAGE, 2 * PAGE, 0), p);
	EQ(mremap(p, 2 * PAGE, 3 * PAGE, 0), p);
	p = (char *)OK(mremap(p, 3 * PAGE, 64 * MIB, MREMAP_MAYMOVE));
	CHECK(is_filled(p, 0, 2 * PAGE) && !p[2 * PAGE] && !p[64 * MIB - 1]);
	EQ(mremap(p, 64 * MIB, 2 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target), target);
	CHECK(is_filled(target, 0, 2 * PAGE));
}

CASE(program_break)
{
	char *start = (char *)syscall(SYS_brk, 0L), *end = start + 64 * MIB;

	EQ(syscall(SYS_brk, end), end);
	end[-1] = 1;
	EQ(syscall(SYS_brk, start), start);
	EQ(syscall(SYS_brk, end), end);
	EQ(end[-1], 0);
	EQ(syscall(SYS_brk, 1L), end);
	EQ(syscall(SYS_brk, 1L << 62), end);
}

CASE(deep_stack)
{
	volatile char frame[6 * MIB];

	for (long i = sizeof(frame) - 1; i >= 0; i -= PAGE)
		frame[i] = 1;
	EQ(frame[PAGE - 1], 1);
}

CASE(private_file_mapping)
{
	int fd = create("f", "");
	char *p;

	send_filled(fd, 2 * PAGE + 100);
	p = map_file(fd, 2 * PAGE, MAP_PRIVATE, PAGE);
	CHECK(is_filled(p, PAGE, PAGE + 100) && !p[PAGE + 100]);
	p[0]++;
	EQ(pread(fd, buf, 1, PAGE), 1);
	CHECK(is_filled(buf, PAGE, 1));
	OK(close(fd));
	OK(madvise(p, PAGE, MADV_DONTNEED));
	CHECK(is_filled(p, PAGE, PAGE));
	EQ(*map_file(OK(open("/dev/zero", O_RDWR)), PAGE, MAP_PRIVATE, 0), 0);
}

CASE(shared_mappings_agree_with_calls)
{
	int fd = create("f", ""), other = OK(open("f", O_RDWR));
	char *a, *b;

	OK(ftruncate(fd, PAGE));
	a = map_file(fd, PAGE, MAP_SHARED, 0);
	b = map_file(other, PAGE, MAP_SHARED, 0);
	for (int i = 0; i < 200; i++) {
		a[i] = 'm';
		EQ(b[i], 'm');
		EQ(pread(fd, buf, 1, i), 1);
		EQ(buf[0], 'm');
		GET(other, "m");
	}
	for (int i = 0; i < 200; i++) {
		PUT(fd, "w");
		EQ(b[i], 'w');
	}
	OK(msync(a, PAGE, MS_SYNC));
}

CASE(shared_mapping_outlives_its_descriptor)
{
	int fd = create("f", "");
	char *p;

	OK(ftruncate(fd, PAGE));
	p = map_file(fd, PAGE, MAP_SHARED, 0);
	OK(close(fd));
	fd = OK(open("f", O_RDWR));
	for (int i = 0; i < 400; i += 2) {
		PUT(fd, "w");
		EQ(p[i], 'w');
		p[i + 1] = 'm';
		GET(fd, "m");
	}
}

CASE(growing_a_file_in_dev_shm)
{
	int fd;
	char *p;

	sprintf(buf, "/limen-test-%d", getpid());
	fd = OK(shm_open(buf, O_CREAT | O_EXCL | O_RDWR, 0600));
	OK(shm_unlink(buf));
	OK(ftruncate(fd, PAGE));
	p = map_file(fd, PAGE, MAP_SHARED, 0);
	OK(ftruncate(fd, MIB));
	p = (char *)OK(mremap(p, PAGE, MIB, MREMAP_MAYMOVE));
	strcpy(p + MIB - 4, "end");
	OK(lseek(fd, -4, SEEK_END));
	GET(fd, "end");
}

static void *post(void *semaphore)
{
	nap(10);
	return (void *)(long)sem_post(semaphore);
}

CASE(named_semaphore)
{
	sem_t *semaphore;
	pthread_t poster;

	sprintf(buf, "/limen-test-%d", getpid());
	semaphore = sem_open(buf, O_CREAT | O_EXCL, 0600, 0);
	CHECK(semaphore != SEM_FAILED);
	OK(sem_unlink(buf));
	FAILS(sem_trywait(semaphore), EAGAIN);
	poster = spawn(post, (long)semaphore);
	OK(sem_wait(semaphore));
	EQ(join(poster), 0);
}

CASE(call_past_the_end_of_a_mapped_file)
{
	char *p = map_file(create("f", "x"), 2 * PAGE, MAP_SHARED, 0);

	FAILS(write(create("g", ""), p + PAGE, 1), EFAULT);
}

FATAL_CASE(load_past_the_end_of_a_mapped_file, SIGBUS)
{
	SHOW(map_file(create("f", "x"), 2 * PAGE, MAP_SHARED, 0)[PAGE]);
}

FATAL_CASE(store_to_a_read_only_page, SIGSEGV)
{
	volatile char *p = map_pages(1);

	OK(mprotect((void *)p, PAGE, PROT_READ));
	SHOW(*p);
	*p = 1;
}
