#!/usr/bin/env bash
# Download binary packages of any Debian suite into the folder DEST, without their dependencies.
#
# usage: debian.sh SUITE DEST PACKAGE...
#
# apt runs on a source list and a state folder of its own, so the system's
# lists, pins and installed packages stay as they are.
set -euo pipefail

die() {
	echo "debian: $*" >&2
	exit 1
}

[ $# -ge 3 ] || die "usage: debian.sh SUITE DEST PACKAGE..."
suite=$1 dest=$2
shift 2

command -v apt-get >/dev/null || die "cannot fetch $*: this is not Debian"
# The mirror that the system's own apt uses for Debian's main archive.
# shellcheck disable=SC2016 # apt expands this format, not the shell
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
[ -n "$mirror" ] || die "cannot fetch $*: apt knows no Debian mirror; run 'apt-get update'"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$dest" "$work/lists/partial" "$work/cache/archives/partial"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$work/sources.list"
apt=(apt-get -q -o "Dir::Etc::sourcelist=$work/sources.list" -o Dir::Etc::sourceparts=-
	-o "Dir::State::lists=$work/lists" -o Dir::State::status=/dev/null
	-o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)" -o Acquire::Languages=none)
echo "debian: fetching $* from $suite" >&2
(cd "$dest" && "${apt[@]}" update && "${apt[@]}" download "$@") >&2
