#!/usr/bin/env bash
# Cargo's runner. It shows and counts the tests that could not run, which Rust's harness takes
# for passes. With CI=true, a skip that tests/expected-skips.txt does not list is a failure.
#
# usage: test-runner.sh BINARY [ARGUMENT]...
set -euo pipefail

# `cargo run` and the examples in documentation come here too.
[[ $1 = */deps/* ]] || exec "$@"

suite=${1##*/}
suite=${suite%-*}
list=$(dirname "$0")/../../tests/expected-skips.txt
# limen_test::skip writes a line here for each: "TEST: REASON" or "TEST (PART): REASON".
records=$(mktemp)
trap 'rm -f "$records"' EXIT

is_expected() {
	local pattern
	while IFS= read -r pattern; do
		# shellcheck disable=SC2053 # The list has wildcards.
		[[ $pattern = \#* || "$suite $1" != $pattern ]] || return 0
	done <"$list"
	return 1
}

# Prints why the whole of a test was skipped, and fails if it was not.
reason_of() {
	local record
	while IFS= read -r record; do
		[[ $record != "$1: "* ]] || { echo "${record#"$1: "}" && return; }
	done <"$records"
	return 1
}

# Prints the skips, and the harness's last line with the counts corrected.
summarise() {
	local verdict=$1 passed=$2 failed=$3 rest=$4 whole=0 parts=0 record note
	[ ! -s "$records" ] || echo 'skipped:'
	while IFS= read -r record; do
		if [[ ${record%%: *} = *\) ]]; then parts=$((parts + 1)); else whole=$((whole + 1)); fi
		note=
		if [ "${CI:-}" = true ] && ! is_expected "$record"; then
			note=' [not in tests/expected-skips.txt]' verdict=FAILED
		fi
		echo "    $record$note"
	done < <(sort -u "$records")
	[ ! -s "$records" ] || echo
	echo "test result: $verdict. $((passed - whole)) passed; $failed failed;" \
		"$whole skipped; $parts parts skipped; $rest"
	[ "$verdict" = ok ]
}

report() {
	local line reason test='' status=0
	local summary='^test result: ([a-zA-Z]+)\. ([0-9]+) passed; ([0-9]+) failed; (.*)'
	while IFS= read -r line || [ -n "$line" ]; do
		# With --nocapture, a test's output comes between its name and its verdict.
		[[ ! $line =~ ^test\ ([^ ]+)\ \.\.\.\  ]] || test=${BASH_REMATCH[1]}
		if [[ $line =~ $summary ]]; then
			summarise "${BASH_REMATCH[@]:1}" || status=101
		elif [[ $line = ok || $line = "test $test ... ok" ]] && reason=$(reason_of "$test"); then
			echo "${line%ok}skipped, $reason"
		else
			printf '%s\n' "$line"
		fi
	done
	return "$status"
}

# A shell starts background jobs with these signals ignored, and tests send them.
LIMEN_TEST_SKIPS=$records env --default-signal=INT,QUIT "$@" | report
