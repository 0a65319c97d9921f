// SPDX-License-Identifier: GPL-2.0-only
/* Each thread has its own slots, and statfs() through them is statfs(). */
#include <limits.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/statfs.h>

#include "common.h"

#define THREADS 2
#define RESULT SBPF_REF(0, sizeof(struct statfs))

static struct request r;
static struct sbpf_slots *slots;
static int region;

static void make_region(struct __test_metadata *_metadata)
{
	prepare(_metadata, &r, sizeof(*slots), THREADS, SBPF_BLESS_SLOTS);
	region = bless(&r);
	ASSERT_LE(0, region);
	slots = mmap(NULL, THREADS * sizeof(*slots), PROT_READ | PROT_WRITE, MAP_SHARED,
		     r.fds.map_fd, 0);
	ASSERT_NE(MAP_FAILED, slots);
}

static void make_and_claim(struct __test_metadata *_metadata)
{
	make_region(_metadata);
	ASSERT_EQ(0, claim(region, 0));
}

static int sys_statfs(__u64 path, __u64 result)
{
	return result_of(syscall(__NR_statfs, path, result));
}

static int statfs_in(struct sbpf_slots *own, const char *path)
{
	memcpy(own->args, path, strlen(path));
	return sys_statfs(SBPF_REF(0, strlen(path)), RESULT);
}

static long in_thread(void *(*fn)(void *))
{
	pthread_t thread;
	void *ret;

	if (pthread_create(&thread, NULL, fn, NULL) || pthread_join(thread, &ret))
		abort();
	return (long)ret;
}

TEST(agrees_with_the_plain_call)
{
	static const char * const paths[] = {
		"/proc", "/sys", ".", "", "/missing", "/dev/null/x", "/proc/self/ns/mnt",
	};
	struct statfs plain;
	char path[PATH_MAX];

	make_and_claim(_metadata);
	for (int i = 0; i < ARRAY_SIZE(paths); i++)
		EXPECT_EQ(sys_statfs(PTR(paths[i]), PTR(&plain)), statfs_in(slots, paths[i]));

	/* Every length, from the longest down, so that a stale tail follows each path */
	ASSERT_EQ(0, statfs("/proc", &plain));
	for (int len = PATH_MAX - 1; len >= 5; len--) {
		memset(path, '/', len);
		memcpy(path + len - 4, "proc", 5);
		memset(slots->ret, 0xff, sizeof(plain) + 1);
		ASSERT_EQ(0, statfs_in(slots, path));
		ASSERT_EQ(0, memcmp(&plain, slots->ret, sizeof(plain)));
		ASSERT_EQ(0xff, slots->ret[sizeof(plain)]);
	}
}

TEST(bounds)
{
	const int size = sizeof(struct statfs), end = SBPF_SLOT_SIZE;
	struct statfs plain;

	make_region(_metadata);
	EXPECT_EQ(-EFAULT, sys_statfs(SBPF_REF(0, 1), RESULT));
	ASSERT_EQ(0, claim(region, 0));
	memset(slots->args, '/', end);

	EXPECT_EQ(0, sys_statfs(SBPF_REF(end - 1, 1), SBPF_REF(end - size, size)));
	EXPECT_EQ(-EFAULT, sys_statfs(SBPF_REF(end - 1, 2), RESULT));
	EXPECT_EQ(-EFAULT, sys_statfs(SBPF_REF(end - 299, 300), RESULT));
	EXPECT_EQ(-EFAULT, sys_statfs(SBPF_REF(0xffff, 1), RESULT));
	EXPECT_EQ(-ENAMETOOLONG, sys_statfs(SBPF_REF(0, end), RESULT));
	EXPECT_EQ(-EFAULT, sys_statfs(SBPF_REF(0, end + 1), RESULT));
	EXPECT_EQ(-EFAULT, sys_statfs(SBPF_REF(0xffff, 0xffff), RESULT));
	/* A NUL ends the path, however long the reference is. */
	for (int len = end - 1; len > 0; len /= 2) {
		slots->args[len] = '\0';
		EXPECT_EQ(0, sys_statfs(SBPF_REF(0, end), RESULT));
	}
	memset(slots->args, '/', end);
	EXPECT_EQ(-EFAULT, sys_statfs(SBPF_REF(0, 1), SBPF_REF(end - size + 1, size)));
	EXPECT_EQ(-EFAULT, sys_statfs(SBPF_REF(0, 1), SBPF_REF(0, size - 1)));
	/* References and pointers do not mix. */
	EXPECT_EQ(-EFAULT, sys_statfs(SBPF_REF(0, 1), PTR(&plain)));
	EXPECT_EQ(-EFAULT, sys_statfs(PTR("/"), RESULT));
}

TEST(claims)
{
	int other;

	make_and_claim(_metadata);
	EXPECT_EQ(0, claim(region, 0));
	EXPECT_EQ(-EINVAL, claim(region, 2));
	EXPECT_EQ(-EBADF, claim(r.fds.map_fd, 0));

	/* A claim in another region takes the place of this one. */
	other = bless(&r);
	EXPECT_EQ(-ENOENT, claim(other, SBPF_CLAIM_RELEASE));
	EXPECT_EQ(0, claim(other, 0));
	EXPECT_EQ(-ENOENT, claim(region, SBPF_CLAIM_RELEASE));
	EXPECT_EQ(0, claim(other, SBPF_CLAIM_RELEASE));
	EXPECT_EQ(-EFAULT, statfs_in(slots, "/"));

	r.attr.sbpf_bless.flags = 0;
	EXPECT_EQ(-EINVAL, claim(bless(&r), 0));
}

static void *just_claim(void *unused)
{
	return (void *)(long)claim(region, 0);
}

static void *use_second_slots(void *unused)
{
	bool ok = statfs_in(&slots[1], "/") == -EFAULT && claim(region, 0) == 1 &&
		  !slots[1].args[0] && !slots[1].ret[0] && !statfs_in(&slots[1], "/proc") &&
		  slots[1].ret[0] && in_thread(just_claim) == -ENOSPC;

	return (void *)(long)ok;
}

TEST(reused_and_cleared_when_a_thread_ends)
{
	make_and_claim(_metadata);
	for (int i = 0; i < 20; i++)
		ASSERT_TRUE(in_thread(use_second_slots));
	EXPECT_EQ(0, slots[0].ret[0]);
}

TEST(not_for_other_processes)
{
	int status;

	make_and_claim(_metadata);
	if (!fork())
		_exit(statfs_in(slots, "/") != -EFAULT || claim(region, 0) != -EPERM);
	ASSERT_LT(0, wait(&status));
	EXPECT_EQ(0, status);
}

TEST(given_back_by_exec)
{
	static volatile int index = -1;
	pid_t child;

	make_region(_metadata);
	child = vfork();
	if (!child) {
		index = claim(region, 0);
		execlp("sleep", "sleep", "100", NULL);
		_exit(1);
	}
	EXPECT_EQ(0, index);
	EXPECT_EQ(0, claim(region, 0));
	EXPECT_EQ(0, waitpid(child, NULL, WNOHANG));
	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
}

TEST(a_claim_outlives_the_descriptors)
{
	make_and_claim(_metadata);
	ASSERT_EQ(0, statfs_in(slots, "/"));
	munmap(slots, THREADS * sizeof(*slots));
	close(region);
	close(r.fds.map_fd);
	close(r.fds.prog_fd);
	usleep(300000);
	EXPECT_EQ(0, sys_statfs(SBPF_REF(0, 1), RESULT));
}

TEST(seccomp_sees_it)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, __NR_statfs, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EDOM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog prog = { ARRAY_SIZE(filter), filter };

	make_and_claim(_metadata);
	ASSERT_EQ(0, prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &prog));
	EXPECT_EQ(-EDOM, statfs_in(slots, "/"));
}

static int tell_audit(int sock, int type, const void *data, size_t len)
{
	struct {
		struct nlmsghdr header;
		char data[sizeof(struct audit_rule_data)];
	} message = { { NLMSG_LENGTH(len), type, NLM_F_REQUEST } };

	memcpy(message.data, data, len);
	return send(sock, &message, message.header.nlmsg_len, 0) < 0;
}

TEST(audit_sees_the_path)
{
	struct audit_status status = {
		.mask = AUDIT_STATUS_ENABLED | AUDIT_STATUS_PID, .enabled = 1, .pid = getpid(),
	};
	struct audit_rule_data rule = { .flags = AUDIT_FILTER_EXIT, .action = AUDIT_ALWAYS };
	int sock = socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT);
	char record[9000];
	ssize_t len;
	int ended;

	if (sock < 0)
		SKIP(return, "this kernel has no audit");
	rule.mask[AUDIT_WORD(__NR_statfs)] = AUDIT_BIT(__NR_statfs);
	ASSERT_EQ(0, tell_audit(sock, AUDIT_SET, &status, sizeof(status)));
	ASSERT_EQ(0, tell_audit(sock, AUDIT_ADD_RULE, &rule, sizeof(rule)));

	/* The daemon itself is not audited. */
	if (!fork()) {
		make_and_claim(_metadata);
		_exit(statfs_in(slots, "/proc/./sys") != 0);
	}
	ASSERT_LT(0, wait(&ended));
	ASSERT_EQ(0, ended);
	do {
		len = recv(sock, record, sizeof(record), 0);
		ASSERT_LT(0, len);
	} while (((struct nlmsghdr *)record)->nlmsg_type != AUDIT_PATH);
	EXPECT_NE(NULL, memmem(record, len, "name=\"/proc/./sys\"", 18));

	tell_audit(sock, AUDIT_DEL_RULE, &rule, sizeof(rule));
	status.enabled = 0;
	status.pid = 0;
	tell_audit(sock, AUDIT_SET, &status, sizeof(status));
}

static atomic_bool stop;

static void *scribble(void *unused)
{
	static const char bytes[] = "////////....proc\0\377";
	unsigned int seed = 1;

	while (!stop) {
		for (int i = 0; i < sizeof(*slots); i++)
			((volatile char *)slots)[i] = bytes[rand_r(&seed) % sizeof(bytes)];
	}
	return NULL;
}

TEST(garbage_in_the_slots)
{
	int found = 0, missing = 0;
	unsigned int seed = 2;
	pthread_t thread;

	make_and_claim(_metadata);
	ASSERT_EQ(0, chdir("/"));
	ASSERT_EQ(0, pthread_create(&thread, NULL, scribble, NULL));
	for (int i = 0; i < 5000 || found < 100 || missing < 100; i++) {
		int len = rand_r(&seed) % (i % 2 ? 8 : 400);
		int ret = sys_statfs(SBPF_REF(rand_r(&seed) % 4200, len),
				     SBPF_REF(rand_r(&seed) % 4200, 200));

		ASSERT_TRUE(!ret || ret == -ENOENT || ret == -EFAULT);
		found += !ret;
		missing += ret == -ENOENT;
	}
	stop = true;
	pthread_join(thread, NULL);
	EXPECT_EQ(0, statfs_in(slots, "/proc"));
}

#define DISABLED "/proc/sys/kernel/sbpf_disabled"

TEST(the_sysctl_stops_all_but_a_release)
{
	make_and_claim(_metadata);
	EXPECT_EQ(-EINVAL, write_file(DISABLED, "2"));
	ASSERT_EQ(0, write_file(DISABLED, "1"));
	EXPECT_EQ(-EOPNOTSUPP, bless(&r));
	EXPECT_EQ(-EOPNOTSUPP, statfs_in(slots, "/proc"));
	EXPECT_EQ(0, claim(region, SBPF_CLAIM_RELEASE));
	EXPECT_EQ(-EOPNOTSUPP, claim(region, 0));

	ASSERT_EQ(0, write_file(DISABLED, "0"));
	EXPECT_EQ(0, claim(region, 0));
	EXPECT_EQ(0, statfs_in(slots, "/proc"));
	EXPECT_LE(0, bless(&r));
}

TEST_HARNESS_MAIN
