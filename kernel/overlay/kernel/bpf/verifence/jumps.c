// SPDX-License-Identifier: GPL-2.0-only
/* Give a 32-bit offset to each jump that barriers and masks might stretch beyond 16 bits. */
#include <linux/slab.h>

#include "internal.h"

/* No instruction grows this much, so a shorter jump is safe. */
#define SHORT_JUMP (S16_MAX / INSN_BUF_SIZE)

static bool is_long_jump(const struct bpf_insn *insn)
{
	return (insn->code == (BPF_JMP | BPF_JA) || bpf_insn_is_cond_jump(insn->code)) &&
	       abs(insn->off) > SHORT_JUMP;
}

/* About the most that the rewrites can make of an instruction, without its barriers. */
static u32 rewritten_len(const struct bpf_insn *insn, const struct bpf_insn_aux_data *aux)
{
	u8 op = BPF_OP(insn->code);

	switch (BPF_CLASS(insn->code)) {
	case BPF_ALU:
	case BPF_ALU64:
		if (aux->alu_state)
			return aux->alu_state & BPF_ALU_IMMEDIATE ? 3 : 11;
		return op == BPF_DIV || op == BPF_MOD ? 12 : 1;
	case BPF_JMP:
	case BPF_JMP32:
		if (op == BPF_JCOND)
			return 12;
		if (op != BPF_CALL)
			return is_long_jump(insn) ? 3 : 1;
		return bpf_helper_call(insn) && (insn->imm == BPF_FUNC_map_lookup_elem ||
						 insn->imm == BPF_FUNC_tail_call) ? 16 : 4;
	case BPF_LD:
		return BPF_MODE(insn->code) == BPF_IMM ? 1 : INSN_BUF_SIZE - 2;
	default:
		return aux->ptr_type == PTR_TO_CTX || type_is_sk_pointer(aux->ptr_type) ? 12 : 1;
	}
}

/* Returns the number of instructions added. */
static int widen(struct bpf_verifier_env *env, u32 idx)
{
	struct bpf_insn *insn = &env->prog->insnsi[idx];
	struct bpf_insn patch[] = {
		*insn,
		BPF_JMP_A(1),
		BPF_JMP32_A(insn->off < 0 ? insn->off - 2 : insn->off),
	};
	struct bpf_prog *prog;

	if (BPF_OP(insn->code) == BPF_JA) {
		*insn = BPF_JMP32_A(insn->off);
		return 0;
	}

	patch[0].off = 1;
	prog = bpf_patch_insn_data(env, idx, patch, ARRAY_SIZE(patch));
	if (!prog)
		return -ENOMEM;
	env->prog = prog;
	bpf_move_nospec(env, idx + 2, idx);
	return 2;
}

/* Mark the jumps that could end up too long. */
static int find_far_jumps(struct bpf_verifier_env *env, unsigned long *far)
{
	const struct bpf_insn_aux_data *aux = env->insn_aux_data;
	const struct bpf_insn *insns = env->prog->insnsi;
	u32 len = env->prog->len, *starts;

	starts = kvzalloc_objs(*starts, len + 1, GFP_KERNEL_ACCOUNT);
	if (!starts)
		return -ENOMEM;
	for (u32 i = 0; i < len; i++)
		starts[i + 1] = starts[i] + rewritten_len(&insns[i], &aux[i]) +
				aux[i].nospec + aux[i].nospec_result;

	for (u32 i = 0; i < len; i++)
		if (is_long_jump(&insns[i]) &&
		    abs_diff(starts[i + 1 + insns[i].off], starts[i + 1]) > S16_MAX - SHORT_JUMP)
			__set_bit(i, far);
	kvfree(starts);
	return 0;
}

int bpf_verifence_widen_jumps(struct bpf_verifier_env *env)
{
	u32 len = env->prog->len, added = 0, i;
	unsigned long *far;
	int ret;

	if (len <= SHORT_JUMP)
		return 0;

	far = kvzalloc_objs(*far, BITS_TO_LONGS(len), GFP_KERNEL_ACCOUNT);
	if (!far)
		return -ENOMEM;
	ret = find_far_jumps(env, far);
	for_each_set_bit(i, far, len) {
		ret = widen(env, i + added);
		if (ret < 0)
			break;
		added += ret;
	}
	kvfree(far);
	return min(ret, 0);
}
