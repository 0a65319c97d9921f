#!/usr/bin/env bash
# Check the series that `limen kernel export DIR` wrote. Each must apply to Linux without Limen and
# pass checkpatch, and the files that it touches must compile with no warning and need no other feature.
#
# usage: check-export.sh [--apply-only] DIR [SERIES]...
#
# A feature is compiled with the fast configuration, less the features that its series lacks.
# The series "all" is compiled with Debian's configuration, and must give the tree that `make` builds.
set -euo pipefail
export LC_ALL=C GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1

here=$(cd "$(dirname "$0")" && pwd)
readonly features='anycall|verifence|sbpf|safefetch'

die() {
	echo "check-export: $*" >&2
	exit 1
}

compiles=true
if [ "${1:-}" = --apply-only ]; then
	compiles=false
	shift
fi
[ -d "${1:-}" ] || die "usage: check-export.sh [--apply-only] DIR [SERIES]..."
exported=$(realpath "$1")
shift
[ $# -gt 0 ] || set -- verifence anycall sbpf safefetch all

limen=$("$here/kernel.sh" tree)
exec 8>"$limen/../check.lock"
flock 8
tree=$("$here/kernel.sh" pristine)
objects=${tree%/*}/objects
mkdir -p "$objects"
cd "$tree"

git() { command git -c user.name=check -c user.email=check@localhost "$@"; }
kmake() { MAKEFLAGS='' make O="$objects" -s "$@"; }

# compile SERIES FILE...
compile() {
	local series=$1 own=$1 wanted=$objects/wanted compiled lost
	shift
	if [ "$series" = all ]; then
		"$here/kernel.sh" config debian >"$wanted"
		cp "$wanted" "$objects/.config"
		kmake olddefconfig
		own=$features
	else
		"$here/kernel.sh" config fast >"$wanted"
		kmake KCONFIG_ALLCONFIG="$wanted" allnoconfig
	fi
	lost=$(grep -iE "^CONFIG_.*($own)" "$wanted" | grep -vxFf "$objects/.config" || true)
	[ -z "$lost" ] || die "$series: these options did not take effect: $lost"

	compiled=$("$here/compile.sh" "$tree" "$objects" "$@") || die "$series does not compile"

	local header object commands=()
	for object in $compiled; do
		commands+=("$objects/${object%/*}/.${object##*/}.cmd")
	done
	for header in $(printf '%s\n' "$@" | grep -E '^(arch/x86/)?include/.*\.h$'); do
		grep -qF "/${header##*/} " "${commands[@]}" || die "$series: no compiled file includes $header"
	done
	echo "$series: ${#commands[@]} objects compile"
}

# The base has only the files that a series changes: adding all of Linux would take a minute.
git init -q
sed -n 's|^--- a/||p' "$exported"/*/*.patch | sort -u | git add -f --pathspec-from-file=-
git commit -q -m 'Linux 7.3'
git tag base

status=0
for series in "$@"; do
	patches=("$exported/$series"/*.patch)
	git reset -q --hard base
	git am -q "${patches[@]}" || die "$series does not apply"
	mapfile -t files < <(git diff --name-only base)
	echo "$series: ${#patches[@]} patches apply"
	if [ "$series" = all ]; then
		{ sed -n 's|^+++ b/||p' "$here"/patches/*.patch && find "$here/overlay" -type f -printf '%P\n'; } |
			sort -u | xargs -I{} cmp {} "$limen/{}" || die "all is not the Limen kernel"
	fi
	$compiles || continue
	# The patches of "all" are those of the features, but for their context. In a git
	# repository, checkpatch would want Python modules for the licence tags.
	if [ "$series" != all ]; then
		if (cd "$objects" && "$here/kernel.sh" checkpatch "${patches[@]}"); then
			echo "$series: checkpatch is clean"
		else
			status=1
		fi
	fi
	compile "$series" "${files[@]}"
done
exit $status
