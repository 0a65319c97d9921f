/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef ANYCALL_COMMON_H
#define ANYCALL_COMMON_H

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <fcntl.h>
#include <grp.h>
#include <libgen.h>
#include <limits.h>
#include <linux/bpf_anycall.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "kselftest_harness.h"
#include "script.h"

/* Enough for an emulated CPU that runs KASAN and lockdep. */
#undef TEST_TIMEOUT_DEFAULT
#define TEST_TIMEOUT_DEFAULT 180

#define PAGE 4096
#define NOBODY 65534
#define PTR(p) ((__u64)(uintptr_t)(p))

/* Loading */

static char verifier_log[1 << 16];

/* Open progs/@file.bpf.c with only @name, and none of its maps but the constants, to be loaded. */
static inline struct bpf_object *open_prog(struct __test_metadata *_metadata, const char *file,
					   const char *name)
{
	char exe[PATH_MAX] = "", path[PATH_MAX];
	struct bpf_program *prog;
	struct bpf_object *obj;
	struct bpf_map *map;

	ASSERT_LT(0, readlink("/proc/self/exe", exe, sizeof(exe) - 1));
	snprintf(path, sizeof(path), "%s/%s.bpf.o", dirname(exe), file);
	/* Without capabilities, a private home may bar the way to the working directory. */
	if (faccessat(AT_FDCWD, path, R_OK, AT_EACCESS))
		snprintf(path, sizeof(path), "%s.bpf.o", file);
	libbpf_set_print(NULL);
	obj = bpf_object__open(path);
	ASSERT_NE(NULL, obj);

	bpf_object__for_each_program(prog, obj)
		bpf_program__set_autoload(prog, !strcmp(bpf_program__name(prog), name));
	bpf_object__for_each_map(map, obj)
		bpf_map__set_autocreate(map, bpf_map__is_internal(map));

	prog = bpf_object__find_program_by_name(obj, name);
	ASSERT_NE(NULL, prog);
	bpf_program__set_log_buf(prog, verifier_log, sizeof(verifier_log));
	return obj;
}

/* Returns the only reference to the program, or a negative errno. Closes @obj. */
static inline int finish_load(struct bpf_object *obj, const char *name)
{
	int ret = bpf_object__load(obj);

	if (!ret)
		ret = dup(bpf_program__fd(bpf_object__find_program_by_name(obj, name)));
	bpf_object__close(obj);
	return ret;
}

static inline int try_load(struct __test_metadata *_metadata, const char *file, const char *name)
{
	return finish_load(open_prog(_metadata, file, name), name);
}

static inline int load(struct __test_metadata *_metadata, const char *file, const char *name)
{
	int prog = try_load(_metadata, file, name);

	ASSERT_LE(0, prog)
		TH_LOG("%s", verifier_log);
	return prog;
}

static inline int load_script(struct __test_metadata *_metadata)
{
	return load(_metadata, "script", "script");
}

static inline void expect_refusal(struct __test_metadata *_metadata, int ret, int err,
				  const char *message)
{
	EXPECT_EQ(-err, ret);
	EXPECT_NE(NULL, strstr(verifier_log, message))
		TH_LOG("no '%s' in:\n%s", message, verifier_log);
}

/* A test that program @name of progs/@file.bpf.c fails to load with @err and @message. */
#define TEST_REFUSAL(file, name, err, message)						\
	TEST(name)									\
	{										\
		expect_refusal(_metadata, try_load(_metadata, #file, #name), err, message); \
	}

static inline struct bpf_prog_info prog_info(struct __test_metadata *_metadata, int prog)
{
	struct bpf_prog_info info = {};
	__u32 len = sizeof(info);

	ASSERT_EQ(0, bpf_prog_get_info_by_fd(prog, &info, &len));
	return info;
}

/* Running */

static inline void init_run_attr(union bpf_attr *attr, int prog, const struct bpf_anycall_in *in,
				 struct bpf_anycall_out *out)
{
	memset(attr, 0, sizeof(*attr));
	attr->test.prog_fd = prog;
	attr->test.ctx_in = PTR(in);
	attr->test.ctx_size_in = sizeof(*in);
	attr->test.ctx_out = PTR(out);
	attr->test.ctx_size_out = sizeof(*out);
}

static inline int run_attr(union bpf_attr *attr)
{
	long ret = syscall(__NR_bpf, BPF_PROG_RUN, attr, sizeof(*attr));

	return ret < 0 ? -errno : ret;
}

static inline int try_run(int prog, const struct bpf_anycall_in *in, struct bpf_anycall_out *out)
{
	union bpf_attr attr;

	init_run_attr(&attr, prog, in, out);
	return run_attr(&attr);
}

static inline struct bpf_anycall_out run(struct __test_metadata *_metadata, int prog,
					 struct bpf_anycall_in in)
{
	struct bpf_anycall_out out;

	ASSERT_EQ(0, try_run(prog, &in, &out));
	return out;
}

#define WORDS(...) ((struct bpf_anycall_in){ .ctx.word = { __VA_ARGS__ } })

#define NOT_REACHED 0x7e57
#define CALL(name, ...) { __NR_##name, { __VA_ARGS__ }, NOT_REACHED }
#define SCRIPT(calls) WORDS(PTR(calls), ARRAY_SIZE(calls))
#define PINNING_SCRIPT(calls, addr) WORDS(PTR(calls), ARRAY_SIZE(calls), PTR(addr))

#define EXPECT_RESULTS(calls, ...) do {					\
	const __s64 want[] = { __VA_ARGS__ };				\
	size_t n;							\
									\
	ASSERT_EQ(ARRAY_SIZE(want), ARRAY_SIZE(calls));			\
	for (n = 0; n < ARRAY_SIZE(want); n++) {			\
		EXPECT_EQ(want[n], calls[n].ret)			\
			TH_LOG("call %zu, number %llu", n, calls[n].nr);\
	}								\
} while (0)

#define EXPECT_OUTCOME(_out, _calls, _cleanups, _stop) do {	\
	struct bpf_anycall_out outcome = (_out);		\
								\
	EXPECT_EQ(0, outcome.retval);				\
	EXPECT_EQ(_calls, outcome.calls);			\
	EXPECT_EQ(_cleanups, outcome.cleanups);			\
	EXPECT_EQ(BPF_ANYCALL_STOP_##_stop, outcome.stop);	\
} while (0)

/* Run a script that nothing is to stop. */
#define RUN_SCRIPT(prog, calls) \
	EXPECT_OUTCOME(run(_metadata, prog, SCRIPT(calls)), ARRAY_SIZE(calls), 0, NONE)

/* A run in a thread of its own. */
struct runner {
	int prog;
	struct bpf_anycall_in in;
	struct bpf_anycall_out out;
	int err;
	pthread_t thread;
	atomic_int tid;
};

static inline void *runner_main(void *arg)
{
	struct runner *r = arg;

	r->tid = gettid();
	r->err = try_run(r->prog, &r->in, &r->out);
	return NULL;
}

static inline void start_runner(struct __test_metadata *_metadata, struct runner *r, int prog,
				struct bpf_anycall_in in)
{
	*r = (struct runner){ .prog = prog, .in = in, .err = NOT_REACHED };
	ASSERT_EQ(0, pthread_create(&r->thread, NULL, runner_main, r));
	while (!r->tid)
		sched_yield();
}

static inline struct bpf_anycall_out join_runner(struct __test_metadata *_metadata,
						 struct runner *r)
{
	ASSERT_EQ(0, pthread_join(r->thread, NULL));
	ASSERT_EQ(0, r->err);
	return r->out;
}

/* Tasks. Where a wait never ends, the harness's timeout fails the test. */

static inline ssize_t read_file(const char *path, char *buf, size_t size)
{
	int fd = open(path, O_RDONLY);
	ssize_t len = read(fd, buf, size - 1);

	close(fd);
	buf[len < 0 ? 0 : len] = '\0';
	return len;
}

static inline int write_file(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY), err = 0;

	if (fd < 0 || write(fd, text, strlen(text)) < 0)
		err = -errno;
	close(fd);
	return err;
}

/* Wait until @tid sleeps in system call @nr, be that a plain or an inner one. */
static inline void wait_blocked(struct __test_metadata *_metadata, pid_t tid, long nr)
{
	char path[64], text[256], *end;

	snprintf(path, sizeof(path), "/proc/%d/syscall", tid);
	for (;;) {
		ASSERT_LT(0, read_file(path, text, sizeof(text)));
		if (strtol(text, &end, 10) == nr && end != text)
			return;
		usleep(1000);
	}
}

/* A pipe that a script blocks on until the test opens it. */
struct gate {
	int fd[2];
	char byte;
};

#define WAIT_AT(gate) CALL(read, (gate).fd[0], PTR(&(gate).byte), 1)

static inline struct gate new_gate(struct __test_metadata *_metadata)
{
	struct gate gate = {};

	ASSERT_EQ(0, pipe(gate.fd));
	return gate;
}

static inline void open_gate(struct __test_metadata *_metadata, struct gate *gate)
{
	ASSERT_EQ(1, write(gate->fd[1], "x", 1));
}

static inline int wait_status(struct __test_metadata *_metadata, pid_t pid)
{
	int status;

	ASSERT_EQ(pid, waitpid(pid, &status, __WALL));
	return status;
}

static inline pid_t fork_child(struct __test_metadata *_metadata)
{
	pid_t pid = fork();

	ASSERT_LE(0, pid);
	return pid;
}

static inline void __noreturn exit_child(struct __test_metadata *_metadata)
{
	_exit(_metadata->exit_code);
}

static inline long pinned_pages(struct __test_metadata *_metadata, pid_t pid)
{
	char path[64], text[4096], *field;

	snprintf(path, sizeof(path), "/proc/%d/status", pid);
	ASSERT_LT(0, read_file(path, text, sizeof(text)));
	field = strstr(text, "VmPin:");
	ASSERT_NE(NULL, field);
	return atol(field + strlen("VmPin:")) * 1024 / PAGE;
}

/* Pins in the whole system. Unlike VmPin, this outlives the process that took them. */
static inline long system_pins(struct __test_metadata *_metadata)
{
	static const char acquired[] = "nr_foll_pin_acquired", released[] = "nr_foll_pin_released";
	static char text[16384];

	ASSERT_EQ(0, write_file("/proc/sys/vm/stat_refresh", "1"));
	ASSERT_LT(0, read_file("/proc/vmstat", text, sizeof(text)));
	return atol(strstr(text, acquired) + sizeof(acquired)) -
	       atol(strstr(text, released) + sizeof(released));
}

/* Close @prog, and see that nothing else holds it. */
static inline void expect_last_reference(struct __test_metadata *_metadata, int prog)
{
	__u32 id = prog_info(_metadata, prog).id;

	close(prog);
	EXPECT_EQ(-ENOENT, bpf_prog_get_fd_by_id(id));
}

static inline void *alloc_pages(struct __test_metadata *_metadata, size_t count, int flags)
{
	void *addr = mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);

	ASSERT_NE(MAP_FAILED, addr);
	return addr;
}

/* Returns an address that stays inaccessible. */
static inline void *bad_address(struct __test_metadata *_metadata)
{
	void *addr = alloc_pages(_metadata, 1, MAP_PRIVATE);

	ASSERT_EQ(0, mprotect(addr, PAGE, PROT_NONE));
	return addr;
}

static inline void set_caps(struct __test_metadata *_metadata, __u64 caps)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct data[] = {
		{ .effective = caps, .permitted = caps },
		{ .effective = caps >> 32, .permitted = caps >> 32 },
	};

	ASSERT_EQ(0, syscall(__NR_capset, &header, data));
}

static inline void become_nobody(struct __test_metadata *_metadata)
{
	ASSERT_EQ(0, setgroups(0, NULL));
	ASSERT_EQ(0, setgid(NOBODY));
	ASSERT_EQ(0, setuid(NOBODY));
}

/* Returns false unless this thread may run on two CPUs. @b is the last of them. */
static inline bool two_cpus(struct __test_metadata *_metadata, int *a, int *b)
{
	cpu_set_t set;
	int cpu;

	ASSERT_EQ(0, sched_getaffinity(0, sizeof(set), &set));
	*a = *b = -1;
	for (cpu = 0; cpu < CPU_SETSIZE; cpu++) {
		if (CPU_ISSET(cpu, &set)) {
			*a = *b;
			*b = cpu;
		}
	}
	return *a >= 0;
}

static inline void run_on_cpu(struct __test_metadata *_metadata, int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	ASSERT_EQ(0, sched_setaffinity(0, sizeof(set), &set));
}

/* Mount a file system on /tmp and enter it, for this process alone. */
static inline int enter_fs(struct __test_metadata *_metadata, const char *type)
{
	ASSERT_EQ(0, unshare(CLONE_NEWNS));
	ASSERT_EQ(0, mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	if (mount(type, "/tmp", type, 0, NULL))
		return -errno;
	ASSERT_EQ(0, chdir("/tmp"));
	return 0;
}

/* Signals and seccomp */

static atomic_int signals_handled;
static siginfo_t last_signal;

static inline void count_signal(int sig, siginfo_t *info, void *ucontext)
{
	last_signal = *info;
	signals_handled++;
}

static inline void handle_signal(struct __test_metadata *_metadata, int sig, int flags)
{
	struct sigaction action = { .sa_sigaction = count_signal, .sa_flags = SA_SIGINFO | flags };

	ASSERT_EQ(0, sigaction(sig, &action, NULL));
}

#define ANY_CALL (-1)

/* Give @action to call @nr if the 32 bits at @offset of struct seccomp_data equal @value. */
static inline int filter_if(struct __test_metadata *_metadata, int nr, __u32 offset, __u32 value,
			    __u32 action, unsigned int flags)
{
	struct sock_filter insns[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, nr, 0, nr == ANY_CALL ? 0 : 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, action),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog prog = { ARRAY_SIZE(insns), insns };
	int ret;

	ASSERT_EQ(0, prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	ret = syscall(__NR_seccomp, SECCOMP_SET_MODE_FILTER, flags, &prog);
	ASSERT_LE(0, ret);
	return ret;
}

static inline int filter(struct __test_metadata *_metadata, int nr, __u32 action,
			 unsigned int flags)
{
	return filter_if(_metadata, nr, offsetof(struct seccomp_data, nr), nr, action, flags);
}

#endif /* ANYCALL_COMMON_H */
