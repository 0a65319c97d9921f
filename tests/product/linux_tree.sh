#!/usr/bin/env bash
# Compare `limen find` and `limen du` with GNU's tools on one tree. With the kernel
# engine, also have the kernel's own tracepoint count the crossings.
#
# usage: linux_tree.sh LIMEN TREE ENGINE...
set -euo pipefail
export LC_ALL=C
# Cargo's path would have the dynamic loader try some hundred files.
unset LD_LIBRARY_PATH
limen=$1 tree=$2 magic='#!/bin/sh'
shift 2
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

# shellcheck disable=SC2016 # the inner shell expands it
find "$tree" -type f -print0 | xargs -0 sh -c 'head -v -c "$0" "$@"; echo' ${#magic} |
	grep -a -B1 -xF "$magic" | sed -n 's/^==> \(.*\) <==$/\1/p' >"$out/find"
du "$tree" >"$out/du"
[ -s "$out/find" ]

# The tracepoint sees every system call of the process, inner or not, and a second
# instance of it the routine's runs. The work's other crossings are plain calls. All
# but the inner calls are crossings of the process, start-up and output included.
count_crossings() {
	local trace=/sys/kernel/tracing seen runs syscalls crossings whole
	local bpf=$trace/instances/bpf event=events/raw_syscalls/sys_enter
	echo >"$trace/trace"
	mkdir "$bpf"
	echo 'id == 321' >"$bpf/$event/filter"
	echo 1 >"$bpf/$event/enable"
	sh -c 'echo $$ >"$0/set_event_pid" && echo 1 >"$0/events/raw_syscalls/sys_enter/enable" && exec "$@"' \
		"$trace" "$limen" "$@" --engine kernel --stats 2>"$out/stats" >/dev/null
	echo 0 >"$trace/$event/enable"
	seen=$(awk '$1 == "entries:" || $1 == "overrun:" { n += $2 } END { print n }' "$trace"/per_cpu/*/stats)
	# BPF_PROG_RUN is command 10.
	runs=$(grep -c 'NR 321 (a,' "$bpf/trace")
	rmdir "$bpf"
	syscalls=$(sed -E 's/.*"syscalls":([0-9]+).*/\1/' "$out/stats")
	crossings=$(sed -E 's/.*"crossings":([0-9]+).*/\1/' "$out/stats")
	whole=$((seen - (syscalls - (crossings - runs))))
	echo "$1: $syscalls system calls in $crossings crossings, $runs of them runs; the whole process made $whole"
	((seen >= syscalls && runs <= crossings && whole * 500 <= syscalls))
}

for engine; do
	"$limen" find "$tree" --magic "$magic" --engine "$engine" | cmp - "$out/find"
	"$limen" du "$tree" --engine "$engine" | cmp - "$out/du"
	echo "$engine: agrees with GNU on $(wc -l <"$out/find") matches and $(wc -l <"$out/du") folders"
	if [ "$engine" = kernel ]; then
		count_crossings find "$tree" --magic "$magic"
		count_crossings du "$tree"
	fi
done
