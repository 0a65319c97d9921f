#!/usr/bin/env bash
# Build the Limen kernel and maintain its hook patches.
#
# usage: kernel.sh build fast|debug   build, unless the cache has this kernel
#        kernel.sh tree               print the path of the patched source tree
#        kernel.sh sync               bring that tree up to date, and print its path
#        kernel.sh edit [FILE]...     make kernel/hooks, a git repository with one
#                                     commit for each patch; FILEs join its base
#        kernel.sh refresh            rewrite kernel/patches from kernel/hooks
#        kernel.sh headers            print the path of the headers for user space
#        kernel.sh selftests DIR      build each folder of selftests under DIR
#        kernel.sh lint               checkpatch, sparse, the patches' form, SafeFetch's hooks
#        kernel.sh package DIR [FILE] build Debian packages in DIR, configured by FILE or as Debian's
#        kernel.sh config NAME        print the options of fast, debian or system
#        kernel.sh hooks DIR          make a repository like kernel/hooks in DIR
#        kernel.sh pristine           make a tree without Limen, of hard links, and print its path
#        kernel.sh checkpatch PATCH...
set -euo pipefail
export LC_ALL=C

here=$(cd "$(dirname "$0")" && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/limen
# One work folder for each source: the patched tree, the pristine copies of the
# files that the patches touch, and the object folders.
work=$cache/work/debian
if [ -n "${LINUX:-}" ]; then
	LINUX=$(realpath -m "$LINUX")
	work=$cache/work/$(sha256sum <<<"$LINUX" | cut -c1-12)
fi
tree=$work/linux
pinned=$(sed -n 's/^version=\([^-]*\).*/\1/p' "$here/source.pin")

say() { echo "kernel: $*" >&2; }
die() {
	say "$@"
	exit 1
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

lock() {
	mkdir -p "$work"
	exec 9>"$work/lock"
	flock -n 9 || {
		say "waiting for another build"
		flock 9
	}
}

release_of() {
	awk '$1 ~ /^(VERSION|PATCHLEVEL|SUBLEVEL)$/ && $2 == "=" { print $3 }' "$1/Makefile" | paste -sd.
}

# A cached source is kept until the pin moves past it.
has_source() {
	[ -d "$tree" ] || return 1
	[ -n "${LINUX:-}" ] || printf '%s\n' "$pinned" "$(release_of "$tree")" | sort -CV
}

fetch() {
	! has_source || return 0
	rm -rf "$tree.new"
	mkdir "$tree.new"
	bash "$here/source.sh" "$tree.new"
	# The new files have their old dates, so make would keep the objects of the last source.
	find "$work" -mindepth 1 -maxdepth 1 ! -name '*lock' ! -path "$tree.new" -exec rm -rf {} +
	mv "$tree.new" "$tree"
}

files_in() { (cd "$1" && find . -name .git -prune -o -type f -printf '%P\n' | sort); }
feature_options() { printf 'CONFIG_%s=y\n' BPF_ANYCALL BPF_VERIFENCE SBPF SAFEFETCH; }
patched_files() { sed -n 's|^+++ b/||p' "$here"/patches/*.patch | sort -u; }

# git without the user's settings, so that patches come out the same everywhere.
plain_git() {
	GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 \
		git -c user.name='The Limen developers' -c user.email=limen@localhost "$@"
}

# misfit WHAT: the patches do not apply. Say whether they or the source are the cause.
misfit() {
	local found
	found=$(release_of "$tree")
	[[ $found != "$pinned" || -n ${LINUX:-} ]] || die "the patches do not apply to Linux $pinned: $1"
	say "Limen's patches are made for Debian's Linux $pinned, and do not fit this Linux $found: $1"
	[ -z "${LINUX:-}" ] || die "unset LINUX to build the pinned source; if you change $LINUX, remove $work"
	die "remove $work to try for the pinned source again, or set LINUX to a tree or tarball of $pinned"
}

# make_series DIR [FILE]...: a repository whose tag "base" has the pristine files.
make_series() {
	local dir=$1 file
	shift
	mkdir -p "$dir" "$work/pristine"
	for file in $(patched_files); do
		[ -f "$tree/$file" ] || misfit "it has no $file"
	done
	for file in $(patched_files) "$@"; do
		[ -f "$work/pristine/$file" ] || (cd "$tree" && cp --parents "$file" "$work/pristine")
		(cd "$work/pristine" && cp --parents "$file" "$dir")
	done
	plain_git -C "$dir" init -q -b hooks
	plain_git -C "$dir" add -A
	plain_git -C "$dir" commit -q -m 'Linux 7.3'
	plain_git -C "$dir" tag base
	plain_git -C "$dir" am -q "$here"/patches/*.patch >"$scratch/am" 2>&1 ||
		misfit "$(grep -E '^(error|fatal): |^Patch failed' "$scratch/am" | sed 's/^/\n  /' | tr -s '\n')"
}

format_series() {
	plain_git -C "$1" format-patch -q --zero-commit --no-signature --no-numbered \
		--filename-max-length=72 -o "$2" base
	# Blob names differ between stable releases; the patches do not.
	sed -i '/^index [0-9a-f]*\.\.[0-9a-f]* [0-7]*$/d' "$2"/*.patch
}

# Bring the tree to pristine + patches + overlay. Only files whose bytes differ
# are written, so that make rebuilds no more than it must.
sync_tree() {
	local want=$scratch/want file
	fetch
	make_series "$want"
	cp -rn "$work/pristine/." "$want" || true # newer cp fails when it skips a file
	cp -r "$here/overlay/." "$want"
	touch "$work/overlaid"
	files_in "$here/overlay" | comm -13 - "$work/overlaid" | (cd "$tree" && xargs -r rm -f)
	files_in "$here/overlay" >"$work/overlaid"
	files_in "$want" | while read -r file; do
		cmp -s "$want/$file" "$tree/$file" || (cd "$want" && cp --parents "$file" "$tree")
	done
}

config_of() {
	local files=("$here/configs/fast.config")
	[ "$1" = fast ] || files+=("$here/configs/debug.config")
	# The last value of an option wins, and what is not named is off.
	grep -h '^CONFIG_' "${files[@]}" | tac | awk -F= '!seen[$1]++ && $2 != "n"' | sort
}

kmake() {
	local flavour=$1
	shift
	# The caller's make flags are not meant for Kbuild.
	MAKEFLAGS='' KBUILD_BUILD_USER=limen KBUILD_BUILD_HOST=limen \
		make -C "$tree" O="$work/$flavour" --no-print-directory -j"${JOBS:-$(nproc)}" "$@"
}

configure() {
	local lost
	mkdir -p "$work/$1"
	config_of "$1" >"$scratch/wanted"
	kmake "$1" -s KCONFIG_ALLCONFIG="$scratch/wanted" allnoconfig
	lost=$(grep -vxFf "$work/$1/.config" "$scratch/wanted" || true)
	[ -z "$lost" ] || die "these options did not take effect:"$'\n'"$lost"
}

debian_config() {
	bash "$here/pinned.sh" config "$scratch/config.deb"
	dpkg-deb --fsys-tarfile "$scratch/config.deb" |
		tar -xO "./usr/src/linux-config-${pinned%.*}/config.amd64_none_amd64.xz" | xz -d
}

# Debian's options without its modules, and then those of configs/system.config.
system_config() {
	debian_config >"$scratch/debian.config"
	sed -E 's/^# (CONFIG_\w+) is not set$/\1=n/; s/=m$/=n/' "$scratch/debian.config" |
		cat - "$here/configs/system.config" | grep '^CONFIG_' | tac | awk -F= '!seen[$1]++' | sort
}

# package DIR [CONFIG]
package() {
	local out lost dwarf=()
	out=$(realpath -m "$1")
	sync_tree
	mkdir -p "$out" "$work/package/objects"
	local config=$work/package/objects/.config
	if [ -n "${2:-}" ]; then cp "$2" "$config"; else debian_config >"$config"; fi
	# A distribution's keys are not in its source. The build makes one for the modules.
	"$tree/scripts/config" --file "$config" --set-str LOCALVERSION -limen --undefine MODULE_SIG_KEY \
		--set-str SYSTEM_TRUSTED_KEYS '' --undefine SYSTEM_REVOCATION_KEYS
	feature_options | sed 's/=y$//' | xargs -n 1 "$tree/scripts/config" --file "$config" --enable
	kmake package/objects -s olddefconfig
	lost=$(feature_options | grep -vxFf "$config" || true)
	[ -z "$lost" ] || die "this configuration lacks what these options depend on:"$'\n'"$lost"
	# The package's modules are stripped, so only BTF has a use for their DWARF.
	grep -qx CONFIG_DEBUG_INFO_BTF_MODULES=y "$config" || dwarf=(CFLAGS_MODULE=-g0)
	say "building in $work/package"
	[ -n "${2:-}" ] || say "Debian's configuration takes hours and tens of GB"
	# Kbuild leaves the packages beside the object folder.
	rm -f "$work"/package/*.deb
	DEB_BUILD_PROFILES="pkg.linux-upstream.nokerneldbg ${DEB_BUILD_PROFILES:-}" \
		kmake package/objects "${dwarf[@]}" bindeb-pkg 2>&1 |
		progress "$work/package.log" || die "the build failed; the log is $work/package.log"
	mv "$work"/package/*.deb "$out"
	say "the packages are in $out"
}

pristine() {
	local copy=$work/check/linux
	sync_tree
	rm -rf "$copy"
	mkdir -p "$work/check"
	cp -al "$tree" "$copy"
	(cd "$copy" && xargs rm <"$work/overlaid")
	cp -r --remove-destination "$work/pristine/." "$copy"
	echo "$copy"
}

# A name for everything that decides the image's contents.
input_key() {
	{
		grep -E '^(VERSION|PATCHLEVEL|SUBLEVEL|EXTRAVERSION) =' "$tree/Makefile"
		echo "${LINUX:-}"
		config_of "$1"
		cat "$here"/patches/*.patch
		files_in "$here/overlay" | grep -Ev '^(Documentation|tools)/' |
			(cd "$here/overlay" && xargs sha256sum)
		gcc --version
		pahole --version
	} | sha256sum | cut -c1-16
}

# Copy Kbuild's output to LOG, and show a count of objects in its place.
progress() {
	local count=0 next=0 line
	while IFS= read -r line; do
		echo "$line" >&3
		case $line in
		'  CC '* | '  AS '*) count=$((count + 1)) ;;
		'  '[A-Z]*) ;;
		*) echo "$line" >&2 ;;
		esac
		if ((SECONDS >= next)); then
			printf 'kernel: %d:%02d, %d objects,%s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$count" "$line" >&2
			next=$((SECONDS + 20))
		fi
	done 3>"$1"
}

build() {
	local flavour=$1 image
	[[ $flavour = fast || $flavour = debug ]] || die "build takes fast or debug, not '$flavour'"
	has_source || { lock && fetch; }
	image=$cache/kernels/$flavour-$(input_key "$flavour")
	if [ ! -f "$image/bzImage" ]; then
		lock
		say "building the $flavour kernel in $work/$flavour (about 1,500 objects the first time)"
		sync_tree
		configure "$flavour"
		kmake "$flavour" bzImage 2>&1 | progress "$work/$flavour.log" ||
			die "the build failed; the log is $work/$flavour.log"
		mkdir -p "$image"
		cp "$work/$flavour/"{.config,System.map} "$image"
		cp "$work/$flavour/arch/x86/boot/bzImage" "$image/bzImage.new"
		mv "$image/bzImage.new" "$image/bzImage"
	fi
	touch "$image"
	# Keep the eight images of this flavour that were used last.
	find "$cache/kernels" -maxdepth 1 -name "$flavour-*" -printf '%T@ %p\0' |
		sort -zrn | tail -zn +9 | cut -zd' ' -f2- | xargs -0r rm -r
	# `limen vm` looks beside its own binary first, then in the cache.
	mkdir -p "$here/../target/kernel"
	ln -sfn "$image" "$here/../target/kernel/$flavour"
	ln -sfn "$image" "$cache/kernels/$flavour"
	say "the $flavour kernel is $image/bzImage"
}

# Succeeds when the commits of repository DIR are exactly kernel/patches.
series_is_saved() {
	rm -rf "$scratch/formatted"
	format_series "$1" "$scratch/formatted"
	diff -ru "$here/patches" "$scratch/formatted" >&2
}

edit() {
	local dir=$here/hooks
	if [ -d "$dir" ]; then
		{ [ -z "$(git -C "$dir" status --porcelain)" ] && series_is_saved "$dir"; } ||
			die "$dir has unsaved work: commit it and run 'kernel.sh refresh', or remove the folder"
		rm -rf "$dir"
	fi
	fetch
	make_series "$dir" "$@"
	say "edit and commit in $dir, then run 'kernel.sh refresh'"
}

refresh() {
	[ -d "$here/hooks" ] || die "run 'kernel.sh edit' first"
	[ -z "$(git -C "$here/hooks" status --porcelain)" ] || die "$here/hooks has uncommitted changes"
	format_series "$here/hooks" "$scratch/formatted"
	rm -f "$here"/patches/*.patch
	cp "$scratch"/formatted/*.patch "$here/patches"
}

selftests() {
	local out suite
	out=$(realpath -m "$1")
	sync_tree
	kmake headers -s headers
	for suite in "$here"/overlay/tools/testing/selftests/*/; do
		suite=$(basename "$suite")
		[ -d "$out/$suite" ] || say "building the selftests in $out/$suite"
		mkdir -p "$out/$suite"
		MAKEFLAGS='' make -C "$tree/tools/testing/selftests/$suite" -s -j"${JOBS:-$(nproc)}" \
			OUTPUT="$out/$suite" KHDR_INCLUDES="-isystem $work/headers/usr/include" \
			CLANG="${CLANG:-clang-19}" USERCFLAGS=-Werror >/dev/null
	done
}

sparse_is_usable() { [ "$("$tree/scripts/checker-valid.sh" sparse "$@")" = 1 ]; }

# checkpatch PATHS ARGUMENT...: PATHS has a line for each file that is checked.
checkpatch() {
	# Here ENOSYS does mean an invalid system call number.
	local ignore=ENOSYS file
	for file in $1; do
		case $file in
		# unsafe_get_user() jumps to its label, and a hunk shows only the start of its body.
		arch/x86/include/asm/uaccess.h) ignore+=,MACRO_ARG_UNUSED,MACRO_WITH_FLOW_CONTROL ;;
		# <asm/syscalls_64.h> dictates the form of __SYSCALL().
		# So does <asm/bpf_anycall_bound.h> that of its macro.
		arch/x86/include/asm/bpf_anycall_dispatch.h | kernel/bpf/anycall/bind.c | */anycall/progs/script.bpf.c)
			ignore+=,MACRO_ARG_UNUSED,TRAILING_SEMICOLON,MACRO_WITH_FLOW_CONTROL
			;;
		# Macros define whole tests, and <linux/compiler.h> is out of reach.
		tools/testing/selftests/*/*) ignore+=,COMPLEX_MACRO,MACRO_WITH_FLOW_CONTROL,PREFER_DEFINED_ATTRIBUTE_MACRO,VOLATILE ;;
		esac
	done
	shift
	"$tree/scripts/checkpatch.pl" --root="$tree" --quiet --show-types --ignore "$ignore" "$@"
}

check_patches() {
	local file failed=()
	# Whoever mails a patch signs it off, and names a maintainer for its new files.
	for file in "$@"; do
		checkpatch "$(sed -n 's|^+++ b/||p' "$file")" --no-signoff --ignore FILE_PATH_CHANGES "$file" ||
			failed+=("$file")
	done
	[ ${#failed[@]} = 0 ] || die "checkpatch found the above in ${failed[*]}"
}

lint() {
	local sources objects file
	sync_tree
	series_is_saved "$scratch/want" || die "kernel/patches was edited by hand: run 'kernel.sh edit', then 'kernel.sh refresh'"
	! grep -l '^new file mode' "$here"/patches/*.patch || die "new files belong in kernel/overlay"

	check_patches "$here"/patches/*.patch
	mapfile -t sources < <(files_in "$here/overlay" | grep '\.[ch]$')
	# As the patch that adds it: with --file, checkpatch lets long lines and misspellings pass.
	for file in "${sources[@]}"; do
		diff -u --label /dev/null --label "b/$file" /dev/null "$here/overlay/$file" >"$scratch/new.patch" || true
		(cd "$scratch" && checkpatch "$file" --no-signoff --ignore FILE_PATH_CHANGES,COMMIT_MESSAGE new.patch) ||
			die "checkpatch found the above in $file"
	done

	# Kbuild skips a sparse that lacks __typeof_unqual__, as Debian's 0.6.4 does.
	# The kernel's headers also work with __typeof__ in its place.
	local flags=
	sparse_is_usable || flags=-D__typeof_unqual__=__typeof__
	sparse_is_usable $flags || die "sparse is missing or too old"

	mapfile -t objects < <(printf '%s\n' "${sources[@]}" | sed -n '/^tools\//!s/\.c$/.o/p')
	configure fast
	kmake fast -s C=2 W=1 CF="$flags" "${objects[@]}" >"$scratch/sparse" 2>&1 || die "$(cat "$scratch/sparse")"
	# No kfunc has a prototype.
	(cd "$here/overlay" && sed -n "s/^__bpf_kfunc .*\b\(\w\+\)(.*/symbol '\1' was not declared/p" "${sources[@]}") >"$scratch/kfuncs"
	# After an error in a header, sparse keeps its warnings to itself.
	! grep -vFf "$scratch/kfuncs" "$scratch/sparse" | grep -Ff <(printf '%s:\n' "${sources[@]}" ' error') ||
		die "sparse found the above"
	say "checkpatch and sparse are clean"

	"$here/safefetch/primitives.sh" "$tree"
	# Each way in, and one user of each kind of hook. Built alone, a lib-y object would miss objtool.
	objects=(arch/x86/entry/syscall_{32,64}.o kernel/bpf/anycall/syscall.o
		lib/{usercopy,strncpy_from_user,strnlen_user,iov_iter}.o fs/{select,pipe}.o io_uring/io_uring.o)
	kmake fast -s "${objects[@]}"
	(cd "$work/fast" && "$here/safefetch/no-ops.sh" "${objects[@]}")
}

command=${1:-}
shift || true
case $command in
build) build "${1:-fast}" ;;
tree)
	has_source || { lock && fetch; }
	echo "$tree"
	;;
sync)
	lock
	sync_tree
	echo "$tree"
	;;
headers)
	lock
	sync_tree
	kmake headers -s headers >&2
	echo "$work/headers/usr/include"
	;;
edit) edit "$@" ;;
refresh) refresh ;;
selftests) lock && selftests "${1:?selftests takes a folder}" ;;
lint) lock && lint ;;
package) lock && package "${1:?package takes a folder}" "${2:-}" ;;
config)
	case ${1:-} in
	fast) config_of fast ;;
	debian) debian_config && feature_options ;;
	system) system_config ;;
	*) die "config takes fast, debian or system" ;;
	esac
	;;
hooks)
	lock
	fetch
	make_series "${1:?hooks takes a folder}"
	;;
pristine) lock && pristine ;;
checkpatch) check_patches "$@" ;;
*)
	sed -n '4,/^set /s/^# //p' "$0" >&2
	exit 2
	;;
esac
