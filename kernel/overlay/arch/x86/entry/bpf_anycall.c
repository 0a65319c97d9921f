// SPDX-License-Identifier: GPL-2.0-only
/* System call dispatch for anycall programs */

#include <linux/errno.h>
#include <asm/bpf_anycall.h>
#include <asm/unistd.h>

#define __SYSCALL_NORETURN __SYSCALL

#define __SYSCALL(nr, sym) extern long __x64_##sym(const struct pt_regs *);
#include <asm/syscalls_64.h>
#undef __SYSCALL

static __always_inline bool is_listed(unsigned long nr)
{
	switch (nr) {
#define __BPF_ANYCALL(name) case __NR_##name:
#include <asm/bpf_anycall_calls.h>
		return true;
	default:
		return false;
	}
}

bool arch_bpf_anycall_allows(unsigned long nr)
{
	return is_listed(nr);
}

/*
 * is_listed() folds at compile time, so the check and the dispatch are one
 * tree of direct branches. As in x64_sys_call() there is no indirect branch
 * for a program to aim its branch history at, and no table to index out of
 * bounds under speculation.
 */
long arch_bpf_anycall_dispatch(const struct pt_regs *regs, unsigned long nr)
{
	switch (nr) {
#define __SYSCALL(nr, sym) case nr: return is_listed(nr) ? __x64_##sym(regs) : -ENOSYS;
#include <asm/syscalls_64.h>
	default:
		return -ENOSYS;
	}
}
