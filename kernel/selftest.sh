#!/usr/bin/env bash
# Build the kernel and its selftests, and run them in guests.
#
# usage: selftest.sh [--debug] [FILTER]
#
# A test runs if FILTER is part of its name, such as anycall/seccomp.kill_thread.
# Exit status: 0 if all went well, 1 after a failure, a timeout or a kernel
# report, 2 for wrong usage, 3 if FILTER matches no test.

# Each folder of selftests in the overlay has programs TOPIC_test.c, made of the
# harness's TEST(), and gets one guest. If it has a file "boots", it gets one for
# each line there: a regular expression for TOPIC.NAME, then kernel parameters.
set -euo pipefail
export LC_ALL=C

here=$(cd "$(dirname "$0")" && pwd)
target=$(realpath -m "$here/../target")
out=$target/selftests
limen=$target/release/limen

flavour=fast
vm=(--cpus 2 --timeout 600)
if [ "${1:-}" = --debug ]; then
	flavour=debug
	vm=(--cpus 2 --timeout 2400 --debug --append test_safefetch.fail_interval=3)
	shift
fi
if [[ $# -gt 1 || ${1:-} = -* ]]; then
	sed -n '4,8s/^# \?//p' "$0" >&2
	exit 2
fi
filter=${1:-}

[ -x "$limen" ] || {
	echo "selftest: $limen is missing: run make" >&2
	exit 1
}
"$here/kernel.sh" selftests "$out"

# report SUITE: turn TAP into a line for each test, after whatever the test had to say.
report() {
	local line topic
	while IFS= read -r line; do
		case $line in
		'# topic '*) topic=$1/${line##* } ;;
		'ok '*' # SKIP '*) line=${line#*global.} && echo "skip $topic.${line/ # SKIP/:}" ;;
		'ok '*) echo "ok   $topic.${line#*global.}" ;;
		'not ok '*) echo "FAIL $topic.${line#*global.}" ;;
		'TAP version '* | '1..'* | '# Starting '* | '#  RUN '* | '#    '*) ;;
		'# PASSED: '* | '# FAILED: '* | '# Totals: '* | '# '*' skipped test(s) '*) ;;
		*) echo "     $line" ;;
		esac
	done
}

log=$out/$flavour.log
: >"$log"
planned=0
status=0

# boot FOLDER PATTERN PARAMETERS: run the matching tests of a folder in one guest.
boot() {
	local suite source topic name options script=
	suite=$(basename "$1")
	# The guest's script has one line for each program: ./run_test -t e2big -t ...
	for source in "$1"/*_test.c; do
		topic=$(basename "$source" _test.c)
		options=
		while read -r name; do
			[[ $suite/$topic.$name = *"$filter"* && $topic.$name =~ $2 ]] || continue
			options+=" -t $name"
			planned=$((planned + 1))
		done < <("$out/$suite/${topic}_test" -l 2>&1 | awk 'NR > 1 { print $NF }')
		[ -z "$options" ] || script+="echo '# topic $topic'; ./${topic}_test$options 2>&1"$'\n'
	done
	[ -n "$script" ] || return 0

	[ -s "$log" ] || "$here/kernel.sh" build "$flavour"
	echo "boot $suite${3:+ with $3}" | tee -a "$log"
	# One test needs a file with write-back, which the guest has only on the host.
	(cd "$out/$suite" && "$limen" vm "${vm[@]}" ${3:+--append "$3"} --rw . -- sh -c "${script}true" </dev/null) |
		report "$suite" | tee -a "$log" || status=1
}

for folder in "$here"/overlay/tools/testing/selftests/*; do
	boots=(.)
	[ ! -f "$folder/boots" ] || mapfile -t boots < <(grep '^[^#]' "$folder/boots")
	for line in "${boots[@]}"; do
		read -r pattern parameters <<<"$line"
		boot "$folder" "$pattern" "$parameters"
	done
done
if ((planned == 0)); then
	echo "selftest: no kernel selftest matches '$filter'" >&2
	exit 3
fi

passed=$(grep -c '^ok ' "$log" || true)
skipped=$(grep -c '^skip ' "$log" || true)
# A test that never reported has failed too.
failed=$((planned - passed - skipped))
((status == 0)) || echo "selftest: a guest failed" >&2
echo "$passed passed, $failed failed, $skipped skipped"
((status == 0 && failed == 0))
