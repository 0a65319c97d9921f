/* SPDX-License-Identifier: GPL-2.0-only */
/* What the two ways to make an inner call share: by number, and bound at load. */
#ifndef _BPF_ANYCALL_SYSCALL_H
#define _BPF_ANYCALL_SYSCALL_H

#include <linux/err.h>
#include <linux/kstack_erase.h>
#include <linux/sched.h>

#include "run.h"

s64 bpf_anycall_syscall(u64 nr, u64 a0, u64 a1, u64 a2, u64 a3);
long bpf_anycall_slow_call(struct pt_regs *regs);
long bpf_anycall_return_error(long ret);

/* Put the arguments from number @from up to @to where those of a plain call would be. */
static __always_inline void bpf_anycall_set_args(struct bpf_anycall_run *run, struct pt_regs *regs,
						 int from, int to, u64 a0, u64 a1, u64 a2, u64 a3)
{
	const unsigned long args[] = { a0, a1, a2, a3, run->out.ctx.a4, run->out.ctx.a5 };

	arch_bpf_anycall_set_args(regs, args, from, to);
}

/* Non-zero if the thread has anything to do on its way into a call or out of it. */
static __always_inline unsigned long bpf_anycall_pending_work(void)
{
	/* A call comes between any two uses, and READ_ONCE() would cost a move. */
	unsigned long work = data_race(current_thread_info()->syscall_work);

	return (read_thread_flags() & BPF_ANYCALL_TIF_WORK) | work;
}

/*
 * End a call that began with no work pending. If it has failed, it may have been
 * interrupted. Otherwise whatever came up waits for the program's next call or
 * loop step, or its end, which are never far.
 */
static __always_inline long bpf_anycall_return(long ret)
{
	return IS_ERR_VALUE(ret) ? bpf_anycall_return_error(ret) : ret;
}

/* Whether bpf_anycall_mitigate() does anything. That is settled at boot. */
static inline bool bpf_anycall_needs_mitigation(void)
{
	return IS_ENABLED(CONFIG_KSTACK_ERASE) || arch_bpf_anycall_has_branch_history();
}

/* The mitigations of a crossing that every inner call repeats. */
static __always_inline void bpf_anycall_mitigate(void)
{
#ifdef CONFIG_KSTACK_ERASE
	stackleak_erase_on_task_stack();
#endif
	arch_bpf_anycall_clear_branch_history();
}

#endif /* _BPF_ANYCALL_SYSCALL_H */
