// SPDX-License-Identifier: GPL-2.0-only
/* BPF_SBPF_BLESS hands out a region only after all its checks, and says which one failed. */
#include <linux/capability.h>
#include <pthread.h>
#include <sched.h>
#include <sys/stat.h>

#include "common.h"

#define SIZE 100

static struct request r;

static int open_fds(void)
{
	int count = 0;

	for (int fd = 0; fd < 64; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}

/* A refusal leaves no descriptor behind. */
#define EXPECT_REFUSED(err)				\
	do {						\
		int before = open_fds();		\
							\
		EXPECT_EQ(-(err), bless(&r));		\
		EXPECT_EQ(before, open_fds());		\
	} while (0)

static int keep_capabilities(__u64 set)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct data[2] = { { set, set }, { set >> 32, set >> 32 } };

	return syscall(__NR_capset, &header, data);
}

TEST(shares_memory_with_the_program)
{
	union bpf_attr run;
	__u8 *region;

	prepare(_metadata, &r, SIZE, 1, 0);
	read_byte_at(&r, SIZE - 1);
	ASSERT_LE(0, bless(&r));
	region = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, r.fds.map_fd, 0);
	ASSERT_NE(MAP_FAILED, region);
	region[SIZE - 1] = 42;

	memset(&run, 0, sizeof(run));
	run.test.prog_fd = r.fds.prog_fd;
	ASSERT_EQ(0, sys_bpf(BPF_PROG_RUN, &run));
	EXPECT_EQ(42, run.test.retval);
}

TEST(capability)
{
	prepare(_metadata, &r, SIZE, 1, 0);
	ASSERT_EQ(0, keep_capabilities(1ULL << CAP_BPF));
	EXPECT_LE(0, bless(&r));
	ASSERT_EQ(0, keep_capabilities(0));
	EXPECT_REFUSED(EPERM);
}

TEST(changed_library)
{
	prepare(_metadata, &r, SIZE, 1, 0);
	library[sizeof(library) - 1] ^= 1;
	r.attr.sbpf_bless.library_fd = library_fd(ALL_SEALS);
	EXPECT_REFUSED(EKEYREJECTED);
}

TEST(unknown_key)
{
	prepare(_metadata, &r, SIZE, 1, 0);
	sign_library(&r, new_signer());
	EXPECT_REFUSED(ENOKEY);
}

TEST(bad_signature)
{
	struct signer s = prepare(_metadata, &r, SIZE, 1, 0);
	__u32 size = r.attr.sbpf_bless.signature_size;
	__u32 sizes[] = { 0, 12, 13, size / 2, size - 1, SBPF_MAX_SIGNATURE_SIZE + 1 };

	for (int i = 0; i < ARRAY_SIZE(sizes); i++) {
		r.attr.sbpf_bless.signature_size = sizes[i];
		EXPECT_REFUSED(EBADMSG);
	}

	sign_library(&r, s);
	r.signature[offsetof(struct sbpf_signature_header, version)]++;
	EXPECT_REFUSED(EBADMSG);

	/* As a module is signed */
	sign_bytes(&r, s, library, sizeof(library));
	EXPECT_REFUSED(EKEYREJECTED);
}

TEST(library_must_be_sealed)
{
	int seals[] = { F_SEAL_WRITE, F_SEAL_GROW, F_SEAL_SHRINK }, fd;
	char path[32];

	prepare(_metadata, &r, SIZE, 1, 0);
	for (int i = 0; i < ARRAY_SIZE(seals); i++) {
		r.attr.sbpf_bless.library_fd = library_fd(ALL_SEALS & ~seals[i]);
		EXPECT_REFUSED(ETXTBSY);
	}
	r.attr.sbpf_bless.library_fd = open("/dev/zero", O_RDONLY);
	EXPECT_REFUSED(ETXTBSY);

	sprintf(path, "/proc/self/fd/%d", library_fd(ALL_SEALS));
	r.attr.sbpf_bless.library_fd = open(path, O_WRONLY);
	EXPECT_REFUSED(EBADF);
	r.attr.sbpf_bless.library_fd = -1;
	EXPECT_REFUSED(EBADF);

	fd = memfd_create("huge", MFD_ALLOW_SEALING);
	ASSERT_EQ(0, ftruncate(fd, SBPF_MAX_LIBRARY_SIZE + 1));
	ASSERT_EQ(0, fcntl(fd, F_ADD_SEALS, ALL_SEALS));
	r.attr.sbpf_bless.library_fd = fd;
	EXPECT_REFUSED(EFBIG);
}

TEST(bad_program)
{
	prepare(_metadata, &r, SIZE, 1, 0);
	read_byte_at(&r, SIZE);
	EXPECT_REFUSED(ENOEXEC);
	EXPECT_NE(NULL, strstr(r.log, "invalid access to map value"));

	/* Safe, but of another type */
	read_byte_at(&r, 0);
	r.prog.prog_type = BPF_PROG_TYPE_SOCKET_FILTER;
	r.prog.prog_flags = 0;
	EXPECT_REFUSED(ENOEXEC);

	/* Safe, but not for this region */
	r.prog.prog_type = BPF_PROG_TYPE_SYSCALL;
	r.prog.prog_flags = BPF_F_SLEEPABLE;
	r.insns[0] = INSN(BPF_ALU64 | BPF_MOV | BPF_K, 0, 0, 0, 0);
	r.insns[1] = INSN(BPF_JMP | BPF_EXIT, 0, 0, 0, 0);
	r.prog.insn_cnt = 2;
	EXPECT_REFUSED(ENOEXEC);
}

/* Put a file of this thread's own in the place of the map, once the kernel has named it. */
static void *replace_map(void *replacement)
{
	int fd;

	while ((fd = __atomic_load_n(&r.fds.map_fd, __ATOMIC_ACQUIRE)) <= 0)
		sched_yield();
	dup2(*(int *)replacement, fd);
	return NULL;
}

TEST(failure_closes_no_other_threads_file)
{
	int null = open("/dev/null", O_RDONLY);
	pthread_t thread;
	struct stat st;

	/* The verifier follows each pass of the loop, and then finds R0 unset. */
	prepare(_metadata, &r, SIZE, 1, 0);
	r.insns[0] = INSN(BPF_ALU64 | BPF_MOV | BPF_K, 2, 0, 0, 20000);
	r.insns[1] = INSN(BPF_ALU64 | BPF_SUB | BPF_K, 2, 0, 0, 1);
	r.insns[2] = INSN(BPF_JMP | BPF_JNE | BPF_K, 2, 0, -2, 0);
	r.insns[3] = INSN(BPF_JMP | BPF_EXIT, 0, 0, 0, 0);
	r.prog.insn_cnt = 4;
	r.prog.log_level = 0;
	r.prog.log_size = 0;
	r.prog.log_buf = 0;

	ASSERT_EQ(0, pthread_create(&thread, NULL, replace_map, &null));
	ASSERT_EQ(-ENOEXEC, bless(&r));
	ASSERT_EQ(0, pthread_join(thread, NULL));
	ASSERT_EQ(0, fstat(r.fds.map_fd, &st));
	EXPECT_TRUE(S_ISCHR(st.st_mode));
}

TEST(bad_attributes)
{
	union bpf_attr good;

	prepare(_metadata, &r, SIZE, 1, 0);
	good = r.attr;
#define EXPECT_REFUSED_WITH(field, value, err)		\
	do {						\
		r.attr = good;				\
		r.attr.field = (value);			\
		EXPECT_REFUSED(err);			\
	} while (0)
	EXPECT_REFUSED_WITH(sbpf_bless.flags, 2, EINVAL);
	EXPECT_REFUSED_WITH(sbpf_bless.flags, SBPF_BLESS_SLOTS, EINVAL);
	EXPECT_REFUSED_WITH(sbpf_bless.value_size, 0, EINVAL);
	EXPECT_REFUSED_WITH(sbpf_bless.max_entries, 0, EINVAL);
	EXPECT_REFUSED_WITH(fd_array, 1, EINVAL);
	EXPECT_REFUSED_WITH(sbpf_bless.value_size, SBPF_MAX_REGION_SIZE + 1, E2BIG);
	EXPECT_REFUSED_WITH(sbpf_bless.value_size, ~0U, E2BIG);
	EXPECT_REFUSED_WITH(sbpf_bless.max_entries, ~0U, E2BIG);
	EXPECT_REFUSED_WITH(sbpf_bless.signature, 8, EFAULT);
	EXPECT_REFUSED_WITH(sbpf_bless.prog_attr, 8, EFAULT);
	EXPECT_REFUSED_WITH(sbpf_bless.fds, 8, EFAULT);
}

#define CGROUPS "/sys/fs/cgroup"
#define CGROUP CGROUPS "/sbpf_selftest"

static long charged(void)
{
	FILE *file = fopen(CGROUP "/memory.current", "r");
	long bytes;

	if (!file || fscanf(file, "%ld", &bytes) != 1)
		abort();
	fclose(file);
	return bytes;
}

TEST(charged_to_the_owner_until_it_is_killed)
{
	const long size = 16 << 20;
	int status;
	pid_t child;

	if (write_file(CGROUPS "/cgroup.subtree_control", "+memory"))
		SKIP(return, "no memory controller in " CGROUPS);
	prepare(_metadata, &r, sizeof(struct sbpf_slots), size / sizeof(struct sbpf_slots),
		SBPF_BLESS_SLOTS);
	ASSERT_EQ(0, mkdir(CGROUP, 0700));

	child = fork();
	if (!child) {
		if (!write_file(CGROUP "/cgroup.procs", "0") && !claim(bless(&r), 0))
			raise(SIGSTOP);
		_exit(1);
	}
	ASSERT_EQ(child, waitpid(child, &status, WUNTRACED));
	ASSERT_TRUE(WIFSTOPPED(status));
	EXPECT_LE(size, charged());

	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
	/* Maps are freed after a grace period. The harness's timeout fails the test. */
	while (charged() > size / 2)
		usleep(10000);
	EXPECT_EQ(0, rmdir(CGROUP));
}

/* The leak detector and KASAN judge the error paths. */
TEST(failed_allocations)
{
	int failures = 0, before, fd, nth;
	char text[16];
	bool is_spent;

	if (write_file("/sys/kernel/debug/failslab/ignore-gfp-wait", "N"))
		SKIP(return, "this kernel has no failslab");
	ASSERT_EQ(0, write_file("/sys/kernel/debug/failslab/verbose", "0"));
	prepare(_metadata, &r, sizeof(struct sbpf_slots), 1, SBPF_BLESS_SLOTS);
	nth = open("/proc/thread-self/fail-nth", O_RDWR);
	before = open_fds();

	for (int n = 1;; n++) {
		ASSERT_LT(0, pwrite(nth, text, sprintf(text, "%d", n), 0));
		fd = bless(&r);
		if (fd >= 0 && !claim(fd, 0))
			claim(fd, SBPF_CLAIM_RELEASE);
		/* A failure that is still due can hit the copy in either call. */
		is_spent = pread(nth, text, sizeof(text), 0) > 0 && text[0] == '0';
		while (pwrite(nth, "0", 1, 0) != 1)
			ASSERT_EQ(EFAULT, errno);
		failures += fd < 0;
		if (fd >= 0) {
			close(fd);
			close(r.fds.map_fd);
			close(r.fds.prog_fd);
		}
		ASSERT_EQ(before, open_fds());
		/* There was no nth allocation. */
		if (!is_spent)
			break;
	}
	EXPECT_LE(0, fd);
	EXPECT_LT(5, failures);
	write_file("/sys/kernel/debug/failslab/ignore-gfp-wait", "Y");
}

TEST_HARNESS_MAIN
