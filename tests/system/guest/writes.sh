#!/usr/bin/env bash
# Run the program of writes.c on a new file system of each kind, and then check that file system.
#
# usage: writes.sh PROGRAM
set -euo pipefail

readonly disk=/dev/vdb
mkdir -p /mnt/scratch
for kind in ext4 xfs btrfs; do
	wipefs --quiet --all "$disk"
	mkfs --type "$kind" -q "$disk" >/dev/null
	mount "$disk" /mnt/scratch
	"$1" /mnt/scratch | sed "s/^/$kind, /"
	umount /mnt/scratch
	case $kind in
	ext4) check=(e2fsck -fn) ;;
	xfs) check=(xfs_repair -n) ;;
	btrfs) check=(btrfs check --check-data-csum) ;;
	esac
	report=$("${check[@]}" "$disk" 2>&1) || {
		echo "$report"
		exit 1
	}
done
