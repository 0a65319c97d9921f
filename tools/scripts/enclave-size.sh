#!/usr/bin/env bash
# Count the lines of the files that the compiler read for the enclave's image, without blank
# lines and comments. Build first.
set -euo pipefail
cd "$(dirname "$0")/../.."

deps=${CARGO_TARGET_DIR:-target}/enclave/x86_64-unknown-linux-gnu/image/deps
crates=$(cargo tree --locked -p limen-libos --features enclave -e normal,no-proc-macro --prefix none |
	cut -d' ' -f1 | sort -u)
own=0
all=0
for crate in $crates; do
	newest=$(find "$deps" -name "${crate//-/_}-*.d" -printf '%T@ %p\n' | sort -n | tail -1)
	lines=$(sed -n 's/\.rs:$/.rs/p' "${newest#* }" | xargs -d '\n' cat | grep -cvE '^\s*(//.*)?$')
	printf '%8d %s\n' "$lines" "$crate"
	all=$((all + lines))
	if [[ $crate == limen-* ]]; then
		own=$((own + lines))
	fi
done
printf '%8d %s\n' "$own" "Limen's own" "$all" "with dependencies"
