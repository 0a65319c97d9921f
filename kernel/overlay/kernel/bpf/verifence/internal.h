/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _BPF_VERIFENCE_INTERNAL_H
#define _BPF_VERIFENCE_INTERNAL_H

#include <linux/list.h>

#include "verifence.h"

/* The bytes [from, to) of a stack frame, as offsets from its frame pointer. */
struct vf_range {
	s16 from, to;
};

/* What an instruction does to the stack frame of its own function. */
struct vf_stack_use {
	struct vf_range read;
	struct vf_range written;
	/* What the functions that it calls write there */
	struct vf_range lent;
	/* Every byte of @written is written, each time */
	bool certain;
	/* It may write a pointer */
	bool pointer;
	/* What it writes may be read in ways that @read does not show */
	bool hidden_reader;
	/* It writes to the frame of a caller */
	bool writes_caller;
	/* It writes to what may be an argument of a global function, and so a caller's frame */
	bool writes_argument;
};

enum vf_operands {
	VF_UNSEEN,
	VF_NO_POINTER,
	VF_POINTER_AND_OFFSET,
	VF_OFFSET_AND_POINTER,
};

/* What the real paths have in common at one instruction. */
struct vf_insn {
	/* The speculative states that are or will be followed from here */
	struct hlist_head states;
	struct vf_stack_use stack;
	/* For the addition of a register to a pointer: the offsets that occur */
	s32 off_min, off_max;
	u8 operands;
	/* A state that a mask would have to be checked for was not kept */
	bool state_lost;
	bool visited;
	bool unmasked_array;
	/* Its barrier is what ends some speculative path */
	bool ends_path;
	/* A spill or fill around a bpf_fastcall function, which is never executed */
	bool removed;
};

/* What checking an instruction may change outside its own aux data. */
struct vf_extents {
	u32 ctx, packet, tp, rdonly, rdwr;
	u32 direct_write;
};

/* The instruction that is being checked. */
struct vf_step {
	u32 idx;
	int stack_size;
	bool leaves_callback;
	struct vf_stack_use stack;
	/* The part of stack.written that the verifier knows to be stored to */
	struct vf_range stored;
	/* On a speculative path: it needs a barrier, even if it passes */
	bool unsafe;
	/* On a speculative path: what to put back afterwards */
	struct bpf_insn_aux_data aux;
	struct vf_extents extents;
	struct bpf_reg_state offset;
	bool offset_replaced;
};

struct bpf_verifence {
	/* Indexed as the program was loaded, so of no use once it is rewritten */
	struct vf_insn *insns;
	u32 insn_cnt;
	struct vf_step step;
	/* The barriers against store bypass are ours to place */
	bool stores;

	struct list_head waiting;
	struct list_head followed;
	u32 state_cnt;
	/* The value of env->insn_processed at which speculation is followed no further */
	u32 budget_end;
	bool speculating;
	/* Of the path being followed: why it exists, and that it is at its start */
	enum bpf_nospec_reason origin;
	bool at_start;
	/*
	 * Between two runs of a callback the verifier checks the call again, but the
	 * CPU does not come by it, nor by a barrier before it. Then this is an
	 * instruction of the callback that takes the barrier. Otherwise it is 0.
	 */
	u32 gate;
	/* Where an iterator has just ended, if a state in which it goes on waits there too */
	u32 after_fork;
	/* States that a fenced instruction left on the verifier's stack */
	int stale;
	u16 stack_depth[BPF_MAX_SUBPROGS + 2];
};

static inline bool vf_empty(struct vf_range range)
{
	return range.from == range.to;
}

static inline void vf_extend(struct vf_range *range, struct vf_range more)
{
	if (vf_empty(*range)) {
		*range = more;
	} else if (!vf_empty(more)) {
		range->from = min(range->from, more.from);
		range->to = max(range->to, more.to);
	}
}

static inline bool vf_is_call(const struct bpf_insn *insn)
{
	return BPF_CLASS(insn->code) == BPF_JMP && BPF_OP(insn->code) == BPF_CALL;
}

static inline bool vf_is_loop(const struct bpf_insn *insn)
{
	return bpf_helper_call(insn) && insn->imm == BPF_FUNC_loop;
}

/* Constant on every path of the control-flow graph and never in memory, so in speculation too. */
static inline bool vf_is_constant(const struct bpf_insn_aux_data *aux, int regno)
{
	return regno >= 0 && aux->const_reg_mask & BIT(regno);
}

/* step.c */
void vf_fence(struct bpf_verifier_env *env, u32 idx, enum bpf_nospec_reason reason);
void vf_set_range(struct bpf_reg_state *reg, s64 min, s64 max);

/* paths.c */
int vf_try_defer(struct bpf_verifier_env *env, u32 idx, u32 gate, enum bpf_nospec_reason origin);
int vf_defer(struct bpf_verifier_env *env, u32 idx, u32 gate, enum bpf_nospec_reason origin);
void vf_free_states(struct bpf_verifence *vf);

/* alu.c */
int vf_before_alu(struct bpf_verifier_env *env, const struct bpf_insn *insn);
void vf_after_alu(struct bpf_verifier_env *env, const struct bpf_insn *insn);
void vf_choose_masks(struct bpf_verifier_env *env);

/* stack.c */
void vf_merge_stack_use(struct bpf_verifier_env *env, const struct bpf_insn *insn);

/* bypass.c */
int vf_fence_stores(struct bpf_verifier_env *env);

/* redundant.c */
int vf_drop_redundant(struct bpf_verifier_env *env);

/* arrays.c */
void vf_before_array_call(struct bpf_verifier_env *env, const struct bpf_insn *insn);
void vf_fence_arrays(struct bpf_verifier_env *env);

#endif /* _BPF_VERIFENCE_INTERNAL_H */
