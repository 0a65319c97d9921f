// SPDX-License-Identifier: GPL-2.0-only
/* Which programs are defended, and by whom. */
#include <linux/btf.h>
#include <linux/cpu.h>
#include <linux/nospec.h>
#include <linux/prctl.h>
#include <linux/slab.h>
#include <linux/sysctl.h>

#include "internal.h"

/* Whose defended programs get VeriFence. The others get the verifier's own defences. */
enum vf_scope {
	VF_NOBODY,
	VF_CAP_BPF,
	VF_EVERYBODY,
};

static int sysctl_spec_force __read_mostly;
static int sysctl_verifence __read_mostly = VF_CAP_BPF;

static bool in_scope(const struct bpf_verifier_env *env)
{
	return READ_ONCE(sysctl_verifence) >= (env->bpf_capable ? VF_CAP_BPF : VF_EVERYBODY);
}

/*
 * Whether no load can bypass a store, on any CPU and until the next boot. A setting
 * for one task, which has PR_SPEC_PRCTL, will not do: a program runs in any task.
 */
static bool store_bypass_disabled(void)
{
	return arch_prctl_spec_ctrl_get(current, PR_SPEC_STORE_BYPASS) == PR_SPEC_DISABLE;
}

/* An exemption is for whoever could clear kernel.bpf_spec_force. No token grants it. */
static int check_exemption(struct bpf_verifier_env *env, u32 prog_flags)
{
	if (!capable(CAP_SYS_ADMIN)) {
		bpf_verifier_log_write(env, "BPF_F_NO_VERIFENCE requires CAP_SYS_ADMIN\n");
		return -EPERM;
	}
	/* Some types of program are defended whoever loads them. */
	if (prog_flags & BPF_F_VERIFENCE || !env->bypass_spec_v1) {
		bpf_verifier_log_write(env,
				       "BPF_F_NO_VERIFENCE on a program that must be defended\n");
		return -EINVAL;
	}
	return 0;
}

int bpf_verifence_init(struct bpf_verifier_env *env, u32 prog_flags)
{
	struct bpf_verifence *vf;

	BTF_TYPE_EMIT_ENUM(BPF_F_VERIFENCE);
	BUILD_BUG_ON(BPF_NOSPEC_CODE != (BPF_ST | BPF_NOSPEC));

	if (prog_flags & BPF_F_NO_VERIFENCE)
		return check_exemption(env, prog_flags);

	if (cpu_mitigations_off() || bpf_prog_is_offloaded(env->prog->aux)) {
		if (!(prog_flags & BPF_F_VERIFENCE))
			return 0;
		bpf_verifier_log_write(env, "no Spectre defences %s\n", cpu_mitigations_off() ?
				       "with mitigations=off" : "for an offloaded program");
		return -EOPNOTSUPP;
	}

	if (prog_flags & BPF_F_VERIFENCE || READ_ONCE(sysctl_spec_force)) {
		env->bypass_spec_v1 = bpf_jit_bypass_spec_v1();
		env->bypass_spec_v4 = bpf_jit_bypass_spec_v4();
	}
	if (env->bypass_spec_v1 || !in_scope(env))
		return 0;

	vf = kzalloc_obj(*vf, GFP_KERNEL_ACCOUNT);
	if (!vf)
		return -ENOMEM;
	INIT_LIST_HEAD(&vf->waiting);
	INIT_LIST_HEAD(&vf->followed);
	env->verifence = vf;

	vf->insn_cnt = env->prog->len;
	vf->insns = kvzalloc_objs(*vf->insns, vf->insn_cnt, GFP_KERNEL_ACCOUNT);
	if (!vf->insns)
		return -ENOMEM;

	env->bypass_spec_v4 |= store_bypass_disabled();

	/*
	 * From here on the verifier checks the real paths as it would without
	 * defences. A loader without any capability keeps the barrier after each
	 * critical store, which rests on less code.
	 */
	vf->stores = !env->bypass_spec_v4 && env->bpf_capable;
	env->bypass_spec_v4 |= vf->stores;
	env->bypass_spec_v1 = true;
	return 0;
}

void bpf_verifence_free(struct bpf_verifier_env *env)
{
	struct bpf_verifence *vf = env->verifence;

	if (!vf)
		return;
	vf_free_states(vf);
	kvfree(vf->insns);
	kfree(vf);
}

bool bpf_verifence_fences_stores(const struct bpf_verifier_env *env)
{
	return env->verifence->stores;
}

#ifdef CONFIG_SYSCTL
static int switch_handler(const struct ctl_table *table, int write, void *buffer, size_t *lenp,
			  loff_t *ppos)
{
	if (write && !capable(CAP_SYS_ADMIN))
		return -EPERM;
	return proc_dointvec_minmax(table, write, buffer, lenp, ppos);
}

static const struct ctl_table verifence_table[] = {
	{
		.procname	= "bpf_spec_force",
		.data		= &sysctl_spec_force,
		.maxlen		= sizeof(int),
		.mode		= 0644,
		.proc_handler	= switch_handler,
		.extra1		= SYSCTL_ZERO,
		.extra2		= SYSCTL_ONE,
	},
	{
		.procname	= "bpf_verifence",
		.data		= &sysctl_verifence,
		.maxlen		= sizeof(int),
		.mode		= 0644,
		.proc_handler	= switch_handler,
		.extra1		= SYSCTL_ZERO,
		.extra2		= SYSCTL_TWO,
	},
};

static int __init verifence_sysctl_init(void)
{
	register_sysctl_init("kernel", verifence_table);
	return 0;
}
late_initcall(verifence_sysctl_init);
#endif
