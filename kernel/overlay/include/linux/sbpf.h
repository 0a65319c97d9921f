/* SPDX-License-Identifier: GPL-2.0-only */
/* Memory shared with the kernel. See Documentation/bpf/sbpf.rst. */
#ifndef _LINUX_SBPF_H
#define _LINUX_SBPF_H

#include <linux/errno.h>
#include <linux/sched.h>
#include <uapi/linux/sbpf.h>

struct statfs;
union bpf_attr;

long sbpf_statfs(const char __user *pathname, struct statfs __user *buf);

/* Whether a system call's argument is an SBPF_REF() and not a pointer. */
static inline bool sbpf_is_ref(const void __user *arg)
{
	return IS_ENABLED(CONFIG_SBPF) && (u64)(unsigned long)arg >> 32 == SBPF_REF_TAG;
}

#ifdef CONFIG_SBPF

int sbpf_bless(const union bpf_attr *attr);
int sbpf_claim(const union bpf_attr *attr);
void sbpf_release_slots(struct task_struct *task);

/* In kernel/bpf/syscall.c */
int sbpf_map_create(union bpf_attr *attr);
int sbpf_prog_load(void __user *uattr, u32 size);

/* @task is leaving its address space, by exit or exec. */
static inline void sbpf_mm_release(struct task_struct *task)
{
	if (unlikely(task->sbpf_claim))
		sbpf_release_slots(task);
}

#else

static inline int sbpf_bless(const union bpf_attr *attr)
{
	return -EOPNOTSUPP;
}

static inline int sbpf_claim(const union bpf_attr *attr)
{
	return -EOPNOTSUPP;
}

static inline void sbpf_mm_release(struct task_struct *task)
{
}

#endif /* CONFIG_SBPF */
#endif /* _LINUX_SBPF_H */
