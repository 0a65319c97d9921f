// SPDX-License-Identifier: GPL-2.0-only
/*
 * Inner calls: the system calls of an anycall program.
 *
 * Each one passes the entry and exit work that it would pass coming from user
 * space. Where the thread's flags show that there is none, it goes straight to
 * its handler, as a plain call does.
 */
#include <linux/btf.h>
#include <linux/entry-common.h>
#include <linux/randomize_kstack.h>
#include <linux/safefetch.h>
#include <linux/sched/signal.h>
#include <asm/syscall.h>
#include <asm/unistd.h>

#include "syscall.h"

static bool wants_restart(long ret)
{
	return ret == -ERESTARTSYS || ret == -ERESTARTNOINTR ||
	       ret == -ERESTARTNOHAND || ret == -ERESTART_RESTARTBLOCK;
}

/* The calls left to a program that has to stop. They touch no signal state. */
static bool is_cleanup(unsigned long nr)
{
	return nr == __NR_close || nr == __NR_close_range;
}

/* A filter has killed the thread, which lives on until its SIGSYS is delivered. */
static bool killed_by_seccomp(void)
{
	return seccomp_mode(&current->seccomp) > SECCOMP_MODE_FILTER;
}

/* Whether the program has to stop, rather than make or restart a call. */
static bool must_stop(struct bpf_anycall_run *run)
{
	if (task_sigpending(current))
		bpf_anycall_stop(run, BPF_ANYCALL_STOP_SIGNAL);
	/* PTRACE_SEIZE sends no signal, but seccomp can report to the tracer. */
	else if (current->ptrace)
		bpf_anycall_stop(run, BPF_ANYCALL_STOP_TRACED);
	return run->stop;
}

static long answer(struct bpf_anycall_run *run, long ret)
{
	if (run->stop)
		run->out.cleanups++;
	else
		run->out.calls++;
	return ret;
}

static __always_inline long exit_work(struct pt_regs *regs, long ret)
{
	syscall_set_return_value(current, regs, 0, ret);
	syscall_exit_to_user_mode_work(regs);
	return syscall_get_return_value(current, regs);
}

/* Make the call that is in @regs, with all entry and exit work. */
static long call_with_work(struct pt_regs *regs, bool resume)
{
	long nr = syscall_get_nr(current, regs);
	long ret;

	syscall_set_return_value(current, regs, -ENOSYS, 0);
	if (!syscall_enter_from_user_mode_work(regs, &nr)) {
		ret = syscall_get_return_value(current, regs);
		/*
		 * Seccomp has rolled the call back and raised SIGSYS. What is
		 * left in the register is not a result.
		 */
		if (ret == syscall_get_nr(current, regs) &&
		    sigismember(&current->pending.signal, SIGSYS))
			ret = -EINTR;
	} else if (resume && nr == __NR_restart_syscall) {
		ret = safefetch_syscall(current->restart_block.fn(&current->restart_block));
	} else {
		/* The entry work may have changed nr; the dispatch checks it. */
		ret = safefetch_syscall(arch_bpf_anycall_dispatch(regs, nr));
	}
	return exit_work(regs, ret);
}

/* Deal with whatever came up during a call, which has returned @ret. */
static long finish_call(struct bpf_anycall_run *run, long ret)
{
	struct pt_regs *regs = run->regs;
	bool resume = false, interrupted;

	for (;;) {
		/*
		 * A restart code from a call that nothing interrupted is its
		 * result. A seccomp filter can give one every time.
		 */
		interrupted = signal_pending(current);

		/* restart_syscall() asks for a restart by feigning a signal. */
		if (ret == -ERESTARTNOINTR) {
			guard(spinlock_irq)(&unrcu_pointer(current->sighand)->siglock);
			recalc_sigpending();
		}

		/* A deferred fput() must not wait for the end of the run. */
		bpf_anycall_do_work();

		/* Put back the mask that ppoll() and its kin replace. */
		if (!task_sigpending(current))
			restore_saved_sigmask();

		if ((ret == -EINTR || wants_restart(ret)) && must_stop(run))
			break;

		if (!interrupted || !wants_restart(ret))
			return answer(run, ret);

		/* There is no signal to deliver. Restart the call, as a plain one. */
		if (ret == -ERESTART_RESTARTBLOCK) {
			syscall_set_nr(current, regs, __NR_restart_syscall);
			resume = true;
		}
		ret = call_with_work(regs, resume);
	}

	/* Nobody is going to resume this call. */
	current->restart_block.fn = do_no_restart_syscall;
	return -EINTR;
}

static bool has_thread_work(void)
{
	return read_thread_flags() & BPF_ANYCALL_TIF_WORK;
}

/* Under a seccomp filter or audit every call comes here, so the usual case stays short. */
noinline long bpf_anycall_slow_call(struct pt_regs *regs)
{
	struct bpf_anycall_run *run = current->bpf_anycall;
	unsigned long nr = arch_bpf_anycall_get_nr(regs);
	long ret;

	if (unlikely(has_thread_work() || run->stop || current->ptrace)) {
		bpf_anycall_do_work();
		if ((!is_cleanup(nr) || killed_by_seccomp()) && must_stop(run))
			return -EINTR;
	}

	/* Keep from seccomp and audit what would never run. */
	if (!arch_bpf_anycall_allows(nr))
		return answer(run, -ENOSYS);

	ret = call_with_work(regs, false);
	if (unlikely(has_thread_work() || IS_ERR_VALUE(ret)))
		return finish_call(run, ret);
	return answer(run, ret);
}

/* A call that began with no work pending, and that was counted beforehand, has failed. */
noinline long bpf_anycall_return_error(long ret)
{
	struct bpf_anycall_run *run = current->bpf_anycall;

	if (!bpf_anycall_pending_work())
		return ret;

	run->out.calls--;
	return finish_call(run, exit_work(run->regs, ret));
}

/* Make the call that is in @regs. Not inline, so that its frame lies past the random offset. */
static noinline long bpf_anycall_call_by_number(struct pt_regs *regs)
{
	struct bpf_anycall_run *run = current->bpf_anycall;
	unsigned long nr = arch_bpf_anycall_get_nr(regs);

	if (bpf_anycall_pending_work() | run->stop)
		return bpf_anycall_slow_call(regs);

	run->out.calls++;
	return bpf_anycall_return(safefetch_syscall(arch_bpf_anycall_dispatch(regs, nr)));
}

__bpf_kfunc_start_defs();

/**
 * bpf_anycall_syscall() - Make a system call
 * @nr: The call's number.
 * @a0: The first argument. Pointers are user addresses.
 * @a1: The second.
 * @a2: The third.
 * @a3: The fourth.
 *
 * BPF has five argument registers, so the fifth and sixth arguments are in the
 * context. On the stack each would cost a barrier against store bypass.
 *
 * Return: What the call returns, -ENOSYS if it is not on the allow-list, or
 * -EINTR if the program has to stop.
 */
__bpf_kfunc s64 bpf_anycall_syscall(u64 nr, u64 a0, u64 a1, u64 a2, u64 a3)
{
	struct bpf_anycall_run *run = current->bpf_anycall;
	struct pt_regs *regs = run->regs;
	long ret;

	arch_bpf_anycall_set_nr(regs, nr);
	bpf_anycall_set_args(run, regs, 0, BPF_ANYCALL_ARGS, a0, a1, a2, a3);

	add_random_kstack_offset();
	bpf_anycall_mitigate();
	arch_bpf_anycall_clear_regs();
	ret = bpf_anycall_call_by_number(regs);
	/* A tail call would undo the offset, and bring the registers back. */
	barrier();
	return ret;
}

__bpf_kfunc_end_defs();
