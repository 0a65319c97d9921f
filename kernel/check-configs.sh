#!/usr/bin/env bash
# Check that the files which Limen touches compile under other configurations than the tests boot.
#
# usage: check-configs.sh [NAME]...
#
# The names are those in the function options() below. The default is all of them.
set -euo pipefail
export LC_ALL=C

here=$(cd "$(dirname "$0")" && pwd)

die() {
	echo "check-configs: $*" >&2
	exit 1
}

# What each configuration changes in the fast one. An option that is "n" must end up off.
options() {
	case $1 in
	none) echo BPF_ANYCALL=n BPF_VERIFENCE=n SBPF=n SAFEFETCH=n ;;
	verifence) echo BPF_ANYCALL=n BPF_VERIFENCE=y SBPF=n SAFEFETCH=n ;;
	# AnyCall selects VeriFence.
	anycall) echo BPF_ANYCALL=y BPF_VERIFENCE=y SBPF=n SAFEFETCH=n ;;
	sbpf) echo BPF_ANYCALL=n BPF_VERIFENCE=n SBPF=y SAFEFETCH=n ;;
	safefetch) echo BPF_ANYCALL=n BPF_VERIFENCE=n SBPF=n SAFEFETCH=y ;;
	no-ia32) echo "$all" IA32_EMULATION=n X86_X32_ABI=n ;;
	# The other features are for x86-64 only.
	i386) echo 64BIT=n X86_32=y HIGHMEM4G=y BPF_VERIFENCE=y BPF_ANYCALL=n SBPF=n SAFEFETCH=n ;;
	rt-sev-fred)
		echo "$all" EXPERT=y PREEMPT_RT=y X86_FRED=y X86_USER_SHADOW_STACK=y VIRTUALIZATION=y KVM=y \
			PROCESSOR_SELECT=y CPU_SUP_AMD=y EFI=y EFI_STUB=y AMD_MEM_ENCRYPT=y \
			MULTIUSER=y FUTEX=y PRINTK=y BUG=y SHMEM=y
		;;
	*) die "there is no configuration '$1'" ;;
	esac
}
readonly all='BPF_ANYCALL=y BPF_VERIFENCE=y SBPF=y SAFEFETCH=y'

[ $# -gt 0 ] || set -- none verifence anycall sbpf safefetch no-ia32 rt-sev-fred i386
for name; do options "$name" >/dev/null; done

tree=$("$here/kernel.sh" sync)
exec 8>"${tree%/*}/configs.lock"
flock 8
mapfile -t files < <(sed -n 's|^+++ b/||p' "$here"/patches/*.patch && find "$here/overlay" -type f -printf '%P\n')

configure() {
	local option
	for option in $(options "$1"); do echo "CONFIG_$option"; done >"$objects/changes"
	{ cat "$objects/changes" && "$here/kernel.sh" config fast; } | awk -F= '!seen[$1]++' >"$objects/wanted"
	MAKEFLAGS='' make -C "$tree" O="$objects" -s KCONFIG_ALLCONFIG="$objects/wanted" allnoconfig
	while IFS='=' read -r option value; do
		[ "$value" = "$(sed -n "s/^$option=//p" "$objects/.config" | grep . || echo n)" ] ||
			die "$1: $option=$value did not take effect"
	done <"$objects/changes"
}

failed=()
for name; do
	# Each keeps its objects, so that the next run compiles only what has changed.
	objects=${tree%/*}/configs/$name
	mkdir -p "$objects"
	configure "$name"
	if compiled=$("$here/compile.sh" "$tree" "$objects" "${files[@]}"); then
		echo "$name: $(wc -l <<<"$compiled") objects compile"
	else
		failed+=("$name")
	fi
done
[ ${#failed[@]} = 0 ] || die "these configurations do not compile: ${failed[*]}"
