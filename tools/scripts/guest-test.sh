#!/usr/bin/env bash
# Run the tests that need the Limen kernel: its selftests, then the Rust tests
# with guest_ in their names. The kernel and `limen` must be built already.
#
# usage: guest-test.sh [--debug] [FILTER]
set -euo pipefail
cd "$(dirname "$0")/../.."

debug=() faults=() timeout=900
if [ "${1:-}" = --debug ]; then
	debug=(--debug) faults=(--append test_safefetch.fail_interval=3) timeout=3600
	shift
fi
if [[ $# -gt 1 || ${1:-} = -* ]]; then
	echo "usage: guest-test.sh [--debug] [FILTER]" >&2
	exit 2
fi
filter=${1:-}

matches=$(mktemp)
trap 'rm -f "$matches"' EXIT
failed=()

status=0
kernel/selftest.sh "${debug[@]}" ${filter:+"$filter"} || status=$?
case $status in
0) echo selftests >>"$matches" ;;
3) ;; # the filter matches no selftest
*) failed+=("the kernel selftests") ;;
esac

# Cargo starts the runner in each test binary's package, with its usual environment.
cargo test --release --locked --workspace --tests --no-fail-fast \
	--config 'target."cfg(all())".runner = "tools/scripts/guest-runner.sh"' \
	-- "$filter" "$matches" "$PWD/target/release/limen" vm --timeout "$timeout" "${debug[@]}" "${faults[@]}" ||
	failed+=("the Rust tests")

if [ ${#failed[@]} -gt 0 ]; then
	printf 'guest-test: %s failed\n' "${failed[@]}" >&2
	exit 1
fi
if [ ! -s "$matches" ]; then
	echo "guest-test: no test matches '$filter'" >&2
	exit 1
fi
