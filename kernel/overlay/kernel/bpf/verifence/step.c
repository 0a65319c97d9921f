// SPDX-License-Identifier: GPL-2.0-only
/*
 * Watch the verifier check one instruction.
 *
 * On any path, note where the CPU could go instead. On a speculative path, also
 * decide whether the instruction may run: only if the verifier accepts it as it
 * would on a real path, and as the real paths have it compiled.
 */
#include <linux/btf_ids.h>
#include <linux/tnum.h>

#include "internal.h"

/* Put a barrier before an instruction. It then runs on real paths alone, and needs no mask. */
void vf_fence(struct bpf_verifier_env *env, u32 idx, enum bpf_nospec_reason reason)
{
	struct bpf_insn_aux_data *aux = &env->insn_aux_data[idx];

	if (!aux->nospec)
		aux->nospec_reason = reason;
	aux->nospec = true;
	aux->alu_state = 0;
}

/* Make @reg any scalar from @min to @max, which are one u32 or both s32. */
void vf_set_range(struct bpf_reg_state *reg, s64 min, s64 max)
{
	bpf_mark_reg_unknown_imprecise(reg);
	reg_set_srange64(reg, min, max);
	reg_set_srange32(reg, min, max);
	if (min == max)
		reg->var_off = tnum_const(min);
	else if (min >= 0)
		reg->var_off = tnum_range(min, max);
}

/* The instruction is safe only with the operands of a real path. */
static void require_barrier(struct bpf_verifier_env *env)
{
	struct vf_step *step = &env->verifence->step;

	if (env->cur_state->speculative)
		step->unsafe = true;
	else
		vf_fence(env, step->idx, BPF_NOSPEC_ARGUMENT);
}

/*
 * The verifier accepts the instruction because of the value of a scalar: a size,
 * or a NULL where a pointer may stand. A branch or a stale load can make that
 * wrong, and no mask guards it.
 */
void bpf_verifence_scalar_matters(struct bpf_verifier_env *env, int regno)
{
	struct vf_step *step = &env->verifence->step;
	const struct bpf_insn *insn = &env->prog->insnsi[step->idx];
	bool stores_kptr = BPF_CLASS(insn->code) == BPF_STX &&
			   cur_regs(env)[insn->dst_reg].type == PTR_TO_MAP_VALUE;

	/* before_loop() sees to the count of bpf_loop(). */
	if (!(vf_is_call(insn) || stores_kptr) || (vf_is_loop(insn) && regno == BPF_REG_1) ||
	    vf_is_constant(&env->insn_aux_data[step->idx], regno))
		return;
	require_barrier(env);
}

static bool is_branch(const struct bpf_insn *insn)
{
	/* Both sides of a may_goto are real. */
	return bpf_insn_is_cond_jump(insn->code) && BPF_OP(insn->code) != BPF_JCOND;
}

static bool is_packet(const struct bpf_reg_state *reg)
{
	return type_is_pkt_pointer(reg->type) || reg->type == PTR_TO_PACKET_END;
}

/*
 * Where both sides of a branch are real, each also stands for the misprediction
 * towards it, as long as the verifier learns only about scalars there. These two
 * branches teach it about pointers, so follow that side without the lesson too.
 */
static int before_branch(struct bpf_verifier_env *env, const struct bpf_insn *insn, u32 idx)
{
	const struct bpf_reg_state *dst = &cur_regs(env)[insn->dst_reg];
	const struct bpf_reg_state *src = &cur_regs(env)[insn->src_reg];
	u32 not_taken = idx + 1, taken = not_taken + insn->off;
	u8 op = BPF_OP(insn->code);

	if (BPF_SRC(insn->code) == BPF_X && is_packet(dst) && is_packet(src)) {
		bool less = op == BPF_JLT || op == BPF_JLE;
		bool dst_is_end = dst->type == PTR_TO_PACKET_END || src->type == PTR_TO_PACKET_META;

		if (!less && op != BPF_JGT && op != BPF_JGE)
			return 0;
		return vf_defer(env, less != dst_is_end ? taken : not_taken, 0, BPF_NOSPEC_PACKET);
	}
	/* What the verifier takes for the number 0 is then a kernel address. */
	if (!env->allow_ptr_leaks && type_may_be_null(dst->type) &&
	    (op == BPF_JEQ || op == BPF_JNE))
		return vf_defer(env, op == BPF_JEQ ? taken : not_taken, 0, BPF_NOSPEC_NULL);
	return 0;
}

/*
 * Whether this tests the NULL with which an iterator has just ended. The other side
 * is followed anyway, with an element, and a NULL in place of that is harmless.
 */
static bool ends_iteration(struct bpf_verifier_env *env, const struct bpf_insn *insn)
{
	struct bpf_verifence *vf = env->verifence;

	if (!vf->after_fork || vf->after_fork != vf->step.idx ||
	    env->insn_aux_data[vf->step.idx].jump_target)
		return false;
	return (insn->code == (BPF_JMP | BPF_JEQ | BPF_K) ||
		insn->code == (BPF_JMP | BPF_JNE | BPF_K)) &&
	       insn->dst_reg == BPF_REG_0 && !insn->imm &&
	       cur_regs(env)[BPF_REG_0].type == SCALAR_VALUE;
}

/* If the verifier knew the outcome, it has pushed no state for the other side. */
static int after_branch(struct bpf_verifier_env *env, const struct bpf_insn *insn)
{
	struct vf_step *step = &env->verifence->step;
	bool taken = env->insn_idx != step->idx;

	if (env->stack_size != step->stack_size || !insn->off || ends_iteration(env, insn))
		return 0;
	return vf_defer(env, step->idx + 1 + (taken ? 0 : insn->off), 0, BPF_NOSPEC_PATH);
}

/* The test that ends bpf_loop() is a branch too, so the callback may run once more. */
static int before_loop(struct bpf_verifier_env *env, u32 idx)
{
	struct bpf_reg_state *count = &cur_regs(env)[BPF_REG_1];
	const struct bpf_reg_state *callback = &cur_regs(env)[BPF_REG_2];

	if (count->type != SCALAR_VALUE || callback->type != PTR_TO_FUNC)
		return 0;
	if (env->cur_state->speculative) {
		bpf_mark_reg_unknown_imprecise(count);
		return 0;
	}
	if (cur_func(env)->callback_depth < reg_umax(count))
		return 0;

	/* Of a callback that no real path runs, a barrier and an exit will be left. */
	return vf_defer(env, idx, env->subprog_info[callback->subprogno].start, BPF_NOSPEC_PATH);
}

BTF_ID_LIST(slice_kfuncs)
BTF_ID(func, bpf_dynptr_slice)
BTF_ID(func, bpf_dynptr_slice_rdwr)

/* Whether the call returns a pointer at an offset that it checks with a branch, and no mask. */
static bool returns_unmasked(const struct bpf_insn *insn)
{
	if (bpf_helper_call(insn))
		return insn->imm == BPF_FUNC_dynptr_data || insn->imm == BPF_FUNC_per_cpu_ptr;
	return bpf_pseudo_kfunc_call(insn) && !insn->off &&
	       (insn->imm == slice_kfuncs[0] || insn->imm == slice_kfuncs[1]);
}

static void before_call(struct bpf_verifier_env *env, const struct bpf_insn *insn, u32 idx)
{
	if (returns_unmasked(insn) && !env->cur_state->speculative)
		vf_fence(env, idx + 1, BPF_NOSPEC_ARRAY);
	if (!bpf_helper_call(insn))
		return;

	/*
	 * A mispredicted NULL is a harmless address, but not once a CPU's offset is
	 * added. The verifier takes a pointer of this very type to be never NULL.
	 */
	if (insn->imm == BPF_FUNC_this_cpu_ptr &&
	    cur_regs(env)[BPF_REG_1].type != (PTR_TO_BTF_ID | MEM_PERCPU))
		require_barrier(env);
	vf_before_array_call(env, insn);
}

static struct vf_extents get_extents(const struct bpf_verifier_env *env)
{
	const struct bpf_prog_aux *aux = env->prog->aux;

	return (struct vf_extents) {
		aux->max_ctx_offset, aux->max_pkt_offset, aux->max_tp_access,
		aux->max_rdonly_access, aux->max_rdwr_access, env->seen_direct_write,
	};
}

static void set_extents(struct bpf_verifier_env *env, const struct vf_extents *extents)
{
	struct bpf_prog_aux *aux = env->prog->aux;

	aux->max_ctx_offset = extents->ctx;
	aux->max_pkt_offset = extents->packet;
	aux->max_tp_access = extents->tp;
	aux->max_rdonly_access = extents->rdonly;
	aux->max_rdwr_access = extents->rdwr;
	env->seen_direct_write = extents->direct_write;
}

static void recall_constants(struct bpf_verifier_env *env, const struct bpf_insn_aux_data *aux)
{
	struct bpf_reg_state *regs = cur_regs(env);

	for (int i = 0; i < ARRAY_SIZE(aux->const_reg_vals); i++)
		if (vf_is_constant(aux, i) && regs[i].type == SCALAR_VALUE)
			vf_set_range(&regs[i], aux->const_reg_vals[i], aux->const_reg_vals[i]);
}

int bpf_verifence_before_insn(struct bpf_verifier_env *env)
{
	struct vf_step *step = &env->verifence->step;
	const struct bpf_insn *insn = &env->prog->insnsi[env->insn_idx];

	step->idx = env->insn_idx;
	step->stack_size = env->stack_size;
	step->stack = (struct vf_stack_use) {};
	step->stored = (struct vf_range) {};
	step->unsafe = false;
	step->offset_replaced = false;
	step->leaves_callback = insn->code == (BPF_JMP | BPF_EXIT) && env->cur_state->curframe &&
				cur_func(env)->in_callback_fn;

	if (env->cur_state->speculative) {
		memcpy(&step->aux, &env->insn_aux_data[step->idx], sizeof(step->aux));
		step->extents = get_extents(env);
		recall_constants(env, &step->aux);
		/* What a speculative path fails to release is not lost. */
		if (insn->code == (BPF_JMP | BPF_EXIT) && !env->cur_state->curframe)
			env->cur_state->acquired_refs = 0;
	}

	if (is_branch(insn))
		return before_branch(env, insn, step->idx);
	if (vf_is_loop(insn))
		return before_loop(env, step->idx);
	if (vf_is_call(insn))
		before_call(env, insn, step->idx);
	if (insn->code == (BPF_ALU64 | BPF_ADD | BPF_X) ||
	    insn->code == (BPF_ALU64 | BPF_SUB | BPF_X))
		return vf_before_alu(env, insn);
	return 0;
}

/*
 * The verifier leaves marks that say how to compile an instruction and where the
 * program may be attached. Take back those of a speculative path, and tell
 * whether there were any: the code will then not be what that path assumed.
 */
static bool undo_marks(struct bpf_verifier_env *env)
{
	struct vf_step *step = &env->verifence->step;
	struct bpf_insn_aux_data *aux = &env->insn_aux_data[step->idx];
	struct vf_extents extents = get_extents(env);
	bool marked;

	/* A further barrier is welcome. */
	step->aux.nospec = aux->nospec;
	step->aux.nospec_reason = aux->nospec_reason;
	step->aux.nospec_result = aux->nospec_result;

	marked = memcmp(aux, &step->aux, sizeof(*aux)) ||
		 memcmp(&extents, &step->extents, sizeof(extents));
	memcpy(aux, &step->aux, sizeof(*aux));
	set_extents(env, &step->extents);
	return marked;
}

/* @err is the verifier's result. Returns it, or an error that ends the path. */
int bpf_verifence_after_insn(struct bpf_verifier_env *env, int err)
{
	struct bpf_verifence *vf = env->verifence;
	struct vf_step *step = &vf->step;
	const struct bpf_insn *insn = &env->prog->insnsi[step->idx];
	bool forked;

	if (err == -ENOMEM || err == -EFAULT || (err < 0 && !env->cur_state->speculative))
		return err;

	vf_after_alu(env, insn);
	vf_merge_stack_use(env, insn);

	if (env->cur_state->speculative) {
		bool differs = undo_marks(env) || step->unsafe;
		u32 gate = vf->gate ?: step->idx;

		vf->gate = 0;
		/* An instruction that no real path reaches is not compiled at all. */
		if (err < 0 || (differs && env->insn_aux_data[step->idx].seen)) {
			vf_fence(env, gate, err == -E2BIG ? BPF_NOSPEC_LIMIT : vf->origin);
			vf->stale = env->stack_size - step->stack_size;
			return -EACCES;
		}
		if (step->leaves_callback)
			vf->gate = step->idx;
	}

	if (is_branch(insn))
		err = after_branch(env, insn) ?: err;
	forked = env->insn_aux_data[step->idx].is_iter_next && env->stack_size > step->stack_size;
	vf->after_fork = forked ? step->idx + 1 : 0;
	return err;
}
