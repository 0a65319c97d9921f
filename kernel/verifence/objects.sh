#!/usr/bin/env bash
# Fetch or compile other people's BPF programs, and print the folder that has them.
#
# usage: objects.sh corpus [TEXT]      what `limen bench verifence` loads, or the part
#                                      whose paths contain TEXT
#        objects.sh selftests NAME...  tools/testing/selftests/bpf/progs/NAME.c
#
# The folder is in the cache, beside the kernel's source. A source that does not compile
# leaves NAME.failed with the compiler's messages in place of NAME.bpf.o. The fast kernel
# must be built already; LIMEN names the `limen` that boots it.
set -euo pipefail
export LC_ALL=C

root=$(cd "$(dirname "$0")/../.." && pwd)
limen=${LIMEN:-$root/target/release/limen}
clang=${CLANG:-clang-19}
jobs=${JOBS:-$(nproc)}
tree=$("$root/kernel/kernel.sh" tree)
out=${tree%/*}/verifence
selftests=$tree/tools/testing/selftests/bpf
bootstrap=$out/bpftool/bootstrap

say() { echo "objects: $*" >&2; }

# Those of the selftests' Makefile, less its warnings.
bpf_flags=(--target=bpfel -mcpu=v3 -O2 -g -w -std=gnu11 -fno-strict-aliasing -fms-extensions
	-D__TARGET_ARCH_x86 -DENABLE_ATOMICS_TESTS -I"$out/include" -I"$bootstrap/libbpf/include"
	-I"$selftests" -I"$tree/tools/include/uapi" -I"$tree/tools/include" -I"$selftests/libarena/include"
	-idirafter /usr/include/x86_64-linux-gnu)

# The older samples include the kernel's own headers, which only a compiler for x86 can read.
compile_against_kernel() {
	local dir flags=()
	for dir in arch/x86/include include arch/x86/include/uapi include/uapi; do
		flags+=(-I"$tree/$dir")
	done
	for dir in arch/x86/include/generated include arch/x86/include/generated/uapi include/generated/uapi; do
		flags+=(-I"${tree%/*}/fast/$dir")
	done
	"$clang" -O2 -g -w -std=gnu11 -fms-extensions -fno-stack-protector -fno-asynchronous-unwind-tables \
		-D__KERNEL__ -D__BPF_TRACING__ -D__TARGET_ARCH_x86 "${flags[@]}" -I"$selftests" \
		-I"$bootstrap/libbpf/include" -include "$tree/include/linux/kconfig.h" \
		-include "$tree/samples/bpf/asm_goto_workaround.h" -emit-llvm -Xclang -disable-llvm-passes -S "$1" -o - |
		sed -E '/^target /d; s/ "(target|tune)-(cpu|features)"="[^"]*"//g' |
		"$clang" --target=bpfel -mcpu=v3 -O2 -w -x ir -c - -o "$2"
}

# compile SOURCE STEM
compile() {
	local flags=()
	if [[ $1 = */samples/* ]] && ! grep -q 'vmlinux\.h' "$1"; then
		compile_against_kernel "$1" "$2.tmp" || return
	else
		# A macro that is defined before vmlinux.h may change it.
		if [[ $(grep -m1 '^#' "$1") =~ ^#include\ .vmlinux\.h ]]; then
			flags=(-include-pch "$out/include/vmlinux.pch")
		fi
		[[ $1 != */samples/* ]] || flags+=(-idirafter "$tree/include")
		"$clang" "${bpf_flags[@]}" "${flags[@]}" -c "$1" -o "$2.tmp" || return
	fi
	# As the selftests' Makefile does. It drops DWARF, which is most of the file.
	"$bootstrap/bpftool" gen object "$2.linked" "$2.tmp" && mv "$2.linked" "$2.bpf.o"
}

# compile_all FOLDER: the sources that stdin names, unless that was tried before.
compile_all() {
	local source stem count=0
	mkdir -p "$out/$1"
	while read -r source; do
		stem=${source##*/}
		stem=$out/$1/${stem%%.*}
		if [ -f "$stem.bpf.o" ] || [ -f "$stem.failed" ]; then continue; fi
		((count < jobs)) || wait -n
		((count++ % 50)) || say "compiling $1: ${source##*/}, number $count"
		{
			# The compiler's own verdict is kept, but not SIGINT, SIGKILL or SIGTERM.
			compile "$source" "$stem" 2>"$stem.log" || (($? == 130 || $? == 137 || $? == 143)) || mv "$stem.log" "$stem.failed"
			rm -f "$stem".{tmp,linked,log}
		} &
	done
	wait
}

# bpftool, libbpf and vmlinux.h. Objects are relocated when they load, so they outlast
# changes to the kernel's code, and only another version or configuration outdates them.
prepare() {
	local key
	if [ ! -x "$bootstrap/bpftool" ]; then
		say "building the kernel's bpftool and libbpf"
		mkdir -p "$out/bpftool"
		MAKEFLAGS='' make -s -j"$jobs" -C "$tree/tools/bpf/bpftool" OUTPUT="$out/bpftool/" \
			SKIP_LLVM=1 SKIP_LIBBFD=1 SKIP_CRYPTO=1 bootstrap >&2
	fi
	"$limen" vm --timeout 600 -- cat /proc/config.gz </dev/null >"$out/config.gz"
	key=$({ zcat "$out/config.gz" && "$clang" --version && declare -p bpf_flags && declare -f compile compile_against_kernel; } | sha256sum)
	[ "$key" != "$(cat "$out/key" 2>/dev/null)" ] || return 0
	rm -rf "$out"/{include,samples,selftests}
	mkdir "$out/include"
	"$limen" vm --timeout 600 -- cat /sys/kernel/btf/vmlinux </dev/null >"$out/include/btf"
	"$bootstrap/bpftool" btf dump file "$out/include/btf" format c >"$out/include/vmlinux.h"
	"$clang" "${bpf_flags[@]}" -x c-header "$out/include/vmlinux.h" -o "$out/include/vmlinux.pch"
	echo "$key" >"$out/key"
}

# fetch PROJECT PACKAGE...
fetch() {
	local dir=$out/$1 package
	shift
	[ ! -d "$dir" ] || return 0
	rm -rf "$dir.new"
	"$root/kernel/debian.sh" trixie "$dir.new" "$@"
	for package in "$dir.new"/*.deb; do
		dpkg-deb -x "$package" "$dir.new/root"
		dpkg-deb -W "$package" >>"$dir.new/versions"
	done
	# The programs and their objects, not the links that give them other names.
	find "$dir.new/root" -type f \( -path '*/sbin/*' -o -name '*.o' \) -exec mv -t "$dir.new" {} +
	rm -r "$dir.new/root" "$dir.new"/*.deb
	mv "$dir.new" "$dir"
}

# Every selftest program, but for those that cannot load whatever the defences: they are
# meant to fail, need the tests' module or a program to replace, or hold only types.
corpus_selftests() {
	grep -LE '__failure\b|bpf_testmod|"\??freplace' "$selftests"/progs/*.c | grep -Ev '/btf_(_|dump_test_case)[^/]*$'
}

corpus_samples() { printf '%s\n' "$tree"/samples/bpf/{*_kern,*.bpf,parse_*,test_lwt_bpf}.c; }

# matching FOLDER TEXT: the sources on stdin whose objects' paths contain TEXT.
matching() {
	local source stem
	while read -r source; do
		stem=${source##*/}
		[[ $1/${stem%%.*}.bpf.o != *"$2"* ]] || echo "$source"
	done
}

command=${1:-}
[[ $command = corpus || $command = selftests ]] || {
	sed -n '4,6s/^# //p' "$0" >&2
	exit 2
}
shift
mkdir -p "$out"
exec 9>"$out/lock"
flock 9
prepare
if [ "$command" = selftests ]; then
	printf '%s\n' "$@" | sed "s|.*|$selftests/progs/&.c|" | compile_all selftests
	echo "$out"
	exit
fi

fetch libbpf-tools libbpf-tools
fetch xdp-tools xdp-tools libxdp1
corpus_samples | matching samples "${1:-}" | compile_all samples
corpus_selftests | matching selftests "${1:-}" | compile_all selftests
# The list of the corpus. A line whose file is missing did not compile.
{
	(cd "$out" && find libbpf-tools xdp-tools -type f ! -name versions | sort)
	corpus_samples | sed -E 's|.*/([^.]*).*|samples/\1.bpf.o|'
	corpus_selftests | sed -E 's|.*/([^.]*).*|selftests/\1.bpf.o|'
} >"$out/corpus"
echo "$out"
