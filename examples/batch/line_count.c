// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Count the files under a folder, skipping .git, and the lines in the first
 * 4 KiB of each FILE. It shows the tree walker and a vector call.
 *
 * usage: line_count FOLDER [FILE]...
 */
#include <dirent.h>
#include <err.h>
#include <fcntl.h>
#include <limen/batch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HEAD 4096

static int count_file(const struct limen_event *event, void *files)
{
	const char *slash = strrchr(event->path, '/');

	if (event->kind == LIMEN_EVENT_ENTER && slash && !strcmp(slash, "/.git"))
		return LIMEN_PRUNE;
	if (event->kind == LIMEN_EVENT_FAILED)
		warnx("%s: %s", event->path, strerror(-event->error));
	else if (event->file_type == DT_REG)
		++*(long *)files;
	return LIMEN_CONTINUE;
}

static void count_lines(const char *const *paths, size_t count)
{
	struct iovec *buffers = calloc(count, sizeof(*buffers));
	ssize_t *results = calloc(count, sizeof(*results));
	char *heads = calloc(count, HEAD);
	struct limen_batch *batch;
	int error;

	if (!buffers || !results || !heads)
		err(1, "calloc");
	for (size_t i = 0; i < count; i++)
		buffers[i] = (struct iovec){ heads + i * HEAD, HEAD };

	error = limen_batch_new(LIMEN_ENGINE_AUTO, &batch);
	if (!error)
		error = limen_read_many(batch, AT_FDCWD, paths, count, 0, 0, buffers, results);
	if (error)
		errx(1, "cannot read the files: %s", strerror(-error));

	for (size_t i = 0; i < count; i++) {
		long lines = 0;

		for (ssize_t at = 0; at < results[i]; at++)
			lines += heads[i * HEAD + at] == '\n';
		if (results[i] < 0)
			warnx("%s: %s", paths[i], strerror(-results[i]));
		else
			printf("%ld lines in %s\n", lines, paths[i]);
	}
	limen_batch_free(batch);
	free(heads);
	free(results);
	free(buffers);
}

int main(int argc, char **argv)
{
	struct limen_walk_options options = {
		.size = sizeof(options),
		.flags = LIMEN_WALK_ONE_FILE_SYSTEM,
		.max_open = 8,
	};
	struct limen_stats stats;
	long files = 0;
	int error;

	if (argc < 2)
		errx(2, "usage: line_count FOLDER [FILE]...");
	error = limen_walk_tree(argv[1], &options, count_file, &files, &stats, sizeof(stats));
	if (error)
		errx(1, "cannot walk %s: %s", argv[1], strerror(-error));
	printf("%ld files\n", files);
	fprintf(stderr, "system calls: %lu, crossings: %lu\n", stats.syscalls, stats.crossings);

	if (argc > 2)
		count_lines((const char *const *)argv + 2, argc - 2);
	return 0;
}
