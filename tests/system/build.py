"""Builds the kernel's package and the disk, unless those of the same inputs are there."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from machine import TestError

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
KERNEL = ROOT / "kernel"
# Debian's choices that the smaller configuration must not lose by way of a dependency.
KEPT = re.compile(
    r"""CONFIG_( PREEMPT\w* | HZ\w* | NO_HZ\w* | MITIGATION_\w+ | STACKPROTECTOR\w* | RANDOMIZE_\w+
    | STRICT_\w+ | HARDENED_\w+ | \w+_HARDENED | FORTIFY_SOURCE | INIT_STACK_\w+ | INIT_ON_\w+ | UBSAN\w*
    | SLAB_\w+ | KFENCE | VMAP_STACK | DEBUG_WX | BUG_ON_DATA_CORRUPTION | X86_KERNEL_IBT
    | X86_USER_SHADOW_STACK | MODULES | MODULE_SIG | SECURITY_(APPARMOR\w*|YAMA|LANDLOCK|LOCKDOWN_LSM)
    )=""",
    re.VERBOSE,
)


def digest(*inputs: str | Path) -> str:
    """A name for these strings and for the contents of these files and folders."""
    whole = hashlib.sha256()
    for item in inputs:
        if isinstance(item, str):
            whole.update(hashlib.sha256(item.encode()).digest())
            continue
        for file in sorted(item.rglob("*")) if item.is_dir() else [item]:
            if file.is_file():
                with file.open("rb") as contents:
                    whole.update(hashlib.file_digest(contents, "sha256").digest())
    return whole.hexdigest()


def cached(folder: Path, key: str, make: Callable[[], str]) -> str:
    """Has `make` fill the folder afresh, unless it has done so for this key. Returns what it said."""
    stamp = folder / "done"
    if stamp.exists() and (lines := stamp.read_text().splitlines())[:1] == [key]:
        return f"{lines[1]} (from an earlier run)"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    summary = make()
    stamp.write_text(f"{key}\n{summary}\n")
    return summary


def call(*command: str | Path, env: dict[str, str] | None = None) -> str:
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | (env or {}), stdout=subprocess.PIPE, text=True, check=False
    )
    if result.returncode != 0:
        raise TestError(f"{result.stdout[-2000:]}{' '.join(map(str, command))} failed")
    return result.stdout


def image_sh(*arguments: str | Path) -> None:
    call(*([] if os.geteuid() == 0 else ["sudo"]), HERE / "image.sh", *arguments)


def check_config(package: Path, wanted: str) -> None:
    unpack = 'dpkg-deb --fsys-tarfile "$0" | tar -xO --wildcards "./boot/config-*"'
    built = set(call("sh", "-c", unpack, package).splitlines())
    names = {line.partition("=")[0] for line in built}
    changes = (KERNEL / "configs/system.config").read_text().splitlines()
    kept = [line for line in wanted.splitlines() if KEPT.match(line) and not line.endswith("=n")]
    lost = [
        line
        for line in kept + [line for line in changes if line.startswith("CONFIG_")]
        if (line.removesuffix("=n") in names if line.endswith("=n") else line not in built)
    ]
    if lost:
        raise TestError(f"these options did not take effect: {' '.join(lost)}")


def kernel(folder: Path, limen: Path) -> str:
    """Leaves the package in `folder/linux-image.deb`."""

    def make() -> str:
        wanted = call(KERNEL / "kernel.sh", "config", "system")
        (folder / "config").write_text(wanted)
        quick = {"DEB_BUILD_PROFILES": "pkg.linux-upstream.nokernelheaders", "KDEB_COMPRESS": "none"}
        # Only BTF reads the DWARF, and it needs no exact places of variables.
        quick["KCFLAGS"] = "-fno-var-tracking-assignments"
        call(limen, "kernel", "package", folder, "--config", folder / "config", env=quick)
        (package,) = folder.glob("linux-image-*.deb")
        check_config(package, wanted)
        (folder / "linux-image.deb").symlink_to(package.name)
        return package.name

    overlay = [path for path in (KERNEL / "overlay").iterdir() if path.name not in ("Documentation", "tools")]
    inputs = [KERNEL / name for name in ("source.pin", "configs/system.config", "patches")]
    return cached(folder, digest(os.environ.get("LINUX", ""), *inputs, *sorted(overlay)), make)


def disk(folder: Path, base: Path, package: Path) -> str:
    """Leaves `disk.img`, `vmlinuz` and `initrd.img` in the folder."""

    def make_base() -> str:
        image_sh("base", base / "debian.tar")
        return "debian.tar"

    def make() -> str:
        image_sh("disk", base / "debian.tar", package, folder)
        return f"{package.resolve().name} is installed"

    recipe = digest(HERE / "image.sh", Path("/etc/os-release"))
    cached(base, recipe, make_base)
    return cached(folder, digest(recipe, package), make)
