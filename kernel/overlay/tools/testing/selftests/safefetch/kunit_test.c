// SPDX-License-Identifier: GPL-2.0-only
/* The verdict of the cache's KUnit suite, which ran at boot. */
#include <sys/klog.h>

#include "common.h"

#define SYSLOG_ACTION_READ_ALL 3

TEST(suite_has_passed)
{
	static char log[1 << 20];
	char *suite, *totals;
	int pass, fail, skip, n;

	ASSERT_LT(0, klogctl(SYSLOG_ACTION_READ_ALL, log, sizeof(log) - 1));
	suite = strstr(log, "# Subtest: safefetch");
	if (!suite)
		SKIP(return, "needs CONFIG_SAFEFETCH_KUNIT_TEST and kunit.enable=1");

	totals = strstr(suite, "# Totals: ");
	ASSERT_NE(NULL, totals);
	n = sscanf(totals, "# Totals: pass:%d fail:%d skip:%d", &pass, &fail, &skip);
	ASSERT_EQ(3, n);
	EXPECT_TRUE(pass > 0 && !fail && !skip)
		TH_LOG("%.*s", (int)(totals - suite), suite);
}

TEST_HARNESS_MAIN
