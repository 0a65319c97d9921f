#!/usr/bin/env bash
# Pack what Cargo built in the folder BUILT into OUT/limen_VERSION_amd64.deb, and print that path.
#
# usage: deb.sh BUILT OUT
set -euo pipefail
umask 022

[ $# = 2 ] || {
	echo "usage: deb.sh BUILT OUT" >&2
	exit 2
}
built=$(realpath "$1") out=$(realpath "$2")
cd "$(dirname "$0")/../.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
lib=$root/usr/lib/x86_64-linux-gnu share=$root/usr/share doc=$root/usr/share/doc/limen
limen=$built/limen
version=$("$limen" --version | cut -d' ' -f2)

# put FILE: write stdin to it.
put() { install -D -m 644 /dev/stdin "$1"; }

install -D -s "$limen" "$root/usr/bin/limen"
install -D -s -m 644 "$built/liblimen.so" "$lib/liblimen.so"
install -D -s -m 644 "$built/liblimen_sbpf_vm.so" "$lib/limen/liblimen_sbpf_vm.so"
# Rust's standard library brings bitcode, which binutils cannot read.
objcopy --strip-debug --remove-section=.llvmbc --remove-section=.llvmcmd "$built/liblimen.a" "$lib/liblimen.a"
sed "s/@VERSION@/$version/" tools/packaging/limen.pc | put "$lib/pkgconfig/limen.pc"
put "$root/usr/lib/systemd/system/limen-load.service" <tools/packaging/limen-load.service
cp -r --no-preserve=mode include "$root/usr"

"$limen" man "$share/man/man1"
gzip -9n "$share"/man/man1/*
"$limen" completions bash | put "$share/bash-completion/completions/limen"
"$limen" completions zsh | put "$share/zsh/vendor-completions/_limen"
"$limen" completions fish | put "$share/fish/vendor_completions.d/limen.fish"

mkdir -p "$doc"
cp -r --parents --no-preserve=mode README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md docs examples kernel/overlay/Documentation "$doc"
cat - LICENSE-MIT <<'END' | put "$doc/copyright"
Limen is under the MIT licence below or under /usr/share/common-licenses/Apache-2.0, at your option.
The kernel sources that /usr/bin/limen carries, and that `limen kernel export` writes out, are
under /usr/share/common-licenses/GPL-2. The libraries that are linked in keep their own licences.

END

# dpkg-shlibdeps wants to stand in a source package.
put "$work/debian/control" <<<'Source: limen'
mkdir "$root/DEBIAN"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/limen" "$lib/liblimen.so" "$lib"/limen/*.so)
sed -e "s/@VERSION@/$version/" -e "s/@SIZE@/$(du -sk "$root/usr" | cut -f1)/" \
	-e "s/@LIBRARIES@/${libraries#*=}/" tools/packaging/control >"$root/DEBIAN/control"
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
dpkg-deb --root-owner-group -Zzstd --build "$root" "$out/limen_${version}_amd64.deb" >/dev/null
echo "$out/limen_${version}_amd64.deb"
