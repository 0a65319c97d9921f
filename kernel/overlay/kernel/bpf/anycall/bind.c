// SPDX-License-Identifier: GPL-2.0-only
/*
 * Binding inner calls at load.
 *
 * Nearly every call of bpf_anycall_syscall() has a constant number. Where that
 * is one of the common calls, the program calls a function made for it, which
 * looks nothing up and passes only the arguments that the handler takes.
 */
#include <linux/bpf_verifier.h>
#include <linux/filter.h>
#include <linux/safefetch.h>
#include <asm/bpf_anycall_dispatch.h>

#include "syscall.h"

static __always_inline long bound_call(unsigned long nr, int nargs, bool uaddr,
				       u64 a0, u64 a1, u64 a2, u64 a3)
{
	struct bpf_anycall_run *run = current->bpf_anycall;
	struct pt_regs *regs = run->regs;

	arch_bpf_anycall_set_nr(regs, nr);
	bpf_anycall_set_args(run, regs, 0, nargs, a0, a1, a2, a3);
	if (unlikely(bpf_anycall_pending_work() | run->stop)) {
		/* Seccomp, audit and tracepoints get to see all six arguments. */
		bpf_anycall_set_args(run, regs, nargs, BPF_ANYCALL_ARGS, a0, a1, a2, a3);
		return bpf_anycall_slow_call(regs);
	}

	run->out.calls++;
	/* A handler that is given no user address has nothing to fetch twice. */
	if (!uaddr)
		return bpf_anycall_return(__arch_bpf_anycall_dispatch(regs, nr));
	return bpf_anycall_return(safefetch_syscall(__arch_bpf_anycall_dispatch(regs, nr)));
}

/*
 * Two functions for each call, of which the second is for the machines that need
 * it. They ignore the number that they are passed, so no binding can be unsafe.
 */
#define __BPF_ANYCALL_BOUND(name, nargs, uaddr)						\
static noinline long bpf_anycall_bound_##name(u64 nr, u64 a0, u64 a1, u64 a2, u64 a3)	\
{											\
	return bound_call(__NR_##name, nargs, uaddr, a0, a1, a2, a3);			\
}											\
											\
static long bpf_anycall_bound_mitigated_##name(u64 nr, u64 a0, u64 a1, u64 a2, u64 a3)	\
{											\
	long ret;									\
											\
	bpf_anycall_mitigate();								\
	arch_bpf_anycall_clear_regs();							\
	ret = bpf_anycall_bound_##name(nr, a0, a1, a2, a3);				\
	barrier(); /* A tail call would bring the registers back. */			\
	return ret;									\
}
#include <asm/bpf_anycall_bound.h>
#undef __BPF_ANYCALL_BOUND

/* Returns the function that is made for call @nr, or NULL. */
static void *bound_function(u32 nr)
{
	bool mitigated = bpf_anycall_needs_mitigation();

	switch (nr) {
#define __BPF_ANYCALL_BOUND(name, nargs, uaddr)	\
	case __NR_##name:			\
		return mitigated ? bpf_anycall_bound_mitigated_##name : bpf_anycall_bound_##name;
#include <asm/bpf_anycall_bound.h>
#undef __BPF_ANYCALL_BOUND
	default:
		return NULL;
	}
}

/* The last rewrite, after each kfunc call has been given its address. */
void bpf_anycall_bind_calls(struct bpf_verifier_env *env)
{
	for (u32 i = 0; i < env->prog->len; i++) {
		const struct bpf_insn_aux_data *aux = &env->insn_aux_data[i];
		struct bpf_insn *insn = &env->prog->insnsi[i];
		void *function;

		if (!bpf_pseudo_kfunc_call(insn) ||
		    insn->imm != BPF_CALL_IMM(bpf_anycall_syscall) ||
		    !(aux->const_reg_mask & BIT(BPF_REG_1)))
			continue;

		function = bound_function(aux->const_reg_vals[BPF_REG_1]);
		if (function)
			*insn = BPF_EMIT_CALL(function);
	}
}
