/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _BPF_ANYCALL_RUN_H
#define _BPF_ANYCALL_RUN_H

#include <linux/bpf_anycall.h>
#include <linux/list.h>
#include <linux/thread_info.h>
#include <uapi/linux/bpf_anycall.h>
#include <asm/bpf_anycall.h>

/**
 * struct bpf_anycall_run - One invocation of an anycall program
 * @index: The value that bpf_iter_anycall_next() yielded last.
 * @out: The program's context and the counters, as the caller will get them.
 * @regs: The task's user registers, which hold the inner call.
 * @stop: An &enum bpf_anycall_stop, as wide as the flags that it is tested with.
 * @prog: The program. bpf() holds a reference to it for the run.
 * @mappings: What bpf_anycall_map() has pinned.
 * @grace: Loop steps left now that a signal is pending.
 *
 * It lies on the kernel stack of the task that runs the program, and only that
 * task touches it. current->bpf_anycall points to it throughout the run, and a
 * program of this type has no other way to run, so the kfuncs rely on that.
 */
struct bpf_anycall_run {
	s64 index;
	struct bpf_anycall_out out;
	struct pt_regs *regs;
	unsigned long stop;
	struct bpf_prog *prog;
	struct list_head mappings;
	u32 grace;
};

/* How many arguments a system call can have. */
#define BPF_ANYCALL_ARGS 6

/* What a return to user space would have attended to. */
#define BPF_ANYCALL_TIF_WORK (_TIF_SIGPENDING | _TIF_NOTIFY_SIGNAL | _TIF_NOTIFY_RESUME | \
			      _TIF_NEED_RESCHED | _TIF_NEED_RESCHED_LAZY)

/* The first reason stands. */
static inline void bpf_anycall_stop(struct bpf_anycall_run *run, enum bpf_anycall_stop why)
{
	if (!run->stop)
		run->stop = why;
}

extern int bpf_anycall_disabled;
extern const struct bpf_func_proto bpf_anycall_copy_from_user_proto;

void bpf_anycall_do_work(void);
void bpf_anycall_unmap_all(struct bpf_anycall_run *run);

#endif /* _BPF_ANYCALL_RUN_H */
