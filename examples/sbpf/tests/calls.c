// SPDX-License-Identifier: MIT OR Apache-2.0
/* The results and errors of the C functions that the examples do not show. */
#include <assert.h>
#include <errno.h>
#include <limen/sbpf.h>
#include <stdio.h>
#include <string.h>

static char object[1 << 16], message[20];
static struct limen_sbpf_options options = { sizeof(options), NULL, message, sizeof(message) };
static struct limen_sbpf_code code = { sizeof(code), object, 0, "count", 16 };

static void programs(void)
{
	struct {
		struct limen_sbpf_options known;
		size_t later;
	} longer = { { .size = sizeof(longer) }, 1 };
	uint64_t totals[2] = { 0 }, result = 1;
	struct limen_sbpf *program;

	assert(limen_sbpf_open(&options, 8, &code, &program) == -ENOEXEC && !program);
	assert(!strcmp(message, "the kernel's verifi"));
	assert(limen_sbpf_open(&options, 256, NULL, &program) == -EFAULT);
	assert(limen_sbpf_open(&options, 256, &code, NULL) == -EFAULT);
	assert(limen_sbpf_open(&longer.known, 256, &code, &program) == -E2BIG);
	longer.known.size = 8;
	assert(limen_sbpf_open(&longer.known, 256, &code, &program) == -EINVAL);

	assert(!limen_sbpf_open(NULL, 256, &code, &program));
	assert(limen_region_map_fd(limen_sbpf_region(program)) >= 0);
	assert(limen_region_map_fd(limen_sbpf_region(NULL)) == -EFAULT);
	assert(limen_sbpf_run(program, totals, 8, &result) == -EINVAL);
	assert(limen_sbpf_run(program, NULL, 16, &result) == -EFAULT);
	assert(!limen_sbpf_run(program, totals, 16, &result) && result == 0);
	assert(!limen_sbpf_run_in_kernel(program, totals, 16, NULL));
	limen_sbpf_close(program);
	limen_sbpf_close(NULL);
}

static void ring(void)
{
	struct iovec records[] = { { object, 28 }, { object, 24 }, { NULL, 0 }, { NULL, 1 } };
	uint64_t totals[2] = { 0 }, taken;
	struct limen_sbpf *count;
	struct limen_ring *ring;

	assert(limen_ring_open(NULL, 65, &ring) == -EINVAL);
	assert(!limen_ring_open(NULL, 64, &ring));
	assert(!limen_sbpf_load(NULL, limen_ring_region(ring), &code, &count));
	assert(limen_ring_push(ring, records, 4) == -EFAULT);
	assert(!limen_ring_push(ring, records, 3));
	assert(limen_ring_push(ring, records, 1) == -EAGAIN);
	records[0].iov_len = 61;
	assert(limen_ring_push(ring, records, 1) == -EMSGSIZE);

	limen_ring_close(ring);
	assert(!limen_sbpf_run_in_kernel(count, totals, 16, &taken));
	assert(taken == 3 && totals[1] == 52);
	limen_sbpf_close(count);
}

static void predictor(void)
{
	uint64_t features[] = { 1, 2 };
	struct limen_predictor *model;
	int64_t score;

	assert(!limen_predictor_open(NULL, &model));
	assert(limen_region_map_fd(limen_predictor_region(model)) >= 0);
	assert(limen_predictor_update(model, features, 2, true) == 1);
	assert(!limen_predictor_reset(model, features, 1));
	assert(!limen_predictor_predict(model, features, 2, &score) && score == 1);
	assert(!limen_predictor_reset_all(model));
	assert(!limen_predictor_predict(model, features, 2, &score) && score == 0);
	assert(limen_predictor_predict(model, features, 0, &score) == -EINVAL);
	assert(limen_predictor_predict(model, features, 2, NULL) == -EFAULT);
	assert(limen_predictor_load(model, "/dev/null") == -EBADMSG);
	assert(limen_predictor_save(model, NULL) == -EFAULT);
	limen_predictor_close(model);
}

int main(void)
{
	struct limen_slots *slots;

	code.object_size = fread(object, 1, sizeof(object), stdin);
	programs();
	ring();
	predictor();
	assert(limen_slots_open(NULL, 1, &slots) == -EINVAL);
	assert(!limen_slots_region(slots));
	puts("done");
	return 0;
}
