// SPDX-License-Identifier: MIT OR Apache-2.0
/* The C function in front of a routine, and its struct limen_routine. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "check.h"

#define NOBODY	65534
#define THREADS	8

extern const struct limen_routine emit_routine, narrow_routine, keep_routine, steps_routine;
long emit(int to, long count, const char *path);
long keep(long value, int ready, int go);
long steps(long count);
int narrow(int a, bool b, signed char c, unsigned short d, long e);

/* Where a call runs if nothing is in its way. */
static enum limen_engine best;
static int dots[2];
static bool has_run;

static int dots_written(void)
{
	int count;

	CHECK(!ioctl(dots[0], FIONREAD, &count));
	return count;
}

static int open_descriptors(void)
{
	int count = 0;

	for (int fd = 0; fd < 256; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}

static struct limen_run last_run(void)
{
	struct limen_run run;

	emit_routine.last_run(&run, sizeof(run));
	return run;
}

/* Once the routine is wanted, a call does its work exactly once, on this engine and for this reason. */
static void expect(enum limen_engine engine, const char *reason)
{
	int before = dots_written();
	struct limen_run run;
	const char *why;

	if (!has_run) {
		emit_routine.engine(NULL);
		has_run = true;
	}
	errno = EDOM;
	CHECK(emit(dots[1], 3, NULL) == 3 && errno == EDOM);
	CHECK(dots_written() == before + 3);
	run = last_run();
	if (run.engine != (int)engine || !strstr(run.why, reason))
		errx(1, "wanted engine %d for \"%s\", got %d: %s", engine, reason, run.engine,
		     run.why);
	CHECK(run.value == 3 && run.syscalls == 3 && run.completed == 3 && !run.stopped);
	CHECK(run.crossings == (engine == LIMEN_ENGINE_KERNEL ? 1 : 3));
	CHECK(emit_routine.engine(&why) == engine && *why && errno == EDOM);
}

static void expect_best(void)
{
	expect(best, has_kernel ? "accepted the routine" : "asked for");
}

static void in_child(void (*test)(void))
{
	pid_t pid = fork();
	int status;

	if (!pid) {
		test();
		_exit(0);
	}
	CHECK(waitpid(pid, &status, 0) == pid && !status);
}

static void filter_bpf(unsigned int action)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_bpf, 0, 1),
		BPF_STMT(BPF_RET, action),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { ARRAY_SIZE(filter), filter };

	CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L));
	CHECK(!prctl(PR_SET_SECCOMP, (long)SECCOMP_MODE_FILTER, &program));
}

static void do_nothing(int number)
{
}

static void handle(int number)
{
	struct sigaction action = { .sa_handler = do_nothing };

	CHECK(!sigaction(number, &action, NULL));
}

static void errors_reach_the_caller(void)
{
	expect_best();
	CHECK(emit(-1, 1, NULL) == -1 && errno == EBADF && last_run().error == EBADF);
	CHECK(emit(dots[1], 0, "missing") == -1 && errno == ENOENT);
	expect_best();
}

static void narrow_values(void)
{
	/* The ABI leaves the upper half of a narrow argument's register undefined. */
	const long noise = 0x5a5a5a5aL << 32;
	const long args[] = { noise | 0xffffffff, noise, noise | 0xffffffff, noise | 65535, 0 };
	struct limen_run run;

	CHECK(narrow(1, true, 1, 1, 1L << 40) == 18 - 100);
	CHECK(!narrow_routine.call(best, args, &run, sizeof(run)) && run.value == 13 - 100);
	CHECK(narrow_routine.call(LIMEN_ENGINE_URING, args, &run, sizeof(run)) == -EINVAL);
	CHECK(!strcmp(narrow_routine.name, "narrow"));
}

static void other_structure_sizes(void)
{
	struct limen_run runs[2];

	expect_best();
	memset(runs, 0xff, sizeof(runs));
	emit_routine.last_run(runs, sizeof(runs[0].value));
	CHECK(runs[0].value == 3 && runs[0].syscalls == UINT64_MAX);
	emit_routine.last_run(runs, sizeof(runs));
	CHECK(runs[0].syscalls == 3 && runs[1].value == 0);
}

static pthread_barrier_t barrier;

static void *call_together(void *count)
{
	pthread_barrier_wait(&barrier);
	CHECK(emit(dots[1], (long)count, NULL) == (long)count);
	pthread_barrier_wait(&barrier);
	CHECK(last_run().engine == (int)best && last_run().syscalls == (uint64_t)count);
	return NULL;
}

static void threads_share_the_first_call(void)
{
	int before = open_descriptors();
	pthread_t threads[THREADS];

	if (has_kernel)
		setenv("LIMEN_ENGINE", "kernel", 1);
	pthread_barrier_init(&barrier, NULL, THREADS);
	for (long i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&threads[i], NULL, call_together, (void *)i));
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	CHECK(dots_written() == THREADS * (THREADS - 1) / 2);
	CHECK(open_descriptors() == before + has_kernel);
}

static void forks(void)
{
	expect_best();
	in_child(expect_best);
	expect_best();
}

static atomic_bool has_returned;

static void *interrupt_the_read(void *thread)
{
	while (!has_returned) {
		usleep(1000);
		/* The FIFO is open once the routine has only its read() left to do. */
		int fd = open("fifo", O_WRONLY | O_NONBLOCK);

		if (fd >= 0) {
			close(fd);
			usleep(1000);
			pthread_kill(*(pthread_t *)thread, SIGUSR1);
		}
	}
	return NULL;
}

static void a_signal_repeats_nothing(void)
{
	pthread_t self = pthread_self(), other;
	struct limen_run run;

	emit_routine.engine(NULL);
	handle(SIGUSR1);
	CHECK(!mkfifo("fifo", 0600) && !pthread_create(&other, NULL, interrupt_the_read, &self));
	CHECK(emit(dots[1], 5, "fifo") == -1 && errno == EINTR);
	has_returned = true;
	pthread_join(other, NULL);

	run = last_run();
	CHECK(dots_written() == 5 && run.engine == (int)best && run.stopped == has_kernel);
	/* The writes and the open(). The twin never stops, so it counts all. */
	CHECK(run.completed == (has_kernel ? 6 : 8));
	CHECK(open("fifo", O_WRONLY | O_NONBLOCK) < 0 && errno == ENXIO);
}

static void a_loop_that_a_signal_ends_has_no_value(void)
{
	struct itimerval often = { { 0, 20000 }, { 0, 20000 } };
	struct limen_run run;

	CHECK(steps_routine.engine(NULL) == LIMEN_ENGINE_KERNEL && steps(10) == 5);
	handle(SIGALRM);
	CHECK(!setitimer(ITIMER_REAL, &often, NULL));
	CHECK(steps(1L << 50) == -1 && errno == EINTR);
	steps_routine.last_run(&run, sizeof(run));
	CHECK(run.stopped && run.value >= 0);
}

/* More than there are spare buffers. */
#define KEEPERS 20

static int ready[2], go[2];

static void *keep_own_value(void *value)
{
	CHECK(keep((long)value, ready[1], go[0]) == (long)value);
	return NULL;
}

static void each_run_has_its_own_scratch(void)
{
	pthread_t threads[KEEPERS];
	char bytes[KEEPERS] = "";

	CHECK(keep_routine.engine(NULL) == best && !pipe(ready) && !pipe(go));
	for (int round = 0; round < 2; round++) {
		for (long i = 0; i < KEEPERS; i++) {
			CHECK(!pthread_create(&threads[i], NULL, keep_own_value, (void *)i));
			CHECK(read(ready[0], bytes, 1) == 1);
		}
		CHECK(write(go[1], bytes, KEEPERS) == KEEPERS);
		for (int i = 0; i < KEEPERS; i++)
			pthread_join(threads[i], NULL);
	}
}

static void no_run_without_scratch(void)
{
	const struct rlimit none = { 0 };

	CHECK(!setrlimit(RLIMIT_AS, &none));
	CHECK(keep(1, dots[1], -1) == -1 && errno == ENOMEM && dots_written() == 0);
}

/* Makes runs of count calls until one is in the kernel. Returns the calls before that, or limit. */
static long calls_before_the_kernel(long count, long limit)
{
	int null = open("/dev/null", O_WRONLY);
	long calls;

	for (calls = 0; calls < limit; calls += count) {
		CHECK(emit(null, count, NULL) == count);
		if (last_run().engine == LIMEN_ENGINE_KERNEL)
			break;
	}
	close(null);
	return calls;
}

/* Enough to pay for loading a small routine. */
#define MANY_CALLS 60000

static void loads_once_that_is_paid_for(void)
{
	long calls = calls_before_the_kernel(1000, MANY_CALLS);

	CHECK(calls >= 10000 && calls < MANY_CALLS);
}

static void short_runs_never_pay(void)
{
	CHECK(calls_before_the_kernel(10, MANY_CALLS) == MANY_CALLS);
	CHECK(strstr(last_run().why, "would not have paid"));
}

static void twin_under_a_filter_that_came_before_the_load(void)
{
	CHECK(emit(dots[1], 1, NULL) == 1);
	filter_bpf(SECCOMP_RET_KILL_PROCESS);
	CHECK(calls_before_the_kernel(1000, MANY_CALLS) == MANY_CALLS);
	CHECK(strstr(last_run().why, "filter is in force"));
}

static void descriptors_closed_and_reused(void)
{
	int fd;

	expect_best();
	closefrom(dots[1] + 1);
	expect_best();
	fd = emit_routine.load(-1);
	CHECK(dup2(0, fd) == fd);
	expect_best();
	CHECK(fcntl(fd, F_GETFD) == 0);
	fd = emit_routine.load(-1);
	CHECK(dup2(narrow_routine.load(-1), fd) == fd);
	expect_best();
}

static void standard_descriptors_stay_free(void)
{
	close(0);
	CHECK(emit_routine.load(-1) > 2 && fcntl(0, F_GETFD) < 0);
}

static void loads_under_a_fast_timer(void)
{
	struct itimerval often = { { 0, 1000 }, { 0, 1000 } };

	handle(SIGALRM);
	CHECK(!setitimer(ITIMER_REAL, &often, NULL));
	CHECK(emit_routine.load(-1) >= 0);
}

static void twin_when_traced(void)
{
	expect_best();
	CHECK(!ptrace(PTRACE_TRACEME, 0, NULL, NULL));
	expect(LIMEN_ENGINE_NATIVE, "traced");
}

static void twin_without_privilege(void)
{
	const long args[LIMEN_MAX_ARGS] = { dots[1], 1 };
	struct limen_run run;

	CHECK(!setuid(NOBODY));
	expect(LIMEN_ENGINE_NATIVE, "CAP_BPF");
	CHECK(emit_routine.load(-1) == -EPERM);
	CHECK(emit_routine.call(LIMEN_ENGINE_KERNEL, args, &run, sizeof(run)) == -EPERM);
	CHECK(dots_written() == 3);
}

static void twin_under_a_killing_filter(void)
{
	filter_bpf(SECCOMP_RET_KILL_PROCESS);
	expect(LIMEN_ENGINE_NATIVE, "seccomp");
}

static void twin_once_bpf_is_forbidden(void)
{
	expect_best();
	filter_bpf(SECCOMP_RET_ERRNO | EPERM);
	expect(LIMEN_ENGINE_NATIVE, "seccomp");
}

static void twin_once_bpf_is_faked(void)
{
	expect_best();
	filter_bpf(SECCOMP_RET_ERRNO | 0);
	expect(LIMEN_ENGINE_NATIVE, "seccomp");
}

static void a_faked_load_closes_nothing(void)
{
	int before = open_descriptors();

	filter_bpf(SECCOMP_RET_ERRNO | 0);
	CHECK(emit_routine.load(-1) == -EPERM && narrow_routine.load(-1) == -EPERM);
	CHECK(open_descriptors() == before);
	expect(LIMEN_ENGINE_NATIVE, "seccomp");
}

static void kernel_under_a_harmless_filter_if_asked(void)
{
	filter_bpf(SECCOMP_RET_ALLOW);
	setenv("LIMEN_ENGINE", "kernel", 1);
	expect_best();
}

static void load_then_setuid(void)
{
	CHECK(creat("secret", 0600) >= 0 && emit_routine.load(-1) >= 0);
	CHECK(emit(dots[1], 0, "secret") == 0);
	CHECK(!setuid(NOBODY));
	expect_best();
	CHECK(emit(dots[1], 0, "secret") == -1 && errno == EACCES);
}

static int channel[2];

/* Sends fd if it is one, or else receives one. */
static int pass_descriptor(int fd)
{
	char control[CMSG_SPACE(sizeof(fd))] __attribute__((aligned(8))) = { 0 };
	struct msghdr message = { .msg_control = control, .msg_controllen = sizeof(control) };
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);

	*header = (struct cmsghdr){ CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS };
	memcpy(CMSG_DATA(header), &fd, sizeof(fd));
	CHECK(fd >= 0 ? !sendmsg(channel[0], &message, 0) : !recvmsg(channel[1], &message, 0));
	memcpy(&fd, CMSG_DATA(header), sizeof(fd));
	return fd;
}

static void load_and_send(void)
{
	int fd = emit_routine.load(-1);

	CHECK(fd >= 0);
	pass_descriptor(fd);
}

static void adopt_without_privilege(void)
{
	int fd;

	CHECK(!socketpair(AF_UNIX, SOCK_DGRAM, 0, channel));
	in_child(load_and_send);
	CHECK(!setuid(NOBODY));
	expect(LIMEN_ENGINE_NATIVE, "CAP_BPF");

	fd = pass_descriptor(-1);
	CHECK(narrow_routine.adopt(fd) == -EINVAL && emit_routine.adopt(dots[0]) == -EINVAL);
	CHECK(!emit_routine.adopt(fd) && !close(fd));
	expect_best();
}

#define ANYWHERE(test)	{ #test, test, false }
#define KERNEL(test)	{ #test, test, true }

static const struct {
	const char *name;
	void (*run)(void);
	bool needs_kernel;
} tests[] = {
	ANYWHERE(errors_reach_the_caller),
	ANYWHERE(narrow_values),
	ANYWHERE(other_structure_sizes),
	ANYWHERE(threads_share_the_first_call),
	ANYWHERE(forks),
	ANYWHERE(a_signal_repeats_nothing),
	ANYWHERE(each_run_has_its_own_scratch),
	ANYWHERE(no_run_without_scratch),
	KERNEL(loads_once_that_is_paid_for),
	KERNEL(short_runs_never_pay),
	KERNEL(twin_under_a_filter_that_came_before_the_load),
	KERNEL(descriptors_closed_and_reused),
	KERNEL(standard_descriptors_stay_free),
	KERNEL(loads_under_a_fast_timer),
	KERNEL(a_loop_that_a_signal_ends_has_no_value),
	KERNEL(twin_when_traced),
	KERNEL(twin_without_privilege),
	KERNEL(twin_under_a_killing_filter),
	KERNEL(twin_once_bpf_is_forbidden),
	KERNEL(twin_once_bpf_is_faked),
	KERNEL(a_faked_load_closes_nothing),
	KERNEL(kernel_under_a_harmless_filter_if_asked),
	KERNEL(load_then_setuid),
	KERNEL(adopt_without_privilege),
};

/* Each test has a process of its own, in which nothing is loaded yet. */
int main(int argc, char **argv)
{
	start(argc, argv);
	best = has_kernel ? LIMEN_ENGINE_KERNEL : LIMEN_ENGINE_NATIVE;
	for (size_t i = 0; i < ARRAY_SIZE(tests); i++) {
		if (tests[i].needs_kernel && !has_kernel)
			continue;
		fprintf(stderr, "%s\n", tests[i].name);
		closefrom(3);
		CHECK(!pipe(dots));
		in_child(tests[i].run);
	}
	return 0;
}
