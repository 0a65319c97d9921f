/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * What a routine includes. `limen cc` compiles the routine twice, and each name
 * here means the same as BPF and in the native twin. docs/manual/routines.md has the
 * rules.
 *
 * LIMEN_LICENSE("GPL");
 *	States the routine's licence. The kernel wants a GPL-compatible one.
 *
 * LIMEN_SCRATCH(size);
 * void *limen_scratch(void)
 *	Ask for a buffer of a constant size, and get its address. It is like an
 *	address from the caller. Each run has its own, with any contents.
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
 * int limen_get(variable, const T *address)
 * int limen_put(T *address, value)
 *	Read or write one object of the caller's, as in limen_get(fd, &fds[i]).
 *	These need no mapping and no bound. They return 0, or -1 and EFAULT.
 *
 * limen_for_each(item, array, count) { ... }
 *	A loop over the caller's array, with a new variable for a copy of each item.
 *	An item that cannot be read ends it, and sets errno to EFAULT.
 *
 * limen_forever { ... }
 *	A loop that only break, return or a signal ends.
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

#define LIMEN_MAX_SCRATCH (64 << 20)

#define LIMEN_SCRATCH(size)								\
	static const uint64_t limen_scratch_needs_LIMEN_SCRATCH __LIMEN_KEPT = (size);	\
	_Static_assert((size) > 0 && (size) <= LIMEN_MAX_SCRATCH,			\
		       "a scratch buffer has from 1 byte to 64 MiB")

#define limen_scratch() ((void)sizeof(limen_scratch_needs_LIMEN_SCRATCH), __limen_scratch)

/* The type of *address, without its qualifiers. */
#define __limen_item(address) __typeof__(((void)0, *(address)))

#define limen_get(variable, address) __extension__({					\
	__limen_item(address) __got;							\
	int __failed = copy_from_user(&__got, sizeof(__got), address);			\
											\
	(variable) = __got;								\
	__failed;									\
})

#define limen_put(address, value) __extension__({					\
	__limen_item(address) __put = (value);						\
											\
	copy_to_user(address, sizeof(__put), &__put);					\
})

__limen_inline bool __limen_next_item(void *item, size_t size, uintptr_t *at)
{
	*at += size;
	return !copy_from_user(item, size, (const void *)(*at - size));
}

#define limen_for_each(item, array, count)						\
	for (uintptr_t __at = (uintptr_t)(array), __open = 1; __open;)			\
		for (__limen_item(array) item; __open; __open = 0)			\
			__limen_repeat_while(count, __limen_next_item(&item, sizeof(item), &__at))

#define limen_repeat(count) __limen_repeat_while(count, true)

/* At a billion passes a second, this many take three centuries. */
#define limen_forever limen_repeat(LONG_MAX)

#endif /* LIMEN_ROUTINE_H */
