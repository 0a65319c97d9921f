"""Uses the folder `data` at random, and prints all that it finds. Linux must print the same.

usage: folder.py calls|mappings SEED COUNT
       folder.py tree
       folder.py rows JOURNAL_MODE COUNT
"""

import errno
import fcntl
import mmap
import os
import random
import sqlite3
import stat
import struct
import sys
import zlib
from collections.abc import Callable

NAMES = ["secret-a", "secret-b", "secret-c"]
FLOCK = "hhqqi4x"
rng = random.Random()
fds: list[int] = []


def path() -> str:
    names = rng.choices([*NAMES * 6, "."], k=rng.choice([1, 1, 1, 2, 2, 3]))
    return "data/" + "/".join(names) + rng.choice([""] * 15 + ["/"])


def entry() -> str:
    """A path whose last name can be made or removed."""
    while (found := path()).rstrip("/").endswith("."):
        pass
    return found


def position() -> int:
    """Mostly near a block's end, or the size at which a file's tree gets higher."""
    edge = rng.choice([0, 0, 1, 2, 5, 102]) * 4096
    return max(0, edge + rng.choice([-1, 0, 1, rng.randrange(9000)]))


def text() -> bytes:
    size = rng.choice([rng.randrange(100), 4096, rng.randrange(80000)])
    return (b"secret %d " % rng.randrange(1000) * size)[:size]


def status(it: os.stat_result) -> object:
    if stat.S_ISDIR(it.st_mode):
        # File systems differ in a folder's size and count of links.
        return oct(it.st_mode)
    return oct(it.st_mode), it.st_size, it.st_nlink


def open_one() -> bool:
    flags = rng.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR])
    for flag, chance in [
        (os.O_CREAT, 0.6),
        (os.O_EXCL, 0.1),
        (os.O_TRUNC, 0.1),
        (os.O_APPEND, 0.15),
        (os.O_NOFOLLOW, 0.1),
    ]:
        flags |= flag if rng.random() < chance else 0
    fd = os.open(entry(), flags, 0o666)
    is_file = stat.S_ISREG(os.fstat(fd).st_mode)
    if is_file:
        fds.append(fd)
    if not is_file or len(fds) > 6:
        os.close(fds.pop(0) if is_file else fd)
    return is_file


def lock(fd: int) -> object:
    kind = rng.choice([fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK])
    command = rng.choice([fcntl.F_OFD_SETLK, fcntl.F_OFD_GETLK, fcntl.F_SETLK])
    if command == fcntl.F_OFD_GETLK and kind == fcntl.F_UNLCK:
        kind = fcntl.F_WRLCK
    wanted = struct.pack(FLOCK, kind, 0, rng.randrange(20), rng.randrange(10), 0)
    # Linux does not say which of several locks in the way it reports.
    return struct.unpack(FLOCK, fcntl.fcntl(fd, command, wanted))[0] == fcntl.F_UNLCK


def touch(name: str) -> int:
    os.utime(name, ns=(1, rng.randrange(10**18)))
    return os.stat(name).st_mtime_ns


def flock(fd: int) -> None:
    kind = rng.choice([fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN])
    fcntl.flock(fd, kind | fcntl.LOCK_NB)


ON_PATHS: list[Callable[[], object]] = [
    *[open_one] * 4,
    lambda: os.mkdir(entry()),
    lambda: os.rmdir(entry()),
    lambda: os.unlink(entry()),
    # Kernels differ in which error comes first for a slash on a path that lies in the other.
    lambda: os.rename(entry().rstrip("/"), entry().rstrip("/")),
    lambda: os.rename(*(f"data/{rng.choice(NAMES)}{rng.choice(['', '/'])}" for _ in "ab")),
    lambda: os.link(entry(), entry(), follow_symlinks=False),
    lambda: os.symlink(path().removeprefix("data/"), entry()),
    lambda: os.readlink(path()),
    lambda: status(os.stat(path())),
    lambda: status(os.lstat(path())),
    lambda: sorted(os.listdir(path())),
    lambda: os.truncate(path(), position()),
    lambda: os.chmod(entry(), rng.choice([0o700, 0o755])),
    lambda: touch(path()),
]
ON_FILES: list[Callable[[int], object]] = [
    lambda fd: os.write(fd, text()),
    lambda fd: os.pwrite(fd, text(), position()),
    lambda fd: os.writev(fd, [text(), text()]),
    lambda fd: zlib.crc32(os.read(fd, position())),
    lambda fd: zlib.crc32(os.pread(fd, position(), position())),
    lambda fd: os.lseek(fd, position() - 100, rng.randrange(3)),
    lambda fd: os.ftruncate(fd, position()),
    lambda fd: status(os.fstat(fd)),
    os.fsync,
    lock,
    lock,
    flock,
]


def calls(count: int) -> None:
    for step in range(count):
        on_file = bool(fds) and rng.random() < 0.5
        index = rng.randrange(len(ON_FILES if on_file else ON_PATHS))
        try:
            result = ON_FILES[index](rng.choice(fds)) if on_file else ON_PATHS[index]()
        except OSError as error:
            result = errno.errorcode[error.errno or 0]
        print(step, on_file, index, result)


def mappings(count: int) -> None:
    """Changes a file through a shared mapping and through calls, by turns."""
    size = 5 * 4096 + 100
    fd = os.open("data/mapped", os.O_RDWR | os.O_CREAT, 0o644)
    os.ftruncate(fd, size)
    for _ in range(count // 20):
        access = rng.choice([mmap.ACCESS_WRITE, mmap.ACCESS_WRITE, mmap.ACCESS_READ])
        with mmap.mmap(fd, size - 4096, access=access, offset=4096) as mapped:
            for _ in range(20):
                at = rng.randrange(len(mapped))
                new = text()[: len(mapped) - at]
                match rng.randrange(6):
                    case 0 | 1 if access == mmap.ACCESS_WRITE:
                        mapped[at : at + len(new)] = new
                    case 2:
                        os.pwrite(fd, new, at)
                    case 3:
                        os.ftruncate(fd, at)
                        os.ftruncate(fd, size)
                    case 4:
                        mapped.flush()
                print(zlib.crc32(mapped[:]), zlib.crc32(os.pread(fd, size, 0)))
    # This one is still mapped at the end.
    mapped = mmap.mmap(fd, size)
    mapped[:4] = b"last"
    sys.stdout.flush()
    os._exit(0)


def tree(folder: str) -> None:
    for name in sorted(os.listdir(folder)):
        name = f"{folder}/{name}"
        print(name, status(os.lstat(name)))
        if os.path.islink(name):
            print(os.readlink(name))
        elif os.path.isdir(name):
            tree(name)
        else:
            with open(name, "rb") as file:
                print(zlib.crc32(file.read()))


def rows(journal_mode: str, count: int) -> None:
    """Prints how many rows a database has, and then the number of each that it commits."""
    db = sqlite3.connect("data/secret.db", isolation_level=None)
    assert db.execute(f"pragma journal_mode = {journal_mode}").fetchone() == (journal_mode,)
    db.execute("create table if not exists t (n integer primary key, secret)")
    assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
    found = db.execute("select n, secret from t order by n").fetchall()
    assert found == [(n, f"secret {n} " * 200) for n in range(len(found))]
    print(len(found), flush=True)
    for n in range(len(found), len(found) + count):
        db.execute("insert into t values (?, ?)", (n, f"secret {n} " * 200))
        print(n + 1, flush=True)


os.umask(0o022)
match sys.argv[1:]:
    case ["tree"]:
        tree("data")
    case ["rows", mode, number]:
        rows(mode, int(number))
    case [job, seed, number]:
        rng.seed(int(seed))
        {"calls": calls, "mappings": mappings}[job](int(number))
