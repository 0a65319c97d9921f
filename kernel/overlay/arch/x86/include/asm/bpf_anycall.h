/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _ASM_X86_BPF_ANYCALL_H
#define _ASM_X86_BPF_ANYCALL_H

#include <linux/types.h>
#include <asm/ptrace.h>

/*
 * Put an inner call where a plain one would be. Unlike syscall_set_arguments()
 * this need not ask whether the task is in a compat call: those start no run.
 */
static __always_inline void arch_bpf_anycall_set_call(struct pt_regs *regs, unsigned long nr,
						      const unsigned long *args)
{
	regs->orig_ax = nr;
	regs->di = args[0];
	regs->si = args[1];
	regs->dx = args[2];
	regs->r10 = args[3];
	regs->r8 = args[4];
	regs->r9 = args[5];
}

/* Whether a call may nest. */
bool arch_bpf_anycall_allows(unsigned long nr);

/* Run the handler of a call that may nest, or return -ENOSYS. */
long arch_bpf_anycall_dispatch(const struct pt_regs *regs, unsigned long nr);

#endif /* _ASM_X86_BPF_ANYCALL_H */
