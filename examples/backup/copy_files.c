// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The inner loop of a backup: ten system calls for each small file, and one crossing for a batch. */
#include <limen/routine.h>

#include "copy_files.h"

LIMEN_LICENSE("Dual MIT/GPL");

static inline int copy_bytes(struct batch *user, int from, int to)
{
	long start = 0, end = 0;

	limen_repeat(LONG_MAX) {
		long n;

		if (start == end) {
			start = 0;
			end = read(from, user->buffer, sizeof(user->buffer));
			if (end <= 0)
				return end;
		}
		n = write(to, user->buffer + start, end - start);
		if (n < 0)
			return -1;
		start += n;
	}
	/* Only a signal ends that loop. */
	errno = EINTR;
	return -1;
}

static inline int copy_open_file(struct progress *progress, struct batch *user, int from, int to)
{
	if (fstat(from, &user->progress.st) < 0 || copy_bytes(user, from, to) < 0)
		return -1;
	/* The copy has another owner, so it does not get the set-ID bits. */
	if (fchmod(to, progress->st.st_mode & 0777) < 0)
		return -1;
	/* futimens(): in a struct stat, the modification time follows the access time. */
	return syscall(SYS_utimensat, to, NULL, &user->progress.st.st_atim, 0);
}

static inline int copy_file(struct progress *progress, struct batch *user, int from_folder,
			    int to_folder)
{
	const char *name = user->names[progress->next];
	int from, to, result = -1;

	/* The name may have become a link or a FIFO since it was listed. */
	from = openat(from_folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
	if (from < 0)
		return -1;
	to = openat(to_folder, name, O_WRONLY | O_CREAT | O_EXCL, 0600);
	if (to >= 0) {
		result = copy_open_file(progress, user, from, to);
		if (close(to) < 0)
			result = -1;
	}
	close(from);
	return result;
}

int copy_files(struct batch *user, int from_folder, int to_folder)
{
	struct progress *progress = map(&user->progress, sizeof(*progress));
	int result = 0;

	if (!progress) {
		errno = ENOMEM;
		return -1;
	}
	limen_repeat(progress->count - progress->next) {
		result = copy_file(progress, user, from_folder, to_folder);
		if (result < 0)
			break;
		progress->next++;
	}
	unmap(progress);
	return result;
}
