// SPDX-License-Identifier: GPL-2.0-only
/* The two ways into an inner call, and the mitigations of a crossing that they repeat. */
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>

#include "common.h"

#define SAMPLE_SP	(1 << 7)	/* PERF_REG_X86_SP */
#define RING_PAGES	16
#define MAX_SAMPLES	1024

struct symbol {
	__u64 start, end;
};

static struct symbol find_symbol(struct __test_metadata *_metadata, const char *name)
{
	FILE *file = fopen("/proc/kallsyms", "r");
	struct symbol symbol = {};
	char line[512], *rest;

	ASSERT_NE(NULL, file);
	while (!symbol.end && fgets(line, sizeof(line), file)) {
		__u64 address = strtoull(line, &rest, 16);

		/* After the address come a letter for the type, and the name. */
		rest[strcspn(rest, "\n")] = '\0';
		if (symbol.start && address > symbol.start)
			symbol.end = address;
		else if (!strcmp(rest + strlen(" t "), name))
			symbol.start = address;
	}
	fclose(file);
	ASSERT_NE(0, symbol.end)
		TH_LOG("no symbol %s", name);
	return symbol;
}

/* Run @prog under @event, and return how many samples it gave. @words gets the last of each. */
static int sample(struct __test_metadata *_metadata, struct perf_event_attr event, int prog,
		  struct bpf_anycall_in in, __u64 *words)
{
	struct perf_event_mmap_page *ring;
	struct perf_event_header *record;
	int fd, count = 0;

	event.size = sizeof(event);
	fd = syscall(__NR_perf_event_open, &event, 0, -1, -1, 0);
	ASSERT_LE(0, fd);
	ring = mmap(NULL, (1 + RING_PAGES) * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ASSERT_NE(MAP_FAILED, ring);
	run(_metadata, prog, in);

	/* Nothing is consumed, so the ring does not wrap. */
	for (__u64 at = 0; at < ring->data_head && count < MAX_SAMPLES; at += record->size) {
		record = (void *)ring + ring->data_offset + at;
		if (record->type == PERF_RECORD_SAMPLE)
			words[count++] = ((__u64 *)((void *)record + record->size))[-1];
	}
	munmap(ring, (1 + RING_PAGES) * PAGE);
	close(fd);
	return count;
}

/* The stack pointer at each entry to the function @name. */
static int stacks_in(struct __test_metadata *_metadata, const char *name, int prog,
		     struct bpf_anycall_in in, __u64 *stacks)
{
	struct perf_event_attr event = {
		.type = PERF_TYPE_BREAKPOINT,
		.bp_type = HW_BREAKPOINT_X,
		.bp_addr = find_symbol(_metadata, name).start,
		.bp_len = sizeof(long),
		.sample_period = 1,
		.sample_type = PERF_SAMPLE_REGS_INTR,
		.sample_regs_intr = SAMPLE_SP,
	};

	return sample(_metadata, event, prog, in, stacks);
}

TEST(constant_number_is_bound)
{
	int prog = load(_metadata, "entry", "constant_number");
	__u64 stacks[MAX_SAMPLES];

	EXPECT_EQ(5, stacks_in(_metadata, "bpf_anycall_bound_getpid", prog, WORDS(5), stacks));
	EXPECT_EQ(-ENOSYS,
		  (int)run(_metadata, load(_metadata, "entry", "wide_number"), WORDS()).retval);
}

/* The other tests reach the bound calls through this program. */
TEST(script_is_bound)
{
	struct call calls[] = { CALL(close, -1), CALL(getpid), CALL(close, -1) };
	__u64 stacks[MAX_SAMPLES];

	EXPECT_EQ(2, stacks_in(_metadata, "bpf_anycall_bound_close", load_script(_metadata),
			       SCRIPT(calls), stacks));
}

/* Tracefs lists a call's arguments after its number, each with its type. */
TEST(bound_calls_are_described_rightly)
{
	static const struct {
		const char *name;
		int nargs;
		bool uaddr;
	} bound[] = {
#define __BPF_ANYCALL_BOUND(name, nargs, uaddr) { #name, nargs, uaddr },
#include BOUND_CALLS_H
	};
	/* A few handlers have another name than their call. */
	static const char * const forms[] = { "%s", "new%s", "%s64" };
	char name[32], path[128], format[4096], *field;

	ASSERT_EQ(0, enter_fs(_metadata, "tracefs"));
	for (int i = 0; i < ARRAY_SIZE(bound); i++) {
		int nargs = 0;

		format[0] = '\0';
		for (int j = 0; j < ARRAY_SIZE(forms) && !format[0]; j++) {
			snprintf(name, sizeof(name), forms[j], bound[i].name);
			snprintf(path, sizeof(path), "events/syscalls/sys_enter_%s/format", name);
			read_file(path, format, sizeof(format));
		}
		field = strstr(format, "__syscall_nr");
		ASSERT_NE(NULL, field)
			TH_LOG("%s", bound[i].name);
		EXPECT_EQ(!!strchr(field, '*'), bound[i].uaddr)
			TH_LOG("%s", bound[i].name);
		/* The fields that carry what an argument points to come last. */
		while ((field = strstr(field + 1, "field:")) && strncmp(field, "field:__data", 12))
			nargs++;
		EXPECT_EQ(nargs, bound[i].nargs)
			TH_LOG("%s", bound[i].name);
	}
}

TEST(stack_offset_changes_between_calls)
{
	enum { CALLS = 32 };
	int prog = load(_metadata, "entry", "any_number"), changes = 0;
	__u64 stacks[MAX_SAMPLES];

	ASSERT_EQ(CALLS, stacks_in(_metadata, "bpf_anycall_call_by_number", prog,
				   WORDS(CALLS, __NR_getpid), stacks));
	for (int i = 1; i < CALLS; i++)
		changes += stacks[i] != stacks[i - 1];
	EXPECT_LT(CALLS / 2, changes);
}

static bool clears_history_in_software(void)
{
	char text[4096];

	read_file("/sys/devices/system/cpu/vulnerabilities/spectre_v2", text, sizeof(text));
	if (strstr(text, "BHI: SW loop"))
		return true;
	read_file("/proc/cmdline", text, sizeof(text));
	return strstr(text, "setcpuid=673");
}

/*
 * No breakpoint may be set in clear_bhb_loop(), but a timer can interrupt it. The
 * entry code calls it with interrupts off, so any such sample is an inner call's.
 */
TEST(branch_history_is_cleared)
{
	static const char * const progs[] = { "constant_number", "any_number" };
	struct symbol loop = find_symbol(_metadata, "clear_bhb_loop");
	struct perf_event_attr timer = {
		.type = PERF_TYPE_SOFTWARE,
		.config = PERF_COUNT_SW_CPU_CLOCK,
		.sample_period = 1000000,
		.sample_type = PERF_SAMPLE_IP,
	};
	__u64 ips[MAX_SAMPLES];

	for (int i = 0; i < ARRAY_SIZE(progs); i++) {
		int prog = load(_metadata, "entry", progs[i]), samples = 0, inside = 0;

		while (samples < 400) {
			int count = sample(_metadata, timer, prog, WORDS(50000, __NR_getpid), ips);

			samples += count;
			while (count--)
				inside += ips[count] >= loop.start && ips[count] < loop.end;
		}
		/* Its share depends on the CPU, and is none at all without the mitigation. */
		EXPECT_EQ(clears_history_in_software(), inside > samples / 100)
			TH_LOG("%s: %d of %d samples", progs[i], inside, samples);
	}
}

TEST_HARNESS_MAIN
