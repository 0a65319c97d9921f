/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Load a routine's BPF form into the kernel. */
#ifndef LOAD_H
#define LOAD_H

#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>

#include "btf.h"
#include "explain.h"

#define WHY_SIZE	1024
/* The kernel keeps the end of a longer log, which is where the refusal is. */
#define LOG_SIZE	(256 << 10)
/* The verifier gives up with EAGAIN whenever a signal arrives. */
#define LOAD_TRIES	16

static const char no_anycall[] = "this kernel has no AnyCall (CONFIG_BPF_ANYCALL); `limen vm` boots one that has";
static const char switched_off[] = "AnyCall is switched off by the sysctl kernel.bpf_anycall_disabled";

/* The parts of union bpf_attr that tokens need are newer than Debian 12's headers. */
#define TOKEN_FLAG	(1U << 16)

union map_attr {
	union bpf_attr attr;
	struct {
		char before[offsetof(union bpf_attr, map_extra) + 12];
		int32_t token_fd;
	};
};

union prog_attr {
	union bpf_attr attr;
	struct {
		char before[offsetof(union bpf_attr, core_relo_rec_size) + 8];
		int32_t token_fd;
	};
};

static int sys_bpf(int command, void *attr, size_t size)
{
	long result = syscall(SYS_bpf, command, attr, size);

	return result < 0 ? -errno : (int)result;
}

static void *allocate(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return memory == MAP_FAILED ? NULL : memory;
}

/* Returns a frozen map that holds the routine's constants. */
static int create_constants(const struct image *image, int token_fd)
{
	union map_attr create;
	union bpf_attr attr;
	uint32_t key = 0;
	int fd, error;

	memset(&create, 0, sizeof(create));
	create.attr.map_type = BPF_MAP_TYPE_ARRAY;
	create.attr.key_size = sizeof(key);
	create.attr.value_size = image->constants_size;
	create.attr.max_entries = 1;
	create.attr.map_flags = BPF_F_RDONLY_PROG;
	if (token_fd >= 0) {
		create.attr.map_flags |= TOKEN_FLAG;
		create.token_fd = token_fd;
	}
	fd = sys_bpf(BPF_MAP_CREATE, &create, sizeof(create));
	if (fd < 0)
		return fd;

	memset(&attr, 0, sizeof(attr));
	attr.map_fd = fd;
	attr.key = (uintptr_t)&key;
	attr.value = (uintptr_t)image->constants;
	error = sys_bpf(BPF_MAP_UPDATE_ELEM, &attr, sizeof(attr));
	attr.key = 0;
	attr.value = 0;
	error = error ?: sys_bpf(BPF_MAP_FREEZE, &attr, sizeof(attr));
	if (!error)
		return fd;
	close(fd);
	return error;
}

static void relocate(const struct image *image, struct bpf_insn *insns,
		     const struct kernel_ids *ids, int constants)
{
	memcpy(insns, image->insns, image->insn_count * sizeof(*insns));
	for (struct bpf_insn *insn = insns; insn < insns + image->insn_count; insn++) {
		if (insn->code == (BPF_JMP | BPF_CALL) && insn->src_reg == BPF_PSEUDO_KFUNC_CALL)
			insn->imm = ids->kfuncs[insn->imm];
		else if (insn->code == (BPF_LD | BPF_IMM | BPF_DW) &&
			 insn->src_reg == BPF_PSEUDO_MAP_VALUE)
			insn->imm = constants;
	}
}

static int verify(union prog_attr *load)
{
	int fd = sys_bpf(BPF_PROG_LOAD, load, sizeof(*load));
	sigset_t all, before;

	if (fd != -EAGAIN)
		return fd;

	/* A profiler's timer would interrupt every try. Stops cannot be held back. */
	sigfillset(&all);
	sigdelset(&all, SIGSYS);
	sigprocmask(SIG_BLOCK, &all, &before);
	for (int i = 0; i < LOAD_TRIES && fd == -EAGAIN; i++)
		fd = sys_bpf(BPF_PROG_LOAD, load, sizeof(*load));
	sigprocmask(SIG_SETMASK, &before, NULL);
	return fd;
}

/*
 * A seccomp filter can have bpf() return 0, which would pass for a descriptor and
 * get stdin closed. The kernel itself fails a command that it cannot read.
 */
static bool is_faked(int command)
{
	return sys_bpf(command, NULL, sizeof(union bpf_attr)) >= 0;
}

/* Returns the descriptor. Fills in why, which starts empty, if the kernel gave a reason. */
static int load_program(const struct image *image, const struct kernel_ids *ids, int constants,
			int token_fd, char *why)
{
	struct {
		char log[LOG_SIZE];
		struct bpf_insn insns[];
	} *memory;
	size_t size = sizeof(*memory) + image->insn_count * sizeof(struct bpf_insn);
	union prog_attr load;
	int fd;

	memory = allocate(size);
	if (!memory)
		return -ENOMEM;
	relocate(image, memory->insns, ids, constants);

	memset(&load, 0, sizeof(load));
	load.attr.prog_type = ids->prog_type;
	load.attr.insn_cnt = image->insn_count;
	load.attr.insns = (uintptr_t)memory->insns;
	load.attr.license = (uintptr_t)image->license;
	load.attr.prog_flags = BPF_F_SLEEPABLE;
	strncpy(load.attr.prog_name, image->tag, sizeof(load.attr.prog_name) - 1);
	if (token_fd >= 0) {
		load.attr.prog_flags |= TOKEN_FLAG;
		load.token_fd = token_fd;
	}
	fd = verify(&load);

	/* A log slows the verifier down, so only a refusal gets one. */
	if (fd < 0 && fd != -EAGAIN && fd != -EMFILE && fd != -ENFILE) {
		int again;

		load.attr.log_level = 1;
		load.attr.log_buf = (uintptr_t)memory->log;
		load.attr.log_size = LOG_SIZE;
		again = verify(&load);
		if (again >= 0) {
			fd = again;
		} else if (strstr(memory->log, "kernel.bpf_anycall_disabled is set")) {
			snprintf(why, WHY_SIZE, "%s", switched_off);
			fd = -ENOSYS;
		} else if (memory->log[0]) {
			explain_refusal(image, memory->log, why, WHY_SIZE);
			fd = -ENOEXEC;
		}
	}
	munmap(memory, size);
	return fd;
}

/* Returns the routine's descriptor, or a negative errno with the reason in why. */
static int load_image(const struct image *image, int token_fd, char *why)
{
	int constants = -1, fd = 0;
	struct kernel_ids ids;
	int error = btf_find_ids(image, &ids);

	if (error == -ENOSYS) {
		snprintf(why, WHY_SIZE, "%s", no_anycall);
		return error;
	} else if (error) {
		snprintf(why, WHY_SIZE, "cannot look for AnyCall in /sys/kernel/btf/vmlinux: %s",
			 strerror(-error));
		return error == -ENOENT ? -ENOSYS : error;
	}

	if (is_faked(BPF_PROG_LOAD) || (image->constants_size && is_faked(BPF_MAP_CREATE))) {
		fd = -EPERM;
	} else if (image->constants_size) {
		constants = create_constants(image, token_fd);
		fd = constants;
	}
	if (fd >= 0)
		fd = load_program(image, &ids, constants, token_fd, why);
	if (constants >= 0)
		close(constants);

	if (fd == -EPERM)
		snprintf(why, WHY_SIZE, "loading a routine is not permitted: it takes CAP_BPF or a BPF token, and a seccomp filter must allow bpf(); an administrator can load it for everyone with `limen load`");
	else if (fd < 0 && !why[0])
		snprintf(why, WHY_SIZE, "cannot load the routine: %s", strerror(-fd));
	return fd;
}

#endif /* LOAD_H */
