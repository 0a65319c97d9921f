# Turns the output of test_verifier and runner.c into one line for each test, with tabs between:
# name, status, verdict, barriers, whether it ran, the checks that failed, the verifier's refusal.

function finish() {
	if (name == "")
		return
	if (++seen[name] > 1)
		name = name " (" seen[name] ")"
	print name, status, verdict, barriers, ran, (failed == "" ? "-" : substr(failed, 2)), refusal
}

function start(next_name) {
	finish()
	name = next_name
	status = "pass"
	verdict = ran = "-"
	failed = refusal = ""
	barriers = 0
}

function fail(check) {
	status = "fail"
	if (!index(failed, check))
		failed = failed "," check
}

BEGIN { OFS = "\t" }

/^@test / {
	in_runner = 1
	start(substr($0, 7))
	next
}

# test_verifier numbers its tests, and the numbers move from one release to the next.
!in_runner && /^#[0-9]+\/[pu] / {
	title = substr($0, length($1) + 2)
	sub(/ ((SKIP|FAIL|Failed|libbpf:).*)?$/, "", title)
	start("test_verifier/" title ($1 ~ /u$/ ? " @unpriv" : ""))
}

/^Summary: / { start("") }
/^@loads / { verdict = "loads"; barriers += $2; refusal = "" }
/^@refused / { verdict = "refused"; refusal = substr($0, 10) }
/^@runs$/ { ran = "ran" }
/^@skip$/ || (!in_runner && /(^| )SKIP( \(|$)/) { if (status == "pass") status = "skip" }
/^@fail$/ || (!in_runner && /(^| )FAIL/) { status = "fail" }

# test_loader.c prints the text that it searched after the complaint.
/:FAIL:[0-9]+ expect_msg$/ { searched = 1; next }
searched && /^(VERIFIER LOG|XLATED|STDOUT|STDERR):$/ {
	fail(/^VERIFIER/ ? "log" : /^XLATED/ ? "code" : "result")
	searched = 0
}
/^Unexpected (error message|insn_processed|verifier log)/ { fail("log") }
/^FAIL: .* subsequence of instructions/ { fail("code") }
/Unexpected retval|FAIL retval|Unexpected bpf_prog_test_run error/ { fail("result") }

END { finish() }
