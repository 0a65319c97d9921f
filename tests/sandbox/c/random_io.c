// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Several processes or threads take turns at random operations on the same files and pipes.
 * One runs at a time, so Linux gives one transcript for a seed. The transcript stays in memory
 * until the end, since printing it would flush whatever is buffered.
 *
 * The caller sets a limit on the size of files, which makes many of the writes fail.
 */
#include "case.h"

#define ACTORS 3
#define OWN 3
#define SHARED 2
#define TURNS 60
#define SEEDS 12
/* A little above the limit. */
#define SPAN 60000

static const char *const names[] = { "a", "b", "c" };

static struct {
	/* Whose turn it is, as the turn's number. */
	atomic_int turn;
	uint64_t seed;
	long len;
	char transcript[MIB];
} *state;

/* Opened before the actors start, so that they share offsets. */
static int shared[SHARED], data[2], broken[2], full;
/* Each actor waits for its turn on one of these. */
static int turn_pipes[ACTORS][2];

static long pick(long bound)
{
	return draw(&state->seed, bound);
}

/* From one byte to 16 KiB, and mostly small. */
static long pick_len(void)
{
	return 1 + pick(2L << pick(14));
}

static const char *pick_name(void)
{
	return names[pick(ARRAY_SIZE(names))];
}

static int pick_open(void)
{
	static const int modes[] = {
		O_RDONLY, O_RDWR, O_RDWR, O_WRONLY, O_WRONLY | O_APPEND, O_RDWR | O_APPEND,
		O_RDWR | O_TRUNC,
	};
	int mode = modes[pick(ARRAY_SIZE(modes))];

	return OK(open(pick_name(), mode | O_CREAT, 0600));
}

static void note(const char *what, long result)
{
	long room = sizeof(state->transcript) - state->len;

	CHECK(room > 100);
	state->len += snprintf(state->transcript + state->len, room, "%d %s %ld\n",
			       (int)state->turn, what, result < 0 ? -errno : result);
}

static void note_read(const char *what, long len)
{
	uint32_t hash = 0;

	note(what, len);
	for (long i = 0; i < len; i++)
		hash = hash * 31 + (unsigned char)buf[i];
	if (len > 0)
		note("hash", hash);
}

static const char *new_bytes(long len)
{
	fill(buf, pick(MIB), len);
	return buf;
}

static long size_by_name(const char *name)
{
	struct stat st;

	return stat(name, &st) ? -1 : st.st_size;
}

/* What is in the pipe stays far from its capacity, which depends on how Linux packs pages. */
static void use_pipe(long len)
{
	len = 1 + len % PAGE;
	if (unread(data[0]) < 2 * PAGE && pick(2))
		note("to pipe", write(data[1], new_bytes(len), len));
	else
		note_read("from pipe", read(data[0], buf, len));
}

static void operate(int *own)
{
	int slot = pick(OWN + SHARED), fd = slot < OWN ? own[slot] : shared[slot - OWN];
	long len = pick_len(), at = pick(SPAN), run = 1 + pick(24);
	const char *name = pick_name();

	switch (pick(20)) {
	case 0 ... 3:
		/* Runs of calls are what a buffer would take over. */
		while (run--)
			note("write", write(fd, new_bytes(len / 8 + 1), len / 8 + 1));
		break;
	case 4 ... 7:
		while (run--)
			note_read("read", read(fd, buf, len / 8 + 1));
		break;
	case 8:
		note("pwrite", pwrite(fd, new_bytes(len), len, at));
		break;
	case 9:
		note_read("pread", pread(fd, buf, len, at));
		break;
	case 10:
		note("seek", lseek(fd, pick(2) ? at : 0, SEEK_SET));
		break;
	case 11:
		note("offset", lseek(fd, 0, SEEK_CUR));
		note("fstat", size_of(fd));
		break;
	case 12:
		note("stat", size_by_name(name));
		break;
	case 13:
		note("truncate", ftruncate(fd, at));
		break;
	case 14:
		note("close", close(own[slot % OWN]));
		own[slot % OWN] = pick_open();
		break;
	case 15:
		note("rename or unlink", pick(3) ? rename(name, pick_name()) : unlink(name));
		break;
	case 16:
		note("failing write", write(pick(2) ? full : broken[1], buf, len));
		break;
	case 17: {
		struct iovec parts[] = { { (void *)new_bytes(len), len }, { "end", 3 } };

		note("writev", writev(fd, parts, 2));
		break;
	}
	default:
		use_pipe(len);
	}
}

/* A turn is handed on through a pipe, or in every fourth case through memory alone. */
static bool goes_by_pipe(int turn)
{
	return turn % 4 != 0;
}

static void *act(void *number)
{
	int own[OWN], me = (long)number;

	for (int turn = me; turn < TURNS; turn += ACTORS) {
		if (goes_by_pipe(turn))
			GET(turn_pipes[me][0], "x");
		while (state->turn != turn)
			nap(1);
		for (int i = 0; turn == me && i < OWN; i++)
			own[i] = pick_open();
		for (long left = 1 + pick(8); left; left--)
			operate(own);
		for (int i = 0; turn + ACTORS >= TURNS && i < OWN; i++)
			note("close", close(own[i]));
		state->turn++;
		if (goes_by_pipe(turn + 1))
			PUT(turn_pipes[(me + 1) % ACTORS][1], "x");
	}
	return NULL;
}

static void run_actors(bool are_processes)
{
	pthread_t threads[ACTORS];
	pid_t children[ACTORS];

	for (long i = 1; i < ACTORS; i++) {
		if (are_processes)
			children[i] = CHILD(act((void *)i));
		else
			threads[i] = spawn(act, i);
	}
	act(0);
	for (int i = 1; i < ACTORS; i++)
		EQ(are_processes ? reap(children[i]) : join(threads[i]), 0);
}

static void run_seeds(bool are_processes)
{
	int flags = MAP_ANONYMOUS | (are_processes ? MAP_SHARED : MAP_PRIVATE);

	signal(SIGXFSZ, SIG_IGN);
	signal(SIGPIPE, SIG_IGN);
	state = (void *)OK(mmap(NULL, sizeof(*state), PROT_READ | PROT_WRITE, flags, -1, 0));
	full = OK(open("/dev/full", O_WRONLY));
	OK(pipe2(data, O_NONBLOCK));
	OK(pipe(broken));
	OK(close(broken[0]));
	for (int i = 0; i < ACTORS; i++)
		OK(pipe(turn_pipes[i]));

	for (int seed = 1; seed <= SEEDS; seed++) {
		state->seed = seed;
		state->turn = 0;
		state->len = 0;
		for (int i = 0; i < SHARED; i++)
			shared[i] = pick_open();
		run_actors(are_processes);
		for (int i = 0; i < SHARED; i++)
			note("close", close(shared[i]));
		for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
			int fd = OK(open(names[i], O_RDONLY | O_CREAT, 0600));

			note_read("at the end", read(fd, buf, sizeof(buf)));
			OK(close(fd));
			OK(unlink(names[i]));
		}
		printf("seed %d\n%s", seed, state->transcript);
	}
}

ROLE(processes)
{
	run_seeds(true);
}

ROLE(threads)
{
	run_seeds(false);
}
