#!/bin/bash
# The everyday jobs of `limen bench libos`.
#
# usage: everyday.sh JOB COUNT EXPECTED
#
# The working directory is the project that src/libos/project.rs makes. A job does COUNT units
# of work, fails unless its result is EXPECTED, and leaves the project as it found it.
set -eu
export PATH=/usr/bin:/bin LC_ALL=C HOME="$PWD" GIT_CONFIG_NOSYSTEM=1
unset MAKEFLAGS TMPDIR
job=$1 count=$2 expected=$3

check() {
	[ "$1" = "$expected" ] || {
		echo "$job: got '$1', not '$expected'" >&2
		exit 1
	}
}

repeat() {
	turn=0
	while [ $turn -lt "$count" ]; do
		turn=$((turn + 1))
		"$1"
	done
}

edit_and_search() {
	echo needle >>tree/0/0/0.txt
	[ "$(git status --porcelain)" = ' M tree/0/0/0.txt' ]
	git checkout -q -- tree/0/0/0.txt
	check "$(git grep -l needle | wc -l)"
}

unpack() {
	tar -xf tree.tar -C out --no-same-owner
	check "$(find out/tree -type f | wc -l)"
	rm -r out/tree
}

search() {
	check "$(find tree -name '*.txt' -size +0 | wc -l) $(grep -rl needle tree | wc -l)"
}

start_python() {
	check "$(python3 -c 'import argparse, json, logging, pathlib, subprocess; print(json.dumps([1]))')"
}

short_pipeline() {
	check "$(echo "job $turn" | tr '[:lower:]' '[:upper:]' | cut -d ' ' -f 1)"
}

find_leaf() {
	check "$(find deep -name leaf -printf '%d')"
}

case $job in
build)
	make -s -j2 -C program
	check "$(out/program)"
	rm out/program out/*.o
	;;
git) repeat edit_and_search ;;
unpack) repeat unpack ;;
search) repeat search ;;
python) repeat start_python ;;
shell) repeat short_pipeline ;;
pipeline) check "$(seq "$count" | tr 0-9 a-j | cat | grep -c 'a$')" ;;
sqlite)
	# Without fsync, so that the disk plays no part. Each row is a transaction, with its journal.
	check "$({
		echo 'pragma synchronous = off; create table numbers(n);'
		seq -f 'insert into numbers values (%.0f);' "$count"
		echo 'select sum(n) from numbers;'
	} | sqlite3 out/numbers.db)"
	rm out/numbers.db
	;;
deep) repeat find_leaf ;;
*)
	echo "there is no job $job" >&2
	exit 2
	;;
esac
