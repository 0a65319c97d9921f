// SPDX-License-Identifier: GPL-2.0-only
/* BPF_PROG_RUN: its input, its output, and who is turned away. */
#include <sys/ptrace.h>

#include "common.h"

#define I386_NR_BPF 357

/* A run whose one effect, a byte in a pipe, shows whether it happened. */
struct probe {
	int pipe[2];
	struct call calls[1];
	union bpf_attr attr;
	struct bpf_anycall_in in;
	char after_in[2 * PAGE];
	struct bpf_anycall_out out;
	char after_out[2 * PAGE];
};

static struct probe *new_probe(struct __test_metadata *_metadata)
{
	/* The 32-bit entries need it below 4 GiB. */
	struct probe *p = alloc_pages(_metadata, sizeof(*p) / PAGE + 1, MAP_SHARED | MAP_32BIT);

	ASSERT_EQ(0, pipe2(p->pipe, O_NONBLOCK));
	p->calls[0] = (struct call)CALL(write, p->pipe[1], PTR("x"), 1);
	p->in = SCRIPT(p->calls);
	init_run_attr(&p->attr, load_script(_metadata), &p->in, &p->out);
	return p;
}

/* How often the program has run since the last look. */
static int runs(struct probe *p)
{
	char buf[16];
	int len = read(p->pipe[0], buf, sizeof(buf));

	return len < 0 ? 0 : len;
}

#define EXPECT_RUN_WITH(p, field, value, ret, nr_runs) do {	\
	union bpf_attr changed = (p)->attr;			\
								\
	changed.test.field = (value);				\
	EXPECT_EQ(ret, run_attr(&changed));			\
	EXPECT_EQ(nr_runs, runs(p));				\
} while (0)

TEST(context_goes_in_and_out)
{
	struct bpf_anycall_in in = { .ctx = { { 10, 20, 30, 40, 50, 60, 70, 80 }, 90, 100 } };
	struct bpf_anycall_ctx want = { { 11, 22, 33, 44, 55, 66, 77, 88 }, 99, 110 };
	struct bpf_anycall_out out;

	memset(&out, 0xff, sizeof(out));
	ASSERT_EQ(0, try_run(load(_metadata, "run", "add_to_context"), &in, &out));
	EXPECT_EQ(0, memcmp(&want, &out.ctx, sizeof(want)));
	EXPECT_EQ(42, out.retval);
	EXPECT_EQ(0, out.calls);
	EXPECT_EQ(0, out.cleanups);
	EXPECT_EQ(BPF_ANYCALL_STOP_NONE, out.stop);
	EXPECT_EQ(10, in.ctx.word[0]);
}

TEST(restart_code_is_only_a_return_value)
{
	int prog = load(_metadata, "run", "return_word"), code;

	for (code = -516; code <= -512; code++)
		EXPECT_EQ(code, (int)run(_metadata, prog, WORDS(code)).retval);
}

TEST(registers_survive)
{
	struct probe *p = new_probe(_metadata);
	long ax = __NR_bpf, di = BPF_PROG_RUN, si = PTR(&p->attr), dx = sizeof(p->attr);
	long r10 = 10, r8 = 8, r9 = 9;

	asm volatile("mov %4, %%r10; mov %5, %%r8; mov %6, %%r9; syscall;"
		     "mov %%r10, %4; mov %%r8, %5; mov %%r9, %6"
		     : "+a"(ax), "+D"(di), "+S"(si), "+d"(dx), "+m"(r10), "+m"(r8), "+m"(r9)
		     : : "rcx", "r8", "r9", "r10", "r11", "memory");
	EXPECT_EQ(1, runs(p));
	EXPECT_EQ(0, ax);
	EXPECT_EQ(BPF_PROG_RUN, di);
	EXPECT_EQ(PTR(&p->attr), si);
	EXPECT_EQ(sizeof(p->attr), dx);
	EXPECT_EQ(10, r10);
	EXPECT_EQ(8, r8);
	EXPECT_EQ(9, r9);
}

TEST(einval_for_small_size)
{
	struct probe *p = new_probe(_metadata);

	EXPECT_RUN_WITH(p, ctx_size_in, sizeof(p->in) - 1, -EINVAL, 0);
	EXPECT_RUN_WITH(p, ctx_size_out, sizeof(p->out) - 1, -EINVAL, 0);
	p->attr.test.ctx_out = 0;
	EXPECT_RUN_WITH(p, ctx_size_out, 0, -EINVAL, 0);
}

TEST(einval_for_reserved_field)
{
	struct probe *p = new_probe(_metadata);

	EXPECT_RUN_WITH(p, retval, 1, -EINVAL, 0);
	EXPECT_RUN_WITH(p, data_size_in, 1, -EINVAL, 0);
	EXPECT_RUN_WITH(p, data_size_out, 1, -EINVAL, 0);
	EXPECT_RUN_WITH(p, data_in, PTR(p), -EINVAL, 0);
	EXPECT_RUN_WITH(p, data_out, PTR(p), -EINVAL, 0);
	EXPECT_RUN_WITH(p, repeat, 1, -EINVAL, 0);
	EXPECT_RUN_WITH(p, duration, 1, -EINVAL, 0);
	EXPECT_RUN_WITH(p, flags, 1, -EINVAL, 0);
	EXPECT_RUN_WITH(p, cpu, 1, -EINVAL, 0);
	EXPECT_RUN_WITH(p, batch_size, 1, -EINVAL, 0);

	p->in.flags = 1;
	EXPECT_EQ(-EINVAL, run_attr(&p->attr));
	EXPECT_EQ(0, runs(p));
}

TEST(e2big)
{
	struct probe *p = new_probe(_metadata);

	EXPECT_RUN_WITH(p, ctx_size_in, PAGE + 1, -E2BIG, 0);
	EXPECT_RUN_WITH(p, ctx_size_out, PAGE + 1, -E2BIG, 0);
	p->after_in[7] = 1;
	EXPECT_RUN_WITH(p, ctx_size_in, sizeof(p->in) + 8, -E2BIG, 0);
}

TEST(larger_structures_are_padded_with_zeroes)
{
	struct probe *p = new_probe(_metadata);

	EXPECT_RUN_WITH(p, ctx_size_in, PAGE, 0, 1);
	memset(p->after_out, 1, sizeof(p->after_out));
	EXPECT_RUN_WITH(p, ctx_size_out, PAGE, 0, 1);
	EXPECT_EQ(&p->after_out[PAGE - sizeof(p->out)], memchr(p->after_out, 1, PAGE));
}

TEST(efault)
{
	struct probe *p = new_probe(_metadata);

	EXPECT_RUN_WITH(p, ctx_in, PTR(bad_address(_metadata)), -EFAULT, 0);
}

TEST(estale)
{
	struct probe *p = new_probe(_metadata);

	p->in.prog_id = prog_info(_metadata, p->attr.test.prog_fd).id;
	EXPECT_RUN_WITH(p, prog_fd, load_script(_metadata), -ESTALE, 0);
	EXPECT_EQ(0, run_attr(&p->attr));
	EXPECT_EQ(1, runs(p));
}

TEST(enodata_after_running)
{
	struct probe *p = new_probe(_metadata);

	EXPECT_RUN_WITH(p, ctx_out, PTR(bad_address(_metadata)), -ENODATA, 1);
}

TEST(ebusy_while_ptraced)
{
	struct probe *p = new_probe(_metadata);
	pid_t child = fork_child(_metadata);

	if (!child) {
		ASSERT_EQ(0, ptrace(PTRACE_TRACEME, 0, 0, 0));
		ASSERT_EQ(-EBUSY, run_attr(&p->attr));
		raise(SIGSTOP);
		_exit(-run_attr(&p->attr));
	}
	ASSERT_EQ(W_STOPCODE(SIGSTOP), wait_status(_metadata, child));
	EXPECT_EQ(0, runs(p));
	ASSERT_EQ(0, ptrace(PTRACE_DETACH, child, 0, 0));
	EXPECT_EQ(0, wait_status(_metadata, child));
	EXPECT_EQ(1, runs(p));
}

TEST(ebusy_under_user_dispatch)
{
	char selector = SYSCALL_DISPATCH_FILTER_ALLOW;
	struct probe *p = new_probe(_metadata);

	if (prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_OFF, 0, 0, 0))
		SKIP(return, "the kernel lacks CONFIG_SYSCALL_USER_DISPATCH");

	ASSERT_EQ(0, prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, 0, 0, &selector));
	EXPECT_EQ(-EBUSY, run_attr(&p->attr));
	EXPECT_EQ(0, runs(p));
	ASSERT_EQ(0, prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_OFF, 0, 0, 0));
	EXPECT_EQ(0, run_attr(&p->attr));
	EXPECT_EQ(1, runs(p));
}

static int int80(int nr, __u32 a0, __u32 a1, __u32 a2)
{
	asm volatile("int $0x80"
		     : "+a"(nr) : "b"(a0), "c"(a1), "d"(a2) : "r8", "r9", "r10", "r11", "memory");
	return nr;
}

TEST(eopnotsupp_through_32_bit_entry)
{
	struct probe *p = new_probe(_metadata);
	pid_t child = fork_child(_metadata);

	if (!child)
		_exit(int80(-1, 0, 0, 0) != -ENOSYS);
	if (wait_status(_metadata, child))
		SKIP(return, "the kernel has no 32-bit entry");

	EXPECT_EQ(-EOPNOTSUPP, int80(I386_NR_BPF, BPF_PROG_RUN, PTR(&p->attr), sizeof(p->attr)));
	EXPECT_EQ(0, runs(p));
}

TEST(eopnotsupp_through_x32_entry)
{
	struct probe *p = new_probe(_metadata);

	if (syscall(__X32_SYSCALL_BIT | __NR_getpid) < 0)
		SKIP(return, "the kernel has no x32 entry");

	EXPECT_EQ(-1, syscall(__X32_SYSCALL_BIT | __NR_bpf, BPF_PROG_RUN, &p->attr,
			      sizeof(p->attr)));
	EXPECT_EQ(EOPNOTSUPP, errno);
	EXPECT_EQ(0, runs(p));
}

/* Each inner call yields the CPU to another thread that is in the same program. */
TEST(threads_on_one_cpu_share_no_state)
{
	int prog = load(_metadata, "run", "keep_state"), i;
	const int steps = 200;
	struct runner r[16];
	char *pages = alloc_pages(_metadata, ARRAY_SIZE(r), MAP_PRIVATE);

	run_on_cpu(_metadata, sched_getcpu());
	for (i = 0; i < ARRAY_SIZE(r); i++)
		start_runner(_metadata, &r[i], prog, WORDS(i << 20, PTR(pages + i * PAGE), steps));
	for (i = 0; i < ARRAY_SIZE(r); i++) {
		EXPECT_OUTCOME(join_runner(_metadata, &r[i]), steps, 0, NONE);
		EXPECT_EQ(steps, r[i].out.ctx.word[3]);
	}
}

TEST(program_outlives_its_descriptor)
{
	int prog = load_script(_metadata);
	__u32 id = prog_info(_metadata, prog).id;
	struct call calls[] = { CALL(close, prog), CALL(getpid) };

	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, 0, getpid());
	EXPECT_EQ(-ENOENT, bpf_prog_get_fd_by_id(id));
}

TEST_HARNESS_MAIN
