/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef ANYCALL_KFUNCS_H
#define ANYCALL_KFUNCS_H

#include <asm/unistd.h>
#include <linux/bpf.h>
#include <linux/bpf_anycall.h>
#include <bpf/bpf_helpers.h>

#define __naked __attribute__((naked))

/* An access that the compiler makes as written. */
#define ACCESS(type, addr) (*(volatile type *)(addr))

struct bpf_iter_anycall {
	__s64 next;
	__s64 end;
};

extern struct bpf_anycall_ctx *bpf_anycall_context(void) __ksym;
/* Merged, two calls would no longer have a constant number each. */
extern __s64 bpf_anycall_syscall(__u64 nr, __u64 a0, __u64 a1, __u64 a2, __u64 a3)
	__ksym __attribute__((nomerge));
extern __u8 *bpf_anycall_map(__u64 uaddr, __u32 size) __ksym;
extern __u8 *bpf_anycall_map_rdonly(__u64 uaddr, __u32 size) __ksym;
extern void bpf_anycall_unmap(const __u8 *addr) __ksym;
extern int bpf_anycall_copy_to_user(__u64 uaddr, const void *src, __u32 size) __ksym;
extern int bpf_iter_anycall_new(struct bpf_iter_anycall *it, __s64 start, __s64 end) __ksym;
extern __s64 *bpf_iter_anycall_next(struct bpf_iter_anycall *it) __ksym;
extern void bpf_iter_anycall_destroy(struct bpf_iter_anycall *it) __ksym;

/* Of other program types. */
extern void bpf_rcu_read_lock(void) __ksym;
extern void bpf_rcu_read_unlock(void) __ksym;

/* Inline assembly can only call a kfunc that C code refers to, which gives it BTF. */
static __attribute__((used)) void refer_to_kfuncs(void)
{
	bpf_anycall_syscall(0, 0, 0, 0, 0);
	bpf_anycall_unmap(bpf_anycall_map(0, 0));
	bpf_anycall_copy_to_user(0, NULL, 0);
	bpf_iter_anycall_new(NULL, 0, 0);
	bpf_iter_anycall_next(NULL);
	bpf_iter_anycall_destroy(NULL);
}

char _license[] SEC("license") = "GPL";

#endif /* ANYCALL_KFUNCS_H */
