// SPDX-License-Identifier: GPL-2.0-only
/*
 * What the linker puts in front of libbpf and the selftests' helpers, in both
 * test_verifier and runner.c. Lines that start with @ are for outcomes.awk.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <linux/capability.h>
#include <bpf/bpf.h>
#include <bpf/btf.h>

#include "cap_helpers.h"
#include "testing_helpers.h"

#define BARRIER		0xc2
/* The kernel copies translated code with kmalloc(), which warns of more than 4 MiB. */
#define MAX_READABLE	(1 << 18)

typeof(bpf_prog_load) __real_bpf_prog_load;
typeof(bpf_prog_test_run_opts) __real_bpf_prog_test_run_opts;
typeof(btf__load_vmlinux_btf) __real_btf__load_vmlinux_btf;
typeof(btf__free) __real_btf__free;

/* Complaints on stderr must stay beside their test's lines on stdout. */
static void __attribute__((constructor)) keep_order(void)
{
	setlinebuf(stdout);
}

static unsigned int count_barriers(int fd)
{
	const __u64 needed = 1ULL << CAP_BPF | 1ULL << CAP_SYS_ADMIN;
	unsigned int barriers = 0;
	struct bpf_insn *insns;
	__u32 count;
	__u64 had;

	if (cap_enable_effective(needed, &had) || get_xlated_program(fd, &insns, &count) ||
	    cap_disable_effective(needed & ~had, NULL)) {
		perror("cannot read the translated code");
		exit(2);
	}
	for (__u32 i = 0; i < count; i++)
		barriers += insns[i].code == BARRIER;
	free(insns);
	return barriers;
}

/* Prints the verifier's reason: the last line before its advice and its statistics. */
static void print_refusal(const char *log)
{
	const char *start = strstr(log, "\n\nVerification failed") ?:
			    strstr(log, "\nverification time") ?:
			    strstr(log, "\nprocessed ") ?: log;

	while (start > log && start[-1] != '\n')
		start--;
	printf("\n@refused %.*s\n", (int)strcspn(start, "\n"), start);
}

int __wrap_bpf_prog_load(enum bpf_prog_type type, const char *name, const char *license,
			 const struct bpf_insn *insns, size_t count,
			 struct bpf_prog_load_opts *opts)
{
	int fd = __real_bpf_prog_load(type, name, license, insns, count, opts);
	int error = errno;

	/* libbpf's probes of the kernel have neither a name nor a log. */
	if (name || (opts && opts->log_buf)) {
		if (fd >= 0)
			printf("\n@loads %u\n", count > MAX_READABLE ? 0 : count_barriers(fd));
		else
			print_refusal(opts && opts->log_buf ? opts->log_buf : "");
	}
	errno = error;
	return fd;
}

int __wrap_bpf_prog_test_run_opts(int fd, struct bpf_test_run_opts *opts)
{
	puts("\n@runs");
	return __real_bpf_prog_test_run_opts(fd, opts);
}

/* libbpf would parse the kernel's BTF again for each test, which takes most of the time. */
static struct btf *vmlinux;

struct btf *__wrap_btf__load_vmlinux_btf(void)
{
	if (!vmlinux)
		vmlinux = __real_btf__load_vmlinux_btf();
	return vmlinux;
}

void __wrap_btf__free(struct btf *btf)
{
	if (btf != vmlinux)
		__real_btf__free(btf);
}

/* The guest has no modules. The few tests that need this one fail in every mode. */
int __wrap_load_bpf_testmod(bool verbose)
{
	return 0;
}

int __wrap_unload_bpf_testmod(bool verbose)
{
	return 0;
}
