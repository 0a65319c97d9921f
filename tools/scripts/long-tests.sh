#!/usr/bin/env bash
# Run the steps that `make test-full` adds to `make test`, or those that are named.
# Both kernels and the tests must be built already.
#
# usage: [T=FILTER] long-tests.sh [STEP]...    (FILTER picks among the debug kernel's guest tests)
#
# An emulated guest keeps only one core busy, so two steps run at a time. A step's output is shown
# when it ends, and grows in target/long-tests/STEP.log until then. A failure stops no other step.
set -euo pipefail
cd "$(dirname "$0")/../.."

# The longest come first, so that both cores finish together.
readonly steps=(debug ignored export debug-cc verifence-upstream other-kernels soak safefetch-upstream races survey configs)
readonly out=target/long-tests

cargo_test() { cargo test --release --locked --workspace "$@"; }

step() {
	local tree
	tree=$(kernel/kernel.sh tree)
	case $1 in
	debug) tools/scripts/guest-test.sh --debug ${T:+"$T"} ;;
	ignored) LIMEN_LINUX_TREE=$tree cargo_test --tests --no-fail-fast -- --ignored full_ --skip guest_ ;;
	export)
		rm -rf target/patches
		target/release/limen kernel export target/patches
		kernel/check-export.sh target/patches
		;;
	debug-cc) LIMEN_TEST_DEBUG=1 cargo_test --test anycall cc:: ;;
	other-kernels) tools/scripts/other-kernels.sh ;;
	# Each of these starts several guests, so they take turns.
	verifence-upstream) flock $out kernel/verifence/upstream.sh ;;
	safefetch-upstream) flock $out kernel/safefetch/upstream.sh ;;
	soak) tools/scripts/soak.sh 60 ;;
	races) SAFEFETCH_TRIES=1000000 kernel/selftest.sh safefetch/patterns ;;
	survey) kernel/safefetch/survey.sh "$tree" ;;
	configs) kernel/check-configs.sh ;;
	*) return 2 ;;
	esac
}

case ${1:-} in
--step)
	step "$2"
	exit
	;;
--logged)
	echo "long-tests: $2 starts"
	verdict=ok
	# In a process of its own, since a shell ignores `set -e` to the left of `||`.
	tools/scripts/long-tests.sh --step "$2" >"$out/$2.log" 2>&1 </dev/null || verdict=FAILED
	exec 9>>$out/verdicts
	flock 9
	cat "$out/$2.log"
	echo "long-tests: $2 $verdict, $SECONDS s" | tee -a $out/verdicts
	[ $verdict = ok ]
	exit
	;;
esac

[ $# -gt 0 ] || set -- "${steps[@]}"
for name; do
	[[ " ${steps[*]} " = *" $name "* ]] || {
		echo "long-tests: there is no step '$name'; the steps are: ${steps[*]}" >&2
		exit 2
	}
done

mkdir -p $out
: >$out/verdicts
status=0
printf '%s\n' "$@" | xargs -n 1 -P 2 tools/scripts/long-tests.sh --logged || status=1
echo
cat $out/verdicts
exit $status
