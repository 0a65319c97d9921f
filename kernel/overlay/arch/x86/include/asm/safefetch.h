/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef _ASM_X86_SAFEFETCH_H
#define _ASM_X86_SAFEFETCH_H

#include <linux/instrumented.h>
#include <linux/types.h>
#include <asm/asm.h>
#include <asm/smap.h>

/* Copy one word of @bytes bytes, if that bit of the size is set. */
#define __SAFEFETCH_TAIL(bytes, reg)				\
	"	testb $" #bytes ", %b[size]\n"			\
	"	jz 6f\n"					\
	"5:	mov (%[src], %[done]), %" #reg "[a]\n"		\
	"	mov %" #reg "[a], (%[kept], %[done])\n"		\
	"	mov %" #reg "[a], (%[dst], %[done])\n"		\
	"	add $" #bytes ", %[done]\n"			\
	"6:\n"							\
	_ASM_EXTABLE_UA(5b, 9f)

/*
 * Copy from user memory to two places, reading each byte once. For a short copy this
 * costs little more than a copy to one. The caller has checked or masked @src.
 *
 * Returns how many bytes were copied. At a fault, up to 15 more may be readable.
 */
static __always_inline size_t arch_safefetch_copy(void *dst, void *kept, const void __user *src,
						  size_t size)
{
	size_t done = 0, pairs = size & ~15UL;
	unsigned long a, b;

	instrument_write(dst, size);
	stac();
	asm volatile("	test %[pairs], %[pairs]\n"
		     "	jz 3f\n"
		     "1:	mov (%[src], %[done]), %[a]\n"
		     "2:	mov 8(%[src], %[done]), %[b]\n"
		     "	mov %[a], (%[kept], %[done])\n"
		     "	mov %[b], 8(%[kept], %[done])\n"
		     "	mov %[a], (%[dst], %[done])\n"
		     "	mov %[b], 8(%[dst], %[done])\n"
		     "	add $16, %[done]\n"
		     "	cmp %[pairs], %[done]\n"
		     "	jb 1b\n"
		     "	cmp %[size], %[done]\n"
		     "	je 9f\n"
		     "3:\n"
		     __SAFEFETCH_TAIL(8, q)
		     "	testb $7, %b[size]\n"
		     "	jz 9f\n"
		     __SAFEFETCH_TAIL(4, k)
		     __SAFEFETCH_TAIL(2, w)
		     __SAFEFETCH_TAIL(1, b)
		     "9:\n"
		     _ASM_EXTABLE_UA(1b, 9b)
		     _ASM_EXTABLE_UA(2b, 9b)
		     : [done] "+&r" (done), [a] "=&r" (a), [b] "=&r" (b)
		     : [dst] "r" (dst), [kept] "r" (kept), [src] "r" (src), [size] "r" (size),
		       [pairs] "r" (pairs)
		     : "memory");
	clac();
	return done;
}

#endif /* _ASM_X86_SAFEFETCH_H */
