#!/usr/bin/env bash
# Make the disk of the test system. This needs root, to own the files and to enter their tree.
#
# usage: image.sh base TARBALL                  Debian with no kernel
#        image.sh disk TARBALL PACKAGE FOLDER   install the kernel's package on that, and leave
#                                               disk.img, vmlinuz and initrd.img in FOLDER
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin

readonly packages=(
	apparmor dbus initramfs-tools kmod systemd-sysv udev zstd
	# The way in
	qemu-guest-agent
	# What the tests use
	btrfs-progs curl e2fsprogs libelf1 nginx procps redis-server xfsprogs
)

base() {
	local release mirror
	# The host's release, so that what the host has built runs there.
	# shellcheck source=/dev/null
	release=$(. /etc/os-release && echo "$VERSION_CODENAME")
	# shellcheck disable=SC2016 # apt expands this format, not the shell
	mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
	mmdebstrap --variant=apt --format=tar --include="${packages[*]}" \
		--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
		--dpkgopt=force-unsafe-io "$release" "$1" "$mirror"
}

disk() {
	root=$(mktemp -d "$3/root.XXXXXX")
	trap 'rm -rf --one-file-system "$root"' EXIT
	tar -xf "$1" -C "$root" --xattrs
	mkdir "$root"/mnt/{host,out}
	echo limen >"$root/etc/hostname"
	echo '127.0.0.1 localhost limen' >"$root/etc/hosts"
	cat >"$root/etc/fstab" <<-'END'
		/dev/vda / ext4 defaults 0 1
		host /mnt/host 9p trans=virtio,msize=512000,ro,cache=loose 0 0
		out /mnt/out 9p trans=virtio,msize=512000 0 0
	END
	# Left to itself, the build of the initramfs would look at the host's swap.
	echo RESUME=none >"$root/etc/initramfs-tools/conf.d/resume"
	# At each boot, an emulator would spend many seconds on looking for a root of btrfs,
	# and on compiling AppArmor's profiles for programs that are not there.
	rm "$root"/usr/share/initramfs-tools/{hooks,scripts/local-premount}/btrfs
	find "$root/etc/apparmor.d" -maxdepth 1 -type f -delete
	echo FSTYPE=ext4 >"$root/etc/initramfs-tools/conf.d/fsck"

	there() { unshare --pid --fork --mount-proc="$root/proc" chroot "$root" "$@"; }
	there systemctl --quiet disable nginx redis-server e2scrub_reap \
		{apt-daily,apt-daily-upgrade,dpkg-db-backup,e2scrub_all,fstrim}.timer
	# The console is a log, and nobody logs in.
	there systemctl --quiet mask serial-getty@ttyS0 getty@tty1 getty-static systemd-logind

	cp "$2" "$root/kernel.deb"
	there dpkg --install /kernel.deb
	rm "$root/kernel.deb"
	# No boot writes to the disk for good, so without this each would be a first boot.
	there systemd-machine-id-setup
	install -m 644 "$root"/boot/vmlinuz-* "$3/vmlinuz"
	install -m 644 "$root"/boot/initrd.img-* "$3/initrd.img"
	rm -f "$3/disk.img"
	mke2fs -q -t ext4 -d "$root" "$3/disk.img" 4G
	chmod 644 "$3/disk.img"
}

case ${1:-}:$# in
base:2 | disk:4) "$@" ;;
*)
	sed -n '4,6s/^# //p' "$0" >&2
	exit 2
	;;
esac
