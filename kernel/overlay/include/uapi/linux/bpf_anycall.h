/* SPDX-License-Identifier: GPL-2.0-only WITH Linux-syscall-note */
/* BPF_PROG_TYPE_ANYCALL: see Documentation/bpf/prog_anycall.rst. */
#ifndef _UAPI_LINUX_BPF_ANYCALL_H
#define _UAPI_LINUX_BPF_ANYCALL_H

#include <linux/types.h>

/* The largest range that one bpf_anycall_map() takes, in bytes. */
#define BPF_ANYCALL_MAP_MAX	(64U << 20)

/* How many more loop steps a program gets once a signal is pending. */
#define BPF_ANYCALL_GRACE_STEPS	65536

/**
 * struct bpf_anycall_ctx - The context of an anycall program
 * @word: Private to one run. The caller and the program agree on the meaning.
 * @a4: The fifth argument of bpf_anycall_syscall().
 * @a5: The sixth.
 */
struct bpf_anycall_ctx {
	__u64 word[8];
	__u64 a4;
	__u64 a5;
};

/**
 * enum bpf_anycall_stop - Why a program was refused a call or a loop step
 * @BPF_ANYCALL_STOP_NONE: It never was.
 * @BPF_ANYCALL_STOP_SIGNAL: A signal became pending.
 * @BPF_ANYCALL_STOP_TRACED: A tracer attached.
 */
enum bpf_anycall_stop {
	BPF_ANYCALL_STOP_NONE,
	BPF_ANYCALL_STOP_SIGNAL,
	BPF_ANYCALL_STOP_TRACED,
};

/**
 * struct bpf_anycall_in - What ctx_in of BPF_PROG_RUN points to
 * @ctx: The context at the start of the run.
 * @prog_id: Unless zero, the id that the program must have. It catches a
 *           descriptor that was closed and reused behind a library's back.
 * @flags: Must be zero.
 */
struct bpf_anycall_in {
	struct bpf_anycall_ctx ctx;
	__u32 prog_id;
	__u32 flags;
};

/**
 * struct bpf_anycall_out - What ctx_out of BPF_PROG_RUN points to
 * @ctx: The context at the end of the run.
 * @calls: How many calls were answered before the stop, or in all if there was
 *         none. The call that a signal interrupted is not among them.
 * @cleanups: How many clean-up calls were made after the stop.
 * @stop: An &enum bpf_anycall_stop.
 * @retval: What the program returned.
 */
struct bpf_anycall_out {
	struct bpf_anycall_ctx ctx;
	__u64 calls;
	__u64 cleanups;
	__u32 stop;
	__u32 retval;
};

#endif /* _UAPI_LINUX_BPF_ANYCALL_H */
