# Compares two files of outcomes.awk, 7.3's and ours. For each difference it prints, with tabs
# between: the mode, the change, the test's name, and the two refusals.
#
# In the mode "forced" only privileged tests count, and logs and code differ by design.

function differs(change) { print mode, change, $1, "7.3: " old[7], "now: " $7 }
function newly_fails(check) { return index($6, check) && !index(old[6], check) }

BEGIN { FS = OFS = "\t" }
# may_goto ends a loop after a quarter of a second, which this one can take in an emulator.
$1 == "verifier_iterating_callbacks/cond_break1" { $2 = "pass"; $6 = "-" }
mode == "forced" && $1 ~ /@unpriv/ { next }
FILENAME == ARGV[1] { before[$1] = $0; next }
!($1 in before) { split("", old); differs("new"); next }

{
	split(before[$1], old)
	delete before[$1]
	if ($3 != old[3])
		differs($3 == "-" ? "not-loaded" : $3)
	else if (newly_fails("result"))
		differs("result")
	else if ($5 != old[5])
		differs("not-run")
	else if (old[4] > 0 && $4 == 0)
		differs("no-barrier")
	else if (mode == "forced")
		next
	else if (newly_fails("code"))
		differs("code")
	else if (newly_fails("log"))
		differs($3 == "refused" ? "message" : "log")
	else if ($2 != old[2] || $6 != old[6])
		differs($2)
}

END {
	for (name in before)
		print mode, "missing", name
}
