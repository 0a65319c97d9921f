// SPDX-License-Identifier: GPL-2.0-only
/* Every seccomp action on an inner call, and tracers that attach during a run. */
#include <sys/ioctl.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/user.h>

#include "common.h"

TEST(filter_must_allow_bpf)
{
	struct call calls[] = { CALL(getpid) };
	int prog = load_script(_metadata);
	struct bpf_anycall_out out;

	filter(_metadata, __NR_bpf, SECCOMP_RET_ERRNO | EDOM, 0);
	EXPECT_EQ(-EDOM, try_run(prog, &SCRIPT(calls), &out));
	EXPECT_RESULTS(calls, NOT_REACHED);
}

TEST(errno_on_a_call)
{
	struct call calls[] = { CALL(getpid), CALL(umask, 077), CALL(getppid), CALL(gettid) };
	int prog = load_script(_metadata);
	char status[4096];

	umask(022);
	filter(_metadata, __NR_umask, SECCOMP_RET_ERRNO | EDOM, 0);
	filter(_metadata, __NR_getppid, SECCOMP_RET_ERRNO | EINTR, 0);
	filter(_metadata, __NR_gettid, SECCOMP_RET_LOG, 0);
	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, getpid(), -EDOM, -EINTR, gettid());
	ASSERT_LT(0, read_file("/proc/self/status", status, sizeof(status)));
	EXPECT_NE(NULL, strstr(status, "Umask:\t0022\n"));
}

/* Filter i looks at half i of the six arguments, and answers with errno i + 1. */
TEST(errno_on_an_argument)
{
	int prog = load_script(_metadata), i;
	struct call calls[13];

	for (i = 0; i < 12; i++) {
		filter_if(_metadata, __NR_getppid, offsetof(struct seccomp_data, args) + 4 * i,
			  0xbad, SECCOMP_RET_ERRNO | (i + 1), 0);
		calls[i] = (struct call)CALL(getppid);
		calls[i].arg[i / 2] = 0xbadULL << (i % 2 * 32);
	}
	calls[12] = (struct call)CALL(getppid);

	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, -1, -2, -3, -4, -5, -6, -7, -8, -9, -10, -11, -12,
		       syscall(__NR_getppid, 0L, 0L, 0L, 0L, 0L, 0L));
}

/* Nothing has interrupted the call, so as for a plain one the code is its result. */
TEST(errno_that_looks_like_a_restart_code)
{
	int prog = load_script(_metadata), code;

	for (code = 512; code <= 516; code++) {
		struct call calls[] = { CALL(getppid) };

		filter(_metadata, __NR_getppid, SECCOMP_RET_ERRNO | code, 0);
		EXPECT_EQ(-1, syscall(__NR_getppid));
		EXPECT_EQ(code, errno);
		RUN_SCRIPT(prog, calls);
		EXPECT_RESULTS(calls, -code);
	}
}

static void expect_trap(struct __test_metadata *_metadata, int nr)
{
	int prog = load_script(_metadata);
	struct call calls[] = { CALL(getpid), { nr, { -1 } }, CALL(getpid), CALL(close, dup(0)) };
	void *call_addr;

	handle_signal(_metadata, SIGSYS, 0);
	filter_if(_metadata, nr, offsetof(struct seccomp_data, args), -1, SECCOMP_RET_TRAP | 7, 0);
	/* run() enters the kernel from the same instruction. */
	syscall(nr, -1);
	call_addr = last_signal.si_call_addr;
	memset(&last_signal, 0, sizeof(last_signal));

	EXPECT_OUTCOME(run(_metadata, prog, SCRIPT(calls)), 1, 1, SIGNAL);
	EXPECT_RESULTS(calls, getpid(), -EINTR, -EINTR, 0);
	EXPECT_EQ(2, signals_handled);
	EXPECT_EQ(nr, last_signal.si_syscall);
	EXPECT_EQ(7, last_signal.si_errno);
	EXPECT_EQ(call_addr, last_signal.si_call_addr);
}

TEST(trap)
{
	expect_trap(_metadata, __NR_fsync);
}

/* A rolled-back call leaves its number where the result goes, and this one's is 0. */
TEST(trap_on_read)
{
	expect_trap(_metadata, __NR_read);
}

/* The program goes on to its clean-up, which seccomp will not hear of from a dead thread. */
static void expect_kill(struct __test_metadata *_metadata, __u32 action)
{
	struct call *calls = alloc_pages(_metadata, 3, MAP_SHARED);
	int prog = load_script(_metadata), status;
	long pins = system_pins(_metadata);
	pid_t child;

	calls[0] = (struct call)CALL(getuid);
	calls[1] = (struct call)CALL(getppid);
	calls[2] = (struct call)CALL(getuid);
	calls[3] = (struct call)CALL(close, prog);

	child = fork_child(_metadata);
	if (!child) {
		ASSERT_EQ(0, prctl(PR_SET_DUMPABLE, 0));
		handle_signal(_metadata, SIGSYS, 0);
		filter(_metadata, __NR_getppid, action, 0);
		run(_metadata, prog, WORDS(PTR(calls), 4, PTR(calls)));
		exit_child(_metadata);
	}
	status = wait_status(_metadata, child);
	EXPECT_EQ(SIGSYS, status);
	EXPECT_EQ(getuid(), calls[0].ret);
	EXPECT_EQ(-EINTR, calls[1].ret);
	EXPECT_EQ(-EINTR, calls[2].ret);
	EXPECT_EQ(-EINTR, calls[3].ret);
	EXPECT_EQ(pins, system_pins(_metadata));
	expect_last_reference(_metadata, prog);
}

TEST(kill_process)
{
	expect_kill(_metadata, SECCOMP_RET_KILL_PROCESS);
}

TEST(kill_last_thread)
{
	expect_kill(_metadata, SECCOMP_RET_KILL_THREAD);
}

/* Here seccomp calls do_exit(), and the program never gets to unmap. */
TEST(kill_thread)
{
	void *pages = alloc_pages(_metadata, 3, MAP_PRIVATE);
	struct gate gate = new_gate(_metadata);
	struct call calls[] = { WAIT_AT(gate), CALL(getppid), CALL(getpid) };
	int prog = load_script(_metadata);
	long pins = system_pins(_metadata);
	struct runner r;

	filter(_metadata, __NR_getppid, SECCOMP_RET_KILL_THREAD, 0);
	start_runner(_metadata, &r, prog, PINNING_SCRIPT(calls, pages));
	wait_blocked(_metadata, r.tid, __NR_read);
	EXPECT_EQ(3, pinned_pages(_metadata, getpid()));
	open_gate(_metadata, &gate);
	ASSERT_EQ(0, pthread_join(r.thread, NULL));

	EXPECT_EQ(NOT_REACHED, r.err);
	EXPECT_RESULTS(calls, 1, NOT_REACHED, NOT_REACHED);
	EXPECT_EQ(0, pinned_pages(_metadata, getpid()));
	EXPECT_EQ(pins, system_pins(_metadata));
	expect_last_reference(_metadata, prog);
}

static struct seccomp_notif receive(struct __test_metadata *_metadata, int listener)
{
	struct seccomp_notif notif = {};

	ASSERT_EQ(0, ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &notif));
	return notif;
}

TEST(user_notif)
{
	struct seccomp_notif_resp answers[] = {
		{ .val = 1234 },
		{ .error = -EDOM },
		{ .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE },
	};
	struct call calls[] = {
		CALL(getuid, 1, 2, 3, 4, 5, 6),
		CALL(getuid, 7, 8, 9, 10, 11, 12),
		CALL(getuid, 13, 14, 15, 16, 17, 18),
		CALL(getuid),
	};
	int prog = load_script(_metadata), listener, i;
	struct seccomp_notif notif;
	uid_t uid = getuid();
	struct runner r;

	handle_signal(_metadata, SIGUSR1, SA_RESTART);
	listener = filter(_metadata, __NR_getuid, SECCOMP_RET_USER_NOTIF,
			  SECCOMP_FILTER_FLAG_NEW_LISTENER);
	start_runner(_metadata, &r, prog, SCRIPT(calls));
	for (i = 0; i < ARRAY_SIZE(answers); i++) {
		notif = receive(_metadata, listener);
		EXPECT_EQ(r.tid, notif.pid);
		EXPECT_EQ(__NR_getuid, notif.data.nr);
		EXPECT_EQ(0, memcmp(calls[i].arg, notif.data.args, sizeof(notif.data.args)));
		answers[i].id = notif.id;
		ASSERT_EQ(0, ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answers[i]));
	}

	/* The last call gets a signal for an answer. */
	receive(_metadata, listener);
	ASSERT_EQ(0, pthread_kill(r.thread, SIGUSR1));
	EXPECT_OUTCOME(join_runner(_metadata, &r), 3, 0, SIGNAL);
	EXPECT_RESULTS(calls, 1234, -EDOM, uid, -EINTR);
}

TEST(filter_installed_during_the_run)
{
	struct gate gate = new_gate(_metadata);
	struct call calls[] = { CALL(getppid), WAIT_AT(gate), CALL(getppid) };
	pid_t parent = getppid();
	struct runner r;

	start_runner(_metadata, &r, load_script(_metadata), SCRIPT(calls));
	wait_blocked(_metadata, r.tid, __NR_read);
	ASSERT_EQ(0, filter(_metadata, __NR_getppid, SECCOMP_RET_ERRNO | EDOM,
			    SECCOMP_FILTER_FLAG_TSYNC));
	open_gate(_metadata, &gate);
	EXPECT_OUTCOME(join_runner(_metadata, &r), 3, 0, NONE);
	EXPECT_RESULTS(calls, parent, 1, -EDOM);
}

TEST(trace_without_a_tracer)
{
	struct call calls[] = { CALL(getppid) };
	int prog = load_script(_metadata);

	filter(_metadata, __NR_getppid, SECCOMP_RET_TRACE, 0);
	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, -ENOSYS);
}

/* Only clean-up calls still get to a tracer. It turns each into another call. */
TEST(trace_cannot_rewrite_to_a_refused_call)
{
	static const long rewrites[] = { __NR_exit_group, __NR_fork, __NR_restart_syscall,
					 __X32_SYSCALL_BIT | __NR_getpid, __NR_getpid };
	struct gate gate = new_gate(_metadata);
	struct call calls[] = {
		WAIT_AT(gate),
		CALL(getpid),
		[2 ... 6] = CALL(close, 99),
	};
	int prog = load_script(_metadata), i;
	pid_t child = fork_child(_metadata);
	struct user_regs_struct regs;

	if (!child) {
		filter(_metadata, __NR_close, SECCOMP_RET_TRACE, 0);
		EXPECT_OUTCOME(run(_metadata, prog, SCRIPT(calls)), 1, 5, TRACED);
		EXPECT_RESULTS(calls, 1, -EINTR, -ENOSYS, -ENOSYS, -ENOSYS, -ENOSYS, getpid());
		exit_child(_metadata);
	}
	wait_blocked(_metadata, child, __NR_read);
	ASSERT_EQ(0, ptrace(PTRACE_SEIZE, child, 0, PTRACE_O_TRACESECCOMP));
	open_gate(_metadata, &gate);

	for (i = 0; i < ARRAY_SIZE(rewrites); i++) {
		ASSERT_EQ(W_STOPCODE(SIGTRAP | PTRACE_EVENT_SECCOMP << 8),
			  wait_status(_metadata, child));
		ASSERT_EQ(0, ptrace(PTRACE_GETREGS, child, 0, &regs));
		EXPECT_EQ(__NR_close, regs.orig_rax);
		EXPECT_EQ(99, regs.rdi);
		regs.orig_rax = rewrites[i];
		ASSERT_EQ(0, ptrace(PTRACE_SETREGS, child, 0, &regs));
		ASSERT_EQ(0, ptrace(PTRACE_CONT, child, 0, 0));
	}
	EXPECT_EQ(0, wait_status(_metadata, child));
}

TEST(attaching_tracer_finds_bpf_finished)
{
	struct gate gate = new_gate(_metadata);
	struct call calls[] = { CALL(getpid), WAIT_AT(gate), CALL(getpid) };
	int prog = load_script(_metadata);
	pid_t child = fork_child(_metadata);
	struct user_regs_struct regs;

	if (!child) {
		EXPECT_OUTCOME(run(_metadata, prog, SCRIPT(calls)), 1, 0, SIGNAL);
		EXPECT_RESULTS(calls, getpid(), -EINTR, -EINTR);
		exit_child(_metadata);
	}
	wait_blocked(_metadata, child, __NR_read);
	ASSERT_EQ(0, ptrace(PTRACE_ATTACH, child, 0, 0));
	ASSERT_EQ(W_STOPCODE(SIGSTOP), wait_status(_metadata, child));
	ASSERT_EQ(0, ptrace(PTRACE_GETREGS, child, 0, &regs));
	EXPECT_EQ(__NR_bpf, regs.orig_rax);
	EXPECT_EQ(BPF_PROG_RUN, regs.rdi);
	EXPECT_EQ(0, regs.rax);
	ASSERT_EQ(0, ptrace(PTRACE_DETACH, child, 0, 0));
	EXPECT_EQ(0, wait_status(_metadata, child));
}

TEST_HARNESS_MAIN
