"""Makes seeded random calls in the working directory, and prints each with its result.

usage: operations.py SEED COUNT [links]
"""

import ctypes
import errno
import os
import random
import stat
import sys
from collections.abc import Callable

NAMES = ["a", "b", "c", "d"]
RENAMES = {"rename", "noreplace", "exchange", "descriptor"}
AT_FDCWD = -100
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
LIBC = ctypes.CDLL(None, use_errno=True)
rng = random.Random(sys.argv[1])


def path() -> str:
    """Mostly a name in a folder that exists."""
    names = [rng.choice(NAMES)]
    while len(names) < 4 and rng.random() < (0.7 if os.path.isdir("/".join(names)) else 0.03):
        names.append(rng.choice(NAMES))
    return "/".join(names) + rng.choice([""] * 30 + ["/", "/."])


def write(name: str, flags: int) -> None:
    file = os.open(name, os.O_WRONLY | flags, 0o644)
    os.write(file, b"%d\n" % rng.getrandbits(32))
    os.close(file)


def read(name: str) -> bytes:
    with open(name, "rb") as file:
        return file.read()


def describe(name: str) -> tuple[str, int]:
    status = os.lstat(name)
    return stat.filemode(status.st_mode), 0 if stat.S_ISDIR(status.st_mode) else status.st_size


def rename(old: str, new: str, flags: int) -> None:
    if LIBC.renameat2(AT_FDCWD, old.encode(), AT_FDCWD, new.encode(), flags):
        raise OSError(ctypes.get_errno(), old)


def chmod(name: str) -> None:
    modes = [0o755, 0o700, 0o750] if os.path.isdir(name) else [0o644, 0o755, 0o600, 0o444]
    os.chmod(name, rng.choice(modes))


def remove_tree(name: str) -> None:
    if not stat.S_ISDIR(os.lstat(name).st_mode):
        return os.unlink(name)
    for entry in sorted(os.listdir(name)):
        remove_tree(f"{name}/{entry}")
    return os.rmdir(name)


def through_folder(name: str, other: str) -> list[str]:
    """A folder's descriptor shows what is done by path after it was opened."""
    moves = rng.random() < 0.3
    if moves:
        # In an overlay, only a descriptor of a folder that has been copied follows it.
        os.utime(name)
    folder = os.open(name, os.O_DIRECTORY)
    try:
        write(f"{name}/{rng.choice(NAMES)}", os.O_CREAT | os.O_APPEND)
        if moves:
            os.rename(name, other)
        os.unlink(rng.choice(NAMES), dir_fd=folder)
        return sorted(os.listdir(folder))
    finally:
        os.close(folder)


CALLS: dict[str, tuple[int, Callable[[str, str], object]]] = {
    "create": (6, lambda a, _: write(a, os.O_CREAT | os.O_TRUNC)),
    "exclusive": (2, lambda a, _: write(a, os.O_CREAT | os.O_EXCL)),
    "append": (3, lambda a, _: write(a, os.O_APPEND)),
    "overwrite": (2, lambda a, _: write(a, 0)),
    "truncate": (2, lambda a, _: os.truncate(a, rng.choice([0, 3, 40]))),
    "mkdir": (12, lambda a, _: os.mkdir(a)),
    "symlink": (1, lambda a, b: os.symlink(b, a)),
    "chmod": (2, lambda a, _: chmod(a)),
    "touch": (1, lambda a, _: os.utime(a)),
    "unlink": (4, lambda a, _: os.unlink(a)),
    "rmdir": (3, lambda a, _: os.rmdir(a)),
    "remove": (1, lambda a, _: remove_tree(a)),
    "rename": (5, os.rename),
    "noreplace": (1, lambda a, b: rename(a, b, RENAME_NOREPLACE)),
    "exchange": (2, lambda a, b: rename(a, b, RENAME_EXCHANGE)),
    "read": (4, lambda a, _: read(a)),
    "stat": (3, lambda a, _: describe(a)),
    "list": (4, lambda a, _: sorted(os.listdir(a))),
    "descriptor": (2, through_folder),
    "link": (2 * ("links" in sys.argv), lambda a, b: os.link(a, b, follow_symlinks=False)),
}

for call in rng.choices(list(CALLS), [it[0] for it in CALLS.values()], k=int(sys.argv[2])):
    first, second = path(), path()
    try:
        result = CALLS[call][1](first, second)
    except OSError as error:
        result = errno.errorcode[error.errno or 0]
        # Of two errors that apply to such a rename, Linux's versions give different ones.
        if call in RENAMES and "/" in (first[-1], second[-1]):
            result = "refused"
    print(call, first, second, result)
