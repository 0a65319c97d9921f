/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The primitives of <limen/routine.h> in a routine's native twin. */
#ifndef LIMEN_ROUTINE_TWIN_H
#define LIMEN_ROUTINE_TWIN_H

/* This thread's count of the routine's system calls. */
extern __thread uint64_t LIMEN_TWIN_CALLS __attribute__((visibility("hidden")));
/* The buffer of the run that this thread is making. */
extern __thread void *LIMEN_TWIN_SCRATCH __attribute__((visibility("hidden")));

#define __LIMEN_KEPT __attribute__((used))
#define __limen_scratch LIMEN_TWIN_SCRATCH

#define map(address, size)		((size) ? (void *)(address) : NULL)
#define map_readonly(address, size)	((size) ? (const void *)(address) : NULL)
#define unmap(mapped)			((void)(mapped))

__limen_inline int __limen_copy(void *to, const void *from, size_t size)
{
	if (size && (!to || !from)) {
		if (to)
			__builtin_memset(to, 0, size);
		errno = EFAULT;
		return -1;
	}
	__builtin_memmove(to, from, size);
	return 0;
}

#define copy_from_user(to, size, address)	__limen_copy(to, address, size)
#define copy_to_user(address, size, from)	__limen_copy(address, from, size)

#define limen_for(i, start, end)							\
	for (long __next = (start), __end = (end), i __attribute__((unused));		\
	     __next < __end && (i = __next++, true);)

#define __limen_repeat_while(count, condition) \
	for (long __left = (count); __left > 0 && (condition); __left--)

/* The kernel's own list, so that both forms refuse the same calls. */
__limen_inline bool __limen_allows(long nr)
{
	switch (nr) {
#define __BPF_ANYCALL(name) case __NR_##name:
#include <asm/bpf_anycall_calls.h>
		return true;
	default:
		return false;
	}
}

/* Not through libc, whose wrappers choose other calls and are cancellation points. */
__limen_inline long __limen_syscall(bool six, long nr, long a0, long a1, long a2, long a3,
				    long a4, long a5)
{
	LIMEN_TWIN_CALLS++;
	if (!__limen_allows(nr))
		return -ENOSYS;

	register long r10 __asm__("r10") = a3;
	register long r8 __asm__("r8") = a4;
	register long r9 __asm__("r9") = a5;

	(void)six;
	__asm__ volatile("syscall"
			 : "+a"(nr)
			 : "D"(a0), "S"(a1), "d"(a2), "r"(r10), "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
	return nr;
}

/* Here every pointer is a user address already. */
#define __limen_fit(p, n)		((void)(p), (n))
#define __limen_out(slot, p)		((void)(slot), (long)(p))
#define __limen_in(slot, p, n)		((void)(slot), (void)(n), (long)(p))
#define __limen_back(slot, p, n)	((void)(slot), (void)(p), (void)(n))

#endif /* LIMEN_ROUTINE_TWIN_H */
