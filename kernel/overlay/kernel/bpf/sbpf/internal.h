/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _SBPF_INTERNAL_H
#define _SBPF_INTERNAL_H

#include <linux/types.h>

struct bpf_map;
struct file;

int sbpf_verify_library(struct file *library, const void __user *signature, u32 size);
int sbpf_region_new_fd(struct bpf_map *map, bool has_slots);

#endif /* _SBPF_INTERNAL_H */
