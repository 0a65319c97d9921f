/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The primitives of <limen/routine.h> in a routine's BPF form. */
#ifndef LIMEN_ROUTINE_BPF_H
#define LIMEN_ROUTINE_BPF_H

#include <limen/routine/context.h>

struct bpf_iter_anycall {
	long state[2];
};

struct bpf_anycall_ctx *bpf_anycall_context(void);
/* The kernel binds a call with a constant number, which two merged calls would not have. */
long bpf_anycall_syscall(long nr, long a0, long a1, long a2, long a3) __attribute__((nomerge));
void *bpf_anycall_map(const void *address, uint32_t size);
const void *bpf_anycall_map_rdonly(const void *address, uint32_t size);
void bpf_anycall_unmap(const void *mapped);
int bpf_anycall_copy_to_user(void *address, const void *from, size_t size);
int bpf_iter_anycall_new(struct bpf_iter_anycall *it, long start, long end);
const long *bpf_iter_anycall_next(struct bpf_iter_anycall *it);
void bpf_iter_anycall_destroy(struct bpf_iter_anycall *it);

/* bpf_anycall_context(), by a name that tells `limen cc` to provide the slots. */
struct bpf_anycall_ctx *__limen_context_with_slots(void);

/*
 * The same again, so that reading errno can follow setting it with no second call.
 * Other uses do call each time, or the pointer would take up a register throughout.
 */
__attribute__((__const__)) struct bpf_anycall_ctx *__limen_context_for_errno(void);

/* BPF_FUNC_copy_from_user */
#define __limen_copy_from_user ((long (*)(void *, size_t, const void *))148)

#undef errno
#define errno (*(int *)&__limen_context_for_errno()->word[LIMEN_WORD_ERRNO])

/* `limen cc` reads the size of the scratch buffer from this section. */
#define __LIMEN_KEPT __attribute__((used, section("scratch")))
#define __limen_scratch ((void *)bpf_anycall_context()->word[LIMEN_WORD_SCRATCH])

#define map(address, size)		bpf_anycall_map(address, size)
#define map_readonly(address, size)	bpf_anycall_map_rdonly(address, size)
#define unmap(mapped)			bpf_anycall_unmap(mapped)

__limen_inline int __limen_copied(long error)
{
	if (__builtin_expect(!error, 1))
		return 0;
	errno = EFAULT;
	return -1;
}

__limen_inline int copy_from_user(void *to, size_t size, const void *address)
{
	return __limen_copied(__limen_copy_from_user(to, size, address));
}

__limen_inline int copy_to_user(void *address, size_t size, const void *from)
{
	return __limen_copied(bpf_anycall_copy_to_user(address, from, size));
}

__limen_inline bool __limen_step(struct bpf_iter_anycall *it, long *i, long start, long end)
{
	const long *next = bpf_iter_anycall_next(it);

	if (!next)
		return false;
	/* Always true. It gives the verifier the range of i. */
	*i = *next;
	return *i >= start && *i < end;
}

/* Declares the iterator __it, which is destroyed however the loop is left. */
#define __LIMEN_ITERATOR(start, end)							\
	struct bpf_iter_anycall __it							\
		__attribute__((cleanup(bpf_iter_anycall_destroy), uninitialized)),	\
		*__p __attribute__((unused)) = (bpf_iter_anycall_new(&__it, start, end), NULL)

#define limen_for(i, start, end)							\
	for (long i, __start = (start), __end = (end), __once = 1; __once; __once = 0)	\
		for (__LIMEN_ITERATOR(__start, __end); __limen_step(&__it, &i, __start, __end);)

#define __limen_repeat_while(count, condition) \
	for (__LIMEN_ITERATOR(0, count); bpf_iter_anycall_next(&__it) && (condition);)

__limen_inline long __limen_syscall(bool six, long nr, long a0, long a1, long a2, long a3,
				    long a4, long a5)
{
	if (six) {
		struct bpf_anycall_ctx *ctx = bpf_anycall_context();

		ctx->a4 = a4;
		ctx->a5 = a5;
	}
	return bpf_anycall_syscall(nr, a0, a1, a2, a3);
}

/* The compiler knows the size of a local or a constant, and not of the caller's memory. */
#define __limen_is_local(p) (__builtin_object_size(p, 0) <= LIMEN_SLOT_SIZE)

__limen_inline char *__limen_slot(int slot)
{
	return (char *)__limen_context_with_slots()->word[LIMEN_WORD_SLOTS] +
	       slot * LIMEN_SLOT_SIZE;
}

/* How many of n bytes the object at p has. */
__limen_inline size_t __limen_fit(const void *p, size_t n)
{
	if (!__limen_is_local(p))
		return n;
	if (!__builtin_constant_p(n))
		limen_opaque(n);
	return n < __builtin_object_size(p, 0) ? n : __builtin_object_size(p, 0);
}

/* A user address for a call to write to, in place of p. */
__limen_inline long __limen_out(int slot, const void *p)
{
	return (long)(__limen_is_local(p) ? __limen_slot(slot) : p);
}

/* A user address for a call to read n bytes from, in place of p. */
__limen_inline long __limen_in(int slot, const void *p, size_t n)
{
	char *address = (char *)__limen_out(slot, p);

	if (__limen_is_local(p))
		bpf_anycall_copy_to_user(address, p, __limen_fit(p, n));
	return (long)address;
}

/* Bring n bytes that a call has written to p. */
__limen_inline void __limen_back(int slot, void *p, size_t n)
{
	if (__limen_is_local(p)) {
		char *address = __limen_slot(slot);

		__limen_copy_from_user(p, __limen_fit(p, n), address);
	}
}

#endif /* LIMEN_ROUTINE_BPF_H */
