#!/usr/bin/env python3
"""Package the Limen kernel, install it on a Debian disk, boot that, and test the system.

Each stage keeps its results and logs in a folder of its name. One that has passed is not run
again until its inputs change, so an interrupted run goes on where it stopped.
"""

import argparse
import difflib
import json
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import build
import ltp
from build import HERE, KERNEL, ROOT, cached, call, digest
from machine import (
    FEATURES,
    HOST,
    Machine,
    SharedMachines,
    TestError,
    boot,
    has_kvm,
    in_guest,
    script,
)

# The guest tests change sysctls, so they come last.
STAGES = ("kernel", "disk", "boot", "services", "writes", "selftests", "ltp", "guest-tests")


class System:
    """Has a method for each stage, which returns a line about what held."""

    def __init__(self, machines: SharedMachines, limen: Path, checkout: Path | None) -> None:
        self.machines, self.limen, self.checkout = machines, limen, checkout
        self.work, self.image = machines.work, machines.work / "disk"

    def test(self, stage: str, inputs: list[Path], body: Callable[[Path], str]) -> str:
        out = self.work / stage
        return cached(out, digest(self.made_image(), *inputs), lambda: body(out))

    def made_image(self) -> Path:
        if not (stamp := self.image / "done").exists():
            raise TestError("there is no disk: run the stages kernel and disk first")
        return stamp

    def kernel(self) -> str:
        return build.kernel(self.work / "kernel", self.limen)

    def disk(self) -> str:
        if not (package := self.work / "kernel/linux-image.deb").exists():
            raise TestError("there is no package: run the stage kernel first")
        return build.disk(self.image, self.work / "base", package)

    def boot(self) -> str:
        def body(out: Path) -> str:
            with self.machines.use("on", out) as machine:
                machine.run(out / "system.log", script("system.sh"))
            return "systemd reaches its target, and modules, KVM, AppArmor and the four features are on"

        return self.test("boot", [HERE / "guest/system.sh"], body)

    def services(self) -> str:
        examples = ROOT / "examples/systemd"

        def body(out: Path) -> str:
            package = Path(call(ROOT / "tools/packaging/deb.sh", self.limen.parent, out).strip())
            # With SMAP, QEMU 7.2 takes the sandbox's iret for the kernel's and crashes the guest.
            with boot(self.work, "services", smap=False) as machine:
                machine.run(out / "services.log", script("services.sh"), in_guest(package), in_guest(examples))
            return "the package installs, the routines load, and Redis and nginx serve, restart or reload, and stop"

        return self.test("services", [HERE / "guest/services.sh", self.limen, examples, ROOT / "tools/packaging"], body)

    def writes(self) -> str:
        def body(out: Path) -> str:
            call("cc", "-O2", "-Wall", "-Werror", "-pthread", HERE / "writes.c", "-o", out / "writes")
            results = []
            for features in FEATURES:
                with self.machines.use(features, out) as machine:
                    program = machine.writable(out / "writes")
                    output = machine.run(out / f"{features}.log", script("writes.sh"), program)
                results.append(output.splitlines())
            if changes := list(difflib.unified_diff(*results, "off", "on", lineterm="", n=0)):
                raise TestError("SafeFetch changes the results:\n" + "\n".join(changes))
            return f"{len(results[0])} writes on ext4, XFS and btrfs end the same with SafeFetch off and on"

        return self.test("writes", [HERE / "guest/writes.sh", HERE / "writes.c"], body)

    def selftests(self) -> str:
        sources, built = KERNEL / "overlay/tools/testing/selftests", ROOT / "target/selftests"

        def body(out: Path) -> str:
            call(KERNEL / "kernel.sh", "selftests", built)
            output, failures = "", []
            for number, (parameters, suites) in enumerate(selftest_boots(sources).items(), 1):
                # Debian has x32 switched off, and some tests make its calls.
                with boot(self.work, f"selftests-{number}", f"syscall.x32=y {parameters}") as machine:
                    for suite, pattern in suites:
                        command = [script("selftests.sh"), in_guest(built / suite), pattern]
                        output += attempt(machine, failures, out / f"{number}-{suite}.log", *command)
            if failures:
                raise TestError("\n".join(failures))
            results = re.findall(r"^ok \d+ .*", output, re.MULTILINE)
            skipped = sum("# SKIP" in line for line in results)
            return f"{len(results) - skipped} pass and {skipped} are skipped"

        return self.test("selftests", [HERE / "guest/selftests.sh", sources], body)

    def guest_tests(self) -> str:
        programs = rust_tests()

        def body(out: Path) -> str:
            output, failures = "", []
            with self.machines.use("on", out) as machine:
                for program, folder in programs.items():
                    command = [*among_host_files(folder), program, "--ignored", "guest_"]
                    output += attempt(machine, failures, out / f"{program.name}.log", *command)
            if failures:
                raise TestError("\n".join(failures))
            return f"{sum(map(int, re.findall(r'test result: ok. ([0-9]+) passed', output)))} pass"

        return self.test("guest-tests", [self.limen, *programs], body)

    def ltp(self) -> str:
        if not self.checkout:
            return "skipped; name a checkout of the Linux Test Project with LTP=DIR"
        tests, programs = ltp.prepare(self.checkout, ROOT / "target/ltp")
        inputs = [HERE / "guest/ltp.sh", self.checkout / "VERSION"]
        # This stage is long, so the results of single tests are kept too.
        results = self.work / "ltp-results"
        cached(results, digest(self.made_image(), *inputs), lambda: "begun")
        return self.test("ltp", inputs, lambda _: ltp.run(self.machines, results, tests, programs))


def attempt(machine: Machine, failures: list[str], log: Path, *command: str | Path) -> str:
    """Runs a command, and notes its failure so that the next one can still run."""
    try:
        return machine.run(log, *command)
    except TestError as error:
        failures.append(str(error))
        return ""


def selftest_boots(sources: Path) -> dict[str, list[tuple[str, str]]]:
    """Maps kernel parameters to suites and patterns. kernel/selftest.sh describes the files `boots`."""
    boots = defaultdict(list)
    for suite in sorted(sources.iterdir()):
        for line in (suite / "boots").read_text().splitlines() if (suite / "boots").exists() else ["."]:
            if line and not line.startswith("#"):
                pattern, _, parameters = line.partition(" ")
                boots[parameters].append((suite.name, pattern))
    return boots


def rust_tests() -> dict[Path, Path]:
    """Maps each program that has guest tests to the folder of its package."""
    cargo = ["cargo", "test", "--release", "--locked", "--workspace", "--tests", "--no-run"]
    messages = map(json.loads, call(*cargo, "--message-format=json-render-diagnostics").splitlines())
    programs = {
        Path(message["executable"]): Path(message["manifest_path"]).parent
        for message in messages
        if message.get("executable") and message["profile"]["test"]
    }
    listing = ["--list", "--ignored", "--format=terse", "guest_"]
    return {program: programs[program] for program in sorted(programs) if call(program, *listing)}


def among_host_files(folder: Path) -> list[str]:
    """The start of a command that sees the host's files, as under `limen vm`: tests use its compilers."""
    properties = [f"RootDirectory={HOST}", "MountAPIVFS=yes", "TemporaryFileSystem=/tmp:mode=1777"]
    properties += [f"WorkingDirectory={folder}", "IgnoreSIGPIPE=no"]
    variables = [f"PATH={os.environ['PATH']}", f"LIMEN_VM={'kvm' if has_kvm() else 'tcg'}"]
    options = [f"--property={it}" for it in properties] + [f"--setenv={it}" for it in variables]
    return ["systemd-run", "--quiet", "--wait", "--pipe", "--collect", *options, "env"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"run only these, of {', '.join(STAGES)}")
    add("--ltp", type=Path, metavar="DIR", help="a checkout of github.com/linux-test-project/ltp")
    add("--work", type=Path, default=ROOT / "target/system", help="remove it to start afresh")
    add("--limen", type=Path, default=ROOT / "target/release/limen")
    arguments = parser.parse_intermixed_args()
    if unknown := [stage for stage in arguments.stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; the stages are {', '.join(STAGES)}")
    if arguments.ltp and not (arguments.ltp / "runtest/syscalls").is_file():
        parser.error(f"{arguments.ltp} is no checkout of LTP: it has no runtest/syscalls")
    return arguments


def run_stages(system: System, stages: list[str]) -> list[str]:
    """Returns those that have failed."""
    failed = []
    for stage in stages:
        print(f"system: {stage} ...", flush=True)
        start = time.monotonic()
        try:
            summary = getattr(system, stage.replace("-", "_"))()
        except TestError as error:
            summary = f"FAILED: {error}"
            failed.append(stage)
        print(f"system: {stage}, {time.monotonic() - start:.0f} s: {summary}", flush=True)
        if failed and stage in ("kernel", "disk"):
            break
    return failed


def main() -> None:
    arguments = parse_arguments()
    stages = [stage for stage in STAGES if stage in (arguments.stages or STAGES)]
    checkout = arguments.ltp and arguments.ltp.resolve()
    try:
        with SharedMachines(arguments.work.resolve()) as machines:
            if failed := run_stages(System(machines, arguments.limen.resolve(), checkout), stages):
                raise TestError(f"these stages failed: {', '.join(failed)}")
    except TestError as error:
        sys.exit(f"system: {error}")


if __name__ == "__main__":
    main()
