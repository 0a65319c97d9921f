"""Find, in all of Linux, the code whose meaning SafeFetch could change.

usage: survey.py TREE LIST

polls   A function fetches from the same address again, in a loop or after a wait. It may be
        waiting for that memory to change.
stores  A function stores to an address and then fetches from it. It may expect what it stored.
kernel  An accessor that does not check its address gets one that may be the kernel's.

Each finding must be in LIST, with a verdict and a reason.
"""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from csource import USER, Call, Function, Value, definitions, parse_function, plain

# The primitives, and which argument is the address. An iov_iter advances by itself.
CHECKED = {
    "get_user": 1, "get_user_inline": 1, "get_user_live": 1, "copy_from_user": 1,
    "_copy_from_user": 1, "strncpy_from_user": 1, "copy_struct_from_user": 2, "strnlen_user": 0,
    "check_zeroed_user": 0, "csum_and_copy_from_user": 0, "copy_from_user_flushcache": 1,
    "copy_from_user_inatomic_nontemporal": 1,
}
UNCHECKED = {
    "__get_user": 1, "unsafe_get_user": 1, "unsafe_get_user_live": 1, "__copy_from_user": 1,
    "__copy_from_user_inatomic": 1, "raw_copy_from_user": 1,
}
STORES = {"put_user": 1, "__put_user": 1, "unsafe_put_user": 1, "copy_to_user": 0, "__copy_to_user": 0}
# How many functions may lie between a loop and the primitive.
DEPTH = 2

WAIT = re.compile(
    r"(io_)?schedule(_timeout\w*|_hrtimeout\w*)?|_*s?wait_\w+|\w+_wait(_\w+)?|\w*poll_timeout\w*"
    r"|[mfs]sleep\w*|usleep_range\w*|[mun]delay|cpu_relax|cond_resched|yield|down(_\w*able)?"
)
CHECK = re.compile(r"access_ok|user_\w*access_begin|scoped_user_|mask_user_address")
CAST_TO_USER = re.compile(rf"\([^()]*{USER}[^()]*\*\s*\)|u64_to_user_ptr")
CASE = re.compile(r"\bcase\b|\bdefault:")
BRANCH = re.compile(rf"{CASE.pattern}|\belse\b")
CALLED = re.compile(r"\w+(?=\s*[(,])")
VERDICTS = {"polls": {"live", "replay"}, "stores": {"live", "replay"}, "kernel": {"kernel", "user"}}
SEARCH = [
    "rg", "--no-ignore", "-lF", "-f-", "-g*.[ch]", "-g!/arch/x86/um", "-g!/security/safefetch",
    "-g!/{arch,tools,scripts,samples,Documentation}", "-g!asic_reg", ".", "arch/x86",
]


@dataclass(frozen=True)
class Fetcher:
    """What a call of some function reads."""

    params: frozenset[int]  # the arguments that decide the address
    live: bool  # it bypasses the cache
    unchecked: bool


@dataclass(frozen=True)
class Fetch:
    call: Call
    address: list[Value]
    live: bool
    unchecked: bool


def related(a: str, b: str) -> bool:
    """Whether a store to one path can change the other."""
    return f"{a}.".startswith(f"{b}.") or f"{b}.".startswith(f"{a}.")


def depends(value: Value, paths: Iterable[str]) -> bool:
    return any(related(used, path) for path in paths for used in value.paths)


def changing(function: Function, span: range) -> set[str]:
    """The paths that may have another value each time through `span`."""
    stores = [store for store in function.stores if store.at in span]
    paths: set[str] = set()
    while more := {
        s.path for s in stores
        if s.path not in paths
        and (s.value is None or s.value.opaque or depends(s.value, paths | {s.path}))
    }:
        paths |= more
    return paths


def crosses(function: Function, span: range, words: re.Pattern[str]) -> bool:
    return bool(words.search(function.text, span.start, span.stop))


def origins(function: Function, address: list[Value]) -> list[Value]:
    """The address, and each value that was assigned to a variable in it."""
    values = list(address)
    for value in values:
        for store in function.stores:
            if store.value and store.value not in values and store.path in value.paths:
                values.append(store.value)
    return values


class Survey:
    def __init__(self, tree: Path) -> None:
        self.tree = tree
        # By file and name. Those that any file can call have no file.
        self.fetchers: dict[tuple[str, str], Fetcher] = {
            ("", name): Fetcher(frozenset([index]), name.endswith("_live"), name in UNCHECKED)
            for name, index in (CHECKED | UNCHECKED).items()
        }
        self.unparsed: dict[str, list[tuple[str, bool, set[str]]]] = {}
        self.functions: list[Function] = []

        self.parse_callers(set(self.fetchers))
        for _ in range(DEPTH):
            known = set(self.fetchers)
            for function, fetcher in [(f, self.summarise(f)) for f in self.functions]:
                shared = not function.is_local or function.file.endswith(".h")
                if fetcher:
                    self.fetchers.setdefault(("" if shared else function.file, function.name), fetcher)
            self.parse_callers(set(self.fetchers) - known)

    def parse_callers(self, fetchers: set[tuple[str, str]]) -> None:
        names: dict[str, set[str]] = defaultdict(set)
        for file, name in fetchers:
            names[file].add(name)
        shared = names[""]
        calls = "\n".join(f"{name}(" for name in shared)
        found = subprocess.run(SEARCH, input=calls, cwd=self.tree, text=True,
                               stdout=subprocess.PIPE, check=True).stdout if shared else ""
        for file in sorted({name.removeprefix("./") for name in found.split()} | set(names) - {""}):
            if file not in self.unparsed:
                source = (self.tree / file).read_text(encoding="ascii", errors="ignore")
                self.unparsed[file] = [(text, local, set(CALLED.findall(text)))
                                       for text, local in definitions(source)]
            rest = []
            for text, local, called in self.unparsed[file]:
                if called.isdisjoint(shared) and called.isdisjoint(names[file]):
                    rest.append((text, local, called))
                elif function := parse_function(file, plain(text), local):
                    self.functions.append(function)
            self.unparsed[file] = rest

    def fetches(self, function: Function) -> Iterator[Fetch]:
        paused = "safefetch_pause" in function.text
        checks = bool(CHECK.search(function.text))
        for call in function.calls:
            fetcher = self.fetchers.get((function.file, call.name)) or self.fetchers.get(("", call.name))
            if fetcher and max(fetcher.params) < len(call.args):
                address = [call.args[index] for index in sorted(fetcher.params)]
                yield Fetch(call, address, fetcher.live or paused, fetcher.unchecked and not checks)

    def summarise(self, function: Function) -> Fetcher | None:
        """A function is a fetcher if the same arguments make it read the same address."""
        stepped = {store.path for store in function.stores if store.value is None}
        params, fetches = set(), []
        for fetch in self.fetches(function):
            paths = {path for value in origins(function, fetch.address) for path in value.paths}
            # A cursor that it moves, in a structure of its caller's.
            if any("." in path and path.partition(".")[0] in function.params for path in paths & stepped):
                continue
            roots = {path.partition(".")[0] for path in paths}
            if used := {index for index, name in enumerate(function.params) if name in roots}:
                params |= used
                fetches.append(fetch)
        if not fetches:
            return None
        return Fetcher(frozenset(params), all(f.live for f in fetches), any(f.unchecked for f in fetches))

    def polls(self, function: Function) -> Iterator[Fetch]:
        fetches = list(self.fetches(function))
        waits = [call.at for call in function.calls if WAIT.fullmatch(call.name)]
        for index, fetch in enumerate(fetches):
            spans = [loop for loop in function.loops if fetch.call.at in loop]
            spans += [range(first.call.at, fetch.call.at) for first in fetches[:index]
                      if first.address == fetch.address
                      and any(first.call.at < at < fetch.call.at for at in waits)
                      and not crosses(function, range(first.call.at, fetch.call.at), CASE)]
            for span in spans:
                paths = changing(function, span)
                if not any(value.opaque or depends(value, paths) for value in fetch.address):
                    yield fetch
                    break

    def stores(self, function: Function) -> Iterator[Fetch]:
        stores = [(call.at, call.args[STORES[call.name]]) for call in function.calls
                  if call.name in STORES and len(call.args) > 1]
        for fetch in self.fetches(function):
            for at, address in stores:
                span = range(at, fetch.call.at)
                if (span and [address] == fetch.address and not crosses(function, span, BRANCH)
                        and not depends(address, changing(function, span))):
                    yield fetch

    def kernel(self, function: Function) -> Iterator[Fetch]:
        """Nobody has checked the address, and it was not a user pointer all along."""
        for fetch in self.fetches(function):
            values = origins(function, fetch.address)
            if fetch.unchecked and (
                any(CAST_TO_USER.search(value.text) for value in values)
                or (fetch.call.name in UNCHECKED and not is_from_user(function, values))
            ):
                yield fetch

    def findings(self) -> dict[tuple[str, str], bool]:
        """For each kind and place, whether all its fetches are live."""
        found: dict[tuple[str, str], bool] = {}
        for function in self.functions:
            for kind, find in (("polls", self.polls), ("stores", self.stores), ("kernel", self.kernel)):
                for fetch in find(function):
                    key = kind, f"{function.file}:{function.name}"
                    found[key] = found.get(key, True) and fetch.live
        return found


def is_from_user(function: Function, values: list[Value]) -> bool:
    """Whether one of the variables is declared as a user pointer. A macro's are its caller's."""
    roots = {path.partition(".")[0] for value in values for path in value.paths}
    return any(re.search(rf"{USER}[\s*]+{root}\b|\bint {root}[,)]", function.text) for root in roots)


def compare(found: dict[tuple[str, str], bool], listing: str) -> Iterator[str]:
    """What is wrong with the list."""
    listed = set()
    for line in listing.splitlines():
        if not line.strip() or line.startswith("#"):
            continue
        kind, place, verdict, reason = [*line.split(maxsplit=3), "", "", ""][:4]
        listed.add((kind, place))
        if verdict not in VERDICTS.get(kind, ()) or not reason:
            yield f"this line needs a kind, a place, a verdict and a reason: {line}"
        elif (kind, place) not in found:
            yield f"{place} is listed under '{kind}', and was not found"
        elif verdict == "live" and not found[kind, place]:
            yield f"{place} must see live memory, and does not bypass the cache"
    for kind, place in sorted(found.keys() - listed):
        yield f"read this, and list it with a verdict: {kind} {place}"


def main() -> int:
    if len(sys.argv) != 3:
        print(__doc__, file=sys.stderr)
        return 2
    survey = Survey(Path(sys.argv[1]))
    found = survey.findings()
    problems = list(compare(found, Path(sys.argv[2]).read_text()))
    for problem in problems:
        print(f"survey: {problem}", file=sys.stderr)
    print(f"survey: {len(found)} findings in {len(survey.functions)} functions that fetch")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
