/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * What a process can learn before it tries bpf(). A seccomp filter might kill it
 * for any unusual call, so all of this is done by opening files.
 */
#ifndef PROBE_H
#define PROBE_H

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <sys/prctl.h>
#include <unistd.h>

/* Returns 0 or a negative errno. */
static int look_up(const char *path)
{
	int fd = open(path, O_PATH | O_CLOEXEC);

	if (fd < 0)
		return -errno;
	close(fd);
	return 0;
}

/* False is no promise: /proc may be missing. */
static bool lacks_anycall(void)
{
	return look_up("/proc/sys/kernel/bpf_anycall_disabled") == -ENOENT &&
	       !look_up("/proc/sys/kernel/ostype");
}

/* A filter may kill for prctl() too, so that is the second choice. */
static bool under_seccomp(void)
{
	int fd = open("/proc/thread-self/status", O_RDONLY | O_CLOEXEC);
	static const char key[] = "\nSeccomp:\t";
	size_t matched = 0;
	char chunk[512];
	ssize_t n;

	while (fd >= 0 && (n = read(fd, chunk, sizeof(chunk))) > 0) {
		for (ssize_t i = 0; i < n; i++) {
			if (matched == sizeof(key) - 1) {
				close(fd);
				return chunk[i] != '0';
			}
			matched = chunk[i] == key[matched] ? matched + 1 : chunk[i] == key[0];
		}
	}
	if (fd >= 0)
		close(fd);
	return prctl(PR_GET_SECCOMP) && errno != EINVAL;
}

#endif /* PROBE_H */
