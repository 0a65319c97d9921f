#!/usr/bin/env bash
# Install what building and testing Limen needs and this Debian machine lacks.
#
# usage: setup.sh [full|ltp|system|bench|source|kernel|package]
#
# "full" adds the large packages that only the long tests use, "ltp" what builds the
# Linux Test Project, "system" that and what makes a disk image, and "bench" what the
# benchmarks run: PyPy, bubblewrap, and in the cache Debian 13's gVisor and sandlock.
# The others are for `limen kernel`, and install only what it takes to unpack Linux, to build
# and boot it, or to package it.
set -euo pipefail

readonly min_rust=1.85
readonly for_source=(ca-certificates curl git xz-utils)
readonly for_kernel=("${for_source[@]}" build-essential flex bison bc lz4 libelf-dev libssl-dev pahole python3 perl zlib1g-dev)
packages=(
	"${for_kernel[@]}"
	# The tools
	pkg-config clang-19 qemu-system-x86
	# SBPF: uBPF's build and bindings, and signing
	cmake libclang1-19 openssl
	# Linters and tests
	sparse shellcheck python3-pip ripgrep strace
	# The kernel's own selftests
	libcap-dev
	# Programs for the library OS. redis-tools has the server too, and starts no service.
	acl attr musl-tools procps redis-tools sqlite3 wrk
	# What the servers below link with
	libevent-2.1-7 libpcre2-8-0 libsasl2-2
)
# Installing these would start services, nginx on every address. So they are only unpacked.
servers=(memcached nginx nginx-common redis-server)
readonly unpacked=${XDG_CACHE_HOME:-$HOME/.cache}/limen/servers
readonly postgres_folder=${unpacked%/*}/postgresql
readonly peers=${unpacked%/*}/peers sandlock=0.9.0

say() { echo "setup: $*" >&2; }
die() {
	say "$@"
	exit 1
}

as_root() {
	if [ "$EUID" = 0 ]; then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		die "there is no sudo: run scripts/setup.sh as root, then try again"
	fi
}

rust_is_recent() {
	local version
	version=$(rustc --version 2>/dev/null | cut -d' ' -f2) &&
		dpkg --compare-versions "$version" ge "$min_rust"
}

rust_is_complete() {
	rust_is_recent && { cargo clippy --version && cargo fmt --version; } >/dev/null 2>&1
}

# kernel/debian.sh reads the mirror from apt's lists, which container images leave out.
apt_has_lists() {
	local lists
	eval "$(apt-config shell lists Dir::State::lists/d)"
	compgen -G "${lists:?}*_main_binary-*_Packages*" >/dev/null
}

# usage: unpack FOLDER PACKAGE...
unpack() (
	folder=$1 wanted=("${@:2}")
	say "unpacking ${wanted[*]} into $folder"
	mkdir -p "${unpacked%/*}"
	work=$(mktemp -d "$unpacked.XXXXXX")
	trap 'rm -rf "$work"' EXIT
	cd "$work"
	download() { apt-get -q -o APT::Sandbox::User="$(id -un)" download "${wanted[@]}"; }
	# The lists may be missing, or name versions that are gone.
	download || { as_root apt-get -q update && download; }
	for package in ./*.deb; do
		dpkg-deb --extract "$package" root
	done
	# Another checkout may have been quicker.
	mv -T root "$folder" || [ -d "$folder" ]
)

# Debian 12's gVisor is years older, and 13's runs there as it is.
unpack_gvisor() (
	say "unpacking Debian 13's gVisor into $peers"
	mkdir -p "$peers/bin"
	work=$(mktemp -d "$peers.XXXXXX")
	trap 'rm -rf "$work"' EXIT
	bash "$(dirname "$0")/../kernel/debian.sh" trixie "$work" runsc
	dpkg-deb --extract "$work"/runsc_*.deb "$work/root"
	mv "$work/root/usr/bin/runsc" "$peers/bin/"
)

case ${1:-} in
source) packages=("${for_source[@]}") servers=() ;;
kernel) packages=("${for_kernel[@]}" qemu-system-x86) servers=() ;;
package) packages=("${for_kernel[@]}" cpio debhelper kmod libdw-dev openssl rsync zstd) servers=() ;;
esac

# shellcheck source=/dev/null
release=$(. /etc/os-release && echo "$ID ${VERSION_ID:-}")
case $release in
'debian 12') python=3.11 postgres=15 rust=(rustc-web cargo-web rust-web-clippy rustfmt-web) ;;
debian*)
	python=3.13 postgres=17 rust=(rustc cargo rust-clippy rustfmt)
	# apt would take the old name too, but dpkg would go on calling it missing.
	packages=("${packages[@]/libevent-2.1-7/libevent-2.1-7t64}")
	;;
*)
	say "this is not Debian, so nothing is installed. The build needs Rust $min_rust and the like of: ${packages[*]} ${servers[*]}"
	exit 0
	;;
esac

# What PostgreSQL links with. ICU has its version in every other name.
readonly for_postgres=(libicu-dev libpq5 libxml2)
whole=false
case ${1:-} in
'') whole=true ;;
full) whole=true packages+=(default-jdk-headless e2fsprogs golang-go kmod nodejs pypy3 python3-psutil python3-venv "libpython$python-testsuite" "${for_postgres[@]}") ;;
ltp) whole=true packages+=(autoconf automake) ;;
system) whole=true packages+=(autoconf automake e2fsprogs mmdebstrap) ;;
bench) whole=true packages+=(bubblewrap pypy3 "${for_postgres[@]}") ;;
source | kernel | package) ;;
*) die "usage: setup.sh [full|ltp|system|bench|source|kernel|package]" ;;
esac

# Node's own package of nodejs has npm in it, and conflicts with Debian's npm.
[[ ${1:-} != full || -x /usr/bin/npm ]] || packages+=(npm)

if $whole && ! rust_is_complete; then
	# Debian's Rust would be no help behind another one on PATH.
	case $(command -v rustc || true) in
	'' | /usr/bin/rustc | /bin/rustc) packages+=("${rust[@]}") ;;
	*) die "$(command -v rustc) is not Rust $min_rust or later with clippy and rustfmt;" \
		"with rustup, run 'rustup default stable && rustup update stable && rustup component add clippy rustfmt'" ;;
	esac
fi

# dpkg-query fails when it has never heard of a package.
installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "${packages[@]}" 2>/dev/null || true)
missing=()
for package in "${packages[@]}"; do
	grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
done

if [ ${#missing[@]} -gt 0 ]; then
	say "installing ${missing[*]}"
	as_root apt-get -q update
	as_root env DEBIAN_FRONTEND=noninteractive \
		apt-get -q install -y --no-install-recommends --no-remove "${missing[@]}" ||
		die "apt could not install these without removing others, or at all: ${missing[*]}"
elif [ -z "${LINUX:-}" ] && ! apt_has_lists; then
	say "fetching apt's package lists"
	as_root apt-get -q update
fi

! $whole || [ -d "$unpacked" ] || unpack "$unpacked" "${servers[@]}"

if [[ ${1:-} =~ ^(full|bench)$ && ! -d $postgres_folder ]]; then
	unpack "$postgres_folder" "postgresql-$postgres" "postgresql-client-$postgres"
fi

if [[ " ${packages[*]} " = *" ${rust[0]} "* ]]; then
	rust_is_complete || die "Debian's Rust is older than $min_rust here: upgrade ${rust[*]}"
fi

if [ "${1:-}" = bench ]; then
	[ -x "$peers/bin/runsc" ] || unpack_gvisor
	# The benchmarks say so if a peer is missing, and go on.
	[ -x "$peers/bin/sandlock" ] ||
		cargo install --locked --no-default-features --root "$peers" "sandlock-cli@$sandlock" ||
		say "going on without sandlock, which does not build here"
fi
