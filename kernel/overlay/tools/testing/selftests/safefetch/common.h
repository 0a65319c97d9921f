/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef SAFEFETCH_COMMON_H
#define SAFEFETCH_COMMON_H

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "kselftest_harness.h"
#include "test_safefetch.h"

/* Enough for an emulated CPU that runs KASAN and lockdep. */
#undef TEST_TIMEOUT_DEFAULT
#define TEST_TIMEOUT_DEFAULT 900

#define PAGE 4096L
#define MIB (1024 * 1024L)
#define PTR(p) ((__u64)(uintptr_t)(p))
#define SYSCTL "/proc/sys/kernel/safefetch/"

static inline ssize_t read_file(const char *path, char *text, size_t size)
{
	int fd = open(path, O_RDONLY);
	ssize_t len = 0, n = 0;

	if (fd < 0)
		return -1;
	while (len < size - 1 && (n = read(fd, text + len, size - 1 - len)) > 0)
		len += n;
	text[len] = 0;
	close(fd);
	return n < 0 ? -1 : len;
}

static inline int write_file(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY | O_TRUNC), err = 0;

	if (fd < 0)
		return -errno;
	if (write(fd, text, strlen(text)) < 0)
		err = -errno;
	close(fd);
	return err;
}

static inline long read_number(struct __test_metadata *_metadata, const char *path)
{
	char text[32];

	ASSERT_LT(0, read_file(path, text, sizeof(text)));
	return atol(text);
}

static inline bool mode_is(struct __test_metadata *_metadata, const char *mode)
{
	char text[16];

	ASSERT_LT(0, read_file(SYSCTL "mode", text, sizeof(text)))
		TH_LOG("the kernel lacks CONFIG_SAFEFETCH");
	return !strncmp(text, mode, strlen(mode));
}

/* With safefetch=off the tests expect the opposite, which shows that they can tell. */
#define PROTECTED (!mode_is(_metadata, "off"))

/* Memory that 32-bit calls can address, followed by a page that cannot be read. */
static inline char *alloc(struct __test_metadata *_metadata, size_t size, int fill)
{
	char *p = mmap(NULL, size + PAGE, PROT_READ | PROT_WRITE,
		       MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);

	ASSERT_NE(MAP_FAILED, p);
	ASSERT_EQ(0, mprotect(p + size, PAGE, PROT_NONE));
	return fill ? memset(p, fill, size) : p;
}

static inline bool all(const char *bytes, size_t size, char value)
{
	return bytes[0] == value && !memcmp(bytes, bytes + 1, size - 1);
}

/* Change a setting for one test. A failed assertion ends only the child, so it is put back. */
#define TEST_WITH(name, path, value)						\
	static void name##_body(struct __test_metadata *_metadata);		\
	TEST(name)								\
	{									\
		char saved[32];							\
		int status;							\
										\
		if (access(path, W_OK))						\
			SKIP(return, "cannot write " path);			\
		ASSERT_LT(0, read_file(path, saved, sizeof(saved)));		\
		ASSERT_EQ(0, write_file(path, value));				\
		if (!fork()) {							\
			name##_body(_metadata);					\
			_exit(_metadata->exit_code);				\
		}								\
		wait(&status);							\
		write_file(path, saved);					\
		ASSERT_TRUE(WIFEXITED(status));					\
		_metadata->exit_code = WEXITSTATUS(status);			\
	}									\
	static void name##_body(struct __test_metadata *_metadata)

/* The driver */

#define FAIL_INTERVAL "/sys/module/test_safefetch/parameters/fail_interval"
#define NO_DRIVER "needs root, CONFIG_SAFEFETCH_TEST_DRIVER and test_safefetch.enable=1"

#define DRIVER(fd)							\
	int fd = open("/dev/test_safefetch", O_RDWR);			\
	if (fd < 0)							\
		SKIP(return, NO_DRIVER)

#define STEP(op, addr, size, out) { op, size, PTR(addr), PTR(out) }
#define FILL(addr, size, value) { SF_FILL, size, PTR(addr), value }
#define RUN(fd, steps) ASSERT_EQ(0, ioctl(fd, SF_RUN(ARRAY_SIZE(steps)), steps))

#endif /* SAFEFETCH_COMMON_H */
