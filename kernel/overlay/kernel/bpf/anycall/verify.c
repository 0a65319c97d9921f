// SPDX-License-Identifier: GPL-2.0-only
/*
 * What an anycall program may contain.
 *
 * Its descriptor can be handed to anyone, and it runs with no RCU protection
 * and on no fixed CPU. So all that it can use is listed here, and whatever the
 * BPF core gains in future stays out of its reach until it is added.
 */
#include <linux/bpf_verifier.h>
#include <linux/btf_ids.h>
#include <linux/cpu.h>
#include <linux/filter.h>
#include <linux/sysctl.h>

#include "run.h"

int bpf_anycall_disabled __read_mostly;

BTF_KFUNCS_START(bpf_anycall_kfunc_ids)
BTF_ID_FLAGS(func, bpf_anycall_context)
BTF_ID_FLAGS(func, bpf_anycall_syscall, KF_SLEEPABLE)
BTF_ID_FLAGS(func, bpf_anycall_map, KF_SLEEPABLE | KF_ACQUIRE | KF_RET_NULL)
BTF_ID_FLAGS(func, bpf_anycall_map_rdonly, KF_SLEEPABLE | KF_ACQUIRE | KF_RET_NULL)
BTF_ID_FLAGS(func, bpf_anycall_unmap, KF_SLEEPABLE | KF_RELEASE)
BTF_ID_FLAGS(func, bpf_anycall_copy_to_user, KF_SLEEPABLE)
BTF_ID_FLAGS(func, bpf_iter_anycall_new, KF_ITER_NEW)
BTF_ID_FLAGS(func, bpf_iter_anycall_next, KF_SLEEPABLE | KF_ITER_NEXT | KF_RET_NULL)
BTF_ID_FLAGS(func, bpf_iter_anycall_destroy, KF_ITER_DESTROY)
BTF_KFUNCS_END(bpf_anycall_kfunc_ids)

static const struct btf_kfunc_id_set bpf_anycall_kfunc_set = {
	.owner = THIS_MODULE,
	.set = &bpf_anycall_kfunc_ids,
};

static const struct bpf_func_proto *
bpf_anycall_func_proto(enum bpf_func_id func_id, const struct bpf_prog *prog)
{
	return func_id == BPF_FUNC_copy_from_user ? &bpf_anycall_copy_from_user_proto : NULL;
}

static bool bpf_anycall_is_valid_access(int off, int size, enum bpf_access_type type,
					const struct bpf_prog *prog,
					struct bpf_insn_access_aux *info)
{
	return off >= 0 && off + size <= sizeof(struct bpf_anycall_ctx) && !(off % size);
}

const struct bpf_verifier_ops bpf_anycall_verifier_ops = {
	.get_func_proto = bpf_anycall_func_proto,
	.is_valid_access = bpf_anycall_is_valid_access,
};

/* Whoever runs the program need not have its loader's CAP_PERFMON. */
void bpf_anycall_restrict_env(struct bpf_verifier_env *env)
{
	env->allow_ptr_leaks = false;
	env->allow_uninit_stack = false;
	env->bypass_spec_v1 = bpf_jit_bypass_spec_v1() || cpu_mitigations_off();
	env->bypass_spec_v4 = bpf_jit_bypass_spec_v4() || cpu_mitigations_off();
}

/* Returns what is wrong with @insn, as the object of "cannot use", or NULL. */
static const char *forbidden_use(struct bpf_insn *insn)
{
	/* The set common to all program types has per-CPU and RCU state. */
	if (bpf_pseudo_kfunc_call(insn) &&
	    (insn->off || !btf_id_set8_contains(&bpf_anycall_kfunc_ids, insn->imm)))
		return "other kfuncs than their own";

	/* It ends a loop after some wall time, which blocking calls use up. */
	if (bpf_is_may_goto_insn(insn))
		return "may_goto";

	/* A mapping can be misaligned, and a split lock in the kernel is fatal. */
	if (BPF_CLASS(insn->code) == BPF_STX && BPF_MODE(insn->code) == BPF_ATOMIC &&
	    !bpf_atomic_is_load_store(insn))
		return "atomic read-modify-write instructions";

	/* Their slots get no barrier against speculative store bypass. */
	if (insn->dst_reg >= MAX_BPF_REG || insn->src_reg >= MAX_BPF_REG)
		return "stack arguments";

	if (insn->code == (BPF_JMP | BPF_CALL | BPF_X) || insn->code == (BPF_JMP | BPF_JA | BPF_X))
		return "indirect calls or jumps";

	if (insn->code == (BPF_LD | BPF_IMM | BPF_DW) &&
	    (insn->src_reg == BPF_PSEUDO_BTF_ID || insn->src_reg == BPF_PSEUDO_FUNC))
		return "the address of a function or of a kernel variable";

	return NULL;
}

int bpf_anycall_check_prog(struct bpf_verifier_env *env)
{
	struct bpf_prog *prog = env->prog;
	const char *use;
	u32 i;

	if (READ_ONCE(bpf_anycall_disabled)) {
		bpf_log(&env->log, "the sysctl kernel.bpf_anycall_disabled is set\n");
		return -EOPNOTSUPP;
	}

	if (!prog->sleepable) {
		bpf_log(&env->log, "anycall programs can only be sleepable\n");
		return -EINVAL;
	}

	/* Each is verified once however often it runs, which loop.c cannot have. */
	for (i = 1; i < env->subprog_cnt; i++) {
		if (bpf_subprog_is_global(env, i)) {
			bpf_log(&env->log, "anycall programs cannot use global functions\n");
			return -EINVAL;
		}
	}

	/* A writable map would carry data from one caller's run to another's. */
	for (i = 0; i < env->used_map_cnt; i++) {
		struct bpf_map *map = env->used_maps[i];

		if (map->map_type != BPF_MAP_TYPE_ARRAY || !bpf_map_is_rdonly(map)) {
			bpf_log(&env->log,
				"anycall programs can only use frozen read-only arrays\n");
			return -EINVAL;
		}
	}

	for (i = 0; i < prog->len; i++) {
		use = forbidden_use(&prog->insnsi[i]);
		if (use) {
			verbose_linfo(env, i, "; ");
			bpf_log(&env->log, "%u: anycall programs cannot use %s\n", i, use);
			return -EINVAL;
		}
	}
	return 0;
}

static const struct ctl_table bpf_anycall_sysctls[] = {
	{
		.procname = "bpf_anycall_disabled",
		.data = &bpf_anycall_disabled,
		.maxlen = sizeof(bpf_anycall_disabled),
		.mode = 0644,
		.proc_handler = proc_dointvec_minmax,
		.extra1 = SYSCTL_ZERO,
		.extra2 = SYSCTL_ONE,
	},
};

static int __init bpf_anycall_init(void)
{
	register_sysctl_init("kernel", bpf_anycall_sysctls);
	return register_btf_kfunc_id_set(BPF_PROG_TYPE_ANYCALL, &bpf_anycall_kfunc_set);
}
late_initcall(bpf_anycall_init);
