/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What the verifier calls. Every call but the first two stands under
 * bpf_verifence(), and needs no stub. See Documentation/bpf/verifence.rst.
 */
#ifndef _BPF_VERIFENCE_H
#define _BPF_VERIFENCE_H

#include <linux/bpf_verifier.h>
#include <uapi/linux/bpf_verifence.h>

#ifdef CONFIG_BPF_VERIFENCE
int bpf_verifence_init(struct bpf_verifier_env *env, u32 prog_flags);
void bpf_verifence_free(struct bpf_verifier_env *env);
#else
static inline int bpf_verifence_init(struct bpf_verifier_env *env, u32 prog_flags)
{
	if ((prog_flags & BPF_F_NO_VERIFENCE) && !capable(CAP_SYS_ADMIN))
		return -EPERM;
	return prog_flags & BPF_F_VERIFENCE ? -EOPNOTSUPP : 0;
}

static inline void bpf_verifence_free(struct bpf_verifier_env *env) { }
#endif

static inline bool bpf_verifence(const struct bpf_verifier_env *env)
{
	return IS_ENABLED(CONFIG_BPF_VERIFENCE) && env->verifence;
}

/* Whether the real paths are done, and the verifier follows a speculative one. */
static inline bool bpf_verifence_speculating(const struct bpf_verifier_env *env)
{
	return bpf_verifence(env) && env->cur_state->speculative;
}

static inline struct bpf_insn bpf_nospec_insn(enum bpf_nospec_reason reason, u32 orig_idx)
{
	return BPF_RAW_INSN(BPF_ST | BPF_NOSPEC, 0, 0, reason, orig_idx);
}

/* Around and within the check of one instruction, on any path */
int bpf_verifence_before_insn(struct bpf_verifier_env *env);
int bpf_verifence_after_insn(struct bpf_verifier_env *env, int err);
void bpf_verifence_scalar_matters(struct bpf_verifier_env *env, int regno);
void bpf_verifence_stack_access(struct bpf_verifier_env *env, const struct bpf_func_state *frame,
				int from, int to, enum bpf_access_type type);
void bpf_verifence_stack_store(struct bpf_verifier_env *env, const struct bpf_func_state *frame,
			       int off, int size, bool pointer);
void bpf_verifence_mem_access(struct bpf_verifier_env *env, const struct bpf_reg_state *reg,
			      enum bpf_access_type type);

/* After the real paths */
int bpf_verifence_begin_speculation(struct bpf_verifier_env *env);
int bpf_verifence_next_path(struct bpf_verifier_env *env);
int bpf_verifence_visit(struct bpf_verifier_env *env);
void bpf_verifence_end_speculation(struct bpf_verifier_env *env);

/* While the program is rewritten */
bool bpf_verifence_fences_stores(const struct bpf_verifier_env *env);
int bpf_verifence_widen_jumps(struct bpf_verifier_env *env);
int bpf_verifence_clamp_lookup(const struct bpf_map *map, struct bpf_insn *insns, int cnt);
int bpf_verifence_clamp_tail_call(const struct bpf_insn_aux_data *aux, const struct bpf_insn *call,
				  struct bpf_insn *insns);

/* In fixups.c */
void bpf_move_nospec(struct bpf_verifier_env *env, u32 from, u32 to);

/* In states.c */
int bpf_clean_state(struct bpf_verifier_env *env, struct bpf_verifier_state *st);
bool bpf_state_covers(struct bpf_verifier_env *env, struct bpf_verifier_state *old,
		      struct bpf_verifier_state *cur);

#endif /* _BPF_VERIFENCE_H */
