// SPDX-License-Identifier: GPL-2.0-only
/* What a program may not contain, and what others may not do with it. */
#include <bpf/btf.h>

#include "common.h"

#define CANNOT_USE "anycall programs cannot use "
#define ONLY_ARRAYS "anycall programs can only use frozen read-only arrays"

TEST_REFUSAL(forbidden, other_helper, EINVAL, "cannot use helper bpf_get_smp_processor_id")
TEST_REFUSAL(forbidden, nested_bpf, EINVAL, "cannot use helper bpf_sys_bpf")
TEST_REFUSAL(forbidden, other_kfunc, EINVAL, CANNOT_USE "other kfuncs")
TEST_REFUSAL(forbidden, global_function, EINVAL, CANNOT_USE "global functions")
TEST_REFUSAL(forbidden, callback, EINVAL, CANNOT_USE "the address of a function")
TEST_REFUSAL(forbidden, kernel_symbol, EINVAL,
	     CANNOT_USE "the address of a function or of a kernel")
TEST_REFUSAL(forbidden, atomic_add, EINVAL, CANNOT_USE "atomic read-modify-write")
TEST_REFUSAL(forbidden, compare_and_swap, EINVAL, CANNOT_USE "atomic read-modify-write")
TEST_REFUSAL(forbidden, global_variable, EINVAL, ONLY_ARRAYS)
TEST_REFUSAL(forbidden, kfunc_in_another_type, EACCES, "bpf_anycall_syscall is not allowed")
TEST_REFUSAL(forbidden, loop_in_another_type, EACCES, "bpf_iter_anycall_new is not allowed")

#define INSN(...) ((struct bpf_insn){ __VA_ARGS__ })
#define SET_R0 INSN(BPF_ALU64 | BPF_MOV | BPF_K)
#define EXIT INSN(BPF_JMP | BPF_EXIT)

static int load_insns(enum bpf_prog_type type, const struct bpf_insn *insns, size_t count,
		      struct bpf_prog_load_opts *opts)
{
	opts->log_buf = verifier_log;
	opts->log_size = sizeof(verifier_log);
	return bpf_prog_load(type, NULL, "GPL", insns, count, opts);
}

#define LOAD(...) ({									\
	DECLARE_LIBBPF_OPTS(bpf_prog_load_opts, opts, .prog_flags = BPF_F_SLEEPABLE);	\
	const struct bpf_insn insns[] = { __VA_ARGS__ };				\
											\
	load_insns(BPF_PROG_TYPE_ANYCALL, insns, ARRAY_SIZE(insns), &opts);		\
})

TEST(may_goto)
{
	expect_refusal(_metadata, LOAD(SET_R0, INSN(BPF_JMP | BPF_JCOND, .off = 1), SET_R0, EXIT),
		       EINVAL, CANNOT_USE "may_goto");
}

/* Register 11 addresses the arguments after the fifth. */
TEST(stack_argument)
{
	expect_refusal(_metadata,
		       LOAD(SET_R0, INSN(BPF_STX | BPF_MEM | BPF_DW, .dst_reg = 11, .off = -8),
			    EXIT),
		       EINVAL, CANNOT_USE "stack arguments");
}

/* No program type has these yet. */
TEST(indirect_call)
{
	expect_refusal(_metadata, LOAD(SET_R0, INSN(BPF_JMP | BPF_CALL | BPF_X), EXIT),
		       EINVAL, "unknown opcode 8d");
}

TEST(indirect_jump)
{
	expect_refusal(_metadata, LOAD(SET_R0, INSN(BPF_JMP | BPF_JA | BPF_X), EXIT),
		       EINVAL, CANNOT_USE "indirect calls or jumps");
}

TEST(load_acquire_and_store_release_are_allowed)
{
	int prog = LOAD(INSN(BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = 1, .imm = 7),
			INSN(BPF_STX | BPF_ATOMIC | BPF_DW, 10, 1, -8, BPF_STORE_REL),
			INSN(BPF_STX | BPF_ATOMIC | BPF_DW, 0, 10, -8, BPF_LOAD_ACQ), EXIT);

	ASSERT_LE(0, prog)
		TH_LOG("%s", verifier_log);
	EXPECT_EQ(7, run(_metadata, prog, WORDS()).retval);
}

static int new_map(struct __test_metadata *_metadata, enum bpf_map_type type, __u32 flags,
		   bool freeze)
{
	DECLARE_LIBBPF_OPTS(bpf_map_create_opts, opts, .map_flags = flags);
	int map = bpf_map_create(type, NULL, sizeof(int), sizeof(int), 1, &opts);

	ASSERT_LE(0, map);
	if (type == BPF_MAP_TYPE_ARRAY)
		ASSERT_EQ(0, bpf_map_update_elem(map, &(int){ 0 }, &(int){ 42 }, 0));
	if (freeze)
		ASSERT_EQ(0, bpf_map_freeze(map));
	return map;
}

#define LOAD_R1(kind, map) INSN(BPF_LD | BPF_IMM | BPF_DW, 1, kind, 0, map), INSN()

TEST(frozen_read_only_array_is_allowed)
{
	int map = new_map(_metadata, BPF_MAP_TYPE_ARRAY, BPF_F_RDONLY_PROG, true);
	int prog = LOAD(LOAD_R1(BPF_PSEUDO_MAP_VALUE, map), INSN(BPF_LDX | BPF_MEM | BPF_W, 0, 1),
			EXIT);

	ASSERT_LE(0, prog);
	EXPECT_EQ(42, run(_metadata, prog, WORDS()).retval);
	expect_refusal(_metadata,
		       LOAD(LOAD_R1(BPF_PSEUDO_MAP_VALUE, map), INSN(BPF_ST | BPF_MEM | BPF_W, 1),
			    SET_R0, EXIT),
		       EACCES, "write into map forbidden");
}

TEST(other_maps)
{
	const int maps[] = {
		new_map(_metadata, BPF_MAP_TYPE_ARRAY, BPF_F_RDONLY_PROG, false),
		new_map(_metadata, BPF_MAP_TYPE_ARRAY, 0, true),
		new_map(_metadata, BPF_MAP_TYPE_PERCPU_ARRAY, BPF_F_RDONLY_PROG, true),
		new_map(_metadata, BPF_MAP_TYPE_HASH, BPF_F_RDONLY_PROG, true),
		new_map(_metadata, BPF_MAP_TYPE_PROG_ARRAY, 0, true),
	};
	int i;

	for (i = 0; i < ARRAY_SIZE(maps); i++)
		expect_refusal(_metadata, LOAD(LOAD_R1(BPF_PSEUDO_MAP_FD, maps[i]), SET_R0, EXIT),
			       EINVAL, ONLY_ARRAYS);
}

TEST(not_sleepable)
{
	const struct bpf_insn insns[] = { SET_R0, EXIT };
	DECLARE_LIBBPF_OPTS(bpf_prog_load_opts, opts);

	expect_refusal(_metadata, load_insns(BPF_PROG_TYPE_ANYCALL, insns, 2, &opts),
		       EINVAL, "anycall programs can only be sleepable");
}

static void attach_to_script(struct __test_metadata *_metadata, enum bpf_prog_type type,
			     enum bpf_attach_type attach_type, const char *function)
{
	struct bpf_object *obj = open_prog(_metadata, "script", "script");
	DECLARE_LIBBPF_OPTS(bpf_prog_load_opts, opts, .expected_attach_type = attach_type);
	const struct bpf_insn insns[] = { SET_R0, EXIT };
	int id = btf__find_by_name_kind(bpf_object__btf(obj), function, BTF_KIND_FUNC);

	ASSERT_LT(0, id);
	opts.attach_btf_id = id;
	opts.attach_prog_fd = finish_load(obj, "script");
	expect_refusal(_metadata, load_insns(type, insns, ARRAY_SIZE(insns), &opts),
		       EINVAL, "Cannot trace or replace an anycall program");
}

TEST(freplace)
{
	attach_to_script(_metadata, BPF_PROG_TYPE_EXT, 0, "script");
}

TEST(fentry)
{
	attach_to_script(_metadata, BPF_PROG_TYPE_TRACING, BPF_TRACE_FENTRY, "script");
}

TEST(fexit_of_a_static_function)
{
	attach_to_script(_metadata, BPF_PROG_TYPE_TRACING, BPF_TRACE_FEXIT, "make_call");
}

TEST(run_from_the_kernel)
{
	int prog = load(_metadata, "run", "return_word");
	DECLARE_LIBBPF_OPTS(bpf_test_run_opts, opts, .ctx_in = &prog, .ctx_size_in = sizeof(prog));

	ASSERT_EQ(0, bpf_prog_test_run_opts(load(_metadata, "forbidden", "run_from_the_kernel"),
					    &opts));
	EXPECT_EQ(-EINVAL, (int)opts.retval);
}

TEST_HARNESS_MAIN
