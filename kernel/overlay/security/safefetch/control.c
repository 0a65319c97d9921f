// SPDX-License-Identifier: GPL-2.0-only
/* The boot parameter, the settings and the counters. */
#define pr_fmt(fmt) "safefetch: " fmt

#include <linux/export.h>
#include <linux/init.h>
#include <linux/printk.h>
#include <linux/string.h>
#include <linux/sysctl.h>

#include "cache.h"

struct static_key_false safefetch_key __ro_after_init = STATIC_KEY_FALSE_INIT;
EXPORT_SYMBOL(safefetch_key);

static char mode[sizeof("detect")] __ro_after_init = "on";
bool safefetch_detect __ro_after_init;

unsigned int safefetch_keep_kb __read_mostly = 256;
unsigned int safefetch_limit_kb __read_mostly = SZ_64M / SZ_1K;
unsigned int safefetch_tree_threshold __read_mostly = 63;
unsigned int safefetch_zero_copy __read_mostly = 1;

atomic_long_t safefetch_nr_sealed, safefetch_nr_refused;
atomic_long_t safefetch_nr_changed, safefetch_nr_interrupted;

static int __init parse_mode(char *arg)
{
	static const char * const modes[] = { "on", "off", "detect" };

	if (match_string(modes, ARRAY_SIZE(modes), arg) < 0)
		pr_err("'%s' is not on, off or detect; staying %s\n", arg, mode);
	else
		strscpy(mode, arg);
	return 1;
}
__setup("safefetch=", parse_mode);

/* Any lower, and exec would fail: root could not even raise the limit again. */
static const unsigned int min_limit_kb = 256;
static const unsigned int min_keep_kb = SAFEFETCH_MIN_ALLOWANCE / SZ_1K;

#define SETTING(name, low, high) {						\
	.procname = #name, .data = &safefetch_##name, .maxlen = sizeof(int),	\
	.mode = 0644, .proc_handler = proc_douintvec_minmax,			\
	.extra1 = (void *)(low), .extra2 = (high) }

#define COUNTER(name) {								\
	.procname = #name, .data = &safefetch_nr_##name, .maxlen = sizeof(long), \
	.mode = 0400, .proc_handler = proc_doulongvec_minmax }

static const struct ctl_table sysctls[] = {
	{ .procname = "mode", .data = mode, .maxlen = sizeof(mode),
	  .mode = 0444, .proc_handler = proc_dostring },
	SETTING(keep_kb, &min_keep_kb, SYSCTL_INT_MAX),
	SETTING(limit_kb, &min_limit_kb, SYSCTL_INT_MAX),
	SETTING(tree_threshold, SYSCTL_ZERO, SYSCTL_INT_MAX),
	SETTING(zero_copy, SYSCTL_ZERO, SYSCTL_ONE),
	COUNTER(sealed),
	COUNTER(refused),
	COUNTER(changed),
	COUNTER(interrupted),
};

/* No task has user memory yet, so none is between two tests of the key. */
static int __init safefetch_init(void)
{
	safefetch_detect = !strcmp(mode, "detect");
	if (safefetch_detect)
		safefetch_watch();
	if (strcmp(mode, "off"))
		static_branch_enable(&safefetch_key);
	register_sysctl_init("kernel/safefetch", sysctls);
	return 0;
}
early_initcall(safefetch_init);
