// SPDX-License-Identifier: GPL-2.0-only
/* A run holds nothing that others wait for. Were it to, these tests would time out. */
#include <linux/membarrier.h>
#include <linux/perf_event.h>
#include <sys/ioctl.h>

#include "common.h"

/* Closing this event waits for an RCU Tasks Trace grace period. */
static int open_event_with_prog(struct __test_metadata *_metadata)
{
	struct perf_event_attr attr = { .type = PERF_TYPE_TRACEPOINT, .size = sizeof(attr) };
	const struct bpf_insn insns[] = {
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K },
		{ .code = BPF_JMP | BPF_EXIT },
	};
	int event, prog;
	char id[16];

	ASSERT_EQ(0, enter_fs(_metadata, "tracefs"));
	ASSERT_LT(0, read_file("events/task/task_rename/id", id, sizeof(id)));
	attr.config = atoi(id);
	event = syscall(__NR_perf_event_open, &attr, 0, -1, -1, 0);
	ASSERT_LE(0, event);

	prog = bpf_prog_load(BPF_PROG_TYPE_TRACEPOINT, NULL, "GPL", insns, ARRAY_SIZE(insns), NULL);
	ASSERT_LE(0, prog);
	ASSERT_EQ(0, ioctl(event, PERF_EVENT_IOC_SET_BPF, prog));
	close(prog);
	return event;
}

static void wait_for_grace_periods(struct __test_metadata *_metadata, int event)
{
	EXPECT_EQ(0, close(event));
	/* This is synchronize_rcu(). */
	EXPECT_EQ(0, syscall(__NR_membarrier, MEMBARRIER_CMD_GLOBAL, 0, 0));
}

TEST(blocked_run_stalls_no_grace_period)
{
	int prog = load_script(_metadata), event = open_event_with_prog(_metadata);
	struct gate gate = new_gate(_metadata);
	struct call calls[] = { WAIT_AT(gate) };
	struct runner r;

	start_runner(_metadata, &r, prog, SCRIPT(calls));
	wait_blocked(_metadata, r.tid, __NR_read);
	wait_for_grace_periods(_metadata, event);
	open_gate(_metadata, &gate);
	EXPECT_OUTCOME(join_runner(_metadata, &r), 1, 0, NONE);
	EXPECT_RESULTS(calls, 1);
}

TEST(spinning_run_stalls_no_grace_period)
{
	int prog = load(_metadata, "loop", "spin"), event = open_event_with_prog(_metadata);
	atomic_ullong steps = 0;
	struct runner r;

	handle_signal(_metadata, SIGUSR1, 0);
	start_runner(_metadata, &r, prog, WORDS(PTR(&steps)));
	while (!steps)
		usleep(1000);
	wait_for_grace_periods(_metadata, event);
	ASSERT_EQ(0, pthread_kill(r.thread, SIGUSR1));
	EXPECT_OUTCOME(join_runner(_metadata, &r), 0, 0, SIGNAL);
}

TEST(inner_close_waits_for_a_grace_period)
{
	int prog = load_script(_metadata);
	struct call calls[] = { CALL(close, open_event_with_prog(_metadata)) };

	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, 0);
}

TEST(blocked_run_lets_its_cpu_go_offline)
{
	struct gate gate = new_gate(_metadata);
	unsigned int before = -1, after = -1;
	struct call calls[] = {
		CALL(getcpu, PTR(&before)),
		WAIT_AT(gate),
		CALL(getcpu, PTR(&after)),
	};
	int prog = load_script(_metadata), other, cpu;
	char online[64];
	struct runner r;

	if (!two_cpus(_metadata, &other, &cpu))
		SKIP(return, "it takes two CPUs");
	snprintf(online, sizeof(online), "/sys/devices/system/cpu/cpu%d/online", cpu);
	if (access(online, W_OK))
		SKIP(return, "CPU %d cannot go offline", cpu);

	run_on_cpu(_metadata, cpu);
	start_runner(_metadata, &r, prog, SCRIPT(calls));
	run_on_cpu(_metadata, other);
	wait_blocked(_metadata, r.tid, __NR_read);

	ASSERT_EQ(0, write_file(online, "0"));
	open_gate(_metadata, &gate);
	EXPECT_OUTCOME(join_runner(_metadata, &r), 3, 0, NONE);
	EXPECT_EQ(0, write_file(online, "1"));
	EXPECT_RESULTS(calls, 0, 1, 0);
	EXPECT_EQ(cpu, before);
	EXPECT_NE(cpu, after);
}

TEST_HARNESS_MAIN
