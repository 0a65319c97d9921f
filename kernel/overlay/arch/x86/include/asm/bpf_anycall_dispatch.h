/* SPDX-License-Identifier: GPL-2.0-only */
/* The allow-list and the dispatch, inline, so that a constant number folds them away. */
#ifndef _ASM_X86_BPF_ANYCALL_DISPATCH_H
#define _ASM_X86_BPF_ANYCALL_DISPATCH_H

#include <linux/errno.h>
#include <asm/ptrace.h>
#include <asm/unistd.h>

#define __SYSCALL_NORETURN __SYSCALL

#define __SYSCALL(nr, sym) extern long __x64_##sym(const struct pt_regs *);
#include <asm/syscalls_64.h>
#undef __SYSCALL

static __always_inline bool __arch_bpf_anycall_allows(unsigned long nr)
{
	switch (nr) {
#define __BPF_ANYCALL(name) case __NR_##name:
#include <asm/bpf_anycall_calls.h>
#undef __BPF_ANYCALL
		return true;
	default:
		return false;
	}
}

/*
 * The allow-list folds at compile time, so the check and the dispatch are one
 * tree of direct branches. As in x64_sys_call() there is no indirect branch
 * for a program to aim its branch history at, and no table to index out of
 * bounds under speculation.
 */
static __always_inline long __arch_bpf_anycall_dispatch(const struct pt_regs *regs,
							unsigned long nr)
{
	switch (nr) {
#define __SYSCALL(nr, sym)	\
	case nr:		\
		return __arch_bpf_anycall_allows(nr) ? __x64_##sym(regs) : -ENOSYS;
#include <asm/syscalls_64.h>
#undef __SYSCALL
	default:
		return -ENOSYS;
	}
}

#undef __SYSCALL_NORETURN

#endif /* _ASM_X86_BPF_ANYCALL_DISPATCH_H */
