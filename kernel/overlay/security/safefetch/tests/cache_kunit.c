// SPDX-License-Identifier: GPL-2.0-only
/*
 * Seeded, random fetches from memory that keeps changing, against a model that
 * remembers for each byte the first value that a fetch returned.
 */
#include <kunit/test.h>
#include <linux/mm.h>
#include <linux/mman.h>
#include <linux/prandom.h>
#include <linux/rbtree.h>
#include <linux/uaccess.h>
#include <linux/uio.h>

#include "../cache.h"

/* The page after the arena cannot be read. */
#define ARENA	(8 * PAGE_SIZE)

struct shape {
	const char *name;
	unsigned int scopes, steps;
	unsigned int window;	/* fetches start in the last so many bytes */
	unsigned int max_size;
	unsigned int threshold;
	unsigned int limit_kb;	/* if set, it is reached and fetches may fail */
	bool digests;		/* there is no memory for bytes beyond the head */
	bool constant;		/* user memory does not change within a scope */
};

static const struct shape shapes[] = {
	{ "short calls",	400,	6,	128,	24,	63 },
	{ "dense",		30,	120,	1024,	64,	63 },
	{ "dense tree",		30,	120,	1024,	64,	0 },
	{ "list to tree",	6,	500,	ARENA,	16,	15 },
	{ "long list",		3,	500,	ARENA,	16,	INT_MAX },
	{ "large",		12,	20,	ARENA,	3 * PAGE_SIZE, 3 },
	{ "few bytes",		12,	60,	ARENA,	2048,	15, 24 },
	{ "few ranges",		6,	500,	ARENA,	24,	15, 8 },
	{ "digests",		12,	60,	ARENA,	2048,	15, .digests = true },
	{ "constant digests",	12,	60,	ARENA,	2048,	15, .digests = true,
	  .constant = true },
};

KUNIT_ARRAY_PARAM_DESC(shapes, shapes, name);

struct model {
	struct kunit *test;
	const struct shape *shape;
	struct rnd_state rnd;
	u8 __user *arena;
	unsigned int limit_kb, threshold;	/* to restore */
	unsigned int replayed, failed, trees, windows;
	u8 live[ARENA];
	u8 first[ARENA];
	bool fetched[ARENA];
	u8 buf[ARENA];
};

static u32 below(struct model *m, u32 bound)
{
	return prandom_u32_state(&m->rnd) % bound;
}

static bool may_fail(const struct shape *shape)
{
	return shape->limit_kb || (shape->digests && !shape->constant);
}

static u8 expected(const struct model *m, size_t at)
{
	return m->fetched[at] ? m->first[at] : m->live[at];
}

static bool scribble(struct model *m, size_t at, size_t size)
{
	size = min(size, ARENA - at);
	prandom_bytes_state(&m->rnd, m->live + at, size);
	/* Strings end, and some tails are zero. */
	memset(m->live + at, 0, below(m, min(size, 8) + 1));
	return !copy_to_user(m->arena + at, m->live + at, size);
}

/* The kernel has now seen @size bytes at @at, as @bytes unless that is NULL. */
static bool saw(struct model *m, size_t at, const u8 *bytes, size_t size)
{
	for (; size; size--, at++) {
		if (bytes && *bytes++ != expected(m, at))
			return false;
		m->replayed += expected(m, at) != m->live[at];
		m->first[at] = expected(m, at);
		m->fetched[at] = true;
	}
	return true;
}

static size_t copy_staged(struct model *m, size_t at, size_t size)
{
	struct page *page = alloc_page(GFP_KERNEL | __GFP_NOFAIL);
	struct iov_iter iter;
	size_t done;

	iov_iter_ubuf(&iter, ITER_SOURCE, m->arena + at, size);
	done = safefetch_payload(SAFEFETCH_STAGED, &iter,
				 copy_page_from_iter(page, 0, size, &iter));
	memcpy(m->buf, page_address(page), done);
	put_page(page);
	return done;
}

static bool copy(struct model *m, size_t at, size_t size, bool staged)
{
	size_t done = staged ? copy_staged(m, at, size) :
			       size - copy_from_user(m->buf, m->arena + at, size);

	if (done != min(size, ARENA - at)) {
		m->failed++;
		if (!may_fail(m->shape) || done > ARENA - at)
			return false;
	}
	return saw(m, at, m->buf, done);
}

static bool word(struct model *m, size_t at)
{
	size_t size = 1 << below(m, 4);
	u64 val;
	int err;

	at = min(at, ARENA - size);
	err = size == 1 ? get_user(val, m->arena + at) :
	      size == 2 ? __get_user(val, (u16 __user *)(m->arena + at)) :
	      size == 4 ? get_user_inline(val, (u32 __user *)(m->arena + at)) :
			  get_user(val, (u64 __user *)(m->arena + at));
	return !err && saw(m, at, (u8 *)&val, size);
}

static bool string(struct model *m, size_t at, size_t count, bool want_bytes)
{
	size_t len = 0, size;
	bool fault;

	while (len < count && at + len < ARENA && expected(m, at + len))
		len++;
	fault = len < count && at + len == ARENA;
	size = fault ? len : min(len + 1, count);

	if (!want_bytes)
		return strnlen_user(m->arena + at, count) == (fault ? 0 : len + 1) &&
		       saw(m, at, NULL, size);
	return strncpy_from_user(m->buf, m->arena + at, count) == (fault ? -EFAULT : (long)len) &&
	       saw(m, at, m->buf, size);
}

/*
 * Where bytes have changed, more than the string may have been read: up to its
 * live end. Fetching all of it then tells the model.
 */
static bool any_string(struct model *m, size_t at, size_t count)
{
	size_t size = min(count, ARENA - at);

	if (!memchr_inv(m->fetched + at, 0, size))
		return string(m, at, count, below(m, 2));
	return string(m, at, count, below(m, 2)) && copy(m, at, size, false);
}

static bool zeroed(struct model *m, size_t at, size_t size)
{
	bool zero = true;
	size_t i;

	size = min3(size, ARENA - at, 8);
	for (i = 0; i < size; i++)
		zero &= !expected(m, at + i);
	return check_zeroed_user(m->arena + at, size) == zero && saw(m, at, NULL, size);
}

static bool take_step(struct model *m)
{
	size_t at = ARENA - 1 - below(m, m->shape->window);
	size_t size = 1 + below(m, m->shape->max_size);

	/* Only copies say how far they got before a refusal. */
	switch (below(m, may_fail(m->shape) ? 4 : 7)) {
	case 0:
	case 1:
		return m->shape->constant || scribble(m, at, 4 * size);
	case 2:
		return copy(m, at, size, false);
	case 3:
		/* A payload gets no digest. */
		return copy(m, at, min(size, PAGE_SIZE), !m->shape->digests);
	case 4:
		return word(m, at);
	case 5:
		return any_string(m, at, size);
	default:
		return zeroed(m, at, size);
	}
}

static struct safefetch_cache *listed_cache(void)
{
	if (!(safefetch_state() & SAFEFETCH_LISTED))
		safefetch_list_log(current->safefetch);
	return current->safefetch;
}

/* The list is sorted, the tree agrees, and together they hold just what was fetched. */
static bool is_sound(struct model *m, struct safefetch_cache *cache)
{
	struct safefetch_range *range, *prev = &cache->list;
	size_t bytes = 0, ranges = 0, at;

	for (range = prev->next; range != &safefetch_list_end; prev = range, range = range->next) {
		if (range->start < prev->end || range->start >= range->end)
			return false;
		if (!RB_EMPTY_ROOT(&cache->tree) && rb_next(&prev->node) != &range->node)
			return false;
		bytes += range->end - range->start;
		ranges++;
	}
	m->windows += !!cache->window;
	m->trees += !RB_EMPTY_ROOT(&cache->tree);
	for (at = 0; at < ARENA; at++)
		bytes -= m->fetched[at];

	if (m->shape->limit_kb)
		return PAGE_SIZE + cache->allocated <= m->shape->limit_kb * SZ_1K;
	return !bytes && ranges == cache->nr_ranges;
}

/* Returns the number of steps that agreed with the model. */
static unsigned int run_scope(struct model *m)
{
	unsigned int step;

	memset(m->fetched, 0, sizeof(m->fetched));
	if (m->shape->digests) {
		if (!copy(m, 0, 1, false))
			return 0;
		safefetch_state() |= SAFEFETCH_GROWN;
		current->safefetch->no_data = true;
	}
	for (step = 0; step < m->shape->steps; step++)
		if (!take_step(m))
			return step;
	if (safefetch_state() & SAFEFETCH_USED)
		KUNIT_EXPECT_TRUE(m->test, is_sound(m, listed_cache()));
	return step;
}

static void agrees_with_byte_map(struct kunit *test)
{
	const struct shape *shape = test->param_value;
	struct model *m = test->priv;
	unsigned int seed, steps;

	m->shape = shape;
	WRITE_ONCE(safefetch_tree_threshold, shape->threshold);
	WRITE_ONCE(safefetch_limit_kb, shape->limit_kb ?: m->limit_kb);

	for (seed = 0; seed < shape->scopes; seed++) {
		prandom_seed_state(&m->rnd, seed);
		KUNIT_ASSERT_TRUE(test, scribble(m, ARENA - shape->window, shape->window));
		steps = safefetch_request(run_scope(m));
		KUNIT_ASSERT_EQ_MSG(test, steps, shape->steps, "with seed %u", seed);
		if (!current->safefetch)
			continue;
		KUNIT_ASSERT_EQ(test, safefetch_held(current->safefetch), 0);
		KUNIT_ASSERT_TRUE(test, mem_is_zero(current->safefetch->head_data,
						    SAFEFETCH_HEAD_DATA));
	}

	/* The run has been where its shape is meant to take it. */
	KUNIT_EXPECT_EQ(test, !m->replayed, shape->constant);
	KUNIT_EXPECT_EQ(test, !!m->failed, may_fail(shape));
	if (shape->digests)
		KUNIT_EXPECT_GT(test, m->windows, 0);
	if (shape->threshold <= 15)
		KUNIT_EXPECT_GT(test, m->trees, 0);
	if (shape->threshold == INT_MAX)
		KUNIT_EXPECT_EQ(test, m->trees, 0);
}

static int join_pieces(struct model *m)
{
	size_t at;

	for (at = 0; at < 64; at += 16)
		KUNIT_EXPECT_TRUE(m->test, copy(m, at, 8, false));
	KUNIT_EXPECT_EQ(m->test, listed_cache()->nr_ranges, 4);
	KUNIT_EXPECT_TRUE(m->test, scribble(m, 0, 64) && copy(m, 4, 48, false));
	KUNIT_EXPECT_EQ(m->test, listed_cache()->nr_ranges, 1);
	KUNIT_EXPECT_TRUE(m->test, scribble(m, 0, 64) && copy(m, 0, 64, false));
	return 0;
}

static void defragments(struct kunit *test)
{
	struct model *m = test->priv;

	if (safefetch_detect)
		kunit_skip(test, "safefetch=detect keeps each range with its site");
	m->shape = &shapes[0];
	prandom_seed_state(&m->rnd, 0);
	safefetch_request(join_pieces(m));
}

static int model_init(struct kunit *test)
{
	unsigned long arena;
	struct model *m;

	if (!safefetch_enabled())
		kunit_skip(test, "booted with safefetch=off");

	m = kunit_kzalloc(test, sizeof(*m), GFP_KERNEL);
	KUNIT_ASSERT_NOT_NULL(test, m);
	arena = kunit_vm_mmap(test, NULL, 0, ARENA + PAGE_SIZE, PROT_READ | PROT_WRITE,
			      MAP_ANONYMOUS | MAP_PRIVATE, 0);
	KUNIT_ASSERT_TRUE(test, arena && !IS_ERR_VALUE(arena));
	KUNIT_ASSERT_EQ(test, vm_munmap(arena + ARENA, PAGE_SIZE), 0);

	m->test = test;
	m->arena = (u8 __user *)arena;
	m->limit_kb = safefetch_limit_kb;
	m->threshold = safefetch_tree_threshold;
	test->priv = m;
	return 0;
}

static void model_exit(struct kunit *test)
{
	struct model *m = test->priv;

	if (m) {
		WRITE_ONCE(safefetch_limit_kb, m->limit_kb);
		WRITE_ONCE(safefetch_tree_threshold, m->threshold);
	}
}

static struct kunit_case cases[] = {
	KUNIT_CASE_PARAM(agrees_with_byte_map, shapes_gen_params),
	KUNIT_CASE(defragments),
	{}
};

static struct kunit_suite suite = {
	.name = "safefetch",
	.init = model_init,
	.exit = model_exit,
	.test_cases = cases,
};
kunit_test_suite(suite);
