/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * What a routine includes. `limen cc` compiles the routine twice, and each name
 * here means the same as BPF and in the native twin. docs/manual/routines.md has the
 * rules.
 *
 * LIMEN_LICENSE("GPL");
 *	States the routine's licence. The kernel wants a GPL-compatible one.
 *
 * open(), read(), fstat(), getdents64(), ..., syscall()
 *	As in libc: -1 and errno on failure. A pointer argument is an address
 *	from the caller, a local variable or a constant.
 *
 * void *map(void *address, size_t size)
 * const void *map_readonly(const void *address, size_t size)
 * void unmap(const void *mapped)
 *	Make the caller's memory readable through the returned pointer, which
 *	may be NULL. The size is a constant.
 *
 * int copy_from_user(void *to, size_t size, const void *address)
 * int copy_to_user(void *address, size_t size, const void *from)
 *	Copy between the caller's memory and local, constant or mapped memory.
 *
 * limen_for(i, start, end) { ... }
 * limen_repeat(count) { ... }
 *	A loop of any length, with a new `long i` from start up to end, or with none.
 *
 * limen_opaque(x)
 *	Makes the compiler forget what it knows about the variable x, so that it
 *	keeps a bounds check which the verifier needs to see.
 */
#ifndef LIMEN_ROUTINE_H
#define LIMEN_ROUTINE_H

/* libc declares its functions before calls.h turns their names into macros. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define LIMEN_LICENSE(name) \
	static const char __limen_license[] __attribute__((used, section("license"))) = name

#define limen_opaque(x) __asm__ volatile("" : "+r"(x))

/* Without debug information of their own, these count as the caller's line. */
#define __limen_inline static inline __attribute__((always_inline, nodebug, unused))

#include <limen/routine/numbers.h>
#if defined(__bpf__)
#include <limen/routine/bpf.h>
#elif defined(LIMEN_TWIN_CALLS)
#include <limen/routine/twin.h>
#else
#error "a routine is built with `limen cc`"
#endif
#include <limen/routine/calls.h>

#endif /* LIMEN_ROUTINE_H */
