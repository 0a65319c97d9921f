// SPDX-License-Identifier: GPL-2.0-only
/* System call dispatch for anycall programs */

#include <asm/bpf_anycall.h>
#include <asm/bpf_anycall_dispatch.h>

bool arch_bpf_anycall_allows(unsigned long nr)
{
	return __arch_bpf_anycall_allows(nr);
}

long arch_bpf_anycall_dispatch(const struct pt_regs *regs, unsigned long nr)
{
	return __arch_bpf_anycall_dispatch(regs, nr);
}
