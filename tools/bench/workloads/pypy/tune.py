"""Serve a workload's requests under PyPy, with its JIT tuned in one of several ways.

usage: tune.py LIBLIMEN MODEL WORKLOAD TUNING REQUESTS

TUNING is "fixed:LEVEL", or "REWARD:BATCH" for a predictor that gets its updates BATCH at a time.
With the REWARD "gross" it is judged by all the time taken, and with "net" by all but compiling.
The model is read from the file MODEL if that exists, and is saved there afterwards.
Prints the nanoseconds taken, the mean level, and a checksum of the responses, as JSON.
"""

from __future__ import annotations

import json
import os
import sys
import time
import zlib
from collections.abc import Callable

import cffi
import pypyjit
from sites import SITES, Site

# The counts after which PyPy compiles a loop, a function and a side exit.
THRESHOLDS = ("threshold", "function_threshold", "trace_eagerness")
# Level 0 has PyPy's defaults. Each level up divides the thresholds by this, and is more eager.
FACTOR = 4
MAX_LEVEL = 2
# The requests between two decisions.
WINDOW = 16

DECLARATIONS = """
    int limen_predictor_open(void *options, void **model);
    int limen_predictor_predict(void *model, uint64_t *features, size_t count, int64_t *score);
    int limen_predictor_update(void *model, uint64_t *features, size_t count, bool yes);
    int limen_predictor_load(void *model, const char *file);
    int limen_predictor_save(void *model, const char *file);
"""


def check(status: int) -> None:
    if status < 0:
        raise OSError(-status, os.strerror(-status))


class Model:
    """Limen's predictor, through its C library."""

    def __init__(self, library: str, file: str) -> None:
        ffi = cffi.FFI()
        ffi.cdef(DECLARATIONS)
        self.lib, self.file = ffi.dlopen(library), os.fsencode(file)
        self.score = ffi.new("int64_t *")
        handle = ffi.new("void **")
        check(self.lib.limen_predictor_open(ffi.NULL, handle))
        self.handle = handle[0]
        if os.path.exists(file):
            check(self.lib.limen_predictor_load(self.handle, self.file))

    def predict(self, features: list[int]) -> bool:
        check(self.lib.limen_predictor_predict(self.handle, features, len(features), self.score))
        return self.score[0] >= 0

    def update(self, features: list[int], yes: bool) -> None:
        check(self.lib.limen_predictor_update(self.handle, features, len(features), yes))

    def save(self) -> None:
        check(self.lib.limen_predictor_save(self.handle, self.file))


def net_time() -> float:
    """A clock that stands still while the JIT works, whose cost comes at once and its gain later."""
    return time.perf_counter() - sum(pypyjit.get_stats_snapshot().counter_times.values())


CLOCKS: dict[str, Callable[[], float]] = {"gross": time.perf_counter, "net": net_time}


class Fixed:
    """Keeps the JIT at one level."""

    def __init__(self, level: int) -> None:
        self.level = 0
        self.move_to(level)

    def move_to(self, level: int) -> None:
        if level != self.level:
            self.level = level
            scale = FACTOR**-level
            pypyjit.set_param(**{name: int(pypyjit.defaults[name] * scale) for name in THRESHOLDS})

    def served(self, requests: int) -> None:
        """Is told that so many requests have been served."""


class Tuner(Fixed):
    """Before each window of requests, asks the model whether to go a level up or a level down.

    The answer was right if that window then takes less time than the one before it.
    """

    def __init__(self, model: Model, clock: Callable[[], float], batch: int) -> None:
        super().__init__(0)
        self.model, self.clock, self.batch = model, clock, batch
        self.held: list[tuple[list[int], bool]] = []
        self.features: list[int] = []
        self.went_up = False
        self.last_took = 0.0
        self.started = self.clock()

    def served(self, requests: int) -> None:
        if requests % WINDOW:
            return
        took = self.clock() - self.started
        was_faster, self.last_took = took < self.last_took, took
        if self.features:
            self.learn(self.went_up == was_faster)
        self.features = [self.level + MAX_LEVEL, requests.bit_length(), int(was_faster)]
        self.went_up = self.model.predict(self.features)
        level = self.level + (1 if self.went_up else -1)
        self.move_to(max(-MAX_LEVEL, min(level, MAX_LEVEL)))
        self.started = self.clock()

    def learn(self, up_was_right: bool) -> None:
        self.held.append((self.features, up_was_right))
        if len(self.held) == self.batch:
            for features, yes in self.held:
                self.model.update(features, yes)
            self.held.clear()


def serve(site: Site, tuning: Fixed, requests: int) -> dict[str, float]:
    checksum = levels = 0
    start = time.perf_counter_ns()
    for request in range(requests):
        checksum = zlib.crc32(site(request), checksum)
        tuning.served(request + 1)
        levels += tuning.level
    took = time.perf_counter_ns() - start
    return {"ns": took, "level": levels / requests, "checksum": checksum}


def main() -> None:
    library, file, workload, how, requests = sys.argv[1:]
    kind, number = how.split(":")
    # Every variant opens the model, so that all start with the same heap and the same warm code.
    model = Model(library, file)
    site = SITES[workload]()
    tuning = Fixed(int(number)) if kind == "fixed" else Tuner(model, CLOCKS[kind], int(number))
    print(json.dumps(serve(site, tuning, int(requests))))
    model.save()


if __name__ == "__main__":
    main()
