// SPDX-License-Identifier: GPL-2.0-only
/* The iterator: its values, and what ends it early. */
#include <sys/ptrace.h>

#include "common.h"

TEST(ranges)
{
	static const struct { __s64 start, end, steps, sum; } cases[] = {
		{ 0, 5, 5, 10 },
		{ -3, 2, 5, -5 },
		{ 4, 4, 0, 0 },
		{ 4, -4, 0, 0 },
		{ 1LL << 40, (1LL << 40) + 2, 2, (1LL << 41) + 1 },
		{ INT64_MAX - 1, INT64_MAX, 1, INT64_MAX - 1 },
		{ INT64_MIN, INT64_MIN + 1, 1, INT64_MIN },
	};
	int prog = load(_metadata, "loop", "sum_range"), i;
	struct bpf_anycall_out out;

	for (i = 0; i < ARRAY_SIZE(cases); i++) {
		out = run(_metadata, prog, WORDS(cases[i].start, cases[i].end));
		EXPECT_OUTCOME(out, 0, 0, NONE);
		EXPECT_EQ(cases[i].steps, out.ctx.word[2]);
		EXPECT_EQ(cases[i].sum, out.ctx.word[3]);
	}
}

TEST(next_step_of_any_loop_replaces_the_value)
{
	struct bpf_anycall_out out = run(_metadata, load(_metadata, "loop", "replace_value"),
					 WORDS());

	EXPECT_EQ(3, out.ctx.word[0]);
	EXPECT_EQ(7, out.ctx.word[1]);
}

/* may_goto looks at the clock every 65,535 steps, and would end this loop after 250 ms. */
TEST(long_run_is_not_cut_short)
{
	struct timespec pause = { .tv_nsec = 300000000 };
	const int steps = 3 * 65536;
	struct bpf_anycall_out out;

	out = run(_metadata, load(_metadata, "loop", "sleep_midway"), WORDS(steps, PTR(&pause)));
	EXPECT_OUTCOME(out, 1, 0, NONE);
	EXPECT_EQ(steps, out.ctx.word[2]);
	EXPECT_EQ(0, out.ctx.word[3]);
}

TEST(signal_leaves_grace_steps_for_all_loops_together)
{
	int prog = load(_metadata, "loop", "loop_after_call");
	__u64 steps[2] = {};

	handle_signal(_metadata, SIGUSR1, 0);
	EXPECT_OUTCOME(run(_metadata, prog, WORDS(PTR(steps), __NR_kill, getpid(), SIGUSR1)),
		       1, 0, SIGNAL);
	EXPECT_EQ(10, steps[0]);
	EXPECT_EQ(BPF_ANYCALL_GRACE_STEPS - 10, steps[1]);
	EXPECT_EQ(1, signals_handled);
}

TEST(fatal_signal_leaves_no_step)
{
	int prog = load(_metadata, "loop", "loop_after_call");
	__u64 *steps = alloc_pages(_metadata, 1, MAP_SHARED);
	pid_t child = fork_child(_metadata);

	if (!child) {
		run(_metadata, prog, WORDS(PTR(steps), __NR_kill, getpid(), SIGKILL));
		exit_child(_metadata);
	}
	EXPECT_EQ(SIGKILL, wait_status(_metadata, child));
	EXPECT_EQ(0, steps[0]);
	EXPECT_EQ(0, steps[1]);
}

/* No signal is pending here, yet a loop that retries after -EINTR must end. */
TEST(tracer_leaves_grace_steps)
{
	int prog = load(_metadata, "loop", "loop_after_call");
	__u64 *steps = alloc_pages(_metadata, 1, MAP_SHARED);
	struct gate gate = new_gate(_metadata);
	pid_t child = fork_child(_metadata);

	if (!child) {
		filter(_metadata, __NR_getpid, SECCOMP_RET_ALLOW, 0);
		EXPECT_OUTCOME(run(_metadata, prog,
				   WORDS(PTR(steps), __NR_read, gate.fd[0], PTR(&gate.byte), 1)),
			       1, 0, TRACED);
		exit_child(_metadata);
	}
	wait_blocked(_metadata, child, __NR_read);
	ASSERT_EQ(0, ptrace(PTRACE_SEIZE, child, 0, 0));
	open_gate(_metadata, &gate);
	EXPECT_EQ(0, wait_status(_metadata, child));
	EXPECT_EQ(10, steps[0]);
	EXPECT_EQ(BPF_ANYCALL_GRACE_STEPS - 10, steps[1]);
}

/* This test and the next get the CPU only if the loops give way. */
TEST(signal_ends_nested_loops)
{
	atomic_ullong steps = 0;
	struct runner r;

	handle_signal(_metadata, SIGUSR1, SA_RESTART);
	run_on_cpu(_metadata, sched_getcpu());
	start_runner(_metadata, &r, load(_metadata, "loop", "spin"), WORDS(PTR(&steps)));
	while (!steps)
		usleep(1000);
	ASSERT_EQ(0, pthread_kill(r.thread, SIGUSR1));
	EXPECT_OUTCOME(join_runner(_metadata, &r), 0, 0, SIGNAL);
	EXPECT_EQ(1, signals_handled);
}

TEST(sigkill_ends_nested_loops)
{
	atomic_ullong *steps = alloc_pages(_metadata, 1, MAP_SHARED);
	int prog = load(_metadata, "loop", "spin");
	long pins = system_pins(_metadata);
	pid_t child;

	run_on_cpu(_metadata, sched_getcpu());
	child = fork_child(_metadata);
	if (!child) {
		run(_metadata, prog, WORDS(PTR(steps)));
		exit_child(_metadata);
	}
	while (!*steps)
		usleep(1000);
	EXPECT_EQ(pins + 1, system_pins(_metadata));
	ASSERT_EQ(0, kill(child, SIGKILL));
	EXPECT_EQ(SIGKILL, wait_status(_metadata, child));
	EXPECT_EQ(pins, system_pins(_metadata));
	expect_last_reference(_metadata, prog);
}

TEST_HARNESS_MAIN
