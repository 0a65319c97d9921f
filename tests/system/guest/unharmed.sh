#!/usr/bin/env bash
# Print the kernel's log, and fail if the kernel is tainted. That catches a warning even if a
# test has silenced the console.
set -euo pipefail

# Running KUnit taints a kernel.
readonly taint_test=$((1 << 18))

dmesg
taint=$(</proc/sys/kernel/tainted)
echo "the taint is $taint"
(((taint & ~taint_test) == 0))
