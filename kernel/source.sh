#!/usr/bin/env bash
# Unpack pristine Linux 7.3 into the empty folder DEST.
#
# usage: source.sh DEST
#
# LINUX names a tree or a tarball. Without it the source is Debian's package.
set -euo pipefail

readonly series=7.3 suite=trixie-backports
dest=${1:?usage: source.sh DEST}

die() {
	echo "kernel: $*" >&2
	exit 1
}

# The mirror that the system's own apt uses for Debian's main archive.
debian_mirror() {
	# shellcheck disable=SC2016 # apt expands this format, not the shell
	apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

# apt runs on a source list and a state folder of its own, so the system's
# lists, pins and installed packages stay as they are.
unpack_debian_package() {
	local mirror work=$dest/.apt
	command -v apt-get >/dev/null ||
		die "this is not Debian: set LINUX to a Linux $series tree or tarball"
	mirror=$(debian_mirror)
	[ -n "$mirror" ] ||
		die "apt knows no Debian mirror: run 'apt-get update', or set LINUX to a Linux $series tree or tarball"
	mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
	echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$work/sources.list"
	local apt=(apt-get -q -o "Dir::Etc::sourcelist=$work/sources.list" -o Dir::Etc::sourceparts=-
		-o "Dir::State::lists=$work/lists" -o Dir::State::status=/dev/null
		-o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)")
	echo "kernel: fetching linux-source-$series from $suite" >&2
	(cd "$work" && "${apt[@]}" update && "${apt[@]}" download "linux-source-$series") >&2
	echo "kernel: unpacking" >&2
	dpkg-deb --fsys-tarfile "$work"/linux-source-*.deb |
		tar -xO "./usr/src/linux-source-$series.tar.xz" |
		tar -xJ --no-same-owner --strip-components=1 -C "$dest"
	rm -rf "$work"
}

if [ -z "${LINUX:-}" ]; then
	unpack_debian_package
elif [ -d "$LINUX" ]; then
	echo "kernel: copying $LINUX" >&2
	tar -C "$LINUX" --exclude=./.git -c . | tar -x --no-same-owner -C "$dest"
elif [ -f "$LINUX" ]; then
	echo "kernel: unpacking $LINUX" >&2
	tar -xf "$LINUX" --no-same-owner --strip-components=1 -C "$dest"
else
	die "LINUX=$LINUX is neither a tree nor a tarball"
fi

[ -f "$dest/Kbuild" ] || die "${LINUX:-the package} does not hold a Linux source tree"
found=$(awk '$1 == "VERSION" { v = $3 } $1 == "PATCHLEVEL" { print v "." $3; exit }' "$dest/Makefile")
[ "$found" = "$series" ] || die "Limen needs Linux $series, and this source is $found"
