# shellcheck shell=bash
set -Eeuo pipefail
TOP=$PWD
export TOP HOME=$TOP/home TMPDIR=$TOP/temp PATH=/usr/bin:/bin:$TOP LC_ALL=C
trap 'echo "failed: $BASH_COMMAND" >&2' ERR
trap 'chmod -R u+rwX "$TOP"/*/' EXIT
mkdir home temp work
cd work
umask 022

# Fails unless both texts are the same.
same() {
	diff -u <(printf '%s\n' "$1") <(printf '%s\n' "$2") >&2
}

# usage: fails TEXT COMMAND...    The command must fail, and say TEXT.
fails() {
	local said
	if said=$("${@:2}" 2>&1); then
		echo "it has succeeded: $said" >&2
		return 1
	fi
	[[ $said == *"$1"* ]] || same "$1" "$said"
}

# All that counts of the tree in a folder.
tree() (
	cd "$1"
	find . -printf '%p %y %m %l\n' | sort
	find . -type f -readable -print0 | sort -z | xargs -0r cksum
)

# Runs a script of sh in an overlay of the working directory.
overlaid() {
	limen run --overlay . --changes "$TOP/store" "${@:2}" -- sh -ec "$1"
}

changes() {
	limen changes "$1" "$TOP/store" "${@:2}"
}

