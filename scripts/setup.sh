#!/usr/bin/env bash
# Install what building and testing Limen needs and this Debian machine lacks.
set -euo pipefail

readonly min_rust=1.85
packages=(
	# The kernel
	build-essential git flex bison bc lz4 xz-utils libelf-dev libssl-dev pahole python3 perl
	# The tools
	ca-certificates zlib1g-dev pkg-config clang-19 qemu-system-x86
	# SBPF: uBPF's build and bindings, and signing
	cmake libclang1-19 openssl
	# Linters and tests
	sparse shellcheck ripgrep strace
	# The kernel's own selftests
	libcap-dev
	# Programs for the library OS. redis-tools has the server too, and starts no service.
	musl-tools redis-tools sqlite3
)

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

# kernel/source.sh reads the mirror from apt's lists, which container images leave out.
apt_has_lists() {
	local lists
	eval "$(apt-config shell lists Dir::State::lists/d)"
	compgen -G "${lists:?}*_main_binary-*_Packages*" >/dev/null
}

# shellcheck source=/dev/null
release=$(. /etc/os-release && echo "$ID ${VERSION_ID:-}")
case $release in
'debian 12') rust=(rustc-web cargo-web rust-web-clippy rustfmt-web) ;;
debian*) rust=(rustc cargo rust-clippy rustfmt) ;;
*)
	say "this is not Debian, so nothing is installed. The build needs Rust $min_rust and the like of: ${packages[*]}"
	exit 0
	;;
esac

if ! rust_is_complete; then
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

if [[ " ${packages[*]} " = *" ${rust[0]} "* ]]; then
	rust_is_complete || die "Debian's Rust is older than $min_rust here: upgrade ${rust[*]}"
fi
