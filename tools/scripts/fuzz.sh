#!/usr/bin/env bash
# Run the fuzz targets of tools/fuzz under libFuzzer, one after the other. Stable Rust is enough.
#
# usage: fuzz.sh [SECONDS [TARGET]...]
#
# Each runs for 600 seconds unless told otherwise. Inputs collect in target/fuzz/corpus, and those
# that fail in target/fuzz/faults.
set -euo pipefail
cd "$(dirname "$0")/../.."

known=(program rewrite manifest ring quote collateral exchange aesm volume catalog pins model bpf-object)
seconds=${1:-600}
shift || true
[ $# -gt 0 ] || set -- "${known[@]}"
for target in "$@"; do
	if ! [[ $seconds =~ ^[1-9][0-9]*$ && " ${known[*]} " = *" $target "* ]]; then
		echo "usage: fuzz.sh [SECONDS [TARGET]...], with targets from: ${known[*]}" >&2
		exit 2
	fi
done

out=target/fuzz triple=x86_64-unknown-linux-gnu
fuzzer=target/$triple/release/limen-fuzz
flags=(-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares}
	-Cdebug-assertions -Coverflow-checks)
# With --target, build scripts go without those flags and are shared with other builds.
# No target runs the library OS, so any file can stand in for it.
RUSTFLAGS=${flags[*]} LIMEN_LIBOS_IMAGE=$PWD/LICENSE-MIT \
	cargo build --release --locked --workspace --bin limen-fuzz --features limen-fuzz/libfuzzer --target $triple

status=0
for target in "$@"; do
	corpus=$out/corpus/$target log=$out/$target.log
	mkdir -p "$corpus" $out/faults
	if LIMEN_FUZZ=$target LIMEN_SEEDS=$corpus $fuzzer "$corpus" \
		-max_total_time="$seconds" -timeout=10 -artifact_prefix="$out/faults/$target-" 2>"$log"; then
		echo "$target: $(tail -n 1 "$log"), no fault"
	else
		grep -A 4 -E 'panicked|ERROR: ' "$log" >&2 || tail "$log" >&2
		echo "$target: FAULT. To repeat: LIMEN_FUZZ=$target $fuzzer $(sed -n 's/.*written to //p' "$log")"
		status=1
	fi
done
exit $status
