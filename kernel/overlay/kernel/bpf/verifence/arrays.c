// SPDX-License-Identifier: GPL-2.0-only
/*
 * Lookups in maps, whoever created them.
 *
 * An array is padded to a power of two and its index masked only if its creator
 * lacked CAP_PERFMON. For any other, a defended program clamps the index itself,
 * or has a barrier after a call that it cannot reach into. The same goes for the
 * lookups of all other maps.
 */
#include <linux/log2.h>

#include "internal.h"

static bool is_array(const struct bpf_map *map)
{
	return map->map_type == BPF_MAP_TYPE_ARRAY || map->map_type == BPF_MAP_TYPE_PERCPU_ARRAY ||
	       map->map_type == BPF_MAP_TYPE_ARRAY_OF_MAPS;
}

/*
 * A map without an ID is a template, and the inner maps may have other creators.
 * The padding of a per-CPU array holds NULL, which a CPU's offset makes an address.
 */
static bool is_padded(const struct bpf_map *map)
{
	return !map->bypass_spec_v1 && map->id && map->map_type != BPF_MAP_TYPE_PERCPU_ARRAY;
}

/* Whether the helper, if it is mispredicted, can reach or return what is no value of @map. */
static bool can_stray(int helper, const struct bpf_map *map)
{
	/* No mask guards the number of the CPU. */
	if (helper == BPF_FUNC_map_lookup_percpu_elem)
		return true;
	if (!is_array(map))
		return helper == BPF_FUNC_map_lookup_elem;
	/* An array's helpers always mask, which is exact for a power of two. */
	return !is_padded(map) &&
	       (!is_power_of_2(map->max_entries) || map->map_flags & BPF_F_INNER_MAP);
}

void vf_before_array_call(struct bpf_verifier_env *env, const struct bpf_insn *insn)
{
	struct bpf_verifence *vf = env->verifence;
	struct vf_insn *seen = &vf->insns[vf->step.idx];
	const struct bpf_reg_state *reg = &cur_regs(env)[BPF_REG_1];
	const struct bpf_map *map = reg->map_ptr;

	if (insn->imm != BPF_FUNC_map_lookup_elem && insn->imm != BPF_FUNC_map_update_elem &&
	    insn->imm != BPF_FUNC_map_lookup_percpu_elem)
		return;
	if (reg->type != CONST_PTR_TO_MAP || !map || !can_stray(insn->imm, map))
		return;

	if (env->cur_state->speculative)
		vf->step.unsafe |= !seen->unmasked_array;
	else
		seen->unmasked_array = true;
}

/* Whether bpf_do_misc_fixups() will put code that guards itself in place of the call. */
static bool is_guarded(struct bpf_verifier_env *env, u32 idx)
{
	const struct bpf_insn_aux_data *aux = &env->insn_aux_data[idx];
	struct bpf_map *map = aux->map_ptr_state.map_ptr;
	int cnt;

	if (!env->prog->jit_requested || BITS_PER_LONG != 64 ||
	    env->prog->insnsi[idx].imm != BPF_FUNC_map_lookup_elem || bpf_map_ptr_poisoned(aux))
		return false;
	/* The end of an rhashtable's chain is an address, which can pass for an element. */
	if (!map->ops->map_gen_lookup || map->map_type == BPF_MAP_TYPE_RHASH)
		return false;
	cnt = map->ops->map_gen_lookup(map, env->insn_buf);
	return bpf_verifence_clamp_lookup(map, env->insn_buf, cnt) > 0;
}

void vf_fence_arrays(struct bpf_verifier_env *env)
{
	struct bpf_verifence *vf = env->verifence;

	for (u32 i = 0; i < vf->insn_cnt; i++)
		if (vf->insns[i].unmasked_array && !is_guarded(env, i))
			vf_fence(env, i + 1, BPF_NOSPEC_ARRAY);
}

#define CLAMP_LEN 4

/* Without a branch: if (index >= AX) index = 0. Both have 32 bits. */
static void emit_clamp(struct bpf_insn *insn, u8 index)
{
	insn[0] = BPF_ALU64_REG(BPF_SUB, BPF_REG_AX, index);
	insn[1] = BPF_ALU64_IMM(BPF_NEG, BPF_REG_AX, 0);
	insn[2] = BPF_ALU64_IMM(BPF_ARSH, BPF_REG_AX, 63);
	insn[3] = BPF_ALU64_REG(BPF_AND, index, BPF_REG_AX);
}

/*
 * A hash lookup skips from the element to its value unless it found none. If that
 * jump is mispredicted, the program must get NULL and not the element's header.
 */
static int clear_missing_element(struct bpf_insn *insns, int cnt)
{
	struct bpf_insn *check = insns + 1;

	if (cnt < 2 || cnt + 2 >= INSN_BUF_SIZE || check->code != (BPF_JMP | BPF_JEQ | BPF_K) ||
	    check->off != cnt - 2)
		return -EOPNOTSUPP; /* the helper is called instead */

	check->off++;
	insns[cnt++] = BPF_JMP_A(1);
	insns[cnt++] = BPF_MOV64_IMM(BPF_REG_0, 0);
	return cnt;
}

/* Add to the @cnt instructions of an inlined lookup. Returns how many there are then. */
int bpf_verifence_clamp_lookup(const struct bpf_map *map, struct bpf_insn *insns, int cnt)
{
	bool exact_mask = is_power_of_2(map->max_entries);
	int len = exact_mask ? 1 : 1 + CLAMP_LEN;
	struct bpf_insn *check = insns;

	if (cnt <= 0 || (is_array(map) && is_padded(map)))
		return cnt;
	if (!is_array(map) && map->map_type != BPF_MAP_TYPE_XSKMAP)
		return clear_missing_element(insns, cnt);

	/* The bounds check is the first jump. */
	while (check < insns + cnt && check->code != (BPF_JMP | BPF_JGE | BPF_K) &&
	       check->code != (BPF_JMP32 | BPF_JGE | BPF_K))
		check++;
	if (check == insns + cnt || cnt + len >= INSN_BUF_SIZE)
		return -EFAULT;

	check->off += len;
	memmove(check + 1 + len, check + 1, (insns + cnt - check - 1) * sizeof(*insns));
	if (exact_mask) {
		check[1] = BPF_ALU32_IMM(BPF_AND, check->dst_reg, map->max_entries - 1);
	} else {
		check[1] = BPF_MOV32_IMM(BPF_REG_AX, map->max_entries);
		emit_clamp(check + 2, check->dst_reg);
	}
	return cnt + len;
}

/*
 * Write a tail call that takes the limit from the map, so that it serves several.
 * Returns its length, or 0 if the map's own mask will do.
 */
int bpf_verifence_clamp_tail_call(const struct bpf_insn_aux_data *aux, const struct bpf_insn *call,
				  struct bpf_insn *insns)
{
	if (!bpf_map_ptr_poisoned(aux) && is_padded(aux->map_ptr_state.map_ptr))
		return 0;

	insns[0] = BPF_MOV32_REG(BPF_REG_3, BPF_REG_3);
	insns[1] = BPF_LDX_MEM(BPF_W, BPF_REG_AX, BPF_REG_2, offsetof(struct bpf_map, max_entries));
	insns[2] = BPF_JMP_REG(BPF_JGE, BPF_REG_3, BPF_REG_AX, CLAMP_LEN + 1);
	emit_clamp(insns + 3, BPF_REG_3);
	insns[3 + CLAMP_LEN] = *call;
	return 4 + CLAMP_LEN;
}
