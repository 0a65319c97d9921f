// SPDX-License-Identifier: MIT OR Apache-2.0
/* Runs seeded random scripts by plain calls and on each engine, and compares all effects. */
#include <ftw.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "check.h"
#include "script.h"

#define SEEDS		40
/* The routine's own descriptor lies below. */
#define FIRST_FD	6

extern const struct limen_routine script_routine;

/*
 * Each argument is a digit, or a letter that argument() knows. Nothing here can
 * block. A call without arguments is one that a routine is refused.
 */
static const struct kind {
	long nr;
	const char *arguments;
} kinds[] = {
	{ SYS_openat, "WPfM" },		{ SYS_openat, "WPfM" },
	{ SYS_open, "FCM" },		{ SYS_open, "FCM" },
	{ SYS_open, "FCM" },		{ SYS_open, "FCM" },
	{ SYS_open, "P0" },		{ SYS_close_range, "DD0" },
	{ SYS_openat, "DPfM" },		{ SYS_close, "D" },
	{ SYS_close, "D" },		{ SYS_dup2, "DD" },
	{ SYS_read, "DBN" },		{ SYS_write, "DBN" },
	{ SYS_pread64, "DBNN" },	{ SYS_pwrite64, "DBNN" },
	{ SYS_lseek, "D00" },		{ SYS_ftruncate, "DN" },
	{ SYS_fstat, "DJ" },		{ SYS_statx, "WP0NJ" },
	{ SYS_getdents64, "DJL" },	{ SYS_mkdir, "PM" },
	{ SYS_rmdir, "P" },		{ SYS_unlink, "P" },
	{ SYS_symlink, "PP" },		{ SYS_readlink, "PBN" },
	{ SYS_linkat, "WPWP0" },	{ SYS_renameat2, "WPWP2" },
	{ SYS_rename, "PP" },		{ SYS_fchmod, "DM" },
	{ SYS_pipe2, "Bn" },		{ SYS_socketpair, "1S0B" },
	{ SYS_sendto, "DBN000" },	{ SYS_recvfrom, "DBN200" },
	{ SYS_shutdown, "D1" },		{ SYS_setsockopt, "D12BN" },
	{ SYS_splice, "D0DON2" },	{ SYS_copy_file_range, "DODON0" },
	{ SYS_brk }, { SYS_mmap }, { SYS_bpf }, { SYS_rt_sigprocmask }, { SYS_io_uring_setup },
	{ -1 }, { 9999 }, { SYS_getpid | 0x40000000 }, { SYS_getpid | 1L << 32 },
};

static struct world {
	struct step steps[STEPS];
	char bytes[1024];
	long offsets[4];
	unsigned long files;
} world, before, expected;

static const struct kind *kind_of[STEPS];
static char junk[4096];

#define PICK(...) ({ const long from[] = { __VA_ARGS__ }; from[rand() % ARRAY_SIZE(from)]; })

static long argument(char letter)
{
	static const char *const paths[] = { "a", "b", "c", "d", "d/a", "d/b", ".", "" };

	if (strchr("PBJO", letter) && rand() % 16 == 0)
		return PICK(8, -4096, 1L << 60);

	switch (letter) {
	case 'D':
		return rand() % 16 ? FIRST_FD + rand() % 6 : 999;
	case 'P':
		return (long)paths[rand() % ARRAY_SIZE(paths)];
	case 'F':
		return PICK((long)"x", (long)"y", (long)"a");
	case 'C':
		return O_RDWR | O_CREAT;
	case 'B':
		return (long)&world.bytes[rand() % 512];
	case 'J':	/* output that differs from run to run */
		return (long)junk;
	case 'N':
		return rand() % 256;
	case 'L':
		return sizeof(junk);
	case 'O':
		return PICK(0, (long)&world.offsets[rand() % 4]);
	case 'f':
		return O_NONBLOCK | PICK(O_RDONLY, O_RDWR, O_RDWR) |
		       PICK(0, O_CREAT, O_CREAT, O_CREAT | O_EXCL, O_TRUNC, O_APPEND, O_NOFOLLOW);
	case 'n':
		return O_NONBLOCK;
	case 'M':
		return 0700 | rand() % 0100;
	case 'S':
		return SOCK_NONBLOCK | PICK(SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET);
	case 'W':
		return AT_FDCWD;
	default:
		return letter - '0';
	}
}

static void invent(int seed)
{
	srand(seed);
	memset(&before, 0, sizeof(before));
	for (size_t i = 0; i < sizeof(before.bytes); i++)
		before.bytes[i] = rand();
	for (int i = 0; i < STEPS; i++) {
		const struct kind *kind = kind_of[i] = &kinds[rand() % ARRAY_SIZE(kinds)];

		before.steps[i].nr = kind->nr;
		for (int j = 0; kind->arguments && kind->arguments[j]; j++)
			before.steps[i].a[j] = argument(kind->arguments[j]);
	}
}

/* Add a hash of the file to world.files, so that the order does not matter. */
static int add_file(const char *path, const struct stat *st, int type, struct FTW *ftw)
{
	unsigned long hash = st->st_mode;
	FILE *file;

	for (const char *c = path; *c; c++)
		hash = hash * 131 + *c;
	if (S_ISREG(st->st_mode)) {
		CHECK((file = fopen(path, "r")));
		for (int byte; (byte = getc(file)) != EOF;)
			hash = hash * 131 + byte;
		fclose(file);
	}
	world.files += hash;
	return 0;
}

/* LIMEN_ENGINE_AUTO stands for plain calls. */
static void play(enum limen_engine engine)
{
	world = before;
	enter_new_folder();
	if (engine != LIMEN_ENGINE_AUTO)
		run_on(engine, &script_routine, (long)world.steps, 0);
	for (int i = 0; engine == LIMEN_ENGINE_AUTO && i < STEPS; i++) {
		struct step *s = &world.steps[i];

		errno = ENOSYS;
		s->result = !kind_of[i]->arguments ? -1 :
			    syscall(s->nr, s->a[0], s->a[1], s->a[2], s->a[3], s->a[4], s->a[5]);
		if (s->result == -1)
			s->result = -errno;
	}
	closefrom(FIRST_FD);
	CHECK(!nftw(".", add_file, 8, FTW_PHYS));
}

static void compare(enum limen_engine engine, int seed)
{
	play(engine);
	for (int i = 0; i < STEPS; i++)
		if (world.steps[i].result != expected.steps[i].result)
			errx(1, "seed %d, step %d: call %ld gives %ld on engine %d, not %ld", seed,
			     i, world.steps[i].nr, world.steps[i].result, engine,
			     expected.steps[i].result);
	if (memcmp(&world, &expected, sizeof(world)))
		errx(1, "seed %d: engine %d leaves other memory or files", seed, engine);
}

int main(int argc, char **argv)
{
	bool has_worked[ARRAY_SIZE(kinds)] = { 0 };

	start(argc, argv);
	signal(SIGPIPE, SIG_IGN);
	closefrom(3);
	CHECK(!has_kernel || script_routine.load(-1) < FIRST_FD);
	while (dup(0) < FIRST_FD)
		;
	closefrom(FIRST_FD);

	for (int seed = 1; seed <= SEEDS; seed++) {
		invent(seed);
		play(LIMEN_ENGINE_AUTO);
		expected = world;
		for (int i = 0; i < STEPS; i++)
			has_worked[kind_of[i] - kinds] |= world.steps[i].result >= 0;
		compare(LIMEN_ENGINE_NATIVE, seed);
		if (has_kernel)
			compare(LIMEN_ENGINE_KERNEL, seed);
	}
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
		if (kinds[i].arguments && !has_worked[i])
			errx(1, "the scripts are too weak: call %ld always fails", kinds[i].nr);
	return 0;
}
