// SPDX-License-Identifier: GPL-2.0-only
/*
 * Speculative paths wait here until all real paths are verified.
 *
 * So they cannot make a real path fail, they get only the budget that is left,
 * and they meet the masks and barriers that the program will really have. A
 * barrier can always take the place of following one.
 *
 * A waiting state knows no scalar. It must not: the real state that it comes
 * from also stands for those that were pruned against it, whatever their
 * imprecise scalars were, and under speculation no scalar need be what the
 * verifier deduced.
 */
#include <linux/slab.h>

#include "internal.h"

/* States kept in all, which is as many as the verifier lets wait on its own stack */
#define MAX_STATES		8192
/* States kept at one instruction, and of those, under one call of its function */
#define MAX_STATES_AT_INSN	64
#define MAX_STATES_IN_CALL	16
/* A path that comes by this often is taken for a loop, and loses its scalars */
#define WIDEN_AFTER		2
/* Speculation may cost as many instructions as the real paths did, and these */
#define EXTRA_BUDGET		1024

struct vf_state {
	struct hlist_node at_insn;
	struct list_head node;
	enum bpf_nospec_reason origin;
	u32 gate;
	bool no_rcu_read_lock;
	struct bpf_verifier_state st;
};

static void forget_scalars(struct bpf_verifier_state *st)
{
	struct bpf_func_state *frame;
	struct bpf_reg_state *reg;

	bpf_for_each_reg_in_vstate(st, frame, reg, ({
		if (reg->type == SCALAR_VALUE)
			bpf_mark_reg_unknown_imprecise(reg);
	}));

	for (int i = 0; i <= st->curframe; i++) {
		frame = st->frame[i];
		frame->callback_depth = 0;
		for (int spi = 0; spi < bpf_stack_nr_slots(frame); spi++) {
			u8 *types = bpf_stack_slot(frame, spi)->slot_type;

			for (int j = 0; j < BPF_REG_SIZE; j++)
				if (types[j] == STACK_ZERO)
					types[j] = STACK_MISC;
		}
	}
}

static void free_state(struct vf_state *state)
{
	bpf_free_verifier_state(&state->st, false);
	kfree(state);
}

/* A copy of the current state that goes on at @idx, and has no ties to other states. */
static struct vf_state *copy_state(struct bpf_verifier_env *env, u32 idx, u32 gate)
{
	struct vf_state *state = kzalloc_obj(*state, GFP_KERNEL_ACCOUNT);

	if (!state)
		return NULL;
	if (bpf_copy_verifier_state(&state->st, env->cur_state)) {
		free_state(state);
		return NULL;
	}
	bpf_clear_jmp_history(&state->st);
	state->st.speculative = true;
	state->st.parent = NULL;
	state->st.equal_state = NULL;
	state->st.branches = 1;
	state->st.insn_idx = idx;
	state->gate = gate;
	state->no_rcu_read_lock = env->no_rcu_read_lock;
	return state;
}

struct census {
	struct vf_state *cover;
	u32 at_insn, in_call;
};

/*
 * Look for a kept state that covers @st. It need not have been followed to its
 * end, as it would on a real path: a speculative path has to be safe, but it
 * does not have to terminate.
 */
static struct census look_up(struct bpf_verifier_env *env, struct bpf_verifier_state *st, u32 gate)
{
	struct census census = {};
	struct vf_state *old;

	hlist_for_each_entry(old, &env->verifence->insns[st->insn_idx].states, at_insn) {
		census.at_insn++;
		if (old->st.frame[old->st.curframe]->callsite != st->frame[st->curframe]->callsite)
			continue;
		census.in_call++;
		if (old->gate == gate && old->no_rcu_read_lock == env->no_rcu_read_lock &&
		    bpf_state_covers(env, &old->st, st)) {
			census.cover = old;
			break;
		}
	}
	return census;
}

static bool has_room(const struct bpf_verifence *vf, struct census census)
{
	return vf->state_cnt < MAX_STATES && census.at_insn < MAX_STATES_AT_INSN &&
	       census.in_call < MAX_STATES_IN_CALL;
}

static void keep(struct bpf_verifence *vf, struct vf_state *state, struct list_head *list)
{
	hlist_add_head(&state->at_insn, &vf->insns[state->st.insn_idx].states);
	list_add_tail(&state->node, list);
	vf->state_cnt++;
}

/* Whether a barrier at @idx ends a path. That path then relies on it. */
static bool meets_barrier(struct bpf_verifier_env *env, u32 idx)
{
	if (!env->insn_aux_data[idx].nospec)
		return false;
	env->verifence->insns[idx].ends_path = true;
	return true;
}

/* Have the current state followed speculatively from @idx. Returns -ENOSPC if it cannot be. */
int vf_try_defer(struct bpf_verifier_env *env, u32 idx, u32 gate, enum bpf_nospec_reason origin)
{
	struct bpf_verifence *vf = env->verifence;
	struct vf_state *state;
	struct census census;
	int err;

	if (meets_barrier(env, gate ?: idx))
		return 0;

	state = copy_state(env, idx, gate);
	if (!state)
		return -ENOMEM;
	forget_scalars(&state->st);
	err = bpf_clean_state(env, &state->st);
	if (err)
		goto free;

	census = look_up(env, &state->st, gate);
	if (!census.cover && has_room(vf, census)) {
		state->origin = origin;
		keep(vf, state, &vf->waiting);
		return 0;
	}
	if (!census.cover)
		err = -ENOSPC;
	else if (census.cover->origin == BPF_NOSPEC_MASKED)
		census.cover->origin = origin; /* now needed even if no mask is */
free:
	free_state(state);
	return err;
}

/* The same, or else put a barrier there. */
int vf_defer(struct bpf_verifier_env *env, u32 idx, u32 gate, enum bpf_nospec_reason origin)
{
	int err = vf_try_defer(env, idx, gate, origin);

	if (err != -ENOSPC)
		return err;
	vf_fence(env, gate ?: idx, BPF_NOSPEC_LIMIT);
	return 0;
}

/* Forget the states that were kept for a mask which the instruction did not get. */
static void drop_unmasked(struct bpf_verifier_env *env)
{
	struct bpf_verifence *vf = env->verifence;
	struct vf_state *state, *next;

	list_for_each_entry_safe(state, next, &vf->waiting, node) {
		u8 alu_state = env->insn_aux_data[state->st.insn_idx].alu_state;

		if (state->origin != BPF_NOSPEC_MASKED ||
		    (alu_state && !(alu_state & BPF_ALU_IMMEDIATE)))
			continue;
		hlist_del(&state->at_insn);
		list_del(&state->node);
		vf->state_cnt--;
		free_state(state);
	}
}

/* Leaves env->cur_state for the caller to free, whatever it returns. */
int bpf_verifence_begin_speculation(struct bpf_verifier_env *env)
{
	struct bpf_verifence *vf = env->verifence;

	for (int i = 0; i < env->subprog_cnt; i++)
		vf->stack_depth[i] = env->subprog_info[i].stack_depth;
	vf->speculating = true;
	vf->budget_end = min(2 * env->insn_processed + EXTRA_BUDGET, BPF_COMPLEXITY_LIMIT_INSNS);

	vf_choose_masks(env);
	drop_unmasked(env);
	vf_fence_arrays(env);
	return vf->stores ? vf_fence_stores(env) : 0;
}

/* Make the next waiting state the current one. Returns 1 if there was one, and 0 only once. */
int bpf_verifence_next_path(struct bpf_verifier_env *env)
{
	struct bpf_verifence *vf = env->verifence;
	struct vf_state *state = list_first_entry_or_null(&vf->waiting, struct vf_state, node);

	if (!state)
		return vf_drop_redundant(env);
	list_move(&state->node, &vf->followed);
	vf->origin = state->origin;
	vf->gate = state->gate;
	vf->at_start = true;
	env->no_rcu_read_lock = state->no_rcu_read_lock;
	env->insn_idx = state->st.insn_idx;
	return bpf_copy_verifier_state(env->cur_state, &state->st) ?: 1;
}

/* Prune where paths join. Returns 1 if this one ends here. */
static int visit_join(struct bpf_verifier_env *env, u32 idx)
{
	struct bpf_verifence *vf = env->verifence;
	struct bpf_verifier_state *cur = env->cur_state;
	struct vf_state *state;
	struct census census;
	int err;

	err = bpf_clean_state(env, cur);
	if (err)
		return err;
	census = look_up(env, cur, vf->gate);
	if (census.cover)
		return 1;
	if (!has_room(vf, census)) {
		vf_fence(env, vf->gate ?: idx, BPF_NOSPEC_LIMIT);
		return 1;
	}
	if (census.in_call >= WIDEN_AFTER)
		forget_scalars(cur);

	state = copy_state(env, idx, vf->gate);
	if (!state)
		return -ENOMEM;
	keep(vf, state, &vf->followed);
	return 0;
}

/*
 * With CAP_BPF, dead code goes, and whatever follows it moves into its place. A
 * branch into it becomes a plain jump, and a dead callback leaves a stub. Any other
 * way in needs a barrier, such as the return to a call that really always throws.
 */
static void enter_dead_code(struct bpf_verifier_env *env, int from, u32 to)
{
	if (!bpf_insn_is_cond_jump(env->prog->insnsi[from].code) && bpf_find_subprog(env, to) < 0)
		vf_fence(env, from, env->verifence->origin);
}

static int visit(struct bpf_verifier_env *env)
{
	struct bpf_verifence *vf = env->verifence;
	struct bpf_verifier_state *cur = env->cur_state;
	u32 idx = env->insn_idx;
	struct bpf_insn_aux_data *aux = &env->insn_aux_data[idx];
	bool at_start = vf->at_start;

	vf->at_start = false;
	cur->insn_idx = idx;
	/* Nothing backtracks on these paths. */
	cur->jmp_history_cnt = 0;

	/* An asynchronous callback starts afresh, and only if it was really registered. */
	if (vf->stale || !cur->speculative) {
		vf->stale = max(vf->stale - 1, 0);
		cur->speculative = true;
		return 1;
	}
	/* This comes first: a barrier on a dead instruction is removed with it. */
	if (!aux->seen && env->bpf_capable) {
		if (!at_start)
			enter_dead_code(env, env->prev_insn_idx, idx);
		return 1;
	}
	if (meets_barrier(env, vf->gate ?: idx))
		return 1;
	if (env->insn_processed >= vf->budget_end || env->stack_size >= MAX_STATES) {
		vf_fence(env, vf->gate ?: idx, BPF_NOSPEC_LIMIT);
		return 1;
	}
	if (at_start || !(aux->jump_target || aux->force_checkpoint))
		return 0;
	return visit_join(env, idx);
}

/* Called before each instruction. Returns 1 to end a speculative path there. */
int bpf_verifence_visit(struct bpf_verifier_env *env)
{
	int ret = env->verifence->speculating ? visit(env) : 0;

	if (ret)
		env->verifence->gate = 0;
	return ret;
}

void bpf_verifence_end_speculation(struct bpf_verifier_env *env)
{
	struct bpf_verifence *vf = env->verifence;

	/* A path that reached deeper than the real ones was fenced there. */
	for (int i = 0; i < env->subprog_cnt; i++)
		env->subprog_info[i].stack_depth = vf->stack_depth[i];
	vf_free_states(vf);
}

void vf_free_states(struct bpf_verifence *vf)
{
	struct vf_state *state, *next;

	list_splice_init(&vf->waiting, &vf->followed);
	list_for_each_entry_safe(state, next, &vf->followed, node)
		free_state(state);
	INIT_LIST_HEAD(&vf->followed);
}
