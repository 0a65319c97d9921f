// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * The C function in front of a routine's two forms, and its struct limen_routine.
 *
 * Every object from `limen cc` has its own copy, so objects from different
 * releases link together. There are no locks and no malloc(): a fork() in
 * another thread can leave nothing half done.
 *
 * `limen cc` names LIMEN_FUNCTION, LIMEN_DESCRIPTOR and the LIMEN_TWIN symbols
 * after the routine. In generated.h it defines:
 *
 * image		the struct image
 * IMAGE_NAME		the routine's name
 * IMAGE_FILE		the name of its file in PRELOADED_FOLDER
 * IMAGE_FAILURE	what the function returns for a run that has no value
 * IMAGE_USES_SLOTS	whether it passes locals or constants to system calls
 * IMAGE_SCRATCH_SIZE	what it asks for with LIMEN_SCRATCH(), or 0
 */
#include <limen/anycall.h>
#include <limen/routine/context.h>
#include <stdatomic.h>

#include "generated.h"
#include "preloaded.h"
#include "probe.h"
#include "scratch.h"

#define HIDDEN __attribute__((visibility("hidden")))

HIDDEN long LIMEN_TWIN(const long args[LIMEN_MAX_ARGS]);
HIDDEN __thread uint64_t LIMEN_TWIN_CALLS;
HIDDEN __thread void *LIMEN_TWIN_SCRATCH;

/*
 * When a load has been paid for. These are instructions, rounded against loading
 * from those of docs/figures/anycall.md. What it costs to verify a routine depends
 * on its paths, so its length is only a guide.
 */
#define SAVED_BY_A_CALL	140
#define COST_OF_A_RUN	4000
#define COST_OF_A_LOAD	(1500000 + 40000 * (long)image.insn_count)

/* How badly the caller wants the routine loaded. */
enum urge {
	WHEN_PAID_FOR,
	NOW,
	EVEN_UNDER_A_FILTER,
};

/*
 * The outcome of a load. It never changes once published and is never freed, as
 * other threads may be using it. A process makes only a few.
 */
struct state {
	int fd;		/* or a negative errno */
	uint32_t prog_id;
	bool untried;	/* the kernel has not been asked */
	const char *why;
	char text[];
};

static const struct state filtered = {
	.fd = -EPERM,
	.untried = true,
	.why = "a seccomp filter is in force, and might kill the process for trying bpf(); LIMEN_ENGINE=kernel tries",
};
static const struct state unpaid = {
	.fd = -EAGAIN,
	.untried = true,
	.why = "`limen load` has not loaded the routine, and its calls so far would not have paid for a load, which takes CAP_BPF and no seccomp filter",
};
static const struct state stock_kernel = { .fd = -ENOSYS, .untried = true, .why = no_anycall };
static const struct state no_memory = { .fd = -ENOMEM, .untried = true, .why = "out of memory" };

static const struct state *_Atomic current;
static __thread struct limen_run last_run;
/* What the twin's runs would have saved in the kernel, while the state is unpaid. */
static _Atomic long savings;

/* Returns the program's id, or -EINVAL if fd is anything but this routine. */
static long identify(int fd)
{
	struct bpf_prog_info info;
	union bpf_attr attr;
	int error;

	memset(&info, 0, sizeof(info));
	memset(&attr, 0, sizeof(attr));
	attr.info.bpf_fd = fd;
	attr.info.info_len = offsetof(struct bpf_prog_info, name) + sizeof(info.name);
	attr.info.info = (uintptr_t)&info;
	error = sys_bpf(BPF_OBJ_GET_INFO_BY_FD, &attr, sizeof(attr));
	if (error)
		return error;
	return strncmp(info.name, image.tag, sizeof(info.name)) ? -EINVAL : (long)info.id;
}

/* Publish new in place of old. Returns whichever state stands afterwards. */
static const struct state *publish(const struct state *old, const struct state *new)
{
	/* What the kernel has answered beats another thread's decision not to ask it. */
	do {
		if (atomic_compare_exchange_strong(&current, &old, new))
			return new;
	} while (old->untried && !new->untried);

	if (new->fd >= 0)
		close(new->fd);
	if (!new->untried)
		munmap((void *)new, sizeof(*new) + WHY_SIZE);
	return old;
}

/* Fill in a state from a copy of fd, which stays clear of descriptors 0 to 2. */
static void keep(struct state *state, int fd)
{
	long id = identify(fd);

	state->prog_id = (uint32_t)id;
	state->fd = id < 0 ? (int)id : fcntl(fd, F_DUPFD_CLOEXEC, 3);
	if (id >= 0 && state->fd < 0)
		state->fd = -errno;
	state->why = state->fd < 0 ? "cannot copy the descriptor of the routine" :
				     "the kernel has AnyCall and accepted the routine";
}

/* Returns the descriptor of what `limen load` has loaded, or a negative errno. */
static int find_preloaded(void)
{
	int fd = get_preloaded(IMAGE_FILE);

	if (fd < 0 || identify(fd) >= 0)
		return fd;
	close(fd);
	return -EINVAL;
}

static const struct state *load_state(const struct state *old, int token_fd)
{
	struct state *state = allocate(sizeof(*state) + WHY_SIZE);
	bool preloaded;
	int fd;

	if (!state)
		return publish(old, &no_memory);

	fd = find_preloaded();
	preloaded = fd >= 0;
	if (!preloaded)
		fd = load_image(&image, token_fd, state->text);
	state->fd = fd;
	state->why = state->text;
	if (fd >= 0) {
		keep(state, fd);
		close(fd);
		if (preloaded && state->fd >= 0)
			state->why = "`limen load` has loaded the routine for everyone";
	} else if (old && !old->untried && old->fd == fd && !strcmp(old->why, state->why)) {
		/* Repeated failures must not pile up. */
		munmap(state, sizeof(*state) + WHY_SIZE);
		return old;
	}
	return publish(old, state);
}

static enum limen_engine engine_in_environment(void)
{
	static _Atomic int cached = -1;
	int engine = cached;

	if (engine < 0) {
		const char *name = secure_getenv("LIMEN_ENGINE") ?: "";

		engine = !strcmp(name, "native") ? LIMEN_ENGINE_NATIVE :
			 !strcmp(name, "kernel") ? LIMEN_ENGINE_KERNEL : LIMEN_ENGINE_AUTO;
		cached = engine;
	}
	return engine;
}

/* Whether what was decided before still holds for a caller with this urge. */
static bool stands(const struct state *state, enum urge urge)
{
	if (state == &unpaid)
		return urge == WHEN_PAID_FOR && savings < COST_OF_A_LOAD;
	return !state->untried || urge != EVEN_UNDER_A_FILTER;
}

/* The state to run from, loading the routine in place of none or of a stale one. */
static const struct state *get_state(const struct state *stale, enum urge urge)
{
	const struct state *state = current;

	if (state && state != stale && stands(state, urge))
		return state;
	/* A short job pays for no more than these two looks. */
	if (!state && urge == WHEN_PAID_FOR && look_up(PRELOADED_FOLDER "/" IMAGE_FILE))
		return publish(state, lacks_anycall() ? &stock_kernel : &unpaid);
	if (urge != EVEN_UNDER_A_FILTER && under_seccomp())
		return publish(state, &filtered);
	return load_state(state, -1);
}

/* Count a run of the twin towards the load. Many short runs would be slower in the kernel. */
static void note_savings(uint64_t calls)
{
	long saved = (long)calls * SAVED_BY_A_CALL - COST_OF_A_RUN;

	if (current == &unpaid && (saved > 0 || savings > 0))
		savings += saved;
}

/* Returns 0 if and only if the routine started. */
static int enter_kernel(const struct state *state, struct bpf_anycall_in *in,
			struct bpf_anycall_out *out)
{
	union bpf_attr attr;
	size_t size = offsetof(union bpf_attr, test.flags);
	int error;

	memset(&attr, 0, size);
	attr.test.prog_fd = state->fd;
	attr.test.ctx_in = (uintptr_t)in;
	attr.test.ctx_size_in = sizeof(*in);
	attr.test.ctx_out = (uintptr_t)out;
	attr.test.ctx_size_out = sizeof(*out);
	in->prog_id = state->prog_id;

	/*
	 * A seccomp filter can fake any result of bpf(), and a SIGSYS handler
	 * can replace it after the run. Only the kernel's output is evidence.
	 */
	out->stop = UINT32_MAX;
	error = sys_bpf(BPF_PROG_TEST_RUN, &attr, size);
	if (out->stop != UINT32_MAX)
		return 0;
	return error < 0 ? error : -EPERM;
}

/* What the kernel says of a descriptor that was closed, or is now something else. */
static bool is_stale(int error)
{
	enum { KERNEL_ENOTSUPP = 524 };

	return error == -EBADF || error == -EINVAL || error == -ESTALE ||
	       error == -KERNEL_ENOTSUPP;
}

static const char *why_not_started(int error)
{
	if (error == -EBUSY)
		return "this thread is being traced or uses syscall user dispatch, which must see plain calls";
	if (error == -EOPNOTSUPP)
		return switched_off;
	return "the kernel would not start the routine; a seccomp filter or an LSM may forbid bpf()";
}

static int run_in_kernel(enum urge urge, const long *args, void *scratch, struct limen_run *run)
{
	char slots[IMAGE_USES_SLOTS ? LIMEN_SLOTS_SIZE : 1] __attribute__((aligned(16)));
	const struct state *state = NULL;
	struct bpf_anycall_in in = { 0 };
	struct bpf_anycall_out out;
	int error, tries = 0;

	memcpy(in.ctx.word, args, LIMEN_MAX_ARGS * sizeof(*args));
	in.ctx.word[LIMEN_WORD_SLOTS] = (uintptr_t)slots;
	in.ctx.word[LIMEN_WORD_SCRATCH] = (uintptr_t)scratch;

	/* Daemons close descriptors that they do not know. Load again, once. */
	do {
		state = get_state(state, urge);
		run->why = state->why;
		if (state->fd < 0)
			return state->fd;
		error = enter_kernel(state, &in, &out);
	} while (is_stale(error) && !tries++ && identify(state->fd) != state->prog_id);

	if (error) {
		run->why = why_not_started(error);
		return error;
	}
	run->engine = LIMEN_ENGINE_KERNEL;
	run->value = (long)out.ctx.word[LIMEN_WORD_RESULT];
	run->error = (int32_t)out.ctx.word[LIMEN_WORD_ERRNO];
	run->syscalls = out.calls + out.cleanups;
	run->completed = out.calls;
	run->crossings = 1;
	run->stopped = out.stop != BPF_ANYCALL_STOP_NONE;
	return 0;
}

static void run_twin(const long *args, void *scratch, struct limen_run *run)
{
	uint64_t before = LIMEN_TWIN_CALLS;
	/* This may be a signal handler's run, in the middle of another. */
	void *outer = IMAGE_SCRATCH_SIZE ? LIMEN_TWIN_SCRATCH : NULL;

	if (IMAGE_SCRATCH_SIZE)
		LIMEN_TWIN_SCRATCH = scratch;
	errno = 0;
	run->value = LIMEN_TWIN(args);
	run->error = errno;
	if (IMAGE_SCRATCH_SIZE)
		LIMEN_TWIN_SCRATCH = outer;
	run->engine = LIMEN_ENGINE_NATIVE;
	run->syscalls = LIMEN_TWIN_CALLS - before;
	run->completed = run->syscalls;
	run->crossings = run->syscalls;
}

/* Leaves errno alone. */
static int run_on(enum limen_engine engine, const long *args, struct limen_run *run)
{
	enum limen_engine wish = engine == LIMEN_ENGINE_AUTO ? engine_in_environment() : engine;
	enum urge urge = wish == LIMEN_ENGINE_KERNEL ? EVEN_UNDER_A_FILTER : WHEN_PAID_FOR;
	int saved = errno, error = -1;
	void *scratch;

	*run = (struct limen_run){ .why = "the native twin was asked for" };
	if (engine > LIMEN_ENGINE_NATIVE) {
		run->why = "a routine runs in the kernel or as its native twin";
		return -EINVAL;
	}
	scratch = IMAGE_SCRATCH_SIZE ? take_scratch() : NULL;
	if (IMAGE_SCRATCH_SIZE && !scratch) {
		run->why = "there is no memory for the routine's scratch buffer";
		run->value = IMAGE_FAILURE;
		run->error = ENOMEM;
		errno = saved;
		return -ENOMEM;
	}

	if (wish != LIMEN_ENGINE_NATIVE)
		error = run_in_kernel(urge, args, scratch, run);
	if (error && engine != LIMEN_ENGINE_KERNEL) {
		run_twin(args, scratch, run);
		if (wish == LIMEN_ENGINE_AUTO)
			note_savings(run->syscalls);
		error = 0;
	}
	if (scratch)
		return_scratch(scratch);
	errno = saved;
	return error;
}

/* Whatever its prototype, a routine takes integers in the first five registers. */
HIDDEN long LIMEN_FUNCTION(long a0, long a1, long a2, long a3, long a4)
{
	const long args[LIMEN_MAX_ARGS] = { a0, a1, a2, a3, a4 };
	struct limen_run run;

	run_on(LIMEN_ENGINE_AUTO, args, &run);
	last_run = run;
	/* A routine that has met no EINTR takes its loops for finished, so its value is wrong. */
	if (run.stopped && run.error != EINTR) {
		errno = EINTR;
		return IMAGE_FAILURE;
	}
	if (run.error)
		errno = run.error;
	return run.value;
}

/* The caller may have been compiled against another release's structure. */
static void copy_run(struct limen_run *to, size_t size, const struct limen_run *from)
{
	if (size == sizeof(*from)) {
		*to = *from;
		return;
	}
	memset(to, 0, size);
	memcpy(to, from, size < sizeof(*from) ? size : sizeof(*from));
}

static void op_last_run(struct limen_run *run, size_t run_size)
{
	copy_run(run, run_size, &last_run);
}

static int op_call(enum limen_engine engine, const long *args, struct limen_run *to, size_t size)
{
	struct limen_run run;
	int error = run_on(engine, args, &run);

	copy_run(to, size, &run);
	return error;
}

/* The published state, unless its descriptor is no longer the routine's. */
static const struct state *checked_state(enum urge urge)
{
	const struct state *state = get_state(NULL, urge);
	long id = state->fd < 0 ? state->prog_id : identify(state->fd);

	return id == state->prog_id || id == -EPERM ? state : get_state(state, urge);
}

static enum limen_engine op_engine(const char **why)
{
	enum limen_engine wish = engine_in_environment(), engine = LIMEN_ENGINE_NATIVE;
	const char *reason = "LIMEN_ENGINE=native asks for the twin";
	const struct state *state = current;
	int saved = errno;

	if (wish == LIMEN_ENGINE_NATIVE) {
		/* load() leaves its reason for engine() to tell. */
		if (state && state->fd < 0)
			reason = state->why;
	} else {
		/* The kernel judges the caller first, and then refuses these flags. */
		struct bpf_anycall_in in = { .flags = UINT32_MAX };
		struct bpf_anycall_out out;

		state = checked_state(wish == LIMEN_ENGINE_KERNEL ? EVEN_UNDER_A_FILTER : NOW);
		reason = state->why;
		if (state->fd >= 0) {
			int error = enter_kernel(state, &in, &out);

			if (error == -EINVAL)
				engine = LIMEN_ENGINE_KERNEL;
			else
				reason = why_not_started(error);
		}
	}
	if (why)
		*why = reason;
	errno = saved;
	return engine;
}

static bool is_loaded(const struct state *state)
{
	return state && state->fd >= 0 && identify(state->fd) == state->prog_id;
}

static int op_load(int token_fd)
{
	const struct state *state = current;

	return is_loaded(state) ? state->fd : load_state(state, token_fd)->fd;
}

static int op_adopt(int fd)
{
	long id = identify(fd);

	if (id < 0)
		return (int)id;

	for (const struct state *old = current; !is_loaded(old);) {
		struct state *state = allocate(sizeof(*state) + WHY_SIZE);
		int error;

		if (!state)
			return -ENOMEM;
		keep(state, fd);
		error = state->fd;
		if (error < 0) {
			munmap(state, sizeof(*state) + WHY_SIZE);
			return error;
		}
		old = publish(old, state);
	}
	return 0;
}

const struct limen_routine LIMEN_DESCRIPTOR = {
	.size = sizeof(struct limen_routine),
	.name = IMAGE_NAME,
	.engine = op_engine,
	.last_run = op_last_run,
	.call = op_call,
	.load = op_load,
	.adopt = op_adopt,
};
