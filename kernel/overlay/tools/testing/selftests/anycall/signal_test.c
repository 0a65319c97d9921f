// SPDX-License-Identifier: GPL-2.0-only
/* A signal stops a run cleanly, and never makes it happen twice. */
#include <sys/ioctl.h>

#include "common.h"

static const struct timespec hour = { .tv_sec = 3600 };

static int bytes_in(struct __test_metadata *_metadata, struct gate *pipe)
{
	int count;

	ASSERT_EQ(0, ioctl(pipe->fd[0], FIONREAD, &count));
	return count;
}

static void interrupt_read(struct __test_metadata *_metadata, int flags)
{
	struct gate log = new_gate(_metadata), gate = new_gate(_metadata);
	int prog = load_script(_metadata), a = dup(0), b = dup(0);
	struct call calls[] = {
		CALL(write, log.fd[1], PTR("x"), 1),
		CALL(getpid),
		WAIT_AT(gate),
		CALL(write, log.fd[1], PTR("x"), 1),
		CALL(close, a),
		CALL(fork),
		CALL(close_range, b, b),
		CALL(close, a),
		CALL(dup, 0),
	};
	struct runner r;

	handle_signal(_metadata, SIGUSR1, flags);
	start_runner(_metadata, &r, prog, SCRIPT(calls));
	wait_blocked(_metadata, r.tid, __NR_read);
	ASSERT_EQ(0, pthread_kill(r.thread, SIGUSR1));

	EXPECT_OUTCOME(join_runner(_metadata, &r), 2, 3, SIGNAL);
	EXPECT_RESULTS(calls, 1, getpid(), -EINTR, -EINTR, 0, -EINTR, 0, -EBADF, -EINTR);
	EXPECT_EQ(1, signals_handled);
	EXPECT_EQ(1, bytes_in(_metadata, &log));
	EXPECT_EQ(-1, fcntl(a, F_GETFD));
	EXPECT_EQ(-1, fcntl(b, F_GETFD));
}

TEST(interrupts_without_sa_restart)
{
	interrupt_read(_metadata, 0);
}

TEST(interrupts_with_sa_restart)
{
	interrupt_read(_metadata, SA_RESTART);
}

TEST(call_that_made_progress_returns_a_short_count)
{
	struct gate pipe = new_gate(_metadata);
	static char data[2 * PAGE];
	struct call calls[] = { CALL(write, pipe.fd[1], PTR(data), sizeof(data)), CALL(getpid) };
	struct runner r;

	ASSERT_EQ(PAGE, fcntl(pipe.fd[1], F_SETPIPE_SZ, PAGE));
	handle_signal(_metadata, SIGUSR1, SA_RESTART);
	start_runner(_metadata, &r, load_script(_metadata), SCRIPT(calls));
	while (bytes_in(_metadata, &pipe) < PAGE)
		usleep(1000);
	ASSERT_EQ(0, pthread_kill(r.thread, SIGUSR1));
	EXPECT_OUTCOME(join_runner(_metadata, &r), 1, 0, SIGNAL);
	EXPECT_RESULTS(calls, PAGE, -EINTR);
}

static struct call *watched_call;
static __s64 seen_by_handler;

static void look_at_call(int sig)
{
	seen_by_handler = watched_call->ret;
}

TEST(handler_runs_after_the_program)
{
	struct call calls[] = { CALL(kill, getpid(), SIGUSR1), CALL(getpid), CALL(close, -1) };

	watched_call = &calls[2];
	signal(SIGUSR1, look_at_call);
	EXPECT_OUTCOME(run(_metadata, load_script(_metadata), SCRIPT(calls)), 1, 1, SIGNAL);
	EXPECT_RESULTS(calls, 0, -EINTR, -EBADF);
	EXPECT_EQ(-EBADF, seen_by_handler);
}

TEST(no_stop_if_nothing_was_refused)
{
	struct call calls[] = { CALL(kill, getpid(), SIGUSR1), CALL(close, dup(0)) };

	handle_signal(_metadata, SIGUSR1, 0);
	RUN_SCRIPT(load_script(_metadata), calls);
	EXPECT_RESULTS(calls, 0, 0);
	EXPECT_EQ(1, signals_handled);
}

static void block_only(struct __test_metadata *_metadata, int sig)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, sig);
	ASSERT_EQ(0, sigprocmask(SIG_SETMASK, &set, NULL));
}

static __u64 blocked_signals(struct __test_metadata *_metadata)
{
	__u64 set;

	ASSERT_EQ(0, syscall(__NR_rt_sigprocmask, SIG_BLOCK, NULL, &set, sizeof(set)));
	return set;
}

#define SIGNAL_BIT(sig) (1ULL << ((sig) - 1))

TEST(blocked_and_ignored_signals_stop_nothing)
{
	struct call calls[] = {
		CALL(kill, getpid(), SIGUSR1),
		CALL(kill, getpid(), SIGUSR2),
		CALL(getpid),
	};

	block_only(_metadata, SIGUSR1);
	signal(SIGUSR2, SIG_IGN);
	RUN_SCRIPT(load_script(_metadata), calls);
	EXPECT_RESULTS(calls, 0, 0, getpid());
}

/* The mask of the interrupted ppoll() lets the signal in; the second must not save that mask. */
TEST(ppoll_mask_lasts_until_delivery)
{
	__u64 first = SIGNAL_BIT(SIGHUP), second = SIGNAL_BIT(SIGUSR1) | SIGNAL_BIT(SIGUSR2);
	struct call calls[] = {
		CALL(kill, getpid(), SIGUSR1),
		CALL(ppoll, 0, 0, 0, PTR(&first), sizeof(first)),
		CALL(close, dup(0)),
		CALL(ppoll, 0, 0, 0, PTR(&second), sizeof(second)),
	};

	handle_signal(_metadata, SIGUSR1, SA_RESTART);
	block_only(_metadata, SIGUSR1);
	EXPECT_OUTCOME(run(_metadata, load_script(_metadata), SCRIPT(calls)), 1, 1, SIGNAL);
	EXPECT_RESULTS(calls, 0, -EINTR, 0, -EINTR);
	EXPECT_EQ(1, signals_handled);
	EXPECT_EQ(SIGNAL_BIT(SIGUSR1), blocked_signals(_metadata));
}

TEST(ppoll_mask_ends_with_the_call)
{
	struct timespec zero = {};
	__u64 none = 0;
	struct call calls[] = {
		CALL(ppoll, 0, 0, PTR(&zero), PTR(&none), sizeof(none)),
		CALL(kill, getpid(), SIGUSR1),
		CALL(getpid),
	};

	handle_signal(_metadata, SIGUSR1, 0);
	block_only(_metadata, SIGUSR1);
	RUN_SCRIPT(load_script(_metadata), calls);
	EXPECT_RESULTS(calls, 0, 0, getpid());
	EXPECT_EQ(0, signals_handled);
	EXPECT_EQ(SIGNAL_BIT(SIGUSR1), blocked_signals(_metadata));
}

/*
 * Start a child that sleeps in a run and expects to be interrupted. It has no
 * handler, whose return would clear the restart block whatever the run did.
 */
static pid_t start_sleeper(struct __test_metadata *_metadata)
{
	struct timespec left = {};
	struct call calls[] = { CALL(getpid), CALL(nanosleep, PTR(&hour), PTR(&left)) };
	int prog = load_script(_metadata);
	pid_t child = fork_child(_metadata);

	if (!child) {
		EXPECT_OUTCOME(run(_metadata, prog, SCRIPT(calls)), 1, 0, SIGNAL);
		EXPECT_RESULTS(calls, getpid(), -EINTR);
		EXPECT_NE(0, left.tv_sec);
		EXPECT_EQ(-1, syscall(__NR_restart_syscall));
		EXPECT_EQ(EINTR, errno);
		exit_child(_metadata);
	}
	wait_blocked(_metadata, child, __NR_nanosleep);
	return child;
}

TEST(stopping_interrupts_and_leaves_no_restart_block)
{
	pid_t child = start_sleeper(_metadata);
	int status;

	ASSERT_EQ(0, kill(child, SIGSTOP));
	ASSERT_EQ(child, waitpid(child, &status, WUNTRACED));
	EXPECT_EQ(W_STOPCODE(SIGSTOP), status);
	ASSERT_EQ(0, kill(child, SIGCONT));
	EXPECT_EQ(0, wait_status(_metadata, child));
}

TEST(freezing_interrupts_and_leaves_no_restart_block)
{
	pid_t child = start_sleeper(_metadata);
	char dir[] = "anycall-XXXXXX", text[256];

	ASSERT_EQ(0, enter_fs(_metadata, "cgroup2"));
	ASSERT_NE(NULL, mkdtemp(dir));
	ASSERT_EQ(0, chdir(dir));
	snprintf(text, sizeof(text), "%d", child);
	ASSERT_EQ(0, write_file("cgroup.procs", text));

	ASSERT_EQ(0, write_file("cgroup.freeze", "1"));
	while (read_file("cgroup.events", text, sizeof(text)) > 0 && !strstr(text, "frozen 1"))
		usleep(1000);
	ASSERT_EQ(0, write_file("cgroup.freeze", "0"));
	EXPECT_EQ(0, wait_status(_metadata, child));

	ASSERT_EQ(0, chdir(".."));
	while (rmdir(dir) && errno == EBUSY)
		usleep(1000);
}

TEST(sigkill_of_a_blocked_run_leaks_nothing)
{
	void *pages = alloc_pages(_metadata, 3, MAP_PRIVATE);
	struct gate gate = new_gate(_metadata);
	struct call calls[] = { WAIT_AT(gate), WAIT_AT(gate) };
	int prog = load_script(_metadata);
	long pins = system_pins(_metadata);
	pid_t child = fork_child(_metadata);

	if (!child) {
		run(_metadata, prog, PINNING_SCRIPT(calls, pages));
		exit_child(_metadata);
	}
	wait_blocked(_metadata, child, __NR_read);
	EXPECT_EQ(pins + 3, system_pins(_metadata));
	ASSERT_EQ(0, kill(child, SIGKILL));
	EXPECT_EQ(SIGKILL, wait_status(_metadata, child));
	EXPECT_EQ(pins, system_pins(_metadata));
	expect_last_reference(_metadata, prog);
}

TEST_HARNESS_MAIN
