#!/usr/bin/env bash
# Run every benchmark, or those that are named, and write target/bench/report.html.
# The part libos also draws the README's picture, target/bench/everyday.svg.
# The report also has the parts that an earlier run left there.
#
# usage: bench.sh [PART]...
set -euo pipefail
cd "$(dirname "$0")/../.."

limen=target/release/limen out=target/bench
# The last three only count instructions, and so do not need an idle machine.
[ $# -gt 0 ] || set -- libos sbpf projection anycall verifence uses safefetch delegates
mkdir -p $out

failed=()
for part in "$@"; do
	options=()
	[ "$part" != anycall ] || options=(--tree "$(kernel/kernel.sh tree)")
	# What needs a privilege can fail, and is no reason to lose the rest.
	if $limen bench "$part" --json "${options[@]}" >$out/new; then
		mv $out/new "$out/$part.json"
		[ "$part" != libos ] || $limen bench report $out --picture >$out/everyday.svg
	else
		rm -f $out/new "$out/$part.json"
		failed+=("$part")
	fi
done
$limen bench report $out >$out/report.html
echo "$PWD/$out/report.html"
[ ${#failed[@]} = 0 ] || {
	echo "bench: these failed, and are not in the report: ${failed[*]}" >&2
	exit 1
}
