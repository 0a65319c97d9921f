// SPDX-License-Identifier: GPL-2.0-only
/*
 * As much of the selftests' test_progs as prog_tests/verifier.c needs. The real one
 * needs all thousand programs, a module and LLVM's libraries.
 *
 * usage: runner all|privileged [TEXT]
 *
 * It runs the tests whose names contain TEXT, from the objects in the working
 * directory, and marks their output for outcomes.awk.
 */
#include <sys/mman.h>
#include <sys/stat.h>
#include <test_progs.h>
#include <bpf/libbpf_internal.h>

#define DEFINE_TEST(name) void test_##name(void);
#include "tests.h"
#undef DEFINE_TEST

static const struct {
	const char *name;
	void (*run)(void);
} tests[] = {
#define DEFINE_TEST(name) { #name, test_##name },
#include "tests.h"
};

struct test_env env;

static const char *current;
static bool privileged_only;

bool test__start_subtest_with_desc(const char *name, const char *description)
{
	if (privileged_only && strstr(name, "@unpriv"))
		return false;
	printf("\n@test %s/%s\n", current, name);
	return true;
}

void test__end_subtest(void)
{
}

void test__skip(void)
{
	puts("\n@skip");
}

void test__fail(void)
{
	puts("\n@fail");
}

/* What a skeleton would hold. NULL, which fails the test, if the source did not compile. */
const void *object_bytes(const char *file, size_t *size)
{
	int fd = open(file, O_RDONLY);
	void *bytes = MAP_FAILED;
	struct stat status;

	*size = 0;
	if (fd < 0)
		return NULL;
	if (!fstat(fd, &status)) {
		*size = status.st_size;
		bytes = mmap(NULL, *size, PROT_READ, MAP_PRIVATE, fd, 0);
	}
	close(fd);
	return bytes == MAP_FAILED ? NULL : bytes;
}

int main(int argc, char **argv)
{
	if (argc < 2) {
		fputs("usage: runner all|privileged [TEXT]\n", stderr);
		return 2;
	}
	privileged_only = !strcmp(argv[1], "privileged");
	/* libbpf asks about a feature once, which must not be in an unprivileged test. */
	for (int feature = 0; feature < __FEAT_CNT; feature++)
		feat_supported(NULL, feature);
	for (size_t i = 0; i < ARRAY_SIZE(tests); i++) {
		current = tests[i].name;
		if (argc > 2 && !strstr(current, argv[2]))
			continue;
		/* This takes the failures that belong to no subtest. */
		printf("\n@test %s\n", current);
		tests[i].run();
	}
	return 0;
}
