/* SPDX-License-Identifier: GPL-2.0-only WITH Linux-syscall-note */
#ifndef _UAPI_LINUX_BPF_VERIFENCE_H
#define _UAPI_LINUX_BPF_VERIFENCE_H

/*
 * In prog_flags of BPF_PROG_LOAD: exempt this program from kernel.bpf_spec_force.
 * It takes CAP_SYS_ADMIN. Its opposite, BPF_F_VERIFENCE, is in <linux/bpf.h>.
 */
#define BPF_F_NO_VERIFENCE	(1U << 9)

/*
 * A speculation barrier, as bpf_prog_info.xlated_prog_insns shows it:
 *
 *   code  BPF_NOSPEC_CODE
 *   off   enum bpf_nospec_reason
 *   imm   the index, in the program as loaded, of the instruction it is for
 *
 * A program cannot bring one of its own.
 */
#define BPF_NOSPEC_CODE		0xc2
#define BPF_NOSPEC_KIND(reason)	((reason) & 0xff00)

enum bpf_nospec_kind {
	BPF_NOSPEC_BRANCH	= 0x100,	/* Spectre-PHT, v1 */
	BPF_NOSPEC_STORE_BYPASS	= 0x200,	/* Spectre-STL, v4 */
};

enum bpf_nospec_reason {
	/* The instruction is unsafe after a mispredicted branch, ... */
	BPF_NOSPEC_PATH		= 0x101,
	/* ... a mispredicted check of a packet's length, ... */
	BPF_NOSPEC_PACKET	= 0x102,
	/* ... a pointer was mispredicted to be NULL, ... */
	BPF_NOSPEC_NULL		= 0x103,
	/* ... or a mask let through an offset that no real path has. */
	BPF_NOSPEC_MASKED	= 0x104,
	/* No mask fits this pointer arithmetic. */
	BPF_NOSPEC_POINTER_ALU	= 0x105,
	/* The call is safe only for some values of a scalar argument. */
	BPF_NOSPEC_ARGUMENT	= 0x106,
	/* The call before it reaches into a map or a dynptr without a mask. */
	BPF_NOSPEC_ARRAY	= 0x107,
	/* The verifier had no time or memory left to follow a path from here. */
	BPF_NOSPEC_LIMIT	= 0x108,

	/* The barrier follows a store to the stack, ... */
	BPF_NOSPEC_STORE	= 0x201,
	/* ... precedes the first load or call that could bypass some, ... */
	BPF_NOSPEC_LOAD		= 0x202,
	/* ... or settles them before a loop. */
	BPF_NOSPEC_LOOP		= 0x203,
};

#endif /* _UAPI_LINUX_BPF_VERIFENCE_H */
