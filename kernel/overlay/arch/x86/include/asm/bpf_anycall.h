/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _ASM_X86_BPF_ANYCALL_H
#define _ASM_X86_BPF_ANYCALL_H

#include <linux/types.h>
#include <asm/alternative.h>
#include <asm/cpufeature.h>
#include <asm/ptrace.h>

/* Unlike those of <asm/syscall.h> these keep all 64 bits, so that no number has an alias. */
static __always_inline void arch_bpf_anycall_set_nr(struct pt_regs *regs, unsigned long nr)
{
	regs->orig_ax = nr;
}

static __always_inline unsigned long arch_bpf_anycall_get_nr(const struct pt_regs *regs)
{
	return regs->orig_ax;
}

/*
 * Set the arguments from number @from up to @to. Unlike syscall_set_arguments()
 * this need not ask whether the task is in a compat call: those start no run.
 */
static __always_inline void arch_bpf_anycall_set_args(struct pt_regs *regs,
						      const unsigned long *args, int from, int to)
{
	if (from <= 0 && to > 0)
		regs->di = args[0];
	if (from <= 1 && to > 1)
		regs->si = args[1];
	if (from <= 2 && to > 2)
		regs->dx = args[2];
	if (from <= 3 && to > 3)
		regs->r10 = args[3];
	if (from <= 4 && to > 4)
		regs->r8 = args[4];
	if (from <= 5 && to > 5)
		regs->r9 = args[5];
}

/* The Indirect Branch History Fence, which is a NOP where it is not needed. */
#define __BPF_ANYCALL_IBHF ".byte 0xf3, 0x48, 0x0f, 0x1e, 0xf8"

/*
 * The caller's data steers the program's branches, so the history that they
 * leave is as hostile as that of user space. It is made in kernel mode, where
 * BHI_DIS_S alone does not help. So this does what the JIT does at the end of
 * a classic BPF program. clear_bhb_loop() changes only the registers named.
 */
static __always_inline void arch_bpf_anycall_clear_branch_history(void)
{
	asm volatile(ALTERNATIVE_2("", __BPF_ANYCALL_IBHF, X86_FEATURE_CLEAR_BHB_HW,
				   "call clear_bhb_loop; " __BPF_ANYCALL_IBHF,
				   X86_FEATURE_CLEAR_BHB_LOOP)
		     : ASM_CALL_CONSTRAINT : : "rax", "rcx", "memory");
}

/* Whether there is any such history to clear. */
static inline bool arch_bpf_anycall_has_branch_history(void)
{
	return cpu_feature_enabled(X86_FEATURE_CLEAR_BHB_HW) ||
	       cpu_feature_enabled(X86_FEATURE_CLEAR_BHB_LOOP);
}

/*
 * The JIT keeps R6 to R9 in these, where the caller's values would stay within
 * reach of a speculative gadget deep in a handler. The compiler restores them.
 */
static __always_inline void arch_bpf_anycall_clear_regs(void)
{
	asm volatile("xor %%ebx, %%ebx; xor %%r13d, %%r13d; xor %%r14d, %%r14d; xor %%r15d, %%r15d"
		     : : : "rbx", "r13", "r14", "r15");
}

/* Whether a call may nest. */
bool arch_bpf_anycall_allows(unsigned long nr);

/* Run the handler of a call that may nest, or return -ENOSYS. */
long arch_bpf_anycall_dispatch(const struct pt_regs *regs, unsigned long nr);

#endif /* _ASM_X86_BPF_ANYCALL_H */
