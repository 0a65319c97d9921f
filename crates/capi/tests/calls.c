// SPDX-License-Identifier: MIT OR Apache-2.0
/* Runs in a folder that it may write to, and prints "done" unless an assertion fails. */
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <limen/batch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char *const paths[] = { "tree/file", "missing" };

static void vector_calls(enum limen_engine engine)
{
	char head[2][4];
	struct iovec buffers[] = { { head[0], 4 }, { head[1], 4 } };
	struct stat stats[2], expected;
	struct limen_batch *batch;
	struct limen_stats cost;
	int results[2], fd;
	ssize_t counts[2];

	assert(limen_batch_new(engine, &batch) == 0);

	assert(limen_open_many(batch, AT_FDCWD, paths, 2, O_RDONLY, 0, results) == 0);
	assert(results[1] == -ENOENT && fstat(results[0], &expected) == 0);
	fd = results[0];
	assert(limen_close_many(batch, results, 2, results) == 0);
	assert(results[0] == 0 && results[1] == -EBADF && fcntl(fd, F_GETFD) == -1);

	assert(limen_stat_many(batch, AT_FDCWD, paths, 2, 0, stats, results) == 0);
	assert(results[0] == 0 && results[1] == -ENOENT && stats[0].st_ino == expected.st_ino);

	assert(limen_read_many(batch, AT_FDCWD, paths, 2, 0, 2, buffers, counts) == 0);
	assert(counts[0] == 3 && counts[1] == -ENOENT && !memcmp(head[0], "gic", 3));

	limen_batch_stats(batch, &cost, sizeof(cost));
	assert(cost.syscalls == 10 && cost.crossings > 0);

	assert(limen_open_many(batch, AT_FDCWD, NULL, 0, 0, 0, NULL) == 0);
	assert(limen_open_many(batch, AT_FDCWD, NULL, 2, 0, 0, results) == -EFAULT);
	assert(limen_open_many(batch, AT_FDCWD, paths, 2, 0, 0, NULL) == -EFAULT);
	assert(limen_open_many(NULL, AT_FDCWD, paths, 2, 0, 0, results) == -EFAULT);
	assert(limen_stat_many(batch, AT_FDCWD, paths, 2, 0, NULL, results) == -EFAULT);
	limen_batch_free(batch);
}

static int log_event(const struct limen_event *event, void *log)
{
	sprintf(strchr(log, '\0'), "%u %s %ld;", event->kind, event->path, event->error);
	return LIMEN_CONTINUE;
}

static void walks(void)
{
	struct {
		struct limen_walk_options options;
		long newer;
	} all = { .options = { .size = sizeof(all), .magic = "magic", .magic_size = 5 } };
	struct limen_walk_options *options = &all.options;
	char log[256] = "";

	assert(limen_walk_tree("tree", options, log_event, log, NULL, 0) == 0);
	assert(limen_walk_tree("missing", NULL, log_event, log, NULL, 0) == 0);
	options->magic_offset = 1;
	assert(limen_walk_tree("tree", options, log_event, log, NULL, 0) == 0);
	assert(!strcmp(log, "1 tree 0;3 tree/file 0;2 tree 0;4 missing -2;1 tree 0;2 tree 0;"));

	assert(limen_walk_tree(NULL, options, log_event, log, NULL, 0) == -EFAULT);
	options->max_open = 1;
	assert(limen_walk_tree("tree", options, log_event, log, NULL, 0) == -EINVAL);
	options->max_open = 0;
	options->flags = 1U << 31;
	assert(limen_walk_tree("tree", options, log_event, log, NULL, 0) == -EINVAL);
	all.newer = 1;
	assert(limen_walk_tree("tree", options, log_event, log, NULL, 0) == -E2BIG);
	options->size = sizeof(*options) - 1;
	assert(limen_walk_tree("tree", options, log_event, log, NULL, 0) == -EINVAL);
}

int main(void)
{
	struct limen_batch *batch;
	int fd;

	assert(mkdir("tree", 0700) == 0);
	fd = creat(paths[0], 0600);
	assert(write(fd, "magic", 5) == 5);

	vector_calls(LIMEN_ENGINE_AUTO);
	vector_calls(LIMEN_ENGINE_NATIVE);
	walks();
	assert(limen_batch_new(99, &batch) == -EINVAL);
	assert(!strcmp(limen_built_in_routine(1)->name, "limen_walk") && !limen_built_in_routine(2));
	puts("done");
	return 0;
}
