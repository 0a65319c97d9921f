#!/usr/bin/env bash
# Download Debian's package of the source or of the configuration of Linux, as source.pin names it.
#
# usage: pinned.sh source|config FILE
#
# The package comes from Debian's suite, or else from the permanent archive, and must have the
# pinned hash. If neither gives it, the suite's later point release is taken. There apt checks
# Debian's signature in place of the hash.
set -euo pipefail

here=$(dirname "$0")
say() { echo "kernel: $*" >&2; }
die() {
	say "$@"
	exit 1
}

[[ $# = 2 && $1 =~ ^(source|config)$ ]] || die "usage: pinned.sh source|config FILE"
pin() { sed -n "s/^$1=//p" "$here/source.pin"; }
version=$(pin version) suite=$(pin suite) sha256=$(pin "$1_sha256")
series=$(cut -d. -f1,2 <<<"$version")
package=linux-$1-$series url=$(pin archive)/$(pin "$1_sha1") file=$2
readonly advice="set LINUX to a tree or tarball of Linux ${version%%-*}, and give 'limen kernel package' a --config"

command -v dpkg-deb >/dev/null || die "there is no dpkg-deb to unpack $package: $advice"
work=$(mktemp -d "$file.XXXXXX")
trap 'rm -rf "$work"' EXIT
download=$work/download.deb

# from_suite PACKAGE[=VERSION]
from_suite() {
	bash "$here/debian.sh" "$suite" "$work/apt" "$1" && mv "$work"/apt/*.deb "$download"
}

from_archive() {
	say "$suite does not give $package $version; fetching $url"
	# Give up on a server that has stalled for a minute.
	curl --fail --silent --show-error --location --connect-timeout 30 \
		--speed-limit 1 --speed-time 60 --output "$download" "$url"
}

if from_suite "$package=$version" || from_archive; then
	found=$(sha256sum <"$download" | cut -d' ' -f1)
	[ "$found" = "$sha256" ] ||
		die "refusing $package $version: its SHA-256 is $found, and the pinned one is $sha256"
elif from_suite "$package"; then
	found=$(dpkg-deb --field "$download" Version)
	dpkg --compare-versions "$found" gt "$version" ||
		die "$suite has only $package $found, which is not later than the pinned $version: $advice"
	say "the pinned $package $version is out of reach; taking $found, which Limen is not tested with"
else
	die "neither $suite nor the archive gives $package $version: $advice"
fi
mv "$download" "$file"
