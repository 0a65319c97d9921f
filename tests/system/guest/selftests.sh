#!/usr/bin/env bash
# Run those tests of a folder of built selftests whose TOPIC.NAME matches PATTERN, from the disk.
#
# usage: selftests.sh FOLDER PATTERN
set -euo pipefail

cp -r "$1" /var/tmp
cd "/var/tmp/${1##*/}"
status=0
for program in *_test; do
	options=()
	while read -r name; do
		[[ ! ${program%_test}.$name =~ $2 ]] || options+=(-t "$name")
	done < <("./$program" -l 2>&1 | awk 'NR > 1 { print $NF }')
	[ ${#options[@]} -gt 0 ] || continue
	echo "# $program"
	"./$program" "${options[@]}" || status=1
done
exit $status
