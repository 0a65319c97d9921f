// SPDX-License-Identifier: GPL-2.0-only
/* Programs that would tell their caller a kernel address, or what is on the kernel's stack. */
#include "kfuncs.h"

#define PROG(name, insns)					\
	SEC("anycall")						\
	__naked void name(void)					\
	{							\
		asm volatile (insns "; r0 = 0; exit" : :	\
			      [copy_from_user] "i"(BPF_FUNC_copy_from_user)); \
	}

/* @insns have the context in r6 and a mapping of eight bytes in r7. */
#define PROG_WITH_MAPPING(name, insns)						\
	PROG(name, "r6 = r1; r1 = 0; r2 = 8; call bpf_anycall_map;"		\
		   "if r0 == 0 goto 9f; r7 = r0;" insns ";"			\
		   "r1 = r7; call bpf_anycall_unmap; 9: r0 = 0")

PROG(stack_pointer_to_context, "*(u64 *)(r1 + 0) = r10")
PROG(stack_pointer_to_fifth_argument, "*(u64 *)(r1 + 64) = r10")
PROG_WITH_MAPPING(mapping_to_context, "*(u64 *)(r6 + 0) = r7")
PROG_WITH_MAPPING(mapping_to_itself, "*(u64 *)(r7 + 0) = r7")
PROG_WITH_MAPPING(context_to_mapping, "*(u64 *)(r7 + 0) = r6")
PROG_WITH_MAPPING(half_a_pointer, "w1 = w7; *(u64 *)(r6 + 0) = r1")
PROG_WITH_MAPPING(half_a_spilled_pointer, "*(u64 *)(r10 - 8) = r7; r1 = *(u32 *)(r10 - 8)")
PROG_WITH_MAPPING(pointer_difference, "r1 = r7; r1 -= r10; *(u64 *)(r6 + 0) = r1")
PROG_WITH_MAPPING(pointer_comparison, "if r7 > 0x1000 goto +1; r0 = 0")

PROG(pointer_as_call_number, "r2 = 0; r3 = 0; r4 = 0; r5 = 0; call bpf_anycall_syscall")
PROG(pointer_as_call_argument,
	"r1 = 0; r2 = 0; r3 = 0; r4 = 0; r5 = r10; call bpf_anycall_syscall")
PROG(pointer_as_address_to_map, "r1 = r10; r2 = 8; call bpf_anycall_map")
PROG(pointer_as_address_to_copy_from,
	"r1 = r10; r1 += -8; r2 = 8; r3 = r10; call %[copy_from_user]")
PROG(pointer_as_loop_bound, "r1 = r10; r1 += -16; r2 = r10; r3 = 0; call bpf_iter_anycall_new")

SEC("anycall")
__naked void pointer_as_return_value(void)
{
	asm volatile ("r0 = r10; exit");
}

#define COPY_STACK_OUT "r1 = 0; r2 = r10; r2 += -8; r3 = 8; call bpf_anycall_copy_to_user"

PROG(copy_of_spilled_pointer, "*(u64 *)(r10 - 8) = r1;" COPY_STACK_OUT)
PROG(copy_of_overwritten_pointer,
	"*(u64 *)(r10 - 8) = r1; r1 = 0; *(u8 *)(r10 - 8) = r1;" COPY_STACK_OUT)
PROG(copy_past_the_context, "r2 = r1; r1 = 0; r3 = 128; call bpf_anycall_copy_to_user")
PROG(load_past_the_context, "r0 = *(u64 *)(r1 + 80)")
PROG(store_past_the_context, "r0 = 0; *(u64 *)(r1 + 80) = r0")

PROG(load_of_uninitialised_stack, "r0 = *(u64 *)(r10 - 8); *(u64 *)(r1 + 0) = r0")
PROG(copy_of_uninitialised_stack, "r1 = 0; *(u32 *)(r10 - 8) = r1;" COPY_STACK_OUT)

/* The helper may fill as little as one byte. */
PROG(stack_after_a_short_copy,
	"r6 = r1; r2 = *(u64 *)(r1 + 0); r2 &= 7; r2 += 1; r1 = r10; r1 += -8; r3 = 0;"
	"call %[copy_from_user];"
	"r0 = *(u64 *)(r10 - 8); *(u64 *)(r6 + 0) = r0")
