/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _LINUX_BPF_ANYCALL_H
#define _LINUX_BPF_ANYCALL_H

#include <linux/bpf.h>
#include <linux/sched.h>

struct bpf_verifier_env;

static inline bool bpf_prog_is_anycall(const struct bpf_prog *prog)
{
	return IS_ENABLED(CONFIG_BPF_ANYCALL) && prog->type == BPF_PROG_TYPE_ANYCALL;
}

/* For the verifier, on programs for which bpf_prog_is_anycall() holds. */
void bpf_anycall_restrict_env(struct bpf_verifier_env *env);
int bpf_anycall_check_prog(struct bpf_verifier_env *env);
void bpf_anycall_bind_calls(struct bpf_verifier_env *env);

#ifdef CONFIG_BPF_ANYCALL
void __bpf_anycall_task_exit(void);

/* Release what a run holds if the task dies in it, as seccomp can make it. */
static inline void bpf_anycall_task_exit(void)
{
	if (unlikely(current->bpf_anycall))
		__bpf_anycall_task_exit();
}

/* An oops rewinds the stack that the run lies on. What it held is leaked. */
static inline void bpf_anycall_task_oops(void)
{
	current->bpf_anycall = NULL;
}
#else
static inline void bpf_anycall_task_exit(void) { }
static inline void bpf_anycall_task_oops(void) { }
#endif

#endif /* _LINUX_BPF_ANYCALL_H */
