#!/usr/bin/env bash
# What `make demo` shows. --sandbox confines a script, and then times a build and Redis, natively
# and in `limen run`. --anycall searches the Linux source for shell scripts under the Limen kernel,
# by AnyCall and by plain system calls.
#
# usage: demo.sh [--sandbox|--anycall]
set -euo pipefail
cd "$(dirname "$0")/../.."

limen=$PWD/target/release/limen
magic='#!/bin/sh'

# search ENGINE: leaves ENGINE.found, and prints one column of the table.
search() {
	local stats TIMEFORMAT='%3U %3S'
	{ time "$limen" find linux --magic "$magic" --engine "$1" --stats >"$1.found" 2>"$1.stats"; } 2>"$1.time" || {
		cat "$1.stats" >&2
		exit 1
	}
	stats=$(tail -n 1 "$1.stats")
	wc -l <"$1.found"
	sort "$1.found" | sha256sum | cut -c1-12
	sed -E 's/.*"syscalls":([0-9]+).*/\1/' <<<"$stats"
	sed -E 's/.*"crossings":([0-9]+).*/\1/' <<<"$stats"
	# A guest nanosecond is one instruction. Unlike the clock, CPU time does not
	# jump when the guest is idle, as it is while it waits for a host file.
	awk '{ printf "%.0f million\n", ($1 + $2) * 1000 }' "$1.time"
}

# The tree, from stdin, and limen go to tmpfs, as 9p would cost ten times the search.
in_guest() {
	export LC_ALL=C
	cd /tmp
	mkdir linux
	cp "$limen" . && limen=/tmp/limen
	# shellcheck disable=SC2016 # tar's shell expands it
	tar -C linux -x --checkpoint=25600 --checkpoint-action=exec='echo "demo: copied $((TAR_CHECKPOINT * 10 / 1024)) MiB" >&2'
	echo "demo: searching on Linux $(uname -r)" >&2
	# The first pass is not counted: it also reads the programs and sets access times.
	search native >/dev/null
	search kernel >kernel.column
	search native >native.column

	printf "\nFiles that start with '%s', among %d:\n" "$magic" "$(find linux -type f | wc -l)"
	sort kernel.found | sed -n '1,3s/^/  /p;4s/.*/  .../p'
	printf '\n%-20s %14s %14s\n' '' AnyCall 'plain calls'
	printf '%s\n' matches 'their checksum' 'system calls' 'kernel crossings' 'guest instructions' |
		paste - kernel.column native.column | awk -F '\t' '{ printf "%-20s %14s %14s\n", $1, $2, $3 }'
	cmp -s kernel.found native.found || {
		echo "demo: the two searches disagree" >&2
		exit 1
	}
	printf '\n%s\n%s\n' 'Instructions are counted by an emulator, and include loading the routine.' \
		'They leave out the cycles that a crossing costs on hardware.'
}

# Prints a command line, and runs it.
show() {
	printf '$ %s\n' "$1"
	PATH=${limen%/*}:$PATH bash -c "$1" 2>&1
}

confine() (
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	mkdir "$work/project"
	cd "$work/project"
	echo TOKEN=sesame >.env
	echo 'Keep this.' >notes.txt
	echo "demo: a careless script runs in a project that has .env and notes.txt" >&2
	show "limen run --overlay . --changes ../changes --hide .env -- sh -c 'cat .env; rm notes.txt; echo hello >out.txt'"
	show 'limen changes list ../changes'
	show 'limen changes apply ../changes out.txt'
	show 'ls'
	echo
)

sandbox() {
	local results
	echo "demo: make -j2 of 31 C files, natively and after 'limen run --rw . --'" >&2
	results=$("$limen" bench libos --only everyday --jobs build --variants native,limen --rounds 3)
	printf '\n%-20s %14s %14s %8s\n' 'Time, ms' native 'limen run' ratio
	awk '$1 != "build" { next }
		{ median[$2] = $3 }
		$2 == "limen/native" { printf "%-20s %14d %14d %8.2f\n\n", "make -j2", median["native"], median["limen"], $3 }' <<<"$results"
	echo "demo: redis-server --bind 127.0.0.1 --save '', natively and after 'limen run --net --'" >&2
	results=$("$limen" bench libos --only redis --variants native,limen --rounds 3 --slice 15)
	printf '\n%-20s %14s %14s %8s\n' 'Redis, requests/s' native 'limen run' ratio
	awk '$1 !~ /^redis-/ || $1 ~ /^redis-cpu-/ { next }
		{ median[$2] = $3 }
		$2 == "limen/native" { printf "%-20s %14d %14d %8.2f\n", substr($1, 7), median["native"], median["limen"], $3 }' <<<"$results"
	printf '\n%s\n\n' "These are medians of three short rounds. 'limen bench libos' takes longer and varies less."
}

case ${1:-} in
--in-guest)
	in_guest
	exit
	;;
--sandbox | '')
	confine
	sandbox
	echo "demo: the sandbox is ready, as $limen. The rest needs the Limen kernel, whose first build" \
		"takes about 20 minutes on two cores. Press Ctrl-C to stop here." >&2
	[ -z "${1:-}" ] || exit 0
	;;
--anycall) ;;
*)
	echo "usage: demo.sh [--sandbox|--anycall]" >&2
	exit 2
	;;
esac

tree=$(kernel/kernel.sh tree)
parts=(.) memory=3G
if [ "$(awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo)" -lt $((4 << 20)) ]; then
	echo "demo: under 4 GiB of memory is free, so only tools/ and scripts/ are searched" >&2
	parts=(tools scripts) memory=1G
fi
echo "demo: booting the Limen kernel and copying $tree into it" >&2
tar -C "$tree" -c "${parts[@]}" |
	"$limen" vm --icount --memory "$memory" --timeout 1800 -- "$PWD/tools/scripts/demo.sh" --in-guest
