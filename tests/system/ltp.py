"""Runs the Linux Test Project's system call tests with Limen's features off and on, and compares."""

import shlex
import sys
from pathlib import Path

from machine import FEATURES, SharedMachines, TestError, in_guest, script

sys.path.append(str(Path(__file__).resolve().parents[1] / "sandbox/ltp"))
import compare

# Most tests only sleep.
JOBS = 4
# A test that measures time can fail on either side. One that differs is run again, alone.
RETRIES = 3
PASSED, NOT_APPLICABLE = 0, 32


def prepare(checkout: Path, work: Path) -> tuple[list[compare.Test], Path]:
    """Gives the tests that `make ltp` runs, and the folder of their programs."""
    work /= (checkout / "VERSION").read_text().strip()
    work.mkdir(parents=True, exist_ok=True)
    tests, sources = compare.select(checkout)
    if not (work / "bin").exists():
        compare.build(checkout, work, sources)
    return [test for test in tests if (work / "bin" / test.command[0]).exists()], work / "bin"


class Side:
    """The results with the features off, or with them on. They outlast an interrupted run."""

    def __init__(self, name: str, machines: SharedMachines, out: Path, programs: Path) -> None:
        self.name, self.machines, self.out, self.programs = name, machines, out, programs
        self.results = out / name
        self.results.mkdir(exist_ok=True)

    def status(self, test: compare.Test) -> int | None:
        file = self.results / f"{test.name}.status"
        return int(text) if file.exists() and (text := file.read_text()) else None

    def run(self, tests: list[compare.Test], jobs: int) -> None:
        if not tests:
            return
        listing = self.out / f"{self.name}.list"
        listing.write_text("".join(shlex.join([test.name, *test.command]) + "\n" for test in tests))
        with self.machines.use(self.name, self.out) as machine:
            paths = [in_guest(self.programs), machine.writable(listing), machine.writable(self.results)]
            machine.run(self.out / f"{self.name}.log", script("ltp.sh"), *paths, str(jobs))


def run(machines: SharedMachines, out: Path, tests: list[compare.Test], programs: Path) -> str:
    off, on = sides = [Side(name, machines, out, programs) for name in FEATURES]
    for side in sides:
        side.run([test for test in tests if side.status(test) is None], JOBS)

    def differing() -> list[compare.Test]:
        return [test for test in tests if off.status(test) != on.status(test)]

    repeated = differing()
    for side in sides * RETRIES:
        # Only a side on which the test has not passed tries again.
        side.run([test for test in differing() if side.status(test) != PASSED], 1)
    if differing():
        lines = (f"{test.name}: status {off.status(test)} off, {on.status(test)} on" for test in differing())
        raise TestError(f"the features change these results; see {out}:\n" + "\n".join(lines))

    statuses = [on.status(test) for test in tests]
    passed, skipped = statuses.count(PASSED), statuses.count(NOT_APPLICABLE)
    if passed < len(tests) / 2:
        raise TestError(f"only {passed} of {len(tests)} tests pass on either side; see {out}")
    return (
        f"{len(tests)} tests end the same off and on, {len(repeated)} of them at a later try:"
        f" {passed} pass, {skipped} do not apply and {len(tests) - passed - skipped} fail"
    )
