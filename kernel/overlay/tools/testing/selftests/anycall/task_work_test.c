// SPDX-License-Identifier: GPL-2.0-only
/*
 * Task work is no signal. An io_uring poll request provides it: the completion
 * interrupts the task that submitted the request, and only that task posts it.
 */
#include <linux/io_uring.h>
#include <net/if.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "common.h"

struct request {
	int trigger;
	atomic_uint *completions;
};

/* With @then_worker, the completion starts a second request on a new worker thread. */
static struct request submit_poll(struct __test_metadata *_metadata, bool then_worker)
{
	struct io_uring_params params = { .flags = IORING_SETUP_NO_SQARRAY };
	int ring = syscall(__NR_io_uring_setup, 2, &params), count = 1 + then_worker;
	struct request req = { .trigger = eventfd(0, 0) };
	struct io_uring_sqe *sqe;
	char *rings;

	ASSERT_LE(0, ring);
	rings = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
	sqe = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
	ASSERT_NE(MAP_FAILED, rings);
	ASSERT_NE(MAP_FAILED, sqe);

	sqe[0] = (struct io_uring_sqe){
		.opcode = IORING_OP_POLL_ADD,
		.flags = then_worker ? IOSQE_IO_LINK : 0,
		.fd = req.trigger,
		.poll32_events = POLLIN,
	};
	sqe[1] = (struct io_uring_sqe){ .opcode = IORING_OP_NOP, .flags = IOSQE_ASYNC };
	*(__u32 *)(rings + params.sq_off.tail) = count;
	ASSERT_EQ(count, syscall(__NR_io_uring_enter, ring, count, 0, 0, NULL, 0));
	req.completions = (void *)(rings + params.cq_off.tail);
	return req;
}

TEST(runs_between_calls)
{
	struct request req = submit_poll(_metadata, false);
	int log = memfd_create("log", 0);
	__u32 seen[2];
	__u64 one = 1;
	struct call calls[] = {
		CALL(write, log, PTR(req.completions), sizeof(__u32)),
		CALL(write, req.trigger, PTR(&one), sizeof(one)),
		CALL(write, log, PTR(req.completions), sizeof(__u32)),
		CALL(pread64, log, PTR(seen), sizeof(seen), 0),
	};

	RUN_SCRIPT(load_script(_metadata), calls);
	EXPECT_RESULTS(calls, 4, 8, 4, 8);
	EXPECT_EQ(0, seen[0]);
	EXPECT_EQ(1, seen[1]);
}

/* Were the worker to inherit the run, its exit would release the program a second time. */
TEST(starts_a_thread_that_is_not_in_the_run)
{
	int prog = load_script(_metadata);
	pid_t child = fork_child(_metadata);

	if (!child) {
		struct request req = submit_poll(_metadata, true);
		__u64 one = 1;
		struct call calls[] = { CALL(write, req.trigger, PTR(&one), sizeof(one)) };

		RUN_SCRIPT(prog, calls);
		while (*req.completions < 2)
			usleep(1000);
		exit_child(_metadata);
	}
	EXPECT_EQ(0, wait_status(_metadata, child));
	EXPECT_EQ(0, close(bpf_prog_get_fd_by_id(prog_info(_metadata, prog).id)));
	expect_last_reference(_metadata, prog);
}

struct disturber {
	struct __test_metadata *metadata;
	struct request req;
	long nr, restart_nr;
	struct gate *gate;
};

/* Once the call has been restarted, end it through the gate, or else with SIGUSR1. */
static void *disturb(void *arg)
{
	struct disturber *d = arg;
	struct __test_metadata *_metadata = d->metadata;

	wait_blocked(_metadata, getpid(), d->nr);
	ASSERT_EQ(0, eventfd_write(d->req.trigger, 1));
	while (!*d->req.completions)
		usleep(1000);
	wait_blocked(_metadata, getpid(), d->restart_nr);
	if (d->gate)
		open_gate(_metadata, d->gate);
	else
		tgkill(getpid(), getpid(), SIGUSR1);
	return NULL;
}

static struct bpf_anycall_out run_disturbed(struct __test_metadata *_metadata, struct call *call,
					    long restart_nr, struct gate *gate)
{
	struct disturber d = {
		_metadata, submit_poll(_metadata, false), call->nr, restart_nr, gate
	};
	int prog = load_script(_metadata);
	struct bpf_anycall_out out;
	pthread_t thread;

	ASSERT_EQ(0, pthread_create(&thread, NULL, disturb, &d));
	out = run(_metadata, prog, WORDS(PTR(call), 1));
	ASSERT_EQ(0, pthread_join(thread, NULL));
	return out;
}

TEST(restarts_read)
{
	struct gate gate = new_gate(_metadata);
	struct call call = WAIT_AT(gate);

	EXPECT_OUTCOME(run_disturbed(_metadata, &call, __NR_read, &gate), 1, 0, NONE);
	EXPECT_EQ(1, call.ret);
	EXPECT_EQ('x', gate.byte);
}

TEST(restarts_read_under_a_filter)
{
	struct gate gate = new_gate(_metadata);
	struct call call = WAIT_AT(gate);

	filter(_metadata, __NR_read, SECCOMP_RET_ALLOW, 0);
	EXPECT_OUTCOME(run_disturbed(_metadata, &call, __NR_read, &gate), 1, 0, NONE);
	EXPECT_EQ(1, call.ret);
}

TEST(restarts_ppoll_and_keeps_the_mask)
{
	struct gate gate = new_gate(_metadata);
	struct pollfd pfd = { .fd = gate.fd[0], .events = POLLIN };
	__u64 during = 1 << (SIGUSR1 - 1);
	struct call call = CALL(ppoll, PTR(&pfd), 1, 0, PTR(&during), sizeof(during));
	sigset_t after;

	EXPECT_OUTCOME(run_disturbed(_metadata, &call, __NR_ppoll, &gate), 1, 0, NONE);
	EXPECT_EQ(1, call.ret);
	EXPECT_EQ(POLLIN, pfd.revents);
	ASSERT_EQ(0, sigprocmask(SIG_BLOCK, NULL, &after));
	EXPECT_EQ(0, sigismember(&after, SIGUSR1));
}

TEST(resumes_poll_from_its_restart_block)
{
	struct gate gate = new_gate(_metadata);
	struct pollfd pfd = { .fd = gate.fd[0], .events = POLLIN };
	struct call call = CALL(poll, PTR(&pfd), 1, 3600000);

	EXPECT_OUTCOME(run_disturbed(_metadata, &call, __NR_restart_syscall, &gate), 1, 0, NONE);
	EXPECT_EQ(1, call.ret);
	EXPECT_EQ(POLLIN, pfd.revents);
}

/* The sleep is seen to go on after the task work, so it is the signal that ends it. */
TEST(resumes_nanosleep_from_its_restart_block)
{
	struct timespec hour = { .tv_sec = 3600 };
	struct call call = CALL(nanosleep, PTR(&hour));

	handle_signal(_metadata, SIGUSR1, 0);
	EXPECT_OUTCOME(run_disturbed(_metadata, &call, __NR_restart_syscall, NULL), 0, 0, SIGNAL);
	EXPECT_EQ(-EINTR, call.ret);
	EXPECT_EQ(1, signals_handled);
}

static atomic_int rtnl_rounds;

static void *keep_rtnl_busy(void *sock)
{
	struct ifreq req = { .ifr_name = "lo" };

	for (;;) {
		req.ifr_flags ^= IFF_UP;
		ioctl(*(int *)sock, SIOCSIFFLAGS, &req);
		rtnl_rounds++;
	}
	return NULL;
}

/* A write to this file that finds the RTNL lock taken feigns a signal to get restarted. */
TEST(restarts_call_that_asks_for_it)
{
	int prog = load_script(_metadata), fd, i;
	static struct call calls[20];
	pthread_t thread;
	static int sock;

	ASSERT_EQ(0, unshare(CLONE_NEWNET));
	sock = socket(AF_INET, SOCK_DGRAM, 0);
	fd = open("/proc/sys/net/ipv4/ip_forward", O_WRONLY);
	for (i = 0; i < ARRAY_SIZE(calls); i++)
		calls[i] = (struct call)CALL(pwrite64, fd, PTR(i % 2 ? "0" : "1"), 1, 0);

	ASSERT_EQ(0, pthread_create(&thread, NULL, keep_rtnl_busy, &sock));
	do {
		RUN_SCRIPT(prog, calls);
		for (i = 0; i < ARRAY_SIZE(calls); i++)
			ASSERT_EQ(1, calls[i].ret);
	} while (rtnl_rounds < 40);
}

TEST_HARNESS_MAIN
