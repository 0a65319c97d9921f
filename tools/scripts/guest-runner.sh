#!/usr/bin/env bash
# Cargo's runner for guest-test.sh. If BINARY has guest tests that match FILTER,
# adds their names to the file MATCHES and runs them under LAUNCHER.
#
# usage: guest-runner.sh BINARY FILTER MATCHES LAUNCHER...
set -euo pipefail

binary=$1 filter=$2 matches=$3
shift 3

listing=$("$binary" --list --ignored --format terse guest_)
mapfile -t tests < <(sed -n 's/: test$//p' <<<"$listing" | grep -F -e "$filter")
[ ${#tests[@]} -gt 0 ] || exit 0

printf '%s\n' "${tests[@]}" >>"$matches"
echo "guest-test: booting for ${binary##*/}" >&2
# Of a checkout under /tmp, the guest sees only its working directory.
package=$PWD
cd "$(dirname "$0")/../.."
# We make the guest, so any skip there that is not expected is a failure.
exec "$@" -- env -C "$package" CI=true "$PWD/tools/scripts/test-runner.sh" "$binary" --ignored --exact "${tests[@]}" </dev/null
