// SPDX-License-Identifier: GPL-2.0-only
/*
 * BPF_SBPF_BLESS: the checks that come before a region.
 *
 * The verifier finds maps by descriptor, so the map and the program pass
 * through the caller's table, where another thread can replace them. We check
 * what we get back, and then rely only on our own references. After a failure
 * we close a descriptor only if it still is the file that we hold.
 */
#include <linux/bpf.h>
#include <linux/capability.h>
#include <linux/fdtable.h>
#include <linux/file.h>
#include <linux/filter.h>
#include <linux/sbpf_uaccess.h>
#include <linux/sysctl.h>
#include <linux/uaccess.h>

#include "../../../fs/internal.h"
#include "internal.h"

int sbpf_disabled __read_mostly;

static int check_shape(const union bpf_attr *attr)
{
	u32 value_size = attr->sbpf_bless.value_size, entries = attr->sbpf_bless.max_entries;

	if (attr->sbpf_bless.flags & ~SBPF_BLESS_SLOTS || !value_size || !entries)
		return -EINVAL;
	if (attr->sbpf_bless.flags & SBPF_BLESS_SLOTS && value_size != sizeof(struct sbpf_slots))
		return -EINVAL;
	if (round_up((u64)value_size, 8) > SBPF_MAX_REGION_SIZE / entries)
		return -E2BIG;
	return 0;
}

static int check_library(const union bpf_attr *attr)
{
	CLASS(fd, library)(attr->sbpf_bless.library_fd);

	if (fd_empty(library))
		return -EBADF;
	return sbpf_verify_library(fd_file(library), u64_to_user_ptr(attr->sbpf_bless.signature),
				   attr->sbpf_bless.signature_size);
}

static int create_map(const union bpf_attr *attr)
{
	union bpf_attr create;

	memset(&create, 0, sizeof(create));
	create.map_type = BPF_MAP_TYPE_ARRAY;
	create.map_flags = BPF_F_MMAPABLE;
	create.key_size = sizeof(u32);
	create.value_size = attr->sbpf_bless.value_size;
	create.max_entries = attr->sbpf_bless.max_entries;
	strscpy(create.map_name, "sbpf_region");
	return sbpf_map_create(&create);
}

/* Plain bytes of the right shape: no kernel pointers in it, and no constants. */
static bool is_as_created(struct bpf_map *map, const union bpf_attr *attr)
{
	return map->map_type == BPF_MAP_TYPE_ARRAY && map->map_flags == BPF_F_MMAPABLE &&
	       !bpf_map_is_offloaded(map) && !map->btf && !map->excl_prog_sha &&
	       map->value_size == attr->sbpf_bless.value_size &&
	       map->max_entries == attr->sbpf_bless.max_entries;
}

static int load_prog(const union bpf_attr *attr)
{
	int fd = sbpf_prog_load(u64_to_user_ptr(attr->sbpf_bless.prog_attr),
				attr->sbpf_bless.prog_attr_size);

	switch (fd) {
	case -EAGAIN:
	case -EFAULT:
	case -EMFILE:
	case -ENFILE:
	case -ENOMEM:
	case -EPERM:
		return fd;
	default:
		/* The verifier's errors overlap with ours. Its log has the reason. */
		return fd < 0 ? -ENOEXEC : fd;
	}
}

static bool prog_uses_map(struct bpf_prog *prog, const struct bpf_map *map)
{
	if (prog->type != BPF_PROG_TYPE_SYSCALL)
		return false;

	guard(mutex)(&prog->aux->used_maps_mutex);
	for (u32 i = 0; i < prog->aux->used_map_cnt; i++) {
		if (prog->aux->used_maps[i] == map)
			return true;
	}
	return false;
}

/* Take @file out of the caller's table, unless @fd has come to mean something else. */
static void withdraw(int fd, struct file *file)
{
	struct files_struct *files = current->files;

	scoped_guard(spinlock, &files->file_lock) {
		if (files_lookup_fd_locked(files, fd) != file)
			return;
		file_close_fd_locked(files, fd);
	}
	filp_close(file, files);
}

/* Load the program against @map, and return the descriptor of the region. */
static int bless_map(const union bpf_attr *attr, struct bpf_map *map)
{
	struct sbpf_fds __user *fds = u64_to_user_ptr(attr->sbpf_bless.fds);
	u64 start = ktime_get_boottime_ns();
	struct bpf_prog *prog;
	int fd, ret;

	fd = load_prog(attr);
	if (fd < 0)
		return fd;

	struct file *file __free(fput) = fget(fd);

	if (!file || file->f_op != &bpf_prog_fops)
		return -EBADF;
	prog = file->private_data;
	if (prog->aux->load_time < start)
		return -EBADF;

	ret = prog_uses_map(prog, map) ? put_user(fd, &fds->prog_fd) : -ENOEXEC;
	ret = ret ?: sbpf_region_new_fd(map, attr->sbpf_bless.flags & SBPF_BLESS_SLOTS);
	if (ret < 0)
		withdraw(fd, file);
	return ret;
}

int sbpf_bless(const union bpf_attr *attr)
{
	struct sbpf_fds __user *fds = u64_to_user_ptr(attr->sbpf_bless.fds);
	int fd, ret;

	if (READ_ONCE(sbpf_disabled))
		return -EOPNOTSUPP;
	if (!bpf_capable())
		return -EPERM;
	ret = check_shape(attr) ?: check_library(attr);
	if (ret)
		return ret;

	fd = create_map(attr);
	if (fd < 0)
		return fd;

	struct file *file __free(fput) = fget(fd);

	if (!file || file->f_op != &bpf_map_fops || !is_as_created(file->private_data, attr))
		return -EBADF;

	ret = put_user(fd, &fds->map_fd) ?: bless_map(attr, file->private_data);
	if (ret < 0)
		withdraw(fd, file);
	return ret;
}

static const struct ctl_table sbpf_sysctls[] = {
	{
		.procname = "sbpf_disabled",
		.data = &sbpf_disabled,
		.maxlen = sizeof(sbpf_disabled),
		.mode = 0644,
		.proc_handler = proc_dointvec_minmax,
		.extra1 = SYSCTL_ZERO,
		.extra2 = SYSCTL_ONE,
	},
};

static int __init sbpf_sysctl_init(void)
{
	register_sysctl_init("kernel", sbpf_sysctls);
	return 0;
}
late_initcall(sbpf_sysctl_init);
