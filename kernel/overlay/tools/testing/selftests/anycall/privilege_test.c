// SPDX-License-Identifier: GPL-2.0-only
/* Who may load a program, and whose credentials its calls have. */
#include <sys/socket.h>
#include <sys/stat.h>

#include "common.h"

static void expect_it_runs(struct __test_metadata *_metadata, int prog)
{
	struct call calls[] = { CALL(getpid) };

	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, getpid());
}

TEST(libbpf_knows_the_type)
{
	EXPECT_STREQ("anycall", libbpf_bpf_prog_type_str(BPF_PROG_TYPE_ANYCALL));
	EXPECT_EQ(1, libbpf_probe_bpf_prog_type(BPF_PROG_TYPE_ANYCALL, NULL));
}

TEST(cap_bpf_is_enough)
{
	struct bpf_object *script = open_prog(_metadata, "script", "script");
	struct bpf_object *indexing = open_prog(_metadata, "speculation", "fill_from_table");

	set_caps(_metadata, 1ULL << CAP_BPF);
	expect_it_runs(_metadata, finish_load(script, "script"));
	EXPECT_LE(0, finish_load(indexing, "fill_from_table"));
}

TEST(holder_cannot_bind_a_map)
{
	int map = bpf_map_create(BPF_MAP_TYPE_ARRAY, NULL, sizeof(int), 1, 1, NULL);
	int prog = load_script(_metadata);

	ASSERT_EQ(0, bpf_prog_bind_map(prog, map, NULL));
	become_nobody(_metadata);
	EXPECT_EQ(-EPERM, bpf_prog_bind_map(prog, map, NULL));
}

static int load_empty(int token)
{
	DECLARE_LIBBPF_OPTS(bpf_prog_load_opts, opts, .token_fd = token,
			    .prog_flags = BPF_F_SLEEPABLE | (token ? BPF_F_TOKEN_FD : 0));
	const struct bpf_insn insns[] = {
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K },
		{ .code = BPF_JMP | BPF_EXIT },
	};

	return bpf_prog_load(BPF_PROG_TYPE_ANYCALL, NULL, "GPL", insns, ARRAY_SIZE(insns), &opts);
}

TEST(cap_bpf_is_needed)
{
	EXPECT_LE(0, load_empty(0));
	set_caps(_metadata, 1ULL << CAP_PERFMON | 1ULL << CAP_NET_ADMIN);
	EXPECT_EQ(-EPERM, load_empty(0));
	set_caps(_metadata, 0);
	EXPECT_EQ(-EPERM, load_empty(0));
}

#define DISABLED "/proc/sys/kernel/bpf_anycall_disabled"

TEST(the_sysctl_stops_loads_and_runs)
{
	int prog = load_script(_metadata);
	struct call calls[] = { CALL(getpid) };
	struct bpf_anycall_in in = SCRIPT(calls);
	struct bpf_anycall_out out;

	EXPECT_NE(0, write_file(DISABLED, "2"));
	ASSERT_EQ(0, write_file(DISABLED, "1"));
	EXPECT_EQ(-EOPNOTSUPP, load_empty(0));
	EXPECT_EQ(-EOPNOTSUPP, try_run(prog, &in, &out));
	EXPECT_RESULTS(calls, NOT_REACHED);

	ASSERT_EQ(0, write_file(DISABLED, "0"));
	EXPECT_LE(0, load_empty(0));
	expect_it_runs(_metadata, prog);

	become_nobody(_metadata);
	EXPECT_NE(0, write_file(DISABLED, "0"));
}

TEST(kfuncs_need_a_gpl_licence)
{
	struct bpf_object *obj = open_prog(_metadata, "run", "add_to_context");
	struct bpf_program *prog = bpf_object__find_program_by_name(obj, "add_to_context");
	DECLARE_LIBBPF_OPTS(bpf_prog_load_opts, opts, .prog_flags = BPF_F_SLEEPABLE,
			    .log_buf = verifier_log, .log_size = sizeof(verifier_log));

	ASSERT_EQ(0, bpf_object__load(obj));
	expect_refusal(_metadata,
		       bpf_prog_load(BPF_PROG_TYPE_ANYCALL, NULL, "Proprietary",
				     bpf_program__insns(prog), bpf_program__insn_cnt(prog), &opts),
		       EINVAL, "non-GPL compatible program");
}

struct fd_message {
	struct msghdr header;
	char control[CMSG_SPACE(sizeof(int))];
	struct iovec iov;
	char byte;
};

static struct cmsghdr *init_message(struct fd_message *m)
{
	*m = (struct fd_message){
		.iov = { &m->byte, 1 },
		.header.msg_iov = &m->iov,
		.header.msg_iovlen = 1,
		.header.msg_control = m->control,
		.header.msg_controllen = sizeof(m->control),
	};
	return CMSG_FIRSTHDR(&m->header);
}

static void send_fd(struct __test_metadata *_metadata, int sock, int fd)
{
	struct fd_message m;
	struct cmsghdr *cmsg = init_message(&m);

	*cmsg = (struct cmsghdr){ CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS };
	memcpy(CMSG_DATA(cmsg), &fd, sizeof(fd));
	ASSERT_EQ(1, sendmsg(sock, &m.header, 0));
}

static int receive_fd(struct __test_metadata *_metadata, int sock)
{
	struct fd_message m;
	struct cmsghdr *cmsg = init_message(&m);
	int fd;

	ASSERT_EQ(1, recvmsg(sock, &m.header, 0));
	memcpy(&fd, CMSG_DATA(cmsg), sizeof(fd));
	return fd;
}

/*
 * Go on as a child in a new user namespace, whose /sys/fs/bpf delegates the
 * program types @progs. The parent only sets that up and awaits the result.
 */
static void enter_delegation(struct __test_metadata *_metadata, const char *progs)
{
	int sock[2], fs;
	pid_t child;

	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_STREAM, 0, sock));
	child = fork_child(_metadata);
	if (child) {
		close(sock[1]);
		fs = receive_fd(_metadata, sock[0]);
		/* libbpf tries the kernel out with a socket filter, and loads BTF. */
		ASSERT_EQ(0, fsconfig(fs, FSCONFIG_SET_STRING, "delegate_cmds",
				      "prog_load:map_create:btf_load", 0));
		ASSERT_EQ(0, fsconfig(fs, FSCONFIG_SET_STRING, "delegate_progs", progs, 0));
		ASSERT_EQ(0, fsconfig(fs, FSCONFIG_SET_STRING, "delegate_maps", "array", 0));
		ASSERT_EQ(0, fsconfig(fs, FSCONFIG_SET_STRING, "delegate_attachs", "0x1", 0));
		ASSERT_EQ(0, fsconfig(fs, FSCONFIG_CMD_CREATE, NULL, NULL, 0));
		send_fd(_metadata, sock[0], fsmount(fs, 0, 0));
		EXPECT_EQ(0, wait_status(_metadata, child));
		exit_child(_metadata);
	}

	close(sock[0]);
	ASSERT_EQ(0, unshare(CLONE_NEWUSER | CLONE_NEWNS));
	ASSERT_EQ(0, write_file("/proc/self/setgroups", "deny"));
	ASSERT_EQ(0, write_file("/proc/self/uid_map", "0 0 1"));
	ASSERT_EQ(0, write_file("/proc/self/gid_map", "0 0 1"));
	send_fd(_metadata, sock[1], fsopen("bpf", 0));
	ASSERT_EQ(0, move_mount(receive_fd(_metadata, sock[1]), "", AT_FDCWD, "/sys/fs/bpf",
				MOVE_MOUNT_F_EMPTY_PATH));
	set_caps(_metadata, 1ULL << CAP_BPF);
}

static int new_token(struct __test_metadata *_metadata)
{
	int token = bpf_token_create(open("/sys/fs/bpf", O_RDONLY), NULL);

	ASSERT_LE(0, token);
	return token;
}

TEST(token_delegates_the_type_alone)
{
	enter_delegation(_metadata, "anycall");
	EXPECT_EQ(-EPERM, load_empty(0));
	EXPECT_LE(0, load_empty(new_token(_metadata)));
}

TEST(token_for_another_type)
{
	enter_delegation(_metadata, "syscall");
	EXPECT_EQ(-EPERM, load_empty(new_token(_metadata)));
}

/* libbpf makes itself a token from /sys/fs/bpf. */
TEST(token_covers_kfuncs_and_constants)
{
	char text[27] = "";

	enter_delegation(_metadata, "anycall:socket_filter");
	expect_it_runs(_metadata, load_script(_metadata));
	EXPECT_OUTCOME(run(_metadata, load(_metadata, "speculation", "fill_from_table"),
			   WORDS(PTR(text))), 0, 0, NONE);
	EXPECT_STREQ("zyxwvutsrqponmlkjihgfedcba", text);
}

static void make_private_dir(struct __test_metadata *_metadata)
{
	ASSERT_EQ(0, enter_fs(_metadata, "tmpfs"));
	ASSERT_EQ(0, mkdir("private", 0700));
}

static void expect_calls_of_nobody(struct __test_metadata *_metadata, int prog)
{
	struct call calls[] = {
		CALL(geteuid),
		CALL(open, PTR("private"), O_RDONLY),
		CALL(chown, PTR("private"), NOBODY, NOBODY),
		CALL(kill, getppid(), 0),
		CALL(setuid, 0),
	};

	RUN_SCRIPT(prog, calls);
	EXPECT_RESULTS(calls, NOBODY, -EACCES, -EPERM, -EPERM, -EPERM);
}

TEST(run_after_setuid)
{
	int prog = load_script(_metadata);

	make_private_dir(_metadata);
	become_nobody(_metadata);
	expect_calls_of_nobody(_metadata, prog);
}

TEST(descriptor_sent_to_an_unprivileged_process)
{
	int sock[2];
	pid_t child;

	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_STREAM, 0, sock));
	child = fork_child(_metadata);
	if (!child) {
		make_private_dir(_metadata);
		become_nobody(_metadata);
		EXPECT_EQ(-EPERM, load_empty(0));
		expect_calls_of_nobody(_metadata, receive_fd(_metadata, sock[1]));
		exit_child(_metadata);
	}
	send_fd(_metadata, sock[0], load_script(_metadata));
	EXPECT_EQ(0, wait_status(_metadata, child));
}

TEST_HARNESS_MAIN
