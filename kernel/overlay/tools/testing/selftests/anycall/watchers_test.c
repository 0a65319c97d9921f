// SPDX-License-Identifier: GPL-2.0-only
/*
 * LSMs, tracepoints and audit see each inner call.
 *
 * Once audit has been enabled, every new task has entry work until the next
 * boot. This program sorts last so that the others also cover tasks with none.
 */
#include <linux/audit.h>
#include <linux/landlock.h>
#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common.h"

TEST(landlock)
{
	struct landlock_ruleset_attr attr = { .handled_access_fs = LANDLOCK_ACCESS_FS_MAKE_DIR };
	struct landlock_path_beneath_attr rule = { .allowed_access = attr.handled_access_fs };
	int ruleset = syscall(__NR_landlock_create_ruleset, &attr, sizeof(attr), 0);
	struct call calls[] = {
		CALL(mkdir, PTR("allowed/dir"), 0700),
		CALL(mkdir, PTR("dir"), 0700),
	};
	int prog = load_script(_metadata);

	if (ruleset < 0)
		SKIP(return, "Landlock is not enabled");
	ASSERT_EQ(0, enter_fs(_metadata, "tmpfs"));
	ASSERT_EQ(0, mkdir("allowed", 0700));
	rule.parent_fd = open("allowed", O_PATH);
	ASSERT_EQ(0, syscall(__NR_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH,
			     &rule, 0));
	ASSERT_EQ(0, syscall(__NR_landlock_restrict_self, ruleset, 0));

	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, 0, -EACCES);
}

/* The other thread gets its domain through task work, which must not end its call. */
TEST(landlock_enforced_during_the_run)
{
	struct landlock_ruleset_attr attr = { .handled_access_fs = LANDLOCK_ACCESS_FS_MAKE_DIR };
	int ruleset = syscall(__NR_landlock_create_ruleset, &attr, sizeof(attr), 0);
	struct gate gate = new_gate(_metadata);
	struct call calls[] = {
		CALL(mkdir, PTR("before"), 0700),
		WAIT_AT(gate),
		CALL(mkdir, PTR("after"), 0700),
	};
	int prog = load_script(_metadata);
	struct runner r;

	if (ruleset < 0)
		SKIP(return, "Landlock is not enabled");
	ASSERT_EQ(0, enter_fs(_metadata, "tmpfs"));
	start_runner(_metadata, &r, prog, SCRIPT(calls));
	wait_blocked(_metadata, r.tid, __NR_read);
	ASSERT_EQ(0, syscall(__NR_landlock_restrict_self, ruleset, LANDLOCK_RESTRICT_SELF_TSYNC));
	open_gate(_metadata, &gate);
	EXPECT_OUTCOME(join_runner(_metadata, &r), 3, 0, NONE);
	EXPECT_RESULTS(calls, 0, 1, -EACCES);
}

TEST(tracepoints)
{
	struct call calls[] = {
		CALL(getpid, 1, 2, 3, 4, 0x500000005, 0x600000006),
		CALL(fork),
		CALL(close, 99),
	};
	char dir[] = "instances/anycall-XXXXXX", want[512], pid[16], *inner;
	int prog = load_script(_metadata);
	static char trace[16384];

	ASSERT_EQ(0, enter_fs(_metadata, "tracefs"));
	ASSERT_NE(NULL, mkdtemp(dir));
	ASSERT_EQ(0, chdir(dir));
	snprintf(pid, sizeof(pid), "%d", getpid());
	EXPECT_EQ(0, write_file("set_event_pid", pid));
	EXPECT_EQ(0, write_file("options/context-info", "0"));
	EXPECT_EQ(0, write_file("events/raw_syscalls/enable", "1"));
	RUN_SCRIPT(prog, calls);
	EXPECT_EQ(0, write_file("events/raw_syscalls/enable", "0"));
	EXPECT_LT(0, read_file("trace", trace, sizeof(trace)));
	ASSERT_EQ(0, chdir("/tmp"));
	EXPECT_EQ(0, rmdir(dir));

	snprintf(want, sizeof(want),
		 "sys_enter: NR 39 (1, 2, 3, 4, 500000005, 600000006)\n"
		 "sys_exit: NR 39 = %s\n"
		 "sys_enter: NR 3 (63, 0, 0, 0, 0, 0)\n"
		 "sys_exit: NR 3 = -9\n"
		 "sys_exit: NR 321 = 0\n", pid);
	inner = strstr(trace, "sys_enter: NR 321 (a, ");
	ASSERT_NE(NULL, inner)
		TH_LOG("%s", trace);
	inner = strchr(inner, '\n') + 1;
	inner[strlen(want)] = '\0';
	EXPECT_STREQ(want, inner);
}

struct audit_message {
	struct nlmsghdr header;
	char data[8970 + 1];
};

static void audit_send(struct __test_metadata *_metadata, int sock, int type, int flags,
		       const void *data, size_t size)
{
	struct audit_message msg = {
		.header.nlmsg_len = NLMSG_LENGTH(size),
		.header.nlmsg_type = type,
		.header.nlmsg_flags = NLM_F_REQUEST | flags,
	};

	memcpy(msg.data, data, size);
	ASSERT_EQ(msg.header.nlmsg_len, send(sock, &msg, msg.header.nlmsg_len, 0));
}

static void audit_receive(struct __test_metadata *_metadata, int sock, struct audit_message *msg)
{
	memset(msg, 0, sizeof(*msg));
	ASSERT_LT(0, recv(sock, msg, sizeof(*msg) - 1, 0));
}

static int audit_request(struct __test_metadata *_metadata, int sock, int type, const void *data,
			 size_t size)
{
	struct audit_message msg;

	audit_send(_metadata, sock, type, NLM_F_ACK, data, size);
	do
		audit_receive(_metadata, sock, &msg);
	while (msg.header.nlmsg_type != NLMSG_ERROR);
	return ((struct nlmsgerr *)msg.data)->error;
}

static int audit_set(struct __test_metadata *_metadata, int sock, __u32 enabled, pid_t daemon)
{
	struct audit_status status = {
		.mask = AUDIT_STATUS_ENABLED | AUDIT_STATUS_PID,
		.enabled = enabled,
		.pid = daemon,
	};

	return audit_request(_metadata, sock, AUDIT_SET, &status, sizeof(status));
}

TEST(audit)
{
	static const struct { int type; const char *text; } want[] = {
		{ AUDIT_SYSCALL, "syscall=321 success=yes exit=0 a0=a " },
		{ AUDIT_SYSCALL, "syscall=102 success=yes exit=0 a0=1 a1=2 a2=3 a3=4 " },
		{ AUDIT_SYSCALL, "syscall=2 success=no exit=-2 " },
		{ AUDIT_PATH, "name=\"/proc/anycall\" " },
		{ AUDIT_SYSCALL, "syscall=3 success=no exit=-9 a0=63 " },
		/* The child's plain call: there is no second record for bpf(). */
		{ AUDIT_SYSCALL, "syscall=104 success=yes exit=0 " },
	};
	static const int audited[] = { __NR_bpf, __NR_getuid, __NR_fork, __NR_open, __NR_close,
				       __NR_getgid };
	struct call calls[] = {
		CALL(getuid, 1, 2, 3, 4),
		CALL(fork),
		CALL(open, PTR("/proc/anycall"), O_RDONLY),
		CALL(close, 99),
	};
	struct audit_rule_data rule = {
		.flags = AUDIT_FILTER_EXIT,
		.action = AUDIT_ALWAYS,
		.field_count = 1,
		.fields = { AUDIT_PPID },
		.fieldflags = { AUDIT_EQUAL },
		.values = { getpid() },
	};
	int sock = socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT), prog = load_script(_metadata), i;
	struct audit_status old = {};
	struct audit_message msg;
	pid_t child;

	if (sock < 0)
		SKIP(return, "audit is not available");
	audit_send(_metadata, sock, AUDIT_GET, 0, &old, sizeof(old));
	audit_receive(_metadata, sock, &msg);
	ASSERT_EQ(AUDIT_GET, msg.header.nlmsg_type);
	memcpy(&old, msg.data, sizeof(old));
	if (old.pid)
		SKIP(return, "an audit daemon is running");

	for (i = 0; i < ARRAY_SIZE(audited); i++)
		rule.mask[AUDIT_WORD(audited[i])] |= AUDIT_BIT(audited[i]);
	ASSERT_EQ(0, audit_set(_metadata, sock, 1, getpid()));
	ASSERT_EQ(0, audit_request(_metadata, sock, AUDIT_ADD_RULE, &rule, sizeof(rule)));

	child = fork_child(_metadata);
	if (!child) {
		RUN_SCRIPT(prog, calls);
		EXPECT_RESULTS(calls, 0, -ENOSYS, -ENOENT, -EBADF);
		syscall(__NR_getgid);
		exit_child(_metadata);
	}
	for (i = 0; i < ARRAY_SIZE(want); i++) {
		do
			audit_receive(_metadata, sock, &msg);
		while (msg.header.nlmsg_type != AUDIT_SYSCALL &&
		       msg.header.nlmsg_type != AUDIT_PATH);
		EXPECT_EQ(want[i].type, msg.header.nlmsg_type);
		EXPECT_NE(NULL, strstr(msg.data, want[i].text))
			TH_LOG("no '%s' in: %s", want[i].text, msg.data);
	}
	EXPECT_EQ(0, wait_status(_metadata, child));

	EXPECT_EQ(0, audit_request(_metadata, sock, AUDIT_DEL_RULE, &rule, sizeof(rule)));
	EXPECT_EQ(0, audit_set(_metadata, sock, old.enabled, 0));
}

TEST_HARNESS_MAIN
