#!/usr/bin/env bash
# Run the kernel's own verifier selftests with 7.3's defences and with VeriFence, and fail
# on any difference that expected.txt does not list.
#
# usage: upstream.sh [TEXT]
#
# The tests are test_verifier and those of prog_tests/verifier.c, or only the suites whose
# names contain TEXT. Each mode gets a guest:
#
#   classic   kernel.bpf_verifence=0, which the others are compared with
#   everybody kernel.bpf_verifence=2: VeriFence defends the unprivileged tests
#   forced    kernel.bpf_spec_force=1: it defends the privileged ones too
#
# The kernel and `limen` must be built already.
set -euo pipefail
export LC_ALL=C

here=$(cd "$(dirname "$0")" && pwd)
root=${here%/*/*}
out=$root/target/verifier-selftests
limen=${LIMEN:-$root/target/release/limen}

say() { echo "upstream: $*" >&2; }

# in_guest MODE OBJECTS TEXT
in_guest() {
	local which=all status=0
	echo 0 >/proc/sys/kernel/unprivileged_bpf_disabled
	case $1 in
	classic) echo 0 >/proc/sys/kernel/bpf_verifence ;;
	everybody) echo 2 >/proc/sys/kernel/bpf_verifence ;;
	forced)
		echo 1 >/proc/sys/kernel/bpf_spec_force
		which=privileged
		;;
	esac
	cd "$2"
	# Failing tests are for the comparison to judge. A crash is not.
	if [[ test_verifier = *"$3"* ]]; then
		"$out/test_verifier" >/tmp/output 2>&1 || status=$(($? > 1))
	fi
	"$out/runner" "$which" "$3" >>/tmp/output 2>&1 || status=1
	cat /tmp/output
	return $status
}

if [ "${1:-}" = --in-guest ]; then
	shift
	in_guest "$@"
	exit
fi

text=${1:-}
tree=$("$root/kernel/kernel.sh" tree)
selftests=$tree/tools/testing/selftests/bpf
mapfile -t suites < <(sed -n 's/^#include "\(.*\)\.skel\.h"$/\1/p' "$selftests/prog_tests/verifier.c")
# Some tests take their BTF from other objects.
mapfile -t extras < <(cd "$selftests/progs" && sed -n 's/.*_path("\(.*\)\.bpf\.o").*/\1/p' "${suites[@]/%/.c}" | sort -u)
cache=$("$here/objects.sh" selftests "${suites[@]}" "${extras[@]}")

build() {
	local suite libbpf=$cache/bpftool/bootstrap/libbpf objects
	say "building test_verifier and the runner"
	mkdir -p "$out/include/verifier"
	for suite in "${suites[@]}"; do
		echo "const void *object_bytes(const char *, size_t *);
			static const void *${suite}__elf_bytes(size_t *size) { return object_bytes(\"$suite.bpf.o\", size); }" \
			>"$out/include/$suite.skel.h"
	done
	sed -n 's/^void test_\(\w*\)(void).*/DEFINE_TEST(\1)/p' "$selftests/prog_tests/verifier.c" >"$out/include/tests.h"
	printf '#include "%s"\n' "$selftests"/verifier/*.c >"$out/include/verifier/tests.h"
	(cd "$out" && cc -c -std=gnu11 -D_GNU_SOURCE -w -Iinclude -I"$selftests" -I"$libbpf/include" -I"$tree/tools/lib" \
		-I"$tree/tools/include" -I"$tree/tools/arch/x86/include" -I"$tree/tools/include/uapi" "$here"/{runner,wrappers}.c \
		"$selftests"/{test_verifier,test_loader,prog_tests/verifier,disasm,{cap,disasm,jit_disasm,testing,unpriv}_helpers}.c)
	# libbpf's separate objects, so that the wrappers also see its calls to itself.
	mapfile -t objects < <(find "$libbpf/staticobjs" -name '*.o' ! -name '*-in.o' ! -name 'fixdep*')
	objects+=("$out"/{wrappers,disasm,{cap,testing,unpriv}_helpers}.o -lelf -lz)
	mapfile -tO ${#objects[@]} objects < <(sed -n 's/.*__wrap_\(\w*\)(.*/-Wl,--wrap=\1/p' "$here/wrappers.c")
	cc -s "$out/test_verifier.o" "${objects[@]}" -o "$out/test_verifier"
	cc -s "$out"/{runner,verifier,test_loader,disasm_helpers,jit_disasm_helpers}.o "${objects[@]}" -o "$out/runner"
}

for file in "$here"/*.c "$0" "$cache/key"; do
	[ "$out/runner" -nt "$file" ] || build
done
for suite in "${suites[@]}"; do
	[ -f "$cache/selftests/$suite.bpf.o" ] || say "skipping $suite, which does not compile: see $cache/selftests/$suite.failed"
done

guests=()
for mode in classic everybody forced; do
	"$limen" vm --cpus 1 --timeout 3000 -- "$here/upstream.sh" --in-guest "$mode" "$cache/selftests" "$text" </dev/null >"$out/$mode.log" &
	guests+=($!)
done
status=0
for guest in "${guests[@]}"; do
	wait "$guest" || status=1
done
((status == 0)) || say "a guest failed"

for mode in classic everybody forced; do
	awk -f "$here/outcomes.awk" "$out/$mode.log" >"$out/$mode.txt"
	awk -F'\t' -v mode=$mode '($3 != "-" || $2 != "pass") && !(mode == "forced" && /@unpriv/) { count[$2]++ }
		END { printf "upstream: %s: %d tests pass, %d fail, %d are skipped\n", mode, count["pass"], count["fail"], count["skip"]
		      exit !count["pass"] }' "$out/$mode.txt" || status=1
done
for mode in everybody forced; do
	awk -v mode=$mode -f "$here/differences.awk" "$out/classic.txt" "$out/$mode.txt"
done >"$out/differences.txt"
# An entry that no longer applies fails too, so that the list stays true.
awk -F'\t' -v text="$text" '{ key = $1 FS $2 FS $3 }
	NR == FNR { split($3, path, "/"); if (/^[a-z]/ && index(path[1], text ? text : path[1])) expected[key]; next }
	key in expected { delete expected[key]; listed++; next }
	{ print "upstream: unexpected: " $0; wrong++ }
	END { for (key in expected) { print "upstream: expected but not seen: " key; wrong++ }
	      print "upstream: " listed + 0 " differences are as listed"
	      exit wrong > 0 }' "$here/expected.txt" "$out/differences.txt" || status=1
if ((status)); then
	say "failed; the tests' output is in $out"
	exit 1
fi
