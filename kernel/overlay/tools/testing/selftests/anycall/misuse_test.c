// SPDX-License-Identifier: GPL-2.0-only
/* The verifier enforces the rules for mappings: Figure 3 of the AnyCall paper. */
#include "common.h"

/* Without CAP_PERFMON, a released pointer cannot even be read as a number. */
#define RELEASED "!read_ok"
#define NOT_A_MAPPING "bpf_anycall_unmap expects referenced"
#define NOT_THE_START "R1 must have zero offset when passed to release func"

TEST_REFUSAL(misuse, size_not_constant, EINVAL, "R2 is not a const")
TEST_REFUSAL(misuse, size_zero, EACCES, "mem_size=0 off=0 size=1")
TEST_REFUSAL(misuse, size_above_32_bits, EINVAL, "R2 allocation size exceeds u32 max")
TEST_REFUSAL(misuse, size_depends_on_the_path, EACCES, "mem_size=4 off=7 size=1")

TEST_REFUSAL(misuse, missing_null_check, EACCES, "invalid mem access 'mem_or_null'")
TEST_REFUSAL(misuse, unmap_without_null_check, EACCES, "Possibly NULL pointer")

TEST_REFUSAL(misuse, store_too_wide, EACCES, "mem_size=4 off=0 size=8")
TEST_REFUSAL(misuse, load_past_the_end, EACCES, "mem_size=4 off=4 size=1")
TEST_REFUSAL(misuse, load_before_the_start, EACCES, "mem_size=4 off=-1 size=1")
TEST_REFUSAL(misuse, index_too_large, EACCES, "mem_size=4 off=7 size=1")
TEST_REFUSAL(misuse, index_unbounded, EINVAL, "register with unbounded min value")
TEST_REFUSAL(misuse, copy_in_too_much, EACCES, "mem_size=4 off=0 size=5")
TEST_REFUSAL(misuse, copy_out_too_much, EACCES, "mem_size=4 off=0 size=5")

TEST_REFUSAL(misuse, store_to_read_only, EACCES, "cannot write into rdonly_mem")
TEST_REFUSAL(misuse, copy_to_read_only, EACCES, "R1 type=rdonly_mem expected=")

TEST_REFUSAL(misuse, missing_unmap, EINVAL, "Unreleased reference")
TEST_REFUSAL(misuse, unmap_on_one_path, EINVAL, "Unreleased reference")
TEST_REFUSAL(misuse, unmap_at_an_offset, EINVAL, NOT_THE_START)
TEST_REFUSAL(misuse, unmap_at_a_variable_offset, EINVAL, NOT_THE_START)
TEST_REFUSAL(misuse, unmap_the_stack, EINVAL, NOT_A_MAPPING)
TEST_REFUSAL(misuse, unmap_a_loop_value, EINVAL, NOT_A_MAPPING)
TEST_REFUSAL(misuse, unmap_null, EACCES, "Possibly NULL pointer")

TEST_REFUSAL(misuse, use_after_unmap, EACCES, RELEASED)
TEST_REFUSAL(misuse, copy_after_unmap, EACCES, RELEASED)
TEST_REFUSAL(misuse, double_unmap, EACCES, RELEASED)
TEST_REFUSAL(misuse, derived_pointer_after_unmap, EACCES, RELEASED)
TEST_REFUSAL(misuse, spilled_pointer_after_unmap, EACCES, RELEASED)
TEST_REFUSAL(misuse, use_after_unmap_in_callee, EACCES, RELEASED)

TEST_REFUSAL(misuse, dereference_user_address, EACCES, "invalid mem access 'scalar'")

TEST_HARNESS_MAIN
