"""Run a module of CPython's tests, and append a line for each test to a file.

usage: outcomes.py MODULE FILE

A line has the test's name and, once it has ended, its outcome. Tests that the file
names already are left out, so another run goes on after a crash or a hang.
"""

import importlib
import os
import sys
import unittest
from collections.abc import Iterator

module, file = sys.argv[1], os.path.abspath(sys.argv[2])


def note(text: str) -> None:
    with open(file, "a", encoding="utf-8") as out:
        out.write(text)


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from cases(test)
        else:
            yield test


class Result(unittest.TestResult):
    def startTest(self, test: unittest.TestCase) -> None:
        self.errors, self.failures, self.skipped = [], [], []
        note(f"\n{test.id()} ")

    def stopTest(self, test: unittest.TestCase) -> None:
        for _, text in self.errors + self.failures + self.skipped:
            print(test.id(), text, file=sys.stderr, flush=True)
        if self.errors or self.failures:
            text = (self.errors + self.failures)[0][1]
            note(f"failed: {text.strip().splitlines()[-1]:.200}")
        elif self.skipped:
            note(f"skipped: {self.skipped[0][1]!r:.200}")
        else:
            note("passed")


# Unless this is a list, the tests take it that they may use the internet.
vars(importlib.import_module("test.support"))["use_resources"] = []
with open(file, encoding="utf-8") as lines:
    done = {line.split(" ")[0] for line in lines}
tests = cases(unittest.defaultTestLoader.loadTestsFromName(f"test.{module}"))
# No network namespace holds the sockets to a virtual machine's host.
chosen = [test for test in tests if test.id() not in done and "VSOCK" not in test.id()]
unittest.TestSuite(chosen).run(Result())
