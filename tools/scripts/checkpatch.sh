#!/usr/bin/env bash
# Run the kernel's checkpatch on the C of user space. kernel/kernel.sh does the kernel's.
set -euo pipefail
cd "$(dirname "$0")/../.."

ignore=(
	# These ask for the kernel's own macros, headers and errno rules.
	PREFER_DEFINED_ATTRIBUTE_MACRO ENOSYS AVOID_EXTERNS STRCPY STRNCPY VOLATILE
	# Macros that stand for loops, declarations and lists.
	COMPLEX_MACRO TRAILING_SEMICOLON
)
# batch.h and sbpf.h are generated.
git ls-files -z '*.c' '*.h' ':!kernel' ':!include/limen/batch.h' ':!include/limen/sbpf.h' |
	xargs -0 "$(kernel/kernel.sh tree)/scripts/checkpatch.pl" --no-tree --quiet --terse \
		--no-summary --show-types --ignore "$(IFS=, && echo "${ignore[*]}")" --file
