#!/usr/bin/env bash
# Run all five parts at once in a guest with two CPUs, with random kills and failed allocations.
# The debug kernel and the tools must be built already.
#
# usage: soak.sh SECONDS [SEED]
set -euo pipefail
cd "$(dirname "$0")/.."

seconds=${1:-} seed=${2:-$RANDOM}
if ! [[ $# -le 2 && $seconds =~ ^[1-9][0-9]*$ && $seed =~ ^[0-9]+$ ]]; then
	echo "usage: soak.sh SECONDS [SEED]" >&2
	exit 2
fi

built=$PWD/target/release
echo "soak: $seconds seconds with seed $seed" >&2
# docs/vm.md says why the library OS needs SMAP off.
# shellcheck disable=SC2016 # the guest's shell expands them
"$built/limen" vm --debug --cpus 2 --timeout $((seconds + 1200)) \
	--append 'clearcpuid=smap test_safefetch.enable=1 test_safefetch.fail_interval=7' -- \
	sh -c '"$0/limen" sbpf trust "$1" && exec "$0/limen-soak" "$2" "$3" "$0/limen" "$0/liblimen_sbpf_vm.so"' \
	"$built" "${SBPF_KEY:-target/sbpf-key.pem}" "$seconds" "$seed" </dev/null
echo "soak: no wrong result, no leak and no kernel report"
