#!/usr/bin/env bash
# Run all five parts at once in a guest with two CPUs, with random kills and failed allocations.
# The debug kernel and the tools must be built already.
#
# usage: soak.sh SECONDS [SEED]
set -euo pipefail
cd "$(dirname "$0")/../.."

built=$PWD/target/release

# The workers get a root on tmpfs. A 9p client that cannot allocate the message which closes a
# file reuses its number all the same, and the host then refuses other processes' lookups.
in_guest() {
	local root=/tmp/soak programs=("$built"/{limen,limen-soak,liblimen_sbpf_vm.so}) folder
	"$built/limen" sbpf trust "$1"
	mkdir -p $root/tmp
	cp "${programs[@]}" "${programs[2]}.sig" $root
	ldd "${programs[@]}" | sed -n 's|^\t[^/]*\(/[^ ]*\) .*|\1|p' | sort -u | xargs cp --parents -t $root
	for folder in /dev /proc /sys; do
		mkdir $root$folder
		mount --rbind $folder $root$folder
	done
	exec chroot $root /limen-soak "$2" "$3"
}

if [ "${1:-}" = --in-guest ]; then
	[ -n "${LIMEN_VM:-}" ] || exit 2
	shift
	in_guest "$@"
fi

seconds=${1:-} seed=${2:-$RANDOM}
if ! [[ $# -le 2 && $seconds =~ ^[1-9][0-9]*$ && $seed =~ ^[0-9]+$ ]]; then
	echo "usage: soak.sh SECONDS [SEED]" >&2
	exit 2
fi

echo "soak: $seconds seconds with seed $seed" >&2
# docs/design/guest.md says why the library OS needs SMAP off.
"$built/limen" vm --debug --cpus 2 --timeout $((seconds + 1200)) \
	--append 'clearcpuid=smap test_safefetch.enable=1 test_safefetch.fail_interval=7' -- \
	"$PWD/tools/scripts/soak.sh" --in-guest "${SBPF_KEY:-target/sbpf-key.pem}" "$seconds" "$seed" </dev/null
echo "soak: no wrong result, no leak and no kernel report"
