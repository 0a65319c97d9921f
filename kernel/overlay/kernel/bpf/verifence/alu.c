// SPDX-License-Identifier: GPL-2.0-only
/*
 * Adding a register to a pointer, where a scalar that is wrong under speculation
 * would become a wrong address. The instruction gets one of:
 *
 *  - a constant in place of the register, if all real paths have the same;
 *  - a mask that keeps the offset between 0 and the largest of the real paths,
 *    which is then followed speculatively with any offset in that range;
 *  - a barrier, if no mask fits.
 *
 * In each case the verifier has seen every value that the pointer can take, so
 * the pointer may be of any type, and may leave its object: what counts is the
 * check of the access.
 */
#include "internal.h"

/* An access through an arena pointer or an untrusted one is safe at any offset. */
static bool offset_matters(const struct bpf_reg_state *reg)
{
	return reg->type != SCALAR_VALUE && reg->type != PTR_TO_ARENA &&
	       !(base_type(reg->type) == PTR_TO_MEM && reg->type & PTR_UNTRUSTED);
}

static enum vf_operands classify(const struct bpf_reg_state *dst, const struct bpf_reg_state *src)
{
	if (offset_matters(dst) && src->type == SCALAR_VALUE)
		return VF_POINTER_AND_OFFSET;
	if (offset_matters(src) && dst->type == SCALAR_VALUE)
		return VF_OFFSET_AND_POINTER;
	return VF_NO_POINTER;
}

/* Make the instruction's mask fit one more real path, if one can. */
static bool widen_mask(struct vf_insn *seen, enum vf_operands operands,
		       const struct bpf_reg_state *offset)
{
	s64 min = reg_smin(offset), max = reg_smax(offset);

	if (seen->operands != VF_UNSEEN) {
		if (seen->operands != operands)
			return false;
		min = min_t(s64, min, seen->off_min);
		max = max_t(s64, max, seen->off_max);
	}
	seen->operands = operands;
	if (operands == VF_NO_POINTER)
		return true;

	seen->off_min = min;
	seen->off_max = max;
	return min > -BPF_MAX_VAR_OFF && max < BPF_MAX_VAR_OFF && (min >= 0 || max <= 0);
}

/* Give the offset the values that come out of the mask. */
static void apply_mask(struct vf_step *step, const struct vf_insn *seen,
		       struct bpf_reg_state *offset)
{
	step->offset = *offset;
	step->offset_replaced = seen->operands == VF_POINTER_AND_OFFSET;
	if (seen->off_min == seen->off_max)
		vf_set_range(offset, seen->off_min, seen->off_max);
	else
		vf_set_range(offset, min(seen->off_min, 0), max(seen->off_max, 0));
}

int vf_before_alu(struct bpf_verifier_env *env, const struct bpf_insn *insn)
{
	struct bpf_verifence *vf = env->verifence;
	u32 idx = vf->step.idx;
	struct bpf_insn_aux_data *aux = &env->insn_aux_data[idx];
	struct vf_insn *seen = &vf->insns[idx];
	struct bpf_reg_state *dst = &cur_regs(env)[insn->dst_reg];
	struct bpf_reg_state *src = &cur_regs(env)[insn->src_reg];
	enum vf_operands operands = classify(dst, src);
	struct bpf_reg_state *offset = operands == VF_OFFSET_AND_POINTER ? dst : src;
	int err;

	if (aux->nospec || vf_is_constant(aux, insn->src_reg) || vf_is_constant(aux, insn->dst_reg))
		return 0;

	if (env->cur_state->speculative) {
		if (operands == VF_NO_POINTER)
			return 0;
		if (operands == seen->operands)
			apply_mask(&vf->step, seen, offset);
		else
			vf->step.unsafe = true;
		return 0;
	}

	if (!widen_mask(seen, operands, offset)) {
		vf_fence(env, idx, BPF_NOSPEC_POINTER_ALU);
		return 0;
	}
	if (operands == VF_NO_POINTER)
		return 0;

	/* Even for a constant, since a later path may bring another. */
	err = vf_try_defer(env, idx, 0, BPF_NOSPEC_MASKED);
	if (err != -ENOSPC)
		return err;
	seen->state_lost = true;
	return 0;
}

/* A mask does not change the register that it reads. */
void vf_after_alu(struct bpf_verifier_env *env, const struct bpf_insn *insn)
{
	struct vf_step *step = &env->verifence->step;

	if (step->offset_replaced)
		cur_regs(env)[insn->src_reg] = step->offset;
}

/* Tell bpf_do_misc_fixups() what to emit. */
void vf_choose_masks(struct bpf_verifier_env *env)
{
	struct bpf_verifence *vf = env->verifence;

	for (u32 i = 0; i < vf->insn_cnt; i++) {
		struct bpf_insn_aux_data *aux = &env->insn_aux_data[i];
		struct vf_insn *seen = &vf->insns[i];
		bool constant = seen->off_min == seen->off_max;

		if (aux->nospec || seen->operands == VF_UNSEEN || seen->operands == VF_NO_POINTER)
			continue;
		if (seen->state_lost && !constant) {
			vf_fence(env, i, BPF_NOSPEC_POINTER_ALU);
			continue;
		}
		aux->alu_limit = max(-seen->off_min, seen->off_max);
		aux->alu_state = seen->operands == VF_POINTER_AND_OFFSET ?
				 BPF_ALU_SANITIZE_SRC : BPF_ALU_SANITIZE_DST;
		if (seen->off_min < 0)
			aux->alu_state |= BPF_ALU_NEG_VALUE;
		if (constant)
			aux->alu_state |= BPF_ALU_IMMEDIATE;
	}
}
