#!/usr/bin/env bash
# Run tests of the Linux Test Project as nobody, each with a folder on the disk and System V objects of its own.
#
# usage: ltp.sh BIN LIST FOLDER JOBS
#
# LIST has a line for each test: its name and its command, whose program is in BIN. Each test
# leaves its output in FOLDER/NAME.log, and then its exit status in FOLDER/NAME.status.
set -euo pipefail

export LTPROOT=/opt/ltp LTP_TIMEOUT_MUL=10 results=$3
export PATH=$LTPROOT/testcases/bin:/usr/bin:/bin
if [ ! -d $LTPROOT ]; then
	# The host's folders on the way to BIN may be closed to nobody.
	mkdir -p $LTPROOT/testcases/bin
	mount --bind "$1" $LTPROOT/testcases/bin
fi

# shellcheck disable=SC2016 # the inner shell expands it
xargs --arg-file="$2" --max-lines=1 --max-procs="$4" sh -c '
	export TMPDIR=/var/tmp/ltp.$$
	install -d -o nobody "$TMPDIR" && cd "$TMPDIR" || exit 255
	unshare --ipc setpriv --reuid=nobody --regid=nogroup --clear-groups "$@" >"$results/$0.log" 2>&1
	echo $? >"$results/$0.status"'
