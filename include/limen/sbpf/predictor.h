/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * A hashed perceptron, for SBPF programs and any other BPF.
 *
 * Each feature picks one weight of its own table, and the score is their sum. Any
 * number of threads and kernel programs may use a model at once. No step of a weight
 * is lost; a score may mix weights from before and after another's update.
 */
#ifndef LIMEN_SBPF_PREDICTOR_H
#define LIMEN_SBPF_PREDICTOR_H

#include <limen/sbpf/program.h>

#define SBPF_MAX_FEATURES 16
#define SBPF_TABLE_BITS 10
/* A weight stops here, or one further for each update that races with another. */
#define SBPF_MAX_WEIGHT 127

struct sbpf_model {
	int32_t weights[SBPF_MAX_FEATURES][1 << SBPF_TABLE_BITS];
};

/*
 * Unrolled, because a loop would leave a pointer just past the last table, which the
 * verifier refuses without CAP_PERFMON.
 */
#define sbpf_for_each_feature(i, count)				\
	_Pragma("unroll")					\
	for (uint64_t i = 0; i < SBPF_MAX_FEATURES; i++)	\
		if (i < (count))

/* Saved models depend on this hash: the top bits of a product with 2^64 / phi. */
SBPF_INLINE int32_t *sbpf_weight(struct sbpf_model *model, uint64_t table, uint64_t feature)
{
	return &model->weights[table][feature * 0x9e3779b97f4a7c15ULL >> (64 - SBPF_TABLE_BITS)];
}

/* Returns a score: yes from 0 up, and the further from 0, the surer. */
SBPF_INLINE int64_t sbpf_predict(struct sbpf_model *model, const uint64_t *features,
				 uint64_t count)
{
	int64_t score = 0;

	sbpf_for_each_feature(i, count)
		score += SBPF_READ_ONCE(*sbpf_weight(model, i, features[i]));
	return score;
}

/*
 * Learns that the right answer was @yes. A model that is right by a margin stays as it
 * is, so that it can turn quickly when the answer changes. Returns whether it learned.
 */
SBPF_INLINE int sbpf_update(struct sbpf_model *model, const uint64_t *features, uint64_t count,
			    int yes)
{
	int64_t score = sbpf_predict(model, features, count);
	int32_t step = yes ? 1 : -1;

	if ((yes ? score : -score) > 2 * (int64_t)count + 14)
		return 0;

	/* Or the compiler keeps each comparison of the first pass on the stack. */
	if (!__builtin_constant_p(count))
		sbpf_opaque(count);
	sbpf_for_each_feature(i, count) {
		int32_t *weight = sbpf_weight(model, i, features[i]);
		int32_t old = SBPF_READ_ONCE(*weight);

		/* Some compilers would make a builtin fetch the old value, which costs more. */
		if (yes ? old < SBPF_MAX_WEIGHT : old > -SBPF_MAX_WEIGHT)
			__asm__ volatile("lock *(u32 *)(%0 + 0) += %1"
					 : : "r"(weight), "w"(step) : "memory");
	}
	return 1;
}

/* Forgets what was learned about these features. */
SBPF_INLINE void sbpf_reset(struct sbpf_model *model, const uint64_t *features, uint64_t count)
{
	sbpf_for_each_feature(i, count)
		SBPF_WRITE_ONCE(*sbpf_weight(model, i, features[i]), 0);
}

#endif /* LIMEN_SBPF_PREDICTOR_H */
