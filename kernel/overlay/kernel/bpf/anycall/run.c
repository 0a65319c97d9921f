// SPDX-License-Identifier: GPL-2.0-only
/*
 * Running an anycall program.
 *
 * Unlike other sleepable programs it runs outside any RCU read-side section
 * and free to migrate, so it can block for as long as a system call can
 * without holding up anyone else. That is safe because verify.c leaves it
 * nothing to reach but its stack, its context, frozen maps and pinned pages.
 */
#include <linux/audit.h>
#include <linux/btf.h>
#include <linux/compat.h>
#include <linux/filter.h>
#include <linux/livepatch.h>
#include <linux/resume_user_mode.h>
#include <linux/safefetch.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/task_work.h>
#include <linux/uaccess.h>
#include <asm/syscall.h>

#include "run.h"

/* Do what a return to user space would, except to deliver signals. */
void bpf_anycall_do_work(void)
{
	unsigned long flags;

	while ((flags = read_thread_flags() & BPF_ANYCALL_TIF_WORK & ~_TIF_SIGPENDING)) {
		if (flags & (_TIF_NEED_RESCHED | _TIF_NEED_RESCHED_LAZY))
			schedule();
		if (flags & _TIF_NOTIFY_SIGNAL) {
			clear_notify_signal();
			task_work_run();
			/* A live patch is waiting for this task to leave the kernel. */
			if (klp_patch_pending(current))
				bpf_anycall_stop(current->bpf_anycall, BPF_ANYCALL_STOP_SIGNAL);
		}
		if (flags & _TIF_NOTIFY_RESUME)
			resume_user_mode_work(current_pt_regs());
	}
}

static int check_caller(void)
{
	if (READ_ONCE(bpf_anycall_disabled))
		return -EOPNOTSUPP;

	/* The allow-list is written in native call numbers. */
	if (in_compat_syscall())
		return -EOPNOTSUPP;

	/*
	 * A tracer pairs each entry stop with an exit stop, and a dispatcher
	 * emulates a call from the registers that it finds in a signal frame.
	 * Nested calls would mislead both.
	 */
	if (current->ptrace || test_syscall_work(SYSCALL_USER_DISPATCH))
		return -EBUSY;

	if (WARN_ON_ONCE(current->bpf_anycall || (current->flags & PF_KTHREAD)))
		return -EINVAL;
	return 0;
}

static int read_input(struct bpf_anycall_in *in, const struct bpf_prog *prog,
		      const union bpf_attr *attr)
{
	int err;

	if (attr->test.data_in || attr->test.data_size_in || attr->test.data_out ||
	    attr->test.data_size_out || attr->test.repeat || attr->test.flags ||
	    attr->test.cpu || attr->test.batch_size || attr->test.retval || attr->test.duration)
		return -EINVAL;

	if (attr->test.ctx_size_in < offsetofend(struct bpf_anycall_in, flags) ||
	    attr->test.ctx_size_out < offsetofend(struct bpf_anycall_out, retval))
		return -EINVAL;
	if (attr->test.ctx_size_in > PAGE_SIZE || attr->test.ctx_size_out > PAGE_SIZE)
		return -E2BIG;

	err = copy_struct_from_user(in, sizeof(*in), u64_to_user_ptr(attr->test.ctx_in),
				    attr->test.ctx_size_in);
	if (err)
		return err;
	if (in->flags)
		return -EINVAL;
	if (in->prog_id && in->prog_id != prog->aux->id)
		return -ESTALE;
	return 0;
}

static void end_run(struct bpf_anycall_run *run)
{
	bpf_anycall_unmap_all(run);
	current->bpf_anycall = NULL;
}

static void run_prog(struct bpf_anycall_run *run)
{
	struct pt_regs *regs = run->regs;
	int nr = syscall_get_nr(current, regs);
	unsigned long args[BPF_ANYCALL_ARGS];
	unsigned int scope;

	/*
	 * Seccomp, audit and tracepoints read the task's own registers, so that
	 * is where each inner call goes. Those of bpf() come back at the end.
	 */
	syscall_get_arguments(current, regs, args);

	/* Audit records do not nest: bpf() gets its own now, as a success. */
	syscall_set_return_value(current, regs, 0, 0);
	audit_syscall_exit(regs);

	/* The program is the caller's code: it reads what its inner calls wrote. */
	scope = safefetch_suspend();
	current->bpf_anycall = run;
	/* Not bpf_prog_run(), which wants migration disabled. */
	run->out.retval = run->prog->bpf_func(&run->out.ctx, run->prog->insnsi);
	arch_bpf_anycall_clear_branch_history();
	run->out.stop = run->stop;
	end_run(run);
	safefetch_resume(scope);

	arch_bpf_anycall_set_nr(regs, nr);
	arch_bpf_anycall_set_args(regs, args, 0, BPF_ANYCALL_ARGS);
}

static int bpf_anycall_prog_run(struct bpf_prog *prog, const union bpf_attr *attr,
				union bpf_attr __user *uattr)
{
	struct bpf_anycall_run run = {
		.regs = current_pt_regs(),
		.prog = prog,
		.mappings = LIST_HEAD_INIT(run.mappings),
		.grace = BPF_ANYCALL_GRACE_STEPS,
	};
	struct bpf_anycall_in in;
	int err;

	BUILD_BUG_ON(sizeof(struct bpf_anycall_in) != 88);
	BUILD_BUG_ON(sizeof(struct bpf_anycall_out) != 104);

	err = check_caller() ?: read_input(&in, prog, attr);
	if (err)
		return err;

	run.out.ctx = in.ctx;
	run_prog(&run);

	/*
	 * The program has had its effects. No restart code may leave from here,
	 * nor an error that a caller could take for "it never started".
	 */
	if (copy_struct_to_user(u64_to_user_ptr(attr->test.ctx_out), attr->test.ctx_size_out,
				&run.out, sizeof(run.out), NULL))
		return -ENODATA;
	return 0;
}

const struct bpf_prog_ops bpf_anycall_prog_ops = {
	.test_run = bpf_anycall_prog_run,
};

/* do_exit() runs on top of the frames of the run, and never returns to them. */
void __bpf_anycall_task_exit(void)
{
	struct bpf_anycall_run *run = current->bpf_anycall;

	end_run(run);
	bpf_prog_put(run->prog);
}

__bpf_kfunc_start_defs();

/**
 * bpf_anycall_context() - Get the program's context from any of its functions
 *
 * Return: The pointer that the program was entered with.
 */
__bpf_kfunc struct bpf_anycall_ctx *bpf_anycall_context(void)
{
	return &current->bpf_anycall->out.ctx;
}

__bpf_kfunc_end_defs();
