// SPDX-License-Identifier: GPL-2.0-only
/* How much memory the cache takes, as a cgroup sees it, and what stays in it after a call. */
#include <linux/keyctl.h>
#include <sys/stat.h>
#include <termios.h>

#include "common.h"

#define CGROUP "/sys/fs/cgroup/safefetch_test"
#define NO_CGROUP "needs the memory controller in /sys/fs/cgroup"

struct sleeper {
	int fd;
	char *buf;
	atomic_uint counter;
};

static void *fetch_and_sleep(void *arg)
{
	struct sleeper *s = arg;
	struct sf_step steps[] = {
		STEP(SF_COPY, s->buf, 2 * MIB, NULL), FILL(s->buf, 1, 'b'),
		STEP(SF_SLEEP, &s->counter, 4, NULL),
	};

	ioctl(s->fd, SF_RUN(3), steps);
	return NULL;
}

static bool enter_cgroup(struct __test_metadata *_metadata)
{
	if (write_file("/sys/fs/cgroup/cgroup.subtree_control", "+memory"))
		return false;
	ASSERT_EQ(0, mkdir(CGROUP, 0755));
	ASSERT_EQ(0, write_file(CGROUP "/cgroup.procs", "0"));
	return true;
}

static void leave_cgroup(struct __test_metadata *_metadata)
{
	int ret;

	ASSERT_EQ(0, write_file("/sys/fs/cgroup/cgroup.procs", "0"));
	/* A thread can be joined while it is still in the cgroup, and too far gone to move. */
	while ((ret = rmdir(CGROUP)) && errno == EBUSY)
		usleep(1000);
	EXPECT_EQ(0, ret);
}

TEST_WITH(memory_is_charged_and_returned, SYSCTL "keep_kb", "4096")
{
	struct sleeper s = { .buf = alloc(_metadata, 2 * MIB, 'a') };
	long before, during, after;
	pthread_t thread;

	DRIVER(fd);
	s.fd = fd;
	if (!enter_cgroup(_metadata))
		SKIP(return, NO_CGROUP);

	before = read_number(_metadata, CGROUP "/memory.current");
	ASSERT_EQ(0, pthread_create(&thread, NULL, fetch_and_sleep, &s));
	while (*(volatile char *)s.buf != 'b')
		usleep(1000);
	during = read_number(_metadata, CGROUP "/memory.current");
	for (; pthread_tryjoin_np(thread, NULL); s.counter++)
		usleep(1000);
	after = read_number(_metadata, CGROUP "/memory.current");

	/* Each CPU may hold a quarter of a MiB in advance. */
	EXPECT_LT(before + MIB, during);
	EXPECT_GT(during - MIB, after);
	leave_cgroup(_metadata);
}

/* The buffer is charged elsewhere, and the device keeps nothing: only the cache needs memory. */
TEST(a_full_cgroup_seals_and_does_not_kill)
{
	long sealed = read_number(_metadata, SYSCTL "sealed");
	char *buf = alloc(_metadata, 4 * MIB, 'a');
	int sink = open("/dev/urandom", O_WRONLY);

	if (!enter_cgroup(_metadata))
		SKIP(return, NO_CGROUP);
	ASSERT_EQ(0, write_file(CGROUP "/memory.max", "1M"));
	EXPECT_EQ(4 * MIB, write(sink, buf, 4 * MIB));
	EXPECT_EQ(0, write_file(CGROUP "/memory.max", "max"));
	EXPECT_LT(sealed, read_number(_metadata, SYSCTL "sealed"));
	leave_cgroup(_metadata);
}

/* The file takes most of the cgroup, so a cache that grew with it would bring on the killer. */
TEST(a_write_that_fits_its_cgroup_is_not_killed)
{
	char *buf = alloc(_metadata, 6 * MIB, 'a');
	struct iovec distinct[] = { { buf, 3 * MIB }, { buf + 3 * MIB, 3 * MIB } };
	struct iovec repeated[] = { { buf, 5 * MIB }, { buf, MIB } };
	int fd = memfd_create("file", 0);

	if (!enter_cgroup(_metadata))
		SKIP(return, NO_CGROUP);
	ASSERT_EQ(0, write_file(CGROUP "/memory.max", "7M"));
	EXPECT_EQ(6 * MIB, pwritev(fd, distinct, 2, 0));
	EXPECT_EQ(0, ftruncate(fd, 0));
	EXPECT_EQ(6 * MIB, pwritev(fd, repeated, 2, 0));
	EXPECT_EQ(0, write_file(CGROUP "/memory.max", "max"));
	leave_cgroup(_metadata);
}

struct writer {
	int fd;
	struct iovec iov[2];
	ssize_t written;
};

static void *write_all(void *arg)
{
	struct writer *w = arg;

	w->written = writev(w->fd, w->iov, 2);
	return NULL;
}

static void drain(struct __test_metadata *_metadata, int fd, size_t size)
{
	static char buf[64 * 1024];
	ssize_t n;

	for (; size; size -= n) {
		n = read(fd, buf, size < sizeof(buf) ? size : sizeof(buf));
		ASSERT_LT(0, n);
	}
}

/* The writer has fetched 4 MiB, and waits. Its second segment follows or repeats the first. */
static void block_a_writer(struct __test_metadata *_metadata, int fds[2], bool repeat)
{
	char *buf = alloc(_metadata, 5 * MIB, 'a');
	struct writer w = { fds[1], { { buf, 4 * MIB }, { repeat ? buf : buf + 4 * MIB, MIB } } };
	long before, during;
	pthread_t thread;

	if (!enter_cgroup(_metadata))
		SKIP(return, NO_CGROUP);
	before = read_number(_metadata, CGROUP "/memory.current");
	ASSERT_EQ(0, pthread_create(&thread, NULL, write_all, &w));
	drain(_metadata, fds[0], 4 * MIB);
	during = read_number(_metadata, CGROUP "/memory.current");
	drain(_metadata, fds[0], MIB);
	ASSERT_EQ(0, pthread_join(thread, NULL));
	leave_cgroup(_metadata);

	EXPECT_EQ(5 * MIB, w.written);
	/* The stream's buffer and what each CPU holds in advance count too. */
	EXPECT_GT(before + 3 * MIB / 2, during);
}

TEST(a_blocked_write_holds_little)
{
	int fds[2], repeat;

	for (repeat = 0; repeat < 2; repeat++) {
		ASSERT_EQ(0, pipe(fds));
		block_a_writer(_metadata, fds, repeat);
		ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_STREAM, 0, fds));
		block_a_writer(_metadata, fds, repeat);
	}
}

/* The cache knows nothing of where these bytes go. */
TEST(a_blocked_write_to_a_terminal_holds_little)
{
	int fds[2] = { posix_openpt(O_RDWR | O_NOCTTY) };
	struct termios raw;

	ASSERT_EQ(0, unlockpt(fds[0]));
	fds[1] = open(ptsname(fds[0]), O_RDWR | O_NOCTTY);
	ASSERT_EQ(0, tcgetattr(fds[1], &raw));
	cfmakeraw(&raw);
	ASSERT_EQ(0, tcsetattr(fds[1], TCSANOW, &raw));
	block_a_writer(_metadata, fds, true);
}

static long residue(struct __test_metadata *_metadata, int fd)
{
	struct sf_step steps[] = { STEP(SF_RESIDUE, NULL, 0, NULL) };

	RUN(fd, steps);
	return steps[0].result;
}

TEST(a_key_is_gone_when_the_call_returns)
{
	const int sizes[] = { 1, 32, 33, 511, 512, 2048, PAGE };
	char *end = alloc(_metadata, PAGE, 'k') + PAGE;
	int i, op;

	DRIVER(fd);
	for (i = 0; i < ARRAY_SIZE(sizes); i++) {
		ASSERT_LT(0, syscall(SYS_add_key, "user", "safefetch", end - sizes[i], sizes[i],
				     KEY_SPEC_PROCESS_KEYRING));
		EXPECT_EQ(0, residue(_metadata, fd));

		/* Each of these meets a fault halfway. */
		for (op = SF_GET; op <= SF_STRUCT; op++) {
			struct sf_step steps[] = { STEP(op, end - sizes[i] / 2, sizes[i], NULL) };

			RUN(fd, steps);
			EXPECT_EQ(0, residue(_metadata, fd))
				TH_LOG("primitive %d, %d bytes", op, sizes[i]);
		}
	}
}

TEST_HARNESS_MAIN
