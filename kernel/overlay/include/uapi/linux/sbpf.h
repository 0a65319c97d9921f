/* SPDX-License-Identifier: GPL-2.0-only WITH Linux-syscall-note */
/* Memory shared with the kernel. See Documentation/bpf/sbpf.rst. */
#ifndef _UAPI_LINUX_SBPF_H
#define _UAPI_LINUX_SBPF_H

#include <linux/types.h>

#define SBPF_MAX_REGION_SIZE	(256U << 20)
#define SBPF_MAX_LIBRARY_SIZE	(64U << 20)
#define SBPF_MAX_SIGNATURE_SIZE	8192U

/* For BPF_SBPF_BLESS: each entry of the region is a struct sbpf_slots. */
#define SBPF_BLESS_SLOTS	(1U << 0)

/* For BPF_SBPF_CLAIM: give the thread's slots back. */
#define SBPF_CLAIM_RELEASE	(1U << 0)

#define SBPF_SIGNATURE_MAGIC	"SBPFSIG"
#define SBPF_SIGNATURE_VERSION	1

/*
 * A signature is this header and then a detached PKCS#7 message in DER. What
 * the message signs is the same header and then the library's SHA-256.
 */
struct sbpf_signature_header {
	char	magic[8];
	__le32	version;
};

/* What BPF_SBPF_BLESS hands out beside its result. */
struct sbpf_fds {
	/* Stored before the program is loaded, so that its fd_array may start here */
	__s32	map_fd;
	__s32	prog_fd;
};

#define SBPF_SLOT_SIZE		4096

/* One thread's two slots. */
struct sbpf_slots {
	__u8	args[SBPF_SLOT_SIZE];
	__u8	ret[SBPF_SLOT_SIZE];
};

/*
 * In place of a pointer, a reference names @len bytes at @off in a slot of the
 * calling thread. Both have 16 bits. No user address has this upper half.
 */
#define SBPF_REF_TAG		0xbf5bbf5bU
#define SBPF_REF(off, len)	((__u64)SBPF_REF_TAG << 32 | (__u64)(off) << 16 | (len))

#endif /* _UAPI_LINUX_SBPF_H */
