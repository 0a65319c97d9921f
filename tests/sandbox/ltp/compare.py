#!/usr/bin/env python3
"""Run the Linux Test Project's system call tests natively and under `limen run`, and compare.

The tests run as an ordinary user: the caller, or `nobody` if that is root. The checkout is
only read. The build, the native results and each test's output stay in the work folder.
"""

import argparse
import contextlib
import fnmatch
import gzip
import itertools
import json
import os
import pwd
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
SYSCALLS = Path("testcases/kernel/syscalls")
REQUIRED_SHARE = 0.97
# LTP ends most tests itself after 30 seconds, times this.
SLOWNESS = int(os.environ.get("LTP_TIMEOUT_MUL", "1"))
DEADLINE = 180 * SLOWNESS
# A test is left out if its source has one of these.
LEFT_OUT = re.compile(
    r"""CVE                                      # It exercises a vulnerability.
    | \.taint_check | tst_fuzzy_sync             # It tries to crash the kernel.
    | \b[AP]F_(INET6?|PACKET|NETLINK|ALG|VSOCK|CAN|RDS)\b | tst_net | tst_netdevice
    | \.needs_(root|device|rofs|devfs|overlay|hugetlbfs|cgroup_ctrls)\b | tst_require_root
    | \.(mount_device|format_device|all_filesystems|hugepages|save_restore)\b
                                                 # It changes the machine.
    """,
    re.VERBOSE,
)
# These need a descriptor that is no queue, and take the root folder for it.
OPEN_THE_ROOT = ("mq_notify01", "mq_timedreceive01", "mq_timedsend01")
PASSED, HUNG, SKIPPED = "passed", "hung", "status 32"


@dataclass(frozen=True)
class Test:
    name: str
    command: list[str]


def read_list(name: str) -> dict[str, str]:
    """Maps each word of a list to the comment above it."""
    reasons, reason = {}, ""
    for line in (HERE / name).read_text().splitlines():
        if line.startswith("#"):
            reason = line.lstrip("# ")
        else:
            reasons.update(dict.fromkeys(line.split(), reason))
    return reasons


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def read_runtest(path: Path) -> list[Test]:
    lines = (shlex.split(line, comments=True) for line in path.read_text().splitlines())
    return [Test(words[0], words[1:]) for words in lines if words]


def select(checkout: Path) -> tuple[list[Test], list[Path]]:
    """Gives the tests to run, and the sources of their programs and of those that they start."""
    sources = {path.stem: path for path in (checkout / SYSCALLS).rglob("*.c")}
    cves = {test.command[0] for test in read_runtest(checkout / "runtest/cve")}
    excluded = read_list("excluded.txt")

    def is_wanted(program: str) -> bool:
        # A variant such as fcntl01_64 has no source: on x86-64 it is the same test again.
        return (
            program in sources
            and program not in cves
            and not matches(program, excluded)
            and not LEFT_OUT.search(sources[program].read_text(errors="replace"))
        )

    listed = read_runtest(checkout / "runtest/syscalls")
    tests = [test for test in listed if is_wanted(test.command[0])]
    programs = {test.command[0] for test in tests}
    folders = {sources[program].parent for program in programs}
    helpers = sources.keys() - {test.command[0] for test in listed}
    needed = [sources[name] for name in programs | helpers if sources[name].parent in folders]
    return tests, sorted(path.relative_to(checkout) for path in needed)


def build(checkout: Path, work: Path, sources: list[Path]) -> None:
    """Leaves the programs in `work/bin`."""
    tree = work / "tree"
    print(f"ltp: building in {tree}", flush=True)
    if not tree.exists():
        shutil.copytree(checkout, tree, symlinks=True, ignore=shutil.ignore_patterns(".git"))
    make = ["make", f"-j{os.cpu_count()}", "OPT_CFLAGS=", "DEBUG_CFLAGS=", "WCFLAGS=-w"]
    with (work / "build.log").open("w") as log:

        def step(*command: str) -> bool:
            return subprocess.call(command, cwd=tree, stdout=log, stderr=log) == 0

        is_configured = (tree / "include/mk/config.mk").exists() or (
            step("make", "autotools")
            and step("./configure", "CFLAGS=-O0", "--without-modules", "--disable-metadata")
        )
        if not (is_configured and step(*make, "-C", "lib", "libltp.a")):
            sys.exit(f"ltp: the build failed; see {log.name}")
        # Some sources are no programs. A test that is missing is reported later.
        for folder, paths in itertools.groupby(sources, lambda path: path.parent):
            step(*make, "--keep-going", "-C", str(folder), *(path.stem for path in paths))
    staged = work / "bin.new"
    staged.mkdir(exist_ok=True)
    for program in (tree / path.with_suffix("") for path in sources):
        if program.is_file():
            shutil.copy(program, staged)
    staged.rename(work / "bin")


def find_kernel_config(folder: Path) -> Path:
    """Copies the running kernel's configuration into the folder, if it can be found."""
    copy, in_proc = folder / "kernel-config", Path("/proc/config.gz")
    in_boot = Path(f"/boot/config-{os.uname().release}")
    if in_proc.exists():
        copy.write_bytes(gzip.decompress(in_proc.read_bytes()))
    elif in_boot.exists():
        shutil.copy(in_boot, copy)
    return copy


class Runner:
    """Runs tests from a folder that the ordinary user can reach, each in a folder of its own."""

    def __init__(self, stage: Path, work: Path, limen: Path, options: list[str]) -> None:
        stage.chmod(0o755)
        self.stage, self.logs = stage, work / "logs"
        self.logs.mkdir(exist_ok=True)
        self.bin = shutil.copytree(work / "bin", stage / "testcases/bin")
        self.limen = [shutil.copy(limen, stage), "run", *options]
        # Some tests look up the kernel's options. The copy is the same in both places.
        self.config = find_kernel_config(self.bin)
        self.user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def run(self, test: Test, place: str) -> str:
        log = self.logs / f"{test.name}.{place}"
        with tempfile.TemporaryDirectory(dir=self.stage) as folder:
            variables = {"PATH": f"{self.bin}:/usr/bin:/bin", "TMPDIR": folder}
            variables |= {"LTPROOT": str(self.stage), "KCONFIG_PATH": str(self.config)}
            variables["LTP_TIMEOUT_MUL"] = str(SLOWNESS)
            command = [str(self.bin / test.command[0]), *test.command[1:]]
            if place == "inside":
                grants = ["--ro", str(self.bin), "--rw", folder]
                grants += ["--ro", "/"] if test.name in OPEN_THE_ROOT else []
                passed_on = [f"--env={name}={value}" for name, value in variables.items()]
                command = [*self.limen, *grants, *passed_on, "--", *command]
            if self.user:
                os.chown(folder, self.user.pw_uid, self.user.pw_gid)
            status = self.wait(command, folder, variables, log)
        if status is None or b"Test timeouted" in log.read_bytes():
            return HUNG
        return PASSED if status == 0 else f"status {status}"

    def wait(self, command: list[str], folder: str, env: dict[str, str], log: Path) -> int | None:
        # The shell leads the session, since some tests expect not to.
        shell = ["sh", "-c", '"$@"; exit', "sh"]
        with log.open("wb") as output:
            child = subprocess.Popen(
                shell + command,
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                user=self.user and self.user.pw_uid,
                group=self.user and self.user.pw_gid,
                extra_groups=self.user and [],
            )
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(DEADLINE)
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        return None

    def run_all(self, tests: list[Test], place: str, jobs: int) -> dict[str, str]:
        print(f"ltp: running {len(tests)} tests {place}, {jobs} at a time", flush=True)
        with ThreadPoolExecutor(jobs) as pool:
            results = pool.map(lambda test: self.run(test, place), tests)
            return {test.name: result for test, result in zip(tests, results, strict=True)}


def judge(inside: dict[str, str], known: dict[str, str], is_whole: bool) -> bool:
    problems = 0
    for name, result in inside.items():
        if result == HUNG or (result != PASSED and name not in known):
            print(f"FAILED {name}: {result}")
            problems += 1
        elif result != PASSED:
            print(f"known  {name}: {known[name]}")
        elif name in known:
            print(f"passes {name}, though failures.txt lists it")
    passed = sum(result == PASSED for result in inside.values())
    share = passed / len(inside)
    print(f"ltp: {passed} of the {len(inside)} tests that pass natively pass inside ({share:.1%})")
    return problems == 0 and (share >= REQUIRED_SHARE or not is_whole)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkout", type=Path, help="of github.com/linux-test-project/ltp")
    add("names", nargs="*", metavar="NAME", help="run only these tests; * stands for any text")
    add("--work", type=Path, default=ROOT / "target/ltp", help="remove it to start afresh")
    add("--limen", type=Path, default=ROOT / "target/release/limen")
    add("--option", action="append", default=[], help="pass this to `limen run`")
    add("--jobs", type=int, default=4, help="tests at a time; most of them only sleep")
    add("--no-retry", action="store_true", help="do not repeat a failed test alone")
    arguments = parser.parse_intermixed_args()
    if not (arguments.checkout / "runtest/syscalls").is_file():
        parser.error(f"{arguments.checkout} is no checkout of LTP: it has no runtest/syscalls")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    checkout, known = arguments.checkout.resolve(), read_list("failures.txt")
    work = arguments.work.resolve() / (checkout / "VERSION").read_text().strip()
    work.mkdir(parents=True, exist_ok=True)
    tests, sources = select(checkout)
    if not (work / "bin").exists():
        build(checkout, work, sources)
    tests = [test for test in tests if matches(test.name, arguments.names or ["*"])]
    if missing := [test for test in tests if not (work / "bin" / test.command[0]).exists()]:
        print("ltp: not built here:", *(test.name for test in missing))
    tests = [test for test in tests if test not in missing]

    cache = work / "native.json"
    native = json.loads(cache.read_text()) if cache.exists() else {}
    with tempfile.TemporaryDirectory(prefix="limen-ltp.") as stage:
        runner = Runner(Path(stage), work, arguments.limen, arguments.option)
        new = [test for test in tests if test.name not in native]
        native |= runner.run_all(new, "natively", arguments.jobs)
        # Some tests measure time or pick keys, which their neighbours disturb.
        if not arguments.no_retry:
            failed = [test for test in new if native[test.name] not in (PASSED, SKIPPED)]
            native |= runner.run_all(failed, "natively", 1)
        cache.write_text(json.dumps(native, indent=0))
        tests = [test for test in tests if native[test.name] == PASSED]
        if not tests:
            sys.exit(f"ltp: none of the chosen tests passes natively; see {runner.logs}")
        inside = runner.run_all(tests, "inside", arguments.jobs)
        # A hang gets no second try.
        failed = [test for test in tests if inside[test.name] not in (PASSED, HUNG)]
        if not arguments.no_retry:
            inside |= runner.run_all([test for test in failed if test.name not in known], "inside", 1)
    print(f"ltp: the output of each test is in {runner.logs}")
    return 0 if judge(inside, known, not arguments.names) else 1


if __name__ == "__main__":
    sys.exit(main())
