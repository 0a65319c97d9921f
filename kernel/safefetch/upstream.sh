#!/usr/bin/env bash
# Run the kernel's own selftests with SafeFetch off and on, and compare the results.
#
# usage: upstream.sh [FOLDER]...
#
# The folders are those of tools/testing/selftests whose subjects read user memory again
# on purpose. The kernel and `limen` must be built already.
set -euo pipefail
export LC_ALL=C

root=$(cd "$(dirname "$0")/../.." && pwd)
out=$root/target/upstream-selftests

# Prints each program's status and the verdicts of its tests.
in_guest() {
	local folder program status
	for folder; do
		cp -r "$out/$folder" /tmp
		cd "/tmp/${folder##*/}"
		# As the folder's own scripts do, so that the tests can register an area.
		GLIBC_TUNABLES=glibc.pthread.rseq=$([ "$folder" = rseq ] && echo 0 || echo 1)
		export GLIBC_TUNABLES
		find . -maxdepth 1 -type f -perm -u+x ! -name '*.so' ! -name '*.sh' | sort | while read -r program; do
			options=() tries=1
			case $program in
			# Benchmarks, and the helpers of other tests.
			*benchmark* | ./false | ./script* | ./inc | ./set-exec | *_interp | *_payload* | ./check_optimized) continue ;;
			# Their 200 threads take an emulator too long. param_test can do the same with fewer.
			./basic_percpu_ops_*) continue ;;
			./param_test | ./param_test_mm_cid) options=(-t 4 -r 500 -T s -y -1 10 -2 10 -m 5) ;;
			./param_test_*) continue ;;
			# Their far calls and returns in user mode oops under QEMU 7.2, with SafeFetch off too.
			./sysret_ss_attrs_64 | ./test_syscall_vdso_32) continue ;;
			# It races with its own children, and on a busy emulator often loses in either mode.
			./robust_list) tries=20 ;;
			esac
			echo "upstream: $folder/${program#./}" >&2
			status=1
			while ((status && status != 124 && tries--)); do
				status=0
				timeout 300 "$program" "${options[@]}" </dev/null >/tmp/output 2>&1 || status=$?
			done
			echo "$folder/${program#./} status $status"
			# Descriptions hold addresses and times, so only the verdicts are compared.
			sed -nE 's/^(ok [0-9]+).*# (SKIP|XFAIL).*/\1 \2/p; t; s/^((not )?ok [0-9]+|\[(FAIL|SKIP)\]).*/\1/p' /tmp/output |
				sed "s|^|$folder/${program#./} |"
		done
	done
}

if [ "${1:-}" = --in-guest ]; then
	shift
	in_guest "$@"
	exit
fi

[ $# -gt 0 ] || set -- futex/functional rseq seccomp exec signal x86
tree=$("$root/kernel/kernel.sh" tree)
headers=$("$root/kernel/kernel.sh" headers)
for folder; do
	mkdir -p "$out/$folder"
	MAKEFLAGS='' make -C "$tree/tools/testing/selftests/$folder" -s -j"${JOBS:-$(nproc)}" OUTPUT="$out/$folder" \
		KHDR_INCLUDES="-isystem $headers" HAVE_BPF_TOOLCHAIN=n >"$out/build.log" 2>&1 ||
		{ cat "$out/build.log" >&2 && exit 1; }
	# execveat wants a file that is no program, by this name.
	cp "$tree/tools/testing/selftests/$folder/Makefile" "$out/$folder"
done
if [[ " $* " = *" x86 "* && ! -f $out/x86/sigreturn_32 ]]; then
	echo "upstream: skipping the 32-bit programs: install gcc-multilib" >&2
fi
guests=()
for mode in off on; do
	"$root/target/release/limen" vm --timeout 3000 --append "safefetch=$mode" -- \
		"$root/kernel/safefetch/upstream.sh" --in-guest "$@" </dev/null >"$out/$mode.txt" &
	guests+=($!)
done

status=0
for guest in "${guests[@]}"; do
	wait "$guest" || status=1
done
diff -u "$out/off.txt" "$out/on.txt" || status=1
! grep ' status 124$' "$out/on.txt" || status=1
awk '$2 == "status" { programs++; if ($3 && $3 != 4) { failing++; print "upstream: fails: " $0 } }
	$2 == "ok" && NF == 3 { passed++ }
	END { print "upstream: " programs " programs, of which " failing + 0 " fail; " passed " tests pass" }' "$out/on.txt"
if ((status)); then
	echo "upstream: the results differ between off and on, a program timed out, or a guest failed" >&2
	exit 1
fi
echo "upstream: the results are the same with SafeFetch off and on"
