/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _ASM_X86_SAFEFETCH_H
#define _ASM_X86_SAFEFETCH_H

#include <linux/instrumented.h>
#include <linux/types.h>
#include <asm/asm.h>
#include <asm/smap.h>

/* Copy one word of @bytes bytes, if that bit of the size is set. */
#define __SAFEFETCH_WORD(bytes, reg)				\
	"	testb $" #bytes ", %b[size]\n"			\
	"	jz 6f\n"					\
	"5:	mov (%[src], %[done]), %" #reg "[a]\n"		\
	"	mov %" #reg "[a], (%[kept], %[done])\n"		\
	"	mov %" #reg "[a], (%[dst], %[done])\n"		\
	"	add $" #bytes ", %[done]\n"			\
	"6:\n"							\
	_ASM_EXTABLE_UA(5b, 7f)

/* Copy 16 bytes at a time until @end. If either word faults, neither is stored. */
#define __SAFEFETCH_PAIRS(end, fault)				\
	"4:	mov (%[src], %[done]), %[a]\n"			\
	"5:	mov 8(%[src], %[done]), %[b]\n"			\
	"	mov %[a], (%[kept], %[done])\n"			\
	"	mov %[b], 8(%[kept], %[done])\n"		\
	"	mov %[a], (%[dst], %[done])\n"			\
	"	mov %[b], 8(%[dst], %[done])\n"			\
	"	add $16, %[done]\n"				\
	"	cmp %[" #end "], %[done]\n"			\
	"	jb 4b\n"					\
	_ASM_EXTABLE_UA(4b, fault)				\
	_ASM_EXTABLE_UA(5b, fault)

/*
 * Copy from user memory to two places, reading each byte once. For a short copy this
 * costs little more than a copy to one. @size is not 0, and the caller has checked or
 * masked @src.
 *
 * Returns true at a fault. Then *@copied bytes were written and none after them, and up
 * to 15 more may be readable.
 */
static __always_inline bool arch_safefetch_copy(void *dst, void *kept, const void __user *src,
						size_t size, size_t *copied)
{
	unsigned long a, b, pairs, done = 0;
	bool fault;

	instrument_write(dst, size);
	/* Each way to 9 but a fault's leaves the carry flag clear. */
	asm volatile(ASM_STAC "\n"
		     "	testb $15, %b[size]\n"
		     "	jz 2f\n"
		     "	mov %[size], %[pairs]\n"
		     "	and $-16, %[pairs]\n"
		     "	jz 1f\n"
		     __SAFEFETCH_PAIRS(pairs, 7f)
		     "1:\n"
		     __SAFEFETCH_WORD(8, q)
		     "	testb $7, %b[size]\n"
		     "	jz 9f\n"
		     __SAFEFETCH_WORD(4, k)
		     __SAFEFETCH_WORD(2, w)
		     __SAFEFETCH_WORD(1, b)
		     "	jmp 9f\n"
		     "7:	stc\n"
		     "	jmp 9f\n"
		     "2:\n"
		     __SAFEFETCH_PAIRS(size, 7b)
		     "9:\n"
		     ASM_CLAC
		     : [done] "+&r" (done), [a] "=&r" (a), [b] "=&r" (b), [pairs] "=&r" (pairs),
		       "=@ccc" (fault)
		     : [dst] "r" (dst), [kept] "r" (kept), [src] "r" (src), [size] "r" (size)
		     : "memory");
	*copied = done;
	return fault;
}

#endif /* _ASM_X86_SAFEFETCH_H */
