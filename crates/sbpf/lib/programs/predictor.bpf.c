// SPDX-License-Identifier: MIT OR Apache-2.0
/* The programs of src/predictor.rs. */
#include <limen/sbpf/predictor.h>

struct query {
	uint32_t count;
	uint32_t yes;
	uint64_t features[SBPF_MAX_FEATURES];
};

int64_t predict(struct sbpf_model *model, struct query *query)
{
	return sbpf_predict(model, query->features, query->count);
}

uint64_t update(struct sbpf_model *model, struct query *query)
{
	if (query->yes)
		return sbpf_update(model, query->features, query->count, 1);
	return sbpf_update(model, query->features, query->count, 0);
}

uint64_t reset(struct sbpf_model *model, struct query *query)
{
	sbpf_reset(model, query->features, query->count);
	return 0;
}
