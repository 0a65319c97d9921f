#!/usr/bin/env bash
# In a guest: `limen load` as an administrator and an ordinary user see it.
#
# usage: load.sh LIMEN, in the folder where load.rs has built the programs
set -euo pipefail

user() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }

# expect STATUS PATTERN COMMAND...
expect() {
	local status=0 output
	output=$("${@:3}" 2>&1) || status=$?
	# shellcheck disable=SC2053 # it is a pattern
	[[ $status = "$1" && $output = $2 ]] && return
	echo "${*:3}: wanted $1 and '$2', got $status and '$output'" >&2
	exit 1
}
is() { expect 0 "$@"; }
has() { expect 0 "*$1*" "${@:2}"; }
fails() { expect 1 "*$1*" "${@:2}"; }

# The user may be unable to reach the checkout.
cp emit.o refused.o new other old /tmp
cd /tmp
touch limen && mount --bind "$1" limen
echo x >secret && chmod 600 secret
mkdir tree && echo '#!/bin/sh' >tree/hit
folder=/run/limen/routines

is '... kernel, done' ./old
is '... twin, done' ./new
is '... twin, done' user ./new
fails 'only root' user ./limen load emit.o
fails 'the verifier refuses bad()' ./limen load refused.o
[ ! -e $folder ]

# Nothing is loaded into a folder that others could change.
mkdir -m 777 /run/limen
fails 'only root can write' ./limen load emit.o
rmdir /run/limen

(umask 077 && has 'loaded emit ' ./limen load emit.o)
has 'already loaded emit ' ./limen load new
is '... kernel, done' user ./new
is '... kernel, Permission denied' user ./new secret
is '... kernel, done' ./new secret
is '... twin, done' user ./other
is '... twin, done' user env LIMEN_ENGINE=native ./new
file=$(basename $folder/emit-*)
is "emit ${file:5:12}" user ./limen load --list

fails 'Permission denied' user rm -f $folder/emit-*
fails 'Permission denied' user ln -s /sys/fs/bpf/x $folder/planted
fails 'only root' user ./limen load --unload emit
chmod g+w $folder
is '... twin, done' user ./new
chmod g-w $folder && chown 1 $folder
is '... twin, done' user ./new
chown 0 $folder

has 'ask an administrator to run' user env PATH= ./limen doctor
has 'loaded limen_walk ' ./limen load
has 'own routines are loaded for everyone' user env PATH= ./limen doctor
has '"engine":"kernel"' user ./limen find tree --magic '#!' --stats
has '"engine":"kernel"' user ./limen du tree --stats
has '"delegate":"anycall"' user ./limen run --io anycall --stats -- true

has 'unloaded limen_walk ' ./limen load --unload
has '"engine":"native"' user ./limen du tree --stats
has 'loaded emit ' ./limen load other
has 'unloaded emit ' ./limen load --unload emit.o
is '... twin, done' user ./new
is '... kernel, done' user ./other
fails 'names no routine' ./limen load --unload emit.o
has 'unloaded emit ' ./limen load --unload --all
is '{"routines":\[\]}' ./limen load --list --json
