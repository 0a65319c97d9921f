// SPDX-License-Identifier: GPL-2.0-only
/* Not even a program that root loads can reveal a kernel address or stale stack. */
#include "common.h"

TEST_REFUSAL(leaks, stack_pointer_to_context, EACCES, "R10 leaks addr into ctx")
TEST_REFUSAL(leaks, stack_pointer_to_fifth_argument, EACCES, "R10 leaks addr into ctx")
TEST_REFUSAL(leaks, mapping_to_context, EACCES, "R7 leaks addr into ctx")
TEST_REFUSAL(leaks, mapping_to_itself, EACCES, "R7 leaks addr into mem")
TEST_REFUSAL(leaks, context_to_mapping, EACCES, "R6 leaks addr into mem")

TEST_REFUSAL(leaks, half_a_pointer, EACCES, "R7 partial copy of pointer")
TEST_REFUSAL(leaks, half_a_spilled_pointer, EACCES, "invalid size of register fill")
TEST_REFUSAL(leaks, pointer_difference, EACCES, "R1 pointer -= pointer prohibited")
TEST_REFUSAL(leaks, pointer_comparison, EACCES, "R7 pointer comparison prohibited")

TEST_REFUSAL(leaks, pointer_as_call_number, EINVAL, "R1 is not a scalar")
TEST_REFUSAL(leaks, pointer_as_call_argument, EINVAL, "R5 is not a scalar")
TEST_REFUSAL(leaks, pointer_as_address_to_map, EINVAL, "R1 is not a scalar")
TEST_REFUSAL(leaks, pointer_as_address_to_copy_from, EACCES, "R3 leaks addr into helper function")
TEST_REFUSAL(leaks, pointer_as_loop_bound, EINVAL, "R2 is not a scalar")
TEST_REFUSAL(leaks, pointer_as_return_value, EACCES, "R0 leaks addr as return value")

TEST_REFUSAL(leaks, copy_of_spilled_pointer, EACCES, "invalid read from stack R2 off -8+0 size 8")
TEST_REFUSAL(leaks, copy_of_overwritten_pointer, EACCES, "attempt to corrupt spilled pointer")
TEST_REFUSAL(leaks, copy_past_the_context, EACCES, "R2 type=ctx expected=fp")
TEST_REFUSAL(leaks, load_past_the_context, EACCES, "invalid bpf_context access off=80")
TEST_REFUSAL(leaks, store_past_the_context, EACCES, "invalid bpf_context access off=80")

TEST_REFUSAL(leaks, load_of_uninitialised_stack, EACCES, "invalid read from stack R10 off=-8")
TEST_REFUSAL(leaks, copy_of_uninitialised_stack, EACCES, "invalid read from stack R2 off -8+4")
TEST_REFUSAL(leaks, stack_after_a_short_copy, EACCES, "invalid read from stack R1 off -8+0")

TEST_HARNESS_MAIN
