/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * For programs that call a routine built by `limen cc`.
 *
 * A routine `long f(...)` is called as that C function, with no header but its
 * own prototype. This header is for those who want to know or to choose how it
 * runs. Beside f, the object file defines:
 *
 *	extern const struct limen_routine f_routine;
 *
 * Everything here can be used from any thread and after fork(). Functions that
 * can fail return a negative errno. Structures only ever grow at the end.
 */
#ifndef LIMEN_ANYCALL_H
#define LIMEN_ANYCALL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LIMEN_MAX_ARGS 5

enum limen_engine {
	LIMEN_ENGINE_AUTO,	/* the kernel if the routine is loaded, or once a load has been paid for */
	LIMEN_ENGINE_KERNEL,	/* verified BPF in the Limen kernel */
	LIMEN_ENGINE_NATIVE,	/* the twin, with plain system calls */
	LIMEN_ENGINE_URING,	/* io_uring; only for the calls in <limen/batch.h> */
};

/* What one run of a routine did. */
struct limen_run {
	long value;		/* what the routine returned */
	uint64_t syscalls;	/* the system calls that it made */
	uint64_t crossings;	/* the entries into the kernel that this took */
	uint64_t completed;	/* of syscalls, those answered before any stop */
	const char *why;	/* why this engine; valid until the process ends */
	int32_t engine;		/* LIMEN_ENGINE_KERNEL or LIMEN_ENGINE_NATIVE */
	int32_t error;		/* the routine's errno at its end, or 0 */
	int32_t stopped;	/* non-zero if a signal or a tracer cut it short */
	int32_t reserved;
};

struct limen_routine {
	size_t size;		/* of this structure */
	const char *name;

	/*
	 * Loads the routine if it can, without waiting for calls to pay for that.
	 * Returns the engine that a call would now use, and sets *why if asked.
	 */
	enum limen_engine (*engine)(const char **why);

	/* Describes this thread's latest call of the C function. */
	void (*last_run)(struct limen_run *run, size_t run_size);

	/*
	 * Runs the routine on the given engine. Returns 0 if it ran. An error
	 * means that it did not start, and run->why tells the reason.
	 */
	int (*call)(enum limen_engine engine, const long args[LIMEN_MAX_ARGS],
		    struct limen_run *run, size_t run_size);

	/*
	 * Loads the routine now, for instance before dropping privileges, with
	 * a BPF token or with -1 for none. What `limen load` has loaded takes no
	 * privilege. Returns its descriptor, which stays the routine's: send it
	 * to other processes, but do not close it.
	 *
	 * -ENOSYS: AnyCall is absent or off. -EPERM: no CAP_BPF and no token.
	 * -ENOEXEC: the verifier refused. engine() has the details.
	 */
	int (*load)(int token_fd);

	/*
	 * Uses a copy of a descriptor that load() returned in another process.
	 * Returns 0, or -EINVAL if it is not this build of this routine.
	 */
	int (*adopt)(int fd);
};

#ifdef __cplusplus
}
#endif

#endif /* LIMEN_ANYCALL_H */
