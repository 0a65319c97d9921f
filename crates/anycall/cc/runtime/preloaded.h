/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Find a routine that `limen load` has loaded for everyone. */
#ifndef PRELOADED_H
#define PRELOADED_H

#include "load.h"

/* A BPF file system, with a file for each routine that is named after a hash of its code. */
#define PRELOADED_FOLDER "/run/limen/routines"

/* BPF_F_PATH_FD and its field are newer than Debian 12's headers. */
#define PATH_FD_FLAG (1U << 14)

union get_attr {
	union bpf_attr attr;
	struct {
		char before[offsetof(union bpf_attr, file_flags) + 4];
		int32_t path_fd;
	};
};

/*
 * Returns the descriptor of the routine with this file name, or a negative errno.
 *
 * A routine acts with its caller's rights, so only root may have put it there. The
 * folder is checked and searched through one descriptor, whatever led to it.
 */
static int get_preloaded(const char *file)
{
	int folder = open(PRELOADED_FOLDER, O_PATH | O_DIRECTORY | O_CLOEXEC);
	union get_attr get;
	struct stat st;
	int fd = -EPERM;

	if (folder < 0)
		return -errno;
	if (!fstat(folder, &st) && st.st_uid == 0 && !(st.st_mode & 0022) &&
	    !is_faked(BPF_OBJ_GET)) {
		memset(&get, 0, sizeof(get));
		get.attr.pathname = (uintptr_t)file;
		get.attr.file_flags = BPF_F_RDONLY | PATH_FD_FLAG;
		get.path_fd = folder;
		fd = sys_bpf(BPF_OBJ_GET, &get, sizeof(get));
	}
	close(folder);
	return fd;
}

#endif /* PRELOADED_H */
