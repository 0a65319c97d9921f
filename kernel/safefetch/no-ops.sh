#!/usr/bin/env bash
# Show from the disassembly that safefetch=off leaves only no-ops.
#
# usage: no-ops.sh OBJECT...
#
# An object's static branches are as they are with the key off. Each of SafeFetch's must
# be a no-op, and no path from a function's entry may reach a symbol of SafeFetch or its
# fields in task_struct.
set -euo pipefail
export LC_ALL=C

# With --class_name, pahole 1.30 prints the class and then fails.
fields=$(pahole -F dwarf "${1:?usage: no-ops.sh OBJECT...}" | sed -n '/^struct task_struct {/,/^}/p' |
	awk '/ safefetch(_state)?;/ { printf "%s0x%x", n++ ? "|" : "", $(NF - 2) } END { exit n != 2 }')

for object; do
	{
		objdump -r -j __jump_table "$object"
		objdump -dr --no-show-raw-insn "$object"
	} | awk -v object="$object" -v fields="[ ,]($fields)[(]" '
		function fail(message) { print "no-ops: " object ": " message >"/dev/stderr"; failed = 1 }
		function place(symbol) {
			return sub(/\+0x0*/, ":", symbol) ? symbol : symbol ":0"
		}
		function walk(at) {
			for (; at != "" && !(at in seen); at = (at in stops) ? "" : after[at]) {
				seen[at]
				if (at in ours)
					fail("with the key off, " within[at] " still runs: " text[at])
				if (at in jumps)
					walk(jumps[at])
			}
		}

		# The table has three relocations for each branch: its place, its target, its key.
		!section && /R_X86_64/ {
			if (relocations % 3 == 0)
				branch = place($3)
			if (relocations++ % 3 == 2 && $3 ~ /^safefetch_key/)
				branches[branch]
		}
		/^Disassembly of section/ { section = $4; last = "" }
		section && /^[0-9a-f]+ <.*>:$/ { name = $2; entry = name !~ /\.cold>|^<__pfx|^<\./; last = "" }
		section && /^ *[0-9a-f]+:\t/ {
			at = section substr($1, 1, length($1) - 1)
			if (entry)
				entries[at]
			if (last != "")
				after[last] = at
			entry = 0
			last = at
			within[at] = name
			text[at] = $2 " " $3
			if ($2 ~ /^j/ && $3 ~ /^[0-9a-f]+$/)
				jumps[at] = section $3
			if ($2 ~ /^(jmp|ret|int3)/)
				stops[at]
			if (text[at] ~ fields)
				ours[at]
		}
		section && /^\t+[0-9a-f]+: R_X86_64/ {
			# A jump out of the section has no target here.
			delete jumps[last]
			if ($3 ~ /^__stack_chk_fail/)
				stops[last]
			if ($3 ~ /safefetch/)
				ours[last]
		}

		END {
			for (at in branches) {
				count++
				if (text[at] !~ /^(nop|xchg %ax,%ax)/)
					fail("the branch at " at " is no no-op: " text[at])
			}
			for (at in entries)
				walk(at)
			for (at in ours)
				hidden++
			if (!count || !hidden)
				fail("it has no hook")
			if (!failed)
				print "no-ops: " count " in " object
			exit failed
		}'
done
