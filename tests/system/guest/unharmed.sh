#!/usr/bin/env bash
# Print the kernel's log, and fail if the kernel is tainted. That catches a warning even if a
# test has silenced the console.
set -euo pipefail

# Running KUnit taints a kernel, and so does giving its CPU a feature.
expected=$((1 << 18))
! grep -q ' setcpuid=' /proc/cmdline || expected=$((expected | 1 << 2))

dmesg
taint=$(</proc/sys/kernel/tainted)
echo "the taint is $taint"
(((taint & ~expected) == 0))
