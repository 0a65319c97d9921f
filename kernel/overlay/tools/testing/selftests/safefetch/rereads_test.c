// SPDX-License-Identifier: GPL-2.0-only
/* Where the kernel reads again on purpose, it still sees the new value. */
#include <linux/aio_abi.h>
#include <linux/bpf.h>
#include <linux/futex.h>
#include <linux/io_uring.h>
#include <linux/perf_event.h>
#include <sys/wait.h>

#include "common.h"

TEST(next_call_starts_afresh)
{
	char *buf = alloc(_metadata, PAGE, 0), seen[PAGE];
	struct sf_step steps[] = { STEP(SF_COPY, buf, 0, seen) };
	pid_t child;
	int i, status;

	DRIVER(fd);
	/* After a call that fitted the head and after one that did not; in both of a fork. */
	child = fork();
	for (i = 1; i < 9; i++) {
		steps[0].size = i & 2 ? 8 : PAGE;
		memset(buf, i + !child * 'a', PAGE);
		ASSERT_EQ(0, ioctl(child ? fd : open("/dev/test_safefetch", O_RDWR),
				   SF_RUN(1), steps));
		ASSERT_EQ(0, memcmp(buf, seen, steps[0].size));
	}
	if (!child)
		_exit(0);
	ASSERT_EQ(child, waitpid(child, &status, 0));
	EXPECT_EQ(0, status);
}

static void *change_and_wake(void *word)
{
	*(atomic_uint *)word = 1;
	syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1);
	return NULL;
}

TEST(futex_wake_up_is_not_lost)
{
	pthread_t thread;
	int i, ret;

	for (i = 0; i < 200; i++) {
		atomic_uint word = 0;

		ASSERT_EQ(0, pthread_create(&thread, NULL, change_and_wake, &word));
		ret = syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, NULL);
		ASSERT_TRUE(!ret || errno == EAGAIN);
		ASSERT_EQ(0, pthread_join(thread, NULL));
	}
}

static pthread_mutex_t mutex;
static long counted;

static void *count(void *unused)
{
	int i;

	for (i = 0; i < 500; i++) {
		pthread_mutex_lock(&mutex);
		counted++;
		sched_yield();
		pthread_mutex_unlock(&mutex);
	}
	return NULL;
}

/* Locking and unlocking both retry until a compare-and-exchange succeeds. */
TEST(contended_pi_futex)
{
	pthread_mutexattr_t attr;
	pthread_t threads[3];
	int i;

	pthread_mutexattr_init(&attr);
	pthread_mutexattr_setprotocol(&attr, PTHREAD_PRIO_INHERIT);
	ASSERT_EQ(0, pthread_mutex_init(&mutex, &attr));
	for (i = 0; i < 3; i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, count, NULL));
	for (i = 0; i < 3; i++)
		ASSERT_EQ(0, pthread_join(threads[i], NULL));
	EXPECT_EQ(1500, counted);
}

/* The source is not resident, so each page's copy falls short and is retried. */
TEST(fault_in_loop)
{
	const size_t size = 64 * PAGE;
	char *buf = alloc(_metadata, size, 'a'), *source;
	int from = memfd_create("from", 0), to = memfd_create("to", 0);
	struct iovec iov[2];

	ASSERT_EQ(size, write(from, buf, size));
	source = mmap(NULL, size + PAGE, PROT_READ, MAP_SHARED, from, 0);
	ASSERT_NE(MAP_FAILED, source);
	/* The last page is beyond the file's end. */
	EXPECT_EQ(size - 100, write(to, source + 100, size));

	ASSERT_EQ(0, madvise(source, size, MADV_DONTNEED));
	iov[0] = iov[1] = (struct iovec){ source + 100, size - 100 };
	EXPECT_EQ(2 * (size - 100), writev(to, iov, 2));
	memset(buf, 0, size);
	ASSERT_EQ(size, pread(to, buf, size, 2 * size - 300));
	EXPECT_TRUE(all(buf, size, 'a'));
}

/* Nearly the 2 MiB that the default stack limit allows, in 100,000 strings. All must be kept. */
TEST_WITH(exec_with_many_arguments, FAIL_INTERVAL, "0")
{
	enum { COUNT = 100000 };
	static char *argv[COUNT + 5] = { "sh", "-c", "test $# = 100000 -a ${77777} = 77777", "sh" };
	int i, status;
	pid_t child;

	for (i = 1; i <= COUNT; i++)
		ASSERT_LT(0, asprintf(&argv[3 + i], "%d", i));
	child = fork();
	if (!child) {
		execv("/bin/sh", argv);
		_exit(100);
	}
	ASSERT_EQ(child, waitpid(child, &status, 0));
	EXPECT_EQ(0, status);
}

static void verify(struct __test_metadata *_metadata, char *log, size_t size)
{
	struct bpf_insn insns[9] = { [8] = { .code = BPF_JMP | BPF_EXIT } };
	union bpf_attr attr = {
		.prog_type = BPF_PROG_TYPE_SOCKET_FILTER, .insns = PTR(insns), .insn_cnt = 9,
		.license = PTR("GPL"), .log_level = 2, .log_buf = PTR(log), .log_size = size,
	};
	int i;

	for (i = 0; i < 8; i++)
		insns[i] = (struct bpf_insn){ .code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = i };
	if (syscall(SYS_bpf, BPF_PROG_LOAD, &attr, sizeof(attr)) < 0)
		ASSERT_EQ(ENOSPC, errno);
}

/* The verifier rotates a log that has wrapped, by reversing it in user memory three times. */
TEST(bpf_log_rotation)
{
	char whole[PAGE], tail[200];

	verify(_metadata, whole, sizeof(whole));
	verify(_metadata, tail, sizeof(tail));
	ASSERT_LT(sizeof(tail), strlen(whole));
	EXPECT_STREQ(whole + strlen(whole) - (sizeof(tail) - 1), tail);
}

/* A program copies a word, changes it through a map, and copies it again. */
TEST(bpf_copy_from_user)
{
	union bpf_attr map = {
		.map_type = BPF_MAP_TYPE_ARRAY, .key_size = 4, .value_size = 8, .max_entries = 1,
		.map_flags = BPF_F_MMAPABLE,
	};
	int fd = syscall(SYS_bpf, BPF_MAP_CREATE, &map, sizeof(map));
	int *words = mmap(NULL, PAGE, PROT_READ, MAP_SHARED | MAP_32BIT, fd, 0);
	struct bpf_insn insns[] = {
		{ BPF_LD | BPF_IMM | BPF_DW, 6, BPF_PSEUDO_MAP_VALUE, 0, fd }, { .imm = 4 },
#define COPY_WORD								\
		{ BPF_ALU64 | BPF_MOV | BPF_X, 1, 6 },				\
		{ BPF_ALU64 | BPF_MOV | BPF_K, 2, .imm = 4 },			\
		{ BPF_ALU64 | BPF_MOV | BPF_K, 3, .imm = PTR(words) },		\
		{ BPF_JMP | BPF_CALL, .imm = BPF_FUNC_copy_from_user }
		COPY_WORD, { BPF_ST | BPF_MEM | BPF_W, 6, 0, -4, 7 },
		COPY_WORD, { BPF_JMP | BPF_EXIT },
	};
	union bpf_attr load = {
		.prog_type = BPF_PROG_TYPE_SYSCALL, .prog_flags = BPF_F_SLEEPABLE,
		.insns = PTR(insns), .insn_cnt = ARRAY_SIZE(insns), .license = PTR("GPL"),
	};
	union bpf_attr run;

	ASSERT_NE(MAP_FAILED, words);
	memset(&run, 0, sizeof(run));
	run.test.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load));
	ASSERT_EQ(0, syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof(run)));
	EXPECT_EQ(7, words[1]);
}

/* The program gets the length that the call has stored, and what it leaves is the result. */
TEST(cgroup_getsockopt_program)
{
	struct bpf_insn insns[] = { { BPF_ALU64 | BPF_MOV | BPF_K, .imm = 1 },
				    { BPF_JMP | BPF_EXIT } };
	union bpf_attr attr = {
		.prog_type = BPF_PROG_TYPE_CGROUP_SOCKOPT,
		.expected_attach_type = BPF_CGROUP_GETSOCKOPT,
		.insns = PTR(insns), .insn_cnt = ARRAY_SIZE(insns), .license = PTR("GPL"),
	};
	int prog = syscall(SYS_bpf, BPF_PROG_LOAD, &attr, sizeof(attr)), type[4] = {};
	socklen_t len = sizeof(type);

	ASSERT_LE(0, prog);
	memset(&attr, 0, sizeof(attr));
	attr.link_create.prog_fd = prog;
	attr.link_create.target_fd = open("/sys/fs/cgroup", O_RDONLY);
	attr.link_create.attach_type = BPF_CGROUP_GETSOCKOPT;
	ASSERT_LE(0, syscall(SYS_bpf, BPF_LINK_CREATE, &attr, sizeof(attr)));

	ASSERT_EQ(0, getsockopt(socket(AF_INET, SOCK_DGRAM, 0), SOL_SOCKET, SO_TYPE, type, &len));
	EXPECT_EQ(sizeof(int), len);
	EXPECT_EQ(SOCK_DGRAM, type[0]);
}

/* Send a buffer, read another value into it, and send it again, all in one call. */
struct relay {
	int file, out[2];
	char buf[8];
};

static void start_relay(struct __test_metadata *_metadata, struct relay *relay)
{
	relay->file = memfd_create("new", 0);
	ASSERT_EQ(8, pwrite(relay->file, "replaced", 8, 0));
	ASSERT_EQ(0, pipe(relay->out));
	memcpy(relay->buf, "original", 8);
}

static void check_relay(struct __test_metadata *_metadata, struct relay *relay)
{
	char sent[17] = "";

	ASSERT_EQ(16, read(relay->out[0], sent, 16));
	EXPECT_STREQ("originalreplaced", sent);
}

/* Submit three requests in one call, and wait for as many completions. */
static void submit(struct __test_metadata *_metadata, const struct io_uring_sqe *requests)
{
	struct io_uring_params params = { .flags = IORING_SETUP_NO_SQARRAY };
	int ring = syscall(SYS_io_uring_setup, 4, &params);
	char *rings, *sqes;

	ASSERT_LE(0, ring);
	rings = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
	sqes = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
	ASSERT_TRUE(rings != MAP_FAILED && sqes != MAP_FAILED);

	memcpy(sqes, requests, 3 * sizeof(*requests));
	*(atomic_uint *)(rings + params.sq_off.tail) = 3;
	ASSERT_EQ(3, syscall(SYS_io_uring_enter, ring, 3, 3, IORING_ENTER_GETEVENTS, NULL, 0));
}

TEST(io_uring_requests)
{
	struct io_uring_sqe sqes[3];
	struct relay relay;
	int i;

	start_relay(_metadata, &relay);
	for (i = 0; i < 3; i++)
		sqes[i] = (struct io_uring_sqe){
			.opcode = i == 1 ? IORING_OP_READ : IORING_OP_WRITE,
			.fd = i == 1 ? relay.file : relay.out[1],
			.flags = i < 2 ? IOSQE_IO_LINK : 0,
			.addr = PTR(relay.buf), .len = 8,
		};
	submit(_metadata, sqes);
	check_relay(_metadata, &relay);
}

/* The first send, into the head of an skb, seals the buffer. */
TEST(io_uring_bundle_repeats_a_buffer)
{
	char *buf = alloc(_metadata, PAGE, 'a');
	struct io_uring_sqe sqes[3];
	int fds[2];

	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_STREAM, 0, fds));
	sqes[0] = sqes[1] = (struct io_uring_sqe){
		.opcode = IORING_OP_PROVIDE_BUFFERS, .fd = 1, .addr = PTR(buf), .len = 1024,
	};
	sqes[2] = (struct io_uring_sqe){
		.opcode = IORING_OP_SEND, .fd = fds[0],
		.flags = IOSQE_BUFFER_SELECT, .ioprio = IORING_RECVSEND_BUNDLE,
	};
	submit(_metadata, sqes);
	EXPECT_EQ(2048, recv(fds[1], buf, PAGE, MSG_DONTWAIT));
}

TEST(aio_requests)
{
	struct iocb iocbs[3], *list[3];
	aio_context_t context = 0;
	struct relay relay;
	int i;

	ASSERT_EQ(0, syscall(SYS_io_setup, 4, &context));
	start_relay(_metadata, &relay);
	for (i = 0; i < 3; i++) {
		iocbs[i] = (struct iocb){
			.aio_lio_opcode = i == 1 ? IOCB_CMD_PREAD : IOCB_CMD_PWRITE,
			.aio_fildes = i == 1 ? relay.file : relay.out[1],
			.aio_buf = PTR(relay.buf), .aio_nbytes = 8,
		};
		list[i] = &iocbs[i];
	}
	ASSERT_EQ(3, syscall(SYS_io_submit, context, 3, list));
	check_relay(_metadata, &relay);
}

/* The first write seals the array that names the second. */
TEST(aio_write_of_its_own_list)
{
	struct iocb **list = (void *)alloc(_metadata, PAGE, 0);
	struct iocb iocb = {
		.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = memfd_create("file", 0),
		.aio_buf = PTR(list), .aio_nbytes = PAGE,
	};
	aio_context_t context = 0;

	ASSERT_EQ(0, syscall(SYS_io_setup, 4, &context));
	list[0] = list[1] = &iocb;
	EXPECT_EQ(2, syscall(SYS_io_submit, context, 2, list));
}

/* Both messages carry the first one's msg_len, which the kernel stores in between. */
TEST(sendmmsg_messages)
{
	struct mmsghdr msgs[2] = {};
	struct iovec iov = { &msgs[0].msg_len, sizeof(int) };
	int fds[2], i, sent;

	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_DGRAM, 0, fds));
	msgs[0].msg_hdr = msgs[1].msg_hdr = (struct msghdr){ .msg_iov = &iov, .msg_iovlen = 1 };
	ASSERT_EQ(2, sendmmsg(fds[0], msgs, 2, 0));
	for (i = 0; i < 2; i++) {
		ASSERT_EQ(sizeof(sent), read(fds[1], &sent, sizeof(sent)));
		EXPECT_EQ(i * sizeof(int), sent);
	}
}

/* Interrupts, and page faults of the cache's own copies, read the user's stack meanwhile. */
TEST(samples_during_fetches)
{
	const int events[] = { PERF_COUNT_SW_CPU_CLOCK, PERF_COUNT_SW_PAGE_FAULTS };
	char *buf = alloc(_metadata, 2 * PAGE, 0), seen[2 * PAGE];
	struct sf_step steps[] = {
		STEP(SF_COPY, buf, 8, NULL), STEP(SF_GET, buf + PAGE, 8, NULL),
		FILL(buf, 2 * PAGE, 'b'), STEP(SF_COPY, buf, 2 * PAGE, seen),
	};
	struct perf_event_mmap_page *rings[2];
	char first = PROTECTED ? 0 : 'b';
	int i;

	DRIVER(fd);
	for (i = 0; i < 2; i++) {
		struct perf_event_attr attr = {
			.type = PERF_TYPE_SOFTWARE, .size = sizeof(attr), .config = events[i],
			.sample_period = i ? 1 : 2000000,
			.sample_type = PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_STACK_USER,
			.sample_stack_user = 256, .exclude_callchain_kernel = 1,
		};
		int event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);

		ASSERT_LE(0, event);
		rings[i] = mmap(NULL, 9 * PAGE, PROT_READ, MAP_SHARED, event, 0);
		ASSERT_NE(MAP_FAILED, rings[i]);
	}
	for (i = 0; i < 1000; i++) {
		ASSERT_EQ(0, madvise(buf, 2 * PAGE, MADV_DONTNEED));
		RUN(fd, steps);
		ASSERT_TRUE(all(seen, 8, first) && all(seen + PAGE, 8, first));
		ASSERT_TRUE(all(seen + 8, PAGE - 8, 'b'));
	}
	EXPECT_LT(0, rings[0]->data_head);
	EXPECT_LT(0, rings[1]->data_head);
}

TEST_HARNESS_MAIN
