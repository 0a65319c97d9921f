#!/usr/bin/env bash
# Compile those of Limen's FILEs that a configuration builds, with warnings as errors, and check
# that they would link: each symbol of a feature that they use must be defined among them.
#
# usage: compile.sh TREE OBJECTS FILE...
#
# The folder OBJECTS has the configuration. FILEs are paths in TREE.
set -euo pipefail
export LC_ALL=C

here=$(cd "$(dirname "$0")" && pwd)
tree=$1 objects=$2
shift 2

die() {
	echo "compile: $*" >&2
	exit 1
}

kmake() {
	MAKEFLAGS='' make -C "$tree" O="$objects" -s -j"${JOBS:-$(nproc)}" KCFLAGS='-Werror -g0' "$@"
}

# A private header, or a source that another includes, is compiled through its neighbours.
sources_of() {
	local file
	for file; do
		[[ $file = *.[ch] && $file != tools/* ]] || continue
		[[ $file = *.h ]] || echo "$file"
		(cd "$tree" && grep -lsF "#include \"${file##*/}\"" "${file%/*}"/*.c) || true
	done | sort -u
}

mapfile -t wanted < <(sources_of "$@" | sed 's/\.c$/.o/; s|^virt/kvm/|arch/x86/kvm/../../../&|')
kmake prepare
# By itself, run-command would read no configuration, and take every x86 for a 64-bit one.
built=$(kmake scripts_basic run-command wanted="${wanted[*]}" KBUILD_RUN_COMMAND="+\$(MAKE) -f '$here/objects.mk' obj=. list")
mapfile -t targets < <(printf '%s\n' "${wanted[@]}" | grep -xFf <(echo "$built"))
[ ${#targets[@]} -gt 0 ] || die "the configuration builds none of the files"
kmake -k "${targets[@]}"

cd "$objects"
symbols() { nm -j "$1" "${targets[@]}" | sort -u; }
lost=$(comm -23 <(symbols --undefined-only) <(symbols --defined-only) |
	grep -E 'anycall|verifence|sbpf|safefetch' || true)
[ -z "$lost" ] || die "the kernel would not link without: $lost"
printf '%s\n' "${targets[@]}"
