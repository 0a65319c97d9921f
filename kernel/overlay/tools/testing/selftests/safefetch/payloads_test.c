// SPDX-License-Identifier: GPL-2.0-only
/* Large copies, which the cache pins or seals rather than copy again. */
#include <netinet/in.h>

#include "common.h"

static void tcp_pair(struct __test_metadata *_metadata, int fds[2])
{
	struct sockaddr_in addr = { AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	int listener = socket(AF_INET, SOCK_STREAM, 0), size = 64 * 1024;
	socklen_t len = sizeof(addr);

	fds[1] = socket(AF_INET, SOCK_STREAM, 0);
	ASSERT_EQ(0, setsockopt(fds[1], SOL_SOCKET, SO_SNDBUF, &size, sizeof(size)));
	ASSERT_EQ(0, setsockopt(listener, SOL_SOCKET, SO_RCVBUF, &size, sizeof(size)));
	ASSERT_EQ(0, bind(listener, (void *)&addr, len));
	ASSERT_EQ(0, listen(listener, 1));
	ASSERT_EQ(0, getsockname(listener, (void *)&addr, &len));
	ASSERT_EQ(0, connect(fds[1], (void *)&addr, len));
	fds[0] = accept(listener, NULL, NULL);
	ASSERT_LE(0, fds[0]);
}

struct writer {
	int fd, count;
	struct iovec iov[3];
	ssize_t written;
};

static void *write_all(void *arg)
{
	struct writer *w = arg;

	w->written = writev(w->fd, w->iov, w->count);
	close(w->fd);
	return NULL;
}

static void receive(struct __test_metadata *_metadata, int fd, char *buf, size_t size)
{
	ssize_t n;

	for (; size; buf += n, size -= n) {
		n = read(fd, buf, size);
		ASSERT_LT(0, n);
	}
}

/*
 * One writev() sends a buffer, more than the stream holds, and the buffer again.
 * The reader changes the buffer in between, and by then has freed its pages.
 */
static void send_twice(struct __test_metadata *_metadata, int fds[2])
{
	const size_t size = 16 * PAGE, gap = 2 * MIB;
	char *buf = alloc(_metadata, size, 'a'), *in = alloc(_metadata, gap, 0);
	struct writer w = {
		fds[1], 3, { { buf, size }, { alloc(_metadata, gap, 'x'), gap }, { buf, size } },
	};
	pthread_t thread;

	ASSERT_EQ(0, pthread_create(&thread, NULL, write_all, &w));
	receive(_metadata, fds[0], in, size);
	EXPECT_TRUE(all(in, size, 'a'));
	memset(buf, 'b', size);
	receive(_metadata, fds[0], in, gap);
	EXPECT_TRUE(all(in, gap, 'x'));
	receive(_metadata, fds[0], in, size);
	EXPECT_TRUE(all(in, size, PROTECTED ? 'a' : 'b'));
	ASSERT_EQ(0, pthread_join(thread, NULL));
	EXPECT_EQ(2 * size + gap, w.written);
}

TEST(pipe_replays)
{
	int fds[2];

	ASSERT_EQ(0, pipe(fds));
	send_twice(_metadata, fds);
}

TEST(unix_stream_replays)
{
	int fds[2];

	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_STREAM, 0, fds));
	send_twice(_metadata, fds);
}

TEST(tcp_replays)
{
	int fds[2];

	tcp_pair(_metadata, fds);
	send_twice(_metadata, fds);
}

TEST(long_write_to_a_pipe)
{
	const size_t size = 4 * MIB;
	char *buf = alloc(_metadata, size, 0), *in = alloc(_metadata, size, 0);
	struct writer w = { .count = 1, .iov = { { buf, size } } };
	pthread_t thread;
	int fds[2];
	size_t i;

	for (i = 0; i < size; i += 61)
		buf[i] = i >> 8;
	ASSERT_EQ(0, pipe(fds));
	w.fd = fds[1];
	ASSERT_EQ(0, pthread_create(&thread, NULL, write_all, &w));
	receive(_metadata, fds[0], in, size);
	ASSERT_EQ(0, pthread_join(thread, NULL));
	EXPECT_EQ(0, memcmp(buf, in, size));
}

/* The second segment lands, through a shared mapping, on the source of the other two. */
TEST(file_write_over_its_own_source)
{
	int fd = memfd_create("file", 0);
	struct iovec iov[3];
	char *file;

	ASSERT_EQ(0, ftruncate(fd, 3 * PAGE));
	file = mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ASSERT_NE(MAP_FAILED, file);
	memset(file + PAGE, 'a', PAGE);
	iov[0] = iov[2] = (struct iovec){ file + PAGE, PAGE };
	iov[1] = (struct iovec){ alloc(_metadata, PAGE, 'b'), PAGE };

	ASSERT_EQ(3 * PAGE, writev(fd, iov, 3));
	EXPECT_TRUE(all(file, PAGE, 'a'));
	EXPECT_TRUE(all(file + PAGE, PAGE, 'b'));
	EXPECT_TRUE(all(file + 2 * PAGE, PAGE, PROTECTED ? 'a' : 'b'));
}

/* Nobody can be shown a page-cache page in place of the first fetch. */
TEST(page_cache_is_never_replayed)
{
	char *buf = alloc(_metadata, PAGE, 'a'), seen[8];
	const enum sf_op ops[] = { SF_COPY, SF_COPY_ATOMIC, SF_PAGE_CACHE, SF_GET };
	long refused = read_number(_metadata, SYSCTL "refused");
	int i;

	DRIVER(fd);
	for (i = 0; i < ARRAY_SIZE(ops); i++) {
		struct sf_step steps[] = {
			STEP(SF_PAGE_CACHE, buf, PAGE, NULL), STEP(ops[i], buf + 64, 8, seen),
		};

		RUN(fd, steps);
		EXPECT_EQ(0, steps[0].result);
		EXPECT_EQ(PROTECTED ? -EFAULT : 0, steps[1].result);
	}
	EXPECT_EQ(PROTECTED ? i : 0, read_number(_metadata, SYSCTL "refused") - refused);
}

/* A retry still gets the header that was checked, and opens the seal to nobody else. */
TEST(page_cache_retry)
{
	char *buf = alloc(_metadata, PAGE, 'a'), seen[PAGE];
	struct sf_step steps[] = {
		STEP(SF_COPY, buf, 16, NULL), FILL(buf, PAGE, 'b'),
		STEP(SF_PAGE_CACHE_RETRY, buf, PAGE, seen), STEP(SF_COPY, buf + 16, 8, NULL),
	};

	DRIVER(fd);
	RUN(fd, steps);
	EXPECT_EQ(0, steps[2].result);
	EXPECT_TRUE(all(seen, 16, PROTECTED ? 'a' : 'b'));
	EXPECT_TRUE(all(seen + 16, PAGE - 16, 'b'));
	EXPECT_EQ(PROTECTED ? -EFAULT : 0, steps[3].result);
}

TEST(staged_page_outlives_its_owner)
{
	char *buf = alloc(_metadata, 2 * PAGE, 'a'), seen[PAGE];
	/* The second page would be the first one again, had that been freed. */
	struct sf_step steps[] = {
		STEP(SF_STAGED, buf, PAGE, NULL), FILL(buf, 2 * PAGE, 'b'),
		STEP(SF_STAGED, buf + PAGE, PAGE, NULL), STEP(SF_COPY, buf, PAGE, seen),
	};

	DRIVER(fd);
	RUN(fd, steps);
	EXPECT_TRUE(all(seen, PAGE, PROTECTED ? 'a' : 'b'));
}

TEST_HARNESS_MAIN
