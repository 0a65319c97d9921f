#!/usr/bin/env bash
# Check that primitives.txt accounts for every way to read user memory on x86-64.
#
# usage: primitives.sh TREE [LIST]
#
# With SMAP, the kernel reaches user memory only where it has opened access, and objtool
# lets it call only a few functions there. So this finds each function and macro that
# opens access by hand, has a fixup for a user access, uses one of those few, or steps
# around SafeFetch. Whatever else fetches goes through one of them.
set -euo pipefail
export LC_ALL=C

tree=${1:?usage: primitives.sh TREE [LIST]}
list=$(realpath "${2:-$(dirname "$0")/primitives.txt}")

opens='[^_a-z]stac[(]|ASM_STAC([^K]|$)|__uaccess_begin|_ASM_EXTABLE_UA|EX_TYPE_EFAULT_REG'
copies='copy_user_generic[(]|rep_movs_alternative|copy_to_nontemporal[(]|csum_partial_copy_generic[(]'
copies+='|[^_]copy_mc_(fragile|enhanced_fast_string)[(]|__get_user_(size|asm)[(]|do_get_user_call[(]'
copies+='|do_strncpy_from_user[(]|do_strnlen_user[(]'
evades='_user_live[(]|[(]safefetch_pause[)]'
pattern="$opens|$copies|$evades"

# Prints FILE:NAME for each (FILE for assembly), and 1 if its body names SafeFetch.
find_primitives() {
	# shellcheck disable=SC2016
	rg --no-ignore -l -g '*.[chS]' -g '!/{arch,tools,scripts,samples,Documentation}' -g '!/security/safefetch' \
		-g '!*_32.[chS]' -e "$pattern" . arch/x86 | sed 's|^\./||' | grep -v '^arch/x86/um/' | sort -u |
		xargs awk -v pattern="$pattern" '
			FNR == 1 { name = macro = ""; continued = 0 }
			/^[ \t]*(\/\*|\*[ \/]|\*$|\/\/)/ { next }
			{
				if (!continued)
					macro = ""
				continued = /\\$/
				if (match($0, /^# *define[ \t]+[A-Za-z0-9_]+/)) {
					macro = substr($0, RSTART, RLENGTH)
					sub(/.*[ \t]/, "", macro)
				} else if (match($0, /^SYSCALL_DEFINE[0-6]\([a-z0-9_]+/)) {
					name = "sys_" substr($0, 17, RLENGTH - 16)
				} else if (macro == "" && /^[A-Za-z_]/) {
					# The head of a function, a declaration or a label.
					if (match($0, /[A-Za-z0-9_]+\(/))
						name = substr($0, RSTART, RLENGTH - 1)
					next
				}
				here = FILENAME ~ /\.S$/ ? FILENAME : FILENAME ":" (macro != "" ? macro : name)
				if ($0 ~ pattern)
					found[here]
				if (/safefetch_(enabled|in_scope|active|may_replay|takes_##fn)\(/)
					hooked[here]
			}
			END { for (here in found) print here, (here in hooked) }'
}

cd "$tree"
find_primitives | sort | awk '
	function fail(message) { print "primitives: " message >"/dev/stderr"; failed = 1 }
	NR == FNR {
		if (/^[^#]/) {
			verdict[$1] = $2
			if ($2 !~ /^(hooked|inner|writes|exempt)$/ || NF < 3)
				fail($1 " needs a verdict and a reason")
		}
		next
	}
	!($1 in verdict) { fail($1 " may read user memory: hook it, or list it with a reason"); next }
	verdict[$1] == "hooked" && !$2 { fail($1 " is listed as hooked, and is not") }
	{ count[verdict[$1]]++; delete verdict[$1] }
	END {
		for (name in verdict)
			fail(name " is listed, and is gone")
		if (!failed)
			printf "primitives: %d hooked, %d inner, %d that only write, %d exempt\n",
				count["hooked"], count["inner"], count["writes"], count["exempt"]
		exit failed
	}' "$list" -
