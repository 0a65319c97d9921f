// SPDX-License-Identifier: GPL-2.0-only
/* Inner calls: their arguments and effects, and which of them nest. */
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common.h"

/* Above the number of any system call. */
#define NR_LIMIT 1024

static bool is_listed(int nr)
{
	switch (nr) {
#define __BPF_ANYCALL(name) case __NR_##name:
#include <asm/bpf_anycall_calls.h>
		return true;
	default:
		return false;
	}
}

TEST(results_and_errors)
{
	int prog = load_script(_metadata), fd = dup(0);
	char buf[8] = "";
	struct stat st;
	struct call calls[] = {
		CALL(close, fd),
		CALL(open, PTR("file"), O_RDONLY),
		CALL(open, PTR("file"), O_RDWR | O_CREAT, 0600),
		CALL(write, fd, PTR("anycall"), 7),
		CALL(pread64, fd, PTR(buf), sizeof(buf), 3),
		CALL(lseek, fd, 1LL << 40, SEEK_SET),
		CALL(fstat, fd, PTR(&st)),
		CALL(mkdir, PTR("file"), 0700),
		CALL(close, fd),
		CALL(close, fd),
	};

	ASSERT_EQ(0, enter_fs(_metadata, "tmpfs"));
	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, 0, -ENOENT, fd, 7, 4, 1LL << 40, 0, -EEXIST, 0, -EBADF);
	EXPECT_STREQ("call", buf);
	EXPECT_EQ(7, st.st_size);
}

/*
 * recvmsg() fetches msg_namelen, stores its data over it and fetches it again.
 * SafeFetch hides that store from the same call, and not from the next one.
 */
TEST(each_is_a_safefetch_scope)
{
	struct sockaddr self = { AF_UNIX }, from = {};
	struct msghdr msg = { .msg_name = &from, .msg_namelen = sizeof(from), .msg_iovlen = 1 };
	struct iovec iov = { &msg.msg_namelen, sizeof(msg.msg_namelen) };
	int prog = load_script(_metadata), fds[2];
	char mode[16], text[4] = "old", sent[7] = "";
	socklen_t zero = 0;
	bool protected;

	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_DGRAM, 0, fds));
	ASSERT_EQ(0, bind(fds[0], &self, sizeof(self.sa_family)));
	msg.msg_iov = &iov;

	struct call calls[] = {
		CALL(write, fds[0], PTR(&zero), sizeof(zero)),
		CALL(recvmsg, fds[1], PTR(&msg)),
		CALL(write, fds[0], PTR("new"), 3),
		CALL(write, fds[1], PTR(text), 3),
		CALL(read, fds[1], PTR(text), 3),
		CALL(write, fds[1], PTR(text), 3),
		CALL(read, fds[0], PTR(sent), 3),
		CALL(read, fds[0], PTR(sent + 3), 3),
	};

	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, 4, 4, 3, 3, 3, 3, 3, 3);
	EXPECT_STREQ("oldnew", sent);
	protected = read_file("/proc/sys/kernel/safefetch/mode", mode, sizeof(mode)) > 0 &&
		    strncmp(mode, "off", 3);
	EXPECT_EQ(protected ? AF_UNIX : 0, from.sa_family);
}

TEST(six_arguments)
{
	int in = memfd_create("in", 0), out = memfd_create("out", 0);
	loff_t from = 2, to = 1;
	char buf[8] = "";
	struct call calls[] = {
		CALL(copy_file_range, in, PTR(&from), out, PTR(&to), 3, 1),
		CALL(copy_file_range, in, PTR(&from), out, PTR(&to), 3, 0),
	};

	ASSERT_EQ(7, write(in, "abcdefg", 7));
	ASSERT_EQ(5, write(out, "-----", 5));
	RUN_SCRIPT(load_script(_metadata), calls);
	EXPECT_RESULTS(calls, -EINVAL, 3);
	EXPECT_EQ(5, pread(out, buf, sizeof(buf), 0));
	EXPECT_STREQ("-cde-", buf);
}

TEST(pointers_are_user_addresses)
{
	struct call calls[] = {
		CALL(uname, 0xffffffff81000000),
		CALL(open, 0xffffffff81000000, O_RDONLY),
		CALL(uname, PTR(bad_address(_metadata))),
	};

	RUN_SCRIPT(load_script(_metadata), calls);
	EXPECT_RESULTS(calls, -EFAULT, -EFAULT, -EFAULT);
}

static void expect_refused(struct __test_metadata *_metadata, const __u64 *nrs, size_t count)
{
	struct call calls[count];
	size_t i;

	for (i = 0; i < count; i++)
		calls[i] = (struct call){ .nr = nrs[i] };
	EXPECT_OUTCOME(run(_metadata, load_script(_metadata), WORDS(PTR(calls), count)),
		       count, 0, NONE);
	for (i = 0; i < count; i++) {
		EXPECT_EQ(-ENOSYS, calls[i].ret)
			TH_LOG("number %#llx", nrs[i]);
	}
}

#define TEST_REFUSED(class, ...)					\
	TEST(refuses_##class)						\
	{								\
		static const __u64 nrs[] = { __VA_ARGS__ };		\
									\
		expect_refused(_metadata, nrs, ARRAY_SIZE(nrs));	\
	}

TEST_REFUSED(exits, __NR_exit, __NR_exit_group)
TEST_REFUSED(register_calls, __NR_fork, __NR_vfork, __NR_clone, __NR_clone3, __NR_execve,
	     __NR_execveat, __NR_rt_sigreturn, __NR_uprobe, __NR_uretprobe)
TEST_REFUSED(nesting_and_resuming, __NR_bpf, __NR_restart_syscall)
TEST_REFUSED(memory_calls, __NR_mmap, __NR_munmap, __NR_mremap, __NR_mprotect, __NR_brk,
	     __NR_madvise, __NR_shmat, __NR_shmdt, __NR_mlock, __NR_pkey_mprotect,
	     __NR_remap_file_pages, __NR_map_shadow_stack, __NR_userfaultfd)
TEST_REFUSED(signal_calls, __NR_rt_sigaction, __NR_rt_sigprocmask, __NR_rt_sigsuspend,
	     __NR_rt_sigtimedwait, __NR_pause, __NR_sigaltstack)
TEST_REFUSED(entry_state_calls, __NR_seccomp, __NR_prctl, __NR_ptrace, __NR_arch_prctl, __NR_rseq,
	     __NR_rseq_slice_yield, __NR_personality, __NR_modify_ldt, __NR_iopl, __NR_ioperm)
TEST_REFUSED(batching_calls, __NR_io_uring_setup, __NR_io_uring_enter, __NR_io_uring_register,
	     __NR_io_setup, __NR_io_submit, __NR_io_getevents)
TEST_REFUSED(administration, __NR_mount, __NR_chroot, __NR_unshare, __NR_setns, __NR_init_module,
	     __NR_keyctl, __NR_landlock_restrict_self, __NR_sched_setscheduler,
	     __NR_clock_settime, __NR_perf_event_open, __NR_process_vm_readv, __NR_pidfd_getfd)
TEST_REFUSED(aliases_of_listed_calls, __X32_SYSCALL_BIT | __NR_getpid, 1ULL << 32 | __NR_getpid,
	     1ULL << 63 | __NR_getpid, UINT_MAX, -1ULL)

TEST(refuses_every_unlisted_number)
{
	__u64 nrs[NR_LIMIT];
	int nr, count = 0;

	for (nr = 0; nr < NR_LIMIT; nr++)
		if (!is_listed(nr))
			nrs[count++] = nr;
	expect_refused(_metadata, nrs, count);
}

/* The filter answers for each call that gets as far, so that none is made. */
TEST(exactly_the_listed_numbers_reach_seccomp)
{
	static struct call calls[NR_LIMIT + 1];
	int prog = load_script(_metadata), nr;
	const __u32 mark = 0x5eccc033;

	for (nr = 0; nr < NR_LIMIT; nr++)
		calls[nr] = (struct call){ .nr = nr, .arg[5] = mark };
	calls[NR_LIMIT] = (struct call){ .nr = 1ULL << 32 | __NR_getpid, .arg[5] = mark };
	filter_if(_metadata, ANY_CALL, offsetof(struct seccomp_data, args[5]), mark,
		  SECCOMP_RET_ERRNO | EDOM, 0);

	RUN_SCRIPT(prog, calls);
	for (nr = 0; nr < NR_LIMIT; nr++) {
		EXPECT_EQ(is_listed(nr) ? -EDOM : -ENOSYS, calls[nr].ret)
			TH_LOG("number %d", nr);
	}
	EXPECT_EQ(-ENOSYS, calls[NR_LIMIT].ret);
}

/* Have call @nr close the last writer of a pipe, or with @replace put another file there. */
static void expect_eof_after(struct __test_metadata *_metadata, int nr, bool replace)
{
	int prog = load_script(_metadata), fd[2];
	char byte;

	ASSERT_EQ(0, pipe2(fd, O_NONBLOCK));

	struct call calls[] = {
		CALL(read, fd[0], PTR(&byte), 1),
		{ nr, { replace ? prog : fd[1], fd[1] } },
		CALL(read, fd[0], PTR(&byte), 1),
	};

	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, -EAGAIN, replace ? fd[1] : 0, 0);
}

TEST(eof_straight_after_close)
{
	expect_eof_after(_metadata, __NR_close, false);
}

TEST(eof_straight_after_close_range)
{
	expect_eof_after(_metadata, __NR_close_range, false);
}

TEST(eof_straight_after_dup2)
{
	expect_eof_after(_metadata, __NR_dup2, true);
}

TEST(moves_itself_to_another_cpu)
{
	unsigned int before = -1, after = -1;
	cpu_set_t set;
	int from, to;
	struct call calls[] = {
		CALL(getcpu, PTR(&before)),
		CALL(sched_setaffinity, 0, sizeof(set), PTR(&set)),
		CALL(getcpu, PTR(&after)),
	};

	if (!two_cpus(_metadata, &from, &to))
		SKIP(return, "it takes two CPUs");
	run_on_cpu(_metadata, from);
	CPU_ZERO(&set);
	CPU_SET(to, &set);

	RUN_SCRIPT(load_script(_metadata), calls);
	EXPECT_RESULTS(calls, 0, 0, 0);
	EXPECT_EQ(from, before);
	EXPECT_EQ(to, after);
	/* The C library has this from rseq. */
	EXPECT_EQ(to, sched_getcpu());
}

/* These checks pass for anyone while has_current_bpf_ctx() holds. */
TEST(setsockopt_checks_capabilities)
{
	int prog = load_script(_metadata), sock = socket(AF_INET, SOCK_STREAM, 0), value = 7;
	struct call calls[] = {
		CALL(setsockopt, sock, SOL_SOCKET, SO_MARK, PTR(&value), sizeof(value)),
		CALL(setsockopt, sock, SOL_SOCKET, SO_RCVBUFFORCE, PTR(&value), sizeof(value)),
		CALL(setsockopt, sock, SOL_IP, IP_TRANSPARENT, PTR(&value), sizeof(value)),
		CALL(setsockopt, sock, SOL_SOCKET, SO_REUSEADDR, PTR(&value), sizeof(value)),
	};

	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, 0, 0, 0, 0);
	set_caps(_metadata, 0);
	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, -EPERM, -EPERM, -EPERM, 0);
}

TEST(inner_setuid_holds_for_the_next_call)
{
	int prog = load_script(_metadata);
	struct call calls[] = {
		CALL(mkdir, PTR("root"), 0700),
		CALL(setuid, NOBODY),
		CALL(mkdir, PTR("root/nobody"), 0700),
		CALL(setuid, 0),
	};

	ASSERT_EQ(0, enter_fs(_metadata, "tmpfs"));
	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, 0, 0, -EACCES, -EPERM);
	EXPECT_EQ(NOBODY, getuid());
}

TEST_HARNESS_MAIN
