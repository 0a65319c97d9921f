// SPDX-License-Identifier: GPL-2.0-only
/*
 * Barriers are placed in rounds: for real paths, against store bypass, and for
 * speculative paths. Take out those that a later round has made needless.
 */
#include "internal.h"

/* Whether the barrier before an instruction does nothing but settle stores. */
static bool only_settles(const struct bpf_insn_aux_data *aux, const struct vf_insn *seen)
{
	/* Before an addition to a pointer, it has taken the place of a mask. */
	if (seen->ends_path || (seen->operands != VF_UNSEEN && seen->operands != VF_NO_POINTER))
		return false;
	return aux->nospec_reason == BPF_NOSPEC_LOAD || aux->nospec_reason == BPF_NOSPEC_LOOP;
}

/*
 * A barrier of a speculative path also completes the stores before it. So place the
 * barriers before loads and loops again, unless something else relies on them.
 */
static int refence_loads(struct bpf_verifier_env *env)
{
	struct bpf_verifence *vf = env->verifence;
	bool any = false;

	for (u32 i = 0; i < vf->insn_cnt; i++) {
		struct bpf_insn_aux_data *aux = &env->insn_aux_data[i];

		if (aux->nospec && only_settles(aux, &vf->insns[i])) {
			aux->nospec = false;
			any = true;
		}
	}
	return any ? vf_fence_stores(env) : 0;
}

/* Whether the instruction is compiled to code that has no branch, no call and no store. */
static bool is_straight(const struct bpf_insn *insn, const struct bpf_insn_aux_data *aux)
{
	u8 op = BPF_OP(insn->code);

	switch (BPF_CLASS(insn->code)) {
	case BPF_ALU:
	case BPF_ALU64:
		/* Divisions and casts between address spaces test their operands. */
		return op != BPF_DIV && op != BPF_MOD && !insn->off;
	case BPF_LD:
		/* Both halves of a 64-bit immediate */
		return BPF_MODE(insn->code) == BPF_IMM;
	case BPF_LDX:
		return aux->ptr_type == PTR_TO_STACK || aux->ptr_type == PTR_TO_MAP_VALUE ||
		       aux->ptr_type == PTR_TO_PACKET;
	default:
		return false;
	}
}

/* Speculation starts at a branch, or at a load after a store. Without either, one barrier lasts. */
static void drop_repeats(struct bpf_verifier_env *env)
{
	bool fenced = false;

	for (u32 i = 0; i < env->verifence->insn_cnt; i++) {
		struct bpf_insn_aux_data *aux = &env->insn_aux_data[i];

		if (aux->jump_target || aux->indirect_target || !aux->seen)
			fenced = false;
		if (fenced)
			aux->nospec = false;
		else
			fenced = aux->nospec;
		/* A function ends in a jump or an exit, so none starts as fenced. */
		fenced = aux->nospec_result || (fenced && is_straight(&env->prog->insnsi[i], aux));
	}
}

int vf_drop_redundant(struct bpf_verifier_env *env)
{
	int err = env->verifence->stores ? refence_loads(env) : 0;

	if (!err)
		drop_repeats(env);
	return err;
}
