// SPDX-License-Identifier: GPL-2.0-only
/*
 * Place the barriers against speculative store bypass.
 *
 * A load may return what its bytes held before any of the stores since the last
 * barrier. One scalar for another does no harm, since no scalar is trusted under
 * speculation. Harm needs a byte "at risk": one where a pointer was stored, or
 * anything was stored over a pointer or over what the kernel left on the stack.
 * And it needs a load. So the barrier goes before the first instruction that
 * reads a byte at risk, where it settles all stores before it.
 *
 * This is a forward data-flow analysis of each function, over every edge that
 * the final program has, so it holds for mispredicted paths as well.
 */
#include <linux/bitmap.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "internal.h"

/* Code from a compiler needs two more than its loops are deep. */
#define MAX_SWEEPS 32

struct bytes {
	/* May hold a pointer, or nothing that the program wrote */
	DECLARE_BITMAP(secret, MAX_BPF_STACK);
	DECLARE_BITMAP(at_risk, MAX_BPF_STACK);
};

struct block {
	struct bytes in;
	bool changed;
};

struct flow {
	struct bpf_verifier_env *env;
	/* By the index of the first instruction */
	struct block **blocks;
	/* By the number of the strongly connected component */
	struct vf_range *loop_reads;
	/* Some function puts a byte of its caller at risk */
	bool callers_at_risk;
	/* Some global function is given bytes that a store would put at risk */
	bool arguments_at_risk;
};

static bool any(const unsigned long *map, struct vf_range range)
{
	int end = MAX_BPF_STACK + range.to;

	return find_next_bit(map, end, MAX_BPF_STACK + range.from) < end;
}

/* With @settled, a barrier of its own follows each of these stores. */
static void write_bytes(struct bytes *bytes, const struct vf_stack_use *use, bool settled)
{
	for (int off = use->written.from; off < use->written.to; off++) {
		int bit = MAX_BPF_STACK + off;

		if (use->pointer)
			__set_bit(bit, bytes->secret);
		if (!settled && test_bit(bit, bytes->secret))
			__set_bit(bit, bytes->at_risk);
		if (use->certain && !use->pointer)
			__clear_bit(bit, bytes->secret);
	}
}

/* A barrier after such a call would end speculative paths before they enter the function. */
static bool calls_static(struct bpf_verifier_env *env, u32 idx)
{
	const struct bpf_insn *insn = &env->prog->insnsi[idx];

	return bpf_pseudo_call(insn) &&
	       !bpf_subprog_is_global(env, bpf_find_subprog(env, idx + 1 + insn->imm));
}

static void run_insn(struct flow *flow, u32 idx, struct bytes *bytes)
{
	struct bpf_verifier_env *env = flow->env;
	struct bpf_insn_aux_data *aux = &env->insn_aux_data[idx];
	const struct bpf_insn *insn = &env->prog->insnsi[idx];
	const struct vf_insn *seen = &env->verifence->insns[idx];
	const struct vf_stack_use *use = &seen->stack;
	bool calls_global = bpf_pseudo_call(insn) && !calls_static(env, idx);
	/* What a global function fills in is read on many paths, which one barrier serves. */
	bool at_once = use->hidden_reader || calls_global;

	if (!seen->removed && any(bytes->at_risk, use->read))
		vf_fence(env, idx, BPF_NOSPEC_LOAD);
	if (aux->nospec)
		bitmap_zero(bytes->at_risk, MAX_BPF_STACK);
	if (seen->removed)
		return;

	/* These write only through a callee, whose stores analyse() fences if one is at risk. */
	write_bytes(bytes, use, calls_static(env, idx) || vf_is_loop(insn));
	if (any(bytes->secret, use->lent))
		flow->callers_at_risk = true;
	if (calls_global && any(bytes->secret, use->written))
		flow->arguments_at_risk = true;

	/* Arguments on the stack lie outside the frame, and the callee is sure to load them. */
	if ((at_once && any(bytes->at_risk, use->written)) ||
	    is_stack_arg_st(insn) || is_stack_arg_stx(insn))
		aux->nospec_result = true;
	if (aux->nospec_result)
		bitmap_zero(bytes->at_risk, MAX_BPF_STACK);
}

/* A barrier in a loop is paid on each pass, so settle what the loop reads before it. */
static void enter_loop(struct flow *flow, u32 idx, u32 head, struct bytes *bytes)
{
	struct bpf_verifier_env *env = flow->env;
	struct bpf_insn_aux_data *aux = env->insn_aux_data;
	const struct vf_insn *seen = &env->verifence->insns[idx];

	if (aux[idx].scc || !aux[head].scc || aux[head].nospec ||
	    vf_is_call(&env->prog->insnsi[idx]) ||
	    !any(bytes->at_risk, flow->loop_reads[aux[head].scc]))
		return;
	if (seen->removed || vf_empty(seen->stack.written))
		vf_fence(env, idx, BPF_NOSPEC_LOOP);
	else
		aux[idx].nospec_result = true;
	bitmap_zero(bytes->at_risk, MAX_BPF_STACK);
}

static int join(struct flow *flow, u32 idx, const struct bytes *bytes)
{
	struct block *block = flow->blocks[idx];

	if (!block) {
		block = kzalloc_obj(*block, GFP_KERNEL_ACCOUNT);
		if (!block)
			return -ENOMEM;
		flow->blocks[idx] = block;
	} else if (bitmap_subset(bytes->secret, block->in.secret, MAX_BPF_STACK) &&
		   bitmap_subset(bytes->at_risk, block->in.at_risk, MAX_BPF_STACK)) {
		return 0;
	}
	bitmap_or(block->in.secret, block->in.secret, bytes->secret, MAX_BPF_STACK);
	bitmap_or(block->in.at_risk, block->in.at_risk, bytes->at_risk, MAX_BPF_STACK);
	block->changed = true;
	return 0;
}

static int run_block(struct flow *flow, u32 idx)
{
	struct bpf_verifier_env *env = flow->env;
	struct bpf_insn_aux_data *aux = env->insn_aux_data;
	struct bytes bytes = flow->blocks[idx]->in;
	struct bpf_iarray *next;
	int err = 0;

	flow->blocks[idx]->changed = false;
	for (;;) {
		run_insn(flow, idx, &bytes);
		next = bpf_insn_successors(env, idx);
		for (int i = 0; i < next->cnt; i++)
			if (aux[next->items[i]].seen)
				enter_loop(flow, idx, next->items[i], &bytes);
		if (next->cnt != 1 || next->items[0] <= idx || aux[next->items[0]].jump_target)
			break;
		idx = next->items[0];
		cond_resched();
	}
	/* An edge into dead code will not exist. */
	for (int i = 0; i < next->cnt && !err; i++)
		if (aux[next->items[i]].seen)
			err = join(flow, next->items[i], &bytes);
	return err;
}

/* Returns the number of blocks that had changed. */
static int sweep(struct flow *flow)
{
	struct bpf_verifier_env *env = flow->env;
	int changed = 0, err;

	for (int i = env->cfg.cur_postorder - 1; i >= 0; i--) {
		u32 idx = env->cfg.insn_postorder[i];

		if (!flow->blocks[idx] || !flow->blocks[idx]->changed)
			continue;
		err = run_block(flow, idx);
		if (err)
			return err;
		changed++;
		if (signal_pending(current))
			return -EAGAIN;
		cond_resched();
	}
	return changed;
}

static int prepare(struct flow *flow)
{
	struct bpf_verifier_env *env = flow->env;
	struct bpf_verifence *vf = env->verifence;
	struct bytes fresh = {};
	int err = 0;

	for (u32 i = 0; i < vf->insn_cnt; i++) {
		const struct bpf_insn_aux_data *aux = &env->insn_aux_data[i];

		vf_extend(&flow->loop_reads[aux->scc], vf->insns[i].stack.read);
		for (int j = 1; j <= aux->fastcall_spills_num; j++) {
			vf->insns[i - j].removed = true;
			vf->insns[i + j].removed = true;
		}
	}

	bitmap_fill(fresh.secret, MAX_BPF_STACK);
	for (int i = 0; i < env->subprog_cnt && !err; i++)
		err = join(flow, env->subprog_info[i].start, &fresh);
	return err;
}

static int analyse(struct flow *flow)
{
	struct bpf_verifier_env *env = flow->env;
	struct bpf_verifence *vf = env->verifence;
	int unsettled = prepare(flow) ?: 1;

	for (int i = 0; i < MAX_SWEEPS && unsettled > 0; i++)
		unsettled = sweep(flow);
	if (unsettled < 0)
		return unsettled;

	/* A callee may hand on what it was lent. An extension's caller is another program. */
	if (flow->callers_at_risk || env->prog->type == BPF_PROG_TYPE_EXT)
		flow->arguments_at_risk = true;

	/* Where the analysis does not reach, or gave up, a barrier follows each store. */
	for (u32 i = 0; i < vf->insn_cnt; i++) {
		const struct vf_stack_use *use = &vf->insns[i].stack;

		if (vf->insns[i].removed || calls_static(env, i))
			continue;
		if ((use->writes_caller && (flow->callers_at_risk || unsettled)) ||
		    (use->writes_argument && (flow->arguments_at_risk || unsettled)) ||
		    (!vf_empty(use->written) && unsettled))
			env->insn_aux_data[i].nospec_result = true;
	}
	return 0;
}

int vf_fence_stores(struct bpf_verifier_env *env)
{
	u32 insn_cnt = env->verifence->insn_cnt;
	struct flow flow = { .env = env };
	int err = -ENOMEM;

	flow.blocks = kvzalloc_objs(*flow.blocks, insn_cnt, GFP_KERNEL_ACCOUNT);
	flow.loop_reads = kvzalloc_objs(*flow.loop_reads, env->scc_cnt + 1, GFP_KERNEL_ACCOUNT);
	if (flow.blocks && flow.loop_reads)
		err = analyse(&flow);

	for (u32 i = 0; flow.blocks && i < insn_cnt; i++)
		kfree(flow.blocks[i]);
	kvfree(flow.blocks);
	kvfree(flow.loop_reads);
	return err;
}
