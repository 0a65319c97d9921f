// SPDX-License-Identifier: GPL-2.0-only
/*
 * Sum up what each instruction does to the stack on the real paths.
 *
 * The size of the frames and the barriers against store bypass follow from
 * that, so a speculative path that does more than the sum says is fenced.
 * Pruning hides nothing: states are equal only if their live stack pointers
 * and their call sites are.
 */
#include "internal.h"

static bool same(struct vf_range a, struct vf_range b)
{
	return a.from == b.from && a.to == b.to;
}

static bool within(struct vf_range part, struct vf_range whole)
{
	return vf_empty(part) || (part.from >= whole.from && part.to <= whole.to);
}

static void merge(struct bpf_verifier_env *env, struct vf_stack_use *sum,
		  const struct vf_stack_use *use)
{
	if (env->cur_state->speculative) {
		env->verifence->step.unsafe |=
			!within(use->read, sum->read) || !within(use->written, sum->written) ||
			!within(use->lent, sum->lent) || use->pointer > sum->pointer ||
			use->writes_caller > sum->writes_caller ||
			use->writes_argument > sum->writes_argument;
		return;
	}
	vf_extend(&sum->read, use->read);
	vf_extend(&sum->written, use->written);
	vf_extend(&sum->lent, use->lent);
	sum->pointer |= use->pointer;
	sum->hidden_reader |= use->hidden_reader;
	sum->writes_caller |= use->writes_caller;
	sum->writes_argument |= use->writes_argument;
}

/* What a function does to the frame of a caller counts for the call in that caller. */
static struct vf_stack_use *use_of_call(struct bpf_verifier_env *env,
					const struct bpf_func_state *frame)
{
	return &env->verifence->insns[env->cur_state->frame[frame->frameno + 1]->callsite].stack;
}

/* The instruction, or the function that it calls, may access these bytes of @frame. */
void bpf_verifence_stack_access(struct bpf_verifier_env *env, const struct bpf_func_state *frame,
				int from, int to, enum bpf_access_type type)
{
	struct vf_stack_use *use = &env->verifence->step.stack;
	struct vf_range range = { from, to };

	if (frame == cur_func(env)) {
		vf_extend(type == BPF_READ ? &use->read : &use->written, range);
	} else {
		/* As a read, so that the callee finds the caller's stores settled. */
		struct vf_stack_use call = { .read = range };

		if (type != BPF_READ) {
			call.lent = range;
			use->writes_caller = true;
		}
		merge(env, use_of_call(env, frame), &call);
	}
}

/* It does store to these, which bpf_verifence_stack_access() has been told. */
void bpf_verifence_stack_store(struct bpf_verifier_env *env, const struct bpf_func_state *frame,
			       int off, int size, bool pointer)
{
	struct vf_step *step = &env->verifence->step;
	struct vf_range range = { off, off + size };
	/* Calls write buffers by the byte, and dynptrs, iterators and IRQ flags by the slot. */
	bool object = vf_is_call(&env->prog->insnsi[step->idx]) && size == BPF_REG_SIZE;

	if (frame == cur_func(env)) {
		/* Of two buffers, only one is counted. */
		if (vf_empty(step->stored) || step->stored.to == off)
			vf_extend(&step->stored, range);
		step->stack.pointer |= pointer || object;
		step->stack.hidden_reader |= object;
	} else if (pointer || object) {
		struct vf_stack_use call = { .written = range, .pointer = true };

		merge(env, use_of_call(env, frame), &call);
		use_of_call(env, frame)->certain = false;
	}
}

/*
 * A global function is verified by itself, as is an extension that replaces one.
 * What its caller passes is plain memory to it, even if that is on the stack.
 */
void bpf_verifence_mem_access(struct bpf_verifier_env *env, const struct bpf_reg_state *reg,
			      enum bpf_access_type type)
{
	if (type != BPF_READ && (reg->type & ~PTR_MAYBE_NULL) == PTR_TO_MEM &&
	    (env->cur_state->frame[0]->subprogno || env->prog->type == BPF_PROG_TYPE_EXT))
		env->verifence->step.stack.writes_argument = true;
}

void vf_merge_stack_use(struct bpf_verifier_env *env, const struct bpf_insn *insn)
{
	struct bpf_verifence *vf = env->verifence;
	struct vf_step *step = &vf->step;
	struct vf_stack_use *use = &step->stack;
	struct vf_insn *seen = &vf->insns[step->idx];
	bool certain = same(step->stored, use->written);

	/* A function may read a buffer that it need not fill. */
	if (vf_is_call(insn) && !certain)
		vf_extend(&use->read, use->written);
	/* bpf_dynptr_slice() returns its buffer as plain memory. */
	if (bpf_pseudo_kfunc_call(insn))
		use->hidden_reader = true;

	if (seen->visited)
		certain = certain && same(use->written, seen->stack.written);
	if (env->cur_state->speculative) {
		step->unsafe |= seen->stack.certain && !certain;
	} else {
		seen->stack.certain = certain && (seen->stack.certain || !seen->visited);
		seen->visited = true;
	}
	merge(env, &seen->stack, use);
}
