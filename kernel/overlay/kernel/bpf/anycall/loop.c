// SPDX-License-Identifier: GPL-2.0-only
/*
 * The loop of an anycall program.
 *
 * It is the only construct whose steps the verifier does not walk one by one,
 * so between two steps a program executes at most BPF_COMPLEXITY_LIMIT_INSNS
 * instructions. Each step gives way to the scheduler and looks for signals.
 * That is what makes a program with no limit on its loops killable.
 */
#include <linux/btf.h>
#include <linux/rcupdate.h>
#include <linux/sched/signal.h>

#include "run.h"

struct bpf_iter_anycall {
	s64 next;
	s64 end;
} __aligned(8);

/*
 * The value is handed out from the run. A pointer into @it could outlive the
 * iterator, and then show whatever is spilled to its stack slots.
 */
static __always_inline s64 *step(struct bpf_iter_anycall *it, s64 next)
{
	struct bpf_anycall_run *run = current->bpf_anycall;

	run->index = next;
	it->next = next + 1;
	return &run->index;
}

static noinline s64 *slow_step(struct bpf_iter_anycall *it)
{
	struct bpf_anycall_run *run = current->bpf_anycall;

	arch_bpf_anycall_clear_branch_history();
	bpf_anycall_do_work();
	if (!task_sigpending(current) && !run->stop)
		return step(it, it->next);

	/* A program that is to stop may still have descriptors to close. */
	if (run->grace && !fatal_signal_pending(current)) {
		run->grace--;
		return step(it, it->next);
	}

	bpf_anycall_stop(run, BPF_ANYCALL_STOP_SIGNAL);
	it->next = it->end;
	return NULL;
}

__bpf_kfunc_start_defs();

/**
 * bpf_iter_anycall_new() - Start a loop over [@start, @end)
 * @it: The iterator.
 * @start: The first value.
 * @end: The value after the last. The loop is empty unless it is above @start.
 *
 * Return: 0.
 */
__bpf_kfunc int bpf_iter_anycall_new(struct bpf_iter_anycall *it, s64 start, s64 end)
{
	it->next = start;
	it->end = end;
	return 0;
}

/**
 * bpf_iter_anycall_next() - Take one step
 * @it: The iterator.
 *
 * Return: A pointer to the value, which the next step of any loop replaces, or
 * NULL if the range is used up or the program has to stop.
 */
__bpf_kfunc s64 *bpf_iter_anycall_next(struct bpf_iter_anycall *it)
{
	s64 next = it->next;

	if (next >= it->end)
		return NULL;

	/* This stands in for the visit to user space that RCU Tasks waits for. */
	rcu_tasks_qs(current, false);
	if (unlikely((read_thread_flags() & BPF_ANYCALL_TIF_WORK) | current->bpf_anycall->stop))
		return slow_step(it);
	return step(it, next);
}

/**
 * bpf_iter_anycall_destroy() - End a loop
 * @it: The iterator.
 */
__bpf_kfunc void bpf_iter_anycall_destroy(struct bpf_iter_anycall *it)
{
}

__bpf_kfunc_end_defs();
