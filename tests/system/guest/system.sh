#!/usr/bin/env bash
# Check that this is a Debian system on the packaged kernel, with all of Limen's features on.
set -euxo pipefail

release=$(uname -r)
[[ $release = *-limen ]]
dpkg --status "linux-image-$release" | grep -x 'Status: install ok installed'
[ "$(</proc/1/comm)" = systemd ]

# The root's driver and file system are modules, so the initramfs has done its work.
[ "$(findmnt --noheadings --output FSTYPE /)" = ext4 ]
[ -d /run/initramfs ]
modprobe --all btrfs kvm overlay xfs
for module in btrfs ext4 kvm overlay virtio_blk xfs; do
	grep "^$module " /proc/modules
	modinfo --field signer "$module" | grep .
done
# An emulated CPU has AMD's virtualization. Under KVM it depends on the host.
if grep -qw svm /proc/cpuinfo; then modprobe kvm_amd; fi
if grep -qw vmx /proc/cpuinfo; then modprobe kvm_intel; fi
! grep -qwE 'svm|vmx' /proc/cpuinfo || [ -c /dev/kvm ]

grep -w apparmor /sys/kernel/security/lsm
echo 'profile no-hostname { file, deny /etc/hostname r, }' | apparmor_parser --add --quiet
aa-exec --profile no-hostname cat /etc/hosts
if aa-exec --profile no-hostname cat /etc/hostname; then exit 1; fi
grep PREEMPT_DYNAMIC /proc/version

[ "$(sysctl -n kernel.safefetch.mode)" = on ]
[ "$(sysctl -n kernel.bpf_verifence)" = 1 ]
[ "$(sysctl -n kernel.bpf_anycall_disabled)" = 0 ]
[ "$(sysctl -n kernel.sbpf_disabled)" = 0 ]
# Nothing in a boot gives SafeFetch cause to refuse a fetch.
[ "$(sysctl -n kernel.safefetch.refused)" = 0 ]
