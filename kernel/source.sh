#!/usr/bin/env bash
# Unpack pristine Linux 7.3 into the empty folder DEST.
#
# usage: source.sh DEST
#
# LINUX names a tree or a tarball. Without it the source is the package that source.pin names.
set -euo pipefail

here=$(dirname "$0")
series=$(sed -n 's/^version=//p' "$here/source.pin" | cut -d. -f1,2)
dest=${1:?usage: source.sh DEST}

die() {
	echo "kernel: $*" >&2
	exit 1
}

unpack_debian_package() {
	local package=$dest/.source.deb
	bash "$here/pinned.sh" source "$package"
	echo "kernel: unpacking" >&2
	dpkg-deb --fsys-tarfile "$package" |
		tar -xO "./usr/src/linux-source-$series.tar.xz" |
		tar -xJ --no-same-owner --strip-components=1 -C "$dest"
	rm "$package"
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
