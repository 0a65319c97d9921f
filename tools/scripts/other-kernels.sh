#!/usr/bin/env bash
# Run the sandbox's tests in guests whose kernels offer less than this machine's is likely to:
#
#   debian-12    Debian 12's own Linux 6.1, with Landlock version 2 and no user namespaces
#   restricted   the Limen kernel, with user namespaces and io_uring forbidden
#
# usage: other-kernels.sh [GUEST [SUITE [FILTER]...]]
#
# Without a SUITE it runs the tests that depend most on the kernel. A whole suite takes from a quarter
# of an hour to hours under emulation. The tests must be built already.
# This machine's own settings are not touched.
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly limen=$PWD/target/release/limen
readonly debian=${XDG_CACHE_HOME:-$HOME/.cache}/limen/debian-12-kernel
readonly drivers=(virtio_pci virtio_console 9pnet_virtio 9p overlay loop crc32c_generic ext4)
PATH=$PATH:/usr/sbin:/sbin

die() {
	echo "other-kernels: $*" >&2
	exit 1
}

fetch_debians_kernel() (
	mkdir -p "${debian%/*}"
	work=$(mktemp -d "$debian.XXXXXX")
	trap 'rm -rf "$work"' EXIT
	kernel/debian.sh bookworm "$work" linux-image-amd64
	image=$(dpkg-deb --field "$work"/linux-image-amd64_*.deb Depends | cut -d' ' -f1)
	kernel/debian.sh bookworm "$work" "$image"
	dpkg-deb --extract "$work/$image"_*.deb "$work/root"
	version=${image#linux-image-}
	depmod --basedir "$work/root" "$version"
	mkdir "$work/kept"
	cp "$work/root/boot/vmlinuz-$version" "$work/kept/bzImage"
	# Their numbers keep them in the order in which they must be loaded.
	number=10
	modprobe --config /dev/null --dirname "$work/root" --set-version "$version" --show-depends --all "${drivers[@]}" |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
		while read -r module; do cp "$module" "$work/kept/$((number++))-${module##*/}"; done
	mv -T "$work/kept" "$debian" || [ -d "$debian" ]
)

# The sandbox makes no direct call on a network file system, which is what the host's files are in
# a guest. So the tests get folders that are the guest's own.
make_files_local() {
	mkdir /run/empty
	mount -t overlay overlay -o ro,lowerdir=/usr:/run/empty /usr
	mkdir /run/programs
	find target/tmp/libos -maxdepth 1 -type f -exec cp -p -t /run/programs {} +
	if grep -qw ext4 /proc/filesystems && [ -e /dev/loop-control ]; then
		# Before Linux 6.6, tmpfs has no extended attributes for users.
		truncate -s 2G /run/disk
		mkfs.ext4 -q -O ^has_journal /run/disk
		mount -o loop /run/disk target/tmp
	else
		mount -t tmpfs tmpfs target/tmp
	fi
	mv /run/programs target/tmp/libos
}

# usage: in_guest GUEST BINARY [FILTER]...
in_guest() {
	local guest=$1 binary=$2 suite=${2##*/}
	make_files_local
	unshare --user true 2>/dev/null && die "user namespaces are not forbidden"
	[ "$guest" != restricted ] || [ "$(cat /proc/sys/kernel/io_uring_disabled)" = 2 ] ||
		die "io_uring is not forbidden"
	echo "other-kernels: ${suite%-*} on Linux $(uname -r)" >&2
	# Parts that need what is forbidden here are skipped, and are listed as such.
	CI='' LIMEN_TEST_TIMEOUT=300 tools/scripts/test-runner.sh "$binary" "${@:3}"
}

# Prints the path of a suite's binary. The flags are those of `make test`, so nothing is compiled.
binary_of() {
	cargo test --release --locked --workspace --test "$1" --no-run 2>&1 |
		sed -En "s|.*\\((.*/deps/$1-[0-9a-f]+)\\)$|\\1|p" | grep .
}

# usage: run GUEST SUITE [FILTER]...
run() {
	local binary module options=(--append 'clearcpuid=smap sysctl.user.max_user_namespaces=0')
	case $1 in
	debian-12)
		[ -d "$debian" ] || fetch_debians_kernel
		options+=(--kernel "$debian/bzImage")
		# On a busy host this kernel measures its clock wrongly, and then reports lockups.
		options+=(--append "nosoftlockup tsc_early_khz=$(awk '/^cpu MHz/ { printf "%d", $4 * 1000; exit }' /proc/cpuinfo)")
		# These checks of the kernel's own are slow under emulation.
		options+=(--append 'cryptomgr.notests rodata=off')
		for module in "$debian"/*.ko; do options+=(--module "$module"); done
		;;
	restricted) options+=(--append sysctl.kernel.io_uring_disabled=2) ;;
	*) die "there is no guest '$1': name debian-12 or restricted" ;;
	esac
	binary=$(binary_of "$2") || die "cannot build the suite '$2'"
	"$limen" vm --memory 3G --timeout 3600 "${options[@]}" -- \
		"$PWD/tools/scripts/other-kernels.sh" --in-guest "$1" "$(realpath "$binary")" "${@:3}" </dev/null ||
		failed+=("$2 on $1")
}

if [ "${1:-}" = --in-guest ]; then
	in_guest "${@:2}"
	exit
fi

# No case has this name, so this only compiles their programs, which is slow in a guest.
LIMEN_TEST_CASE=/ "$(binary_of libos)" --quiet cases:: >/dev/null

failed=() guests=(debian-12 restricted)
[ $# = 0 ] || guests=("$1")
for guest in "${guests[@]}"; do
	if [ $# -ge 2 ]; then
		run "$@"
	elif [ "$guest" = debian-12 ]; then
		run "$guest" sandbox children:: direct:: nested:: terminal:: landlock_holds
		LIMEN_TEST_PLACES=1 run "$guest" libos --exact cases::attributes
	else
		LIMEN_TEST_PLACES=2 run "$guest" libos --exact cases::raw cases::interfaces cases::pidfds
	fi
done
[ ${#failed[@]} = 0 ] || die "these failed: $(printf '%s; ' "${failed[@]}")"
