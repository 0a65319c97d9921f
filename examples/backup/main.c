// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * usage: backup FROM TO
 *
 * Copies the files, folders and symbolic links under FROM to the new folder TO, with their
 * permissions and times. It goes on past what it cannot copy, and then fails.
 */
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <limen/anycall.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "copy_files.h"

extern const struct limen_routine copy_files_routine;

static struct batch batch;
static struct stat destination;
static struct limen_run total;
static int status;

static void failed(const char *name)
{
	warn("%s", name);
	status = 1;
}

static void flush(int from, int to)
{
	struct progress *progress = &batch.progress;

	while (progress->next < progress->count) {
		int error = copy_files(&batch, from, to) < 0 ? errno : 0;
		struct limen_run run;

		copy_files_routine.last_run(&run, sizeof(run));
		total.syscalls += run.syscalls;
		total.crossings += run.crossings;
		if (!error)
			continue;
		/* A partial copy must not pass for a whole one. */
		if (error != EEXIST)
			unlinkat(to, batch.names[progress->next], 0);
		errno = error;
		if (error != EINTR)
			failed(batch.names[progress->next++]);
	}
	progress->next = progress->count = 0;
}

static int copy_link(int from, int to, const char *name)
{
	static char target[PATH_MAX];
	ssize_t length = readlinkat(from, name, target, sizeof(target) - 1);

	if (length < 0)
		return -1;
	target[length] = '\0';
	return symlinkat(target, to, name);
}

static unsigned char type_of(int folder, const struct dirent *entry)
{
	struct stat st;

	if (entry->d_type != DT_UNKNOWN || fstatat(folder, entry->d_name, &st, AT_SYMLINK_NOFOLLOW))
		return entry->d_type;
	return IFTODT(st.st_mode);
}

static void copy_folder(int from_parent, const char *from_name, int to_parent, const char *to_name);

static void copy_entry(int from, int to, const struct dirent *entry)
{
	const char *name = entry->d_name;

	switch (type_of(from, entry)) {
	case DT_REG:
		strcpy(batch.names[batch.progress.count++], name);
		if (batch.progress.count == MAX_FILES)
			flush(from, to);
		break;
	case DT_DIR:
		if (!strcmp(name, ".") || !strcmp(name, ".."))
			break;
		flush(from, to);
		copy_folder(from, name, to, name);
		break;
	case DT_LNK:
		if (copy_link(from, to, name) < 0)
			failed(name);
		break;
	default:
		errno = EOPNOTSUPP;
		failed(name);
	}
}

static int copy_entries(DIR *dir, int to, const struct stat *st)
{
	const struct timespec times[] = { st->st_atim, st->st_mtim };
	struct dirent *entry;
	int error;

	while (errno = 0, entry = readdir(dir))
		copy_entry(dirfd(dir), to, entry);
	error = errno;
	flush(dirfd(dir), to);
	errno = error;
	return error || fchmod(to, st->st_mode & 01777) || futimens(to, times) ? -1 : 0;
}

static void copy_folder(int from_parent, const char *from_name, int to_parent, const char *to_name)
{
	int flags = O_RDONLY | O_DIRECTORY | (from_parent == AT_FDCWD ? 0 : O_NOFOLLOW);
	int from = openat(from_parent, from_name, flags), to;
	struct stat st;
	DIR *dir = from < 0 || fstat(from, &st) < 0 ? NULL : fdopendir(from);

	if (!dir) {
		failed(from_name);
		if (from >= 0)
			close(from);
		return;
	}
	/* TO may be inside FROM. */
	if (st.st_dev == destination.st_dev && st.st_ino == destination.st_ino)
		goto close_from;
	to = mkdirat(to_parent, to_name, 0700) < 0 ? -1 : openat(to_parent, to_name, flags);
	if (to < 0) {
		failed(to_name);
		goto close_from;
	}
	if ((to_parent == AT_FDCWD && fstat(to, &destination) < 0) || copy_entries(dir, to, &st) < 0)
		failed(from_name);
	close(to);
close_from:
	closedir(dir);
}

int main(int argc, char **argv)
{
	if (argc != 3)
		errx(2, "usage: backup FROM TO");
	copy_folder(AT_FDCWD, argv[1], AT_FDCWD, argv[2]);
	printf("system calls: %lu, crossings: %lu\n", total.syscalls, total.crossings);
	return status;
}
