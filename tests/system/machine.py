"""The test system in QEMU, and commands in it by way of QEMU's guest agent."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Where the guest has the host's root, read-only, and the work folder.
HOST, OUT = "/mnt/host", "/mnt/out"
# In seconds. They only have to tell a hang from an emulator on a busy host.
BOOT_DEADLINE, COMMAND_DEADLINE = 900, 3600
SCRATCH_DISK_BYTES = 1 << 30
# How the first line of a kernel's bug report starts, after the time and the caller.
REPORT = re.compile(
    r"^(?:\[[^]]*\])+ (?:WARNING:|BUG[: ]|kernel BUG|Oops:|UBSAN:|Kernel panic|INFO: task |rcu: INFO:"
    r"|INFO: rcu_|watchdog: BUG:).*",
    re.MULTILINE,
)
PARAMETERS = (
    "root=/dev/vda ro console=ttyS0,115200 loglevel=5 oops=panic panic=-1"
    f" systemd.default_timeout_start_sec={BOOT_DEADLINE} systemd.show_status=error"
)
FEATURES = {
    "off": "safefetch=off sysctl.kernel.bpf_anycall_disabled=1 sysctl.kernel.sbpf_disabled=1"
    " sysctl.kernel.bpf_verifence=0",
    "on": "",
}


class TestError(Exception):
    """A stage has failed, for the reason in the message."""


def has_kvm() -> bool:
    flags = Path("/proc/cpuinfo").read_text().split()
    return ("vmx" in flags or "svm" in flags) and os.access("/dev/kvm", os.R_OK | os.W_OK)


def share(tag: str, folder: Path, options: str) -> list[str]:
    path = str(folder).replace(",", ",,")
    return ["-virtfs", f"local,mount_tag={tag},security_model=none,multidevs=remap,path={path}{options}"]


class Machine:
    """A booted system. What it writes to its disks is lost when it stops."""

    def __init__(self, qemu: subprocess.Popen[bytes], agent: socket.socket, work: Path, console: Path) -> None:
        self.qemu, self.agent, self.work, self.console = qemu, agent, work, console
        self.replies = agent.makefile("rb")

    def writable(self, path: Path) -> str:
        """The guest's name for a path in the work folder."""
        return f"{OUT}/{path.relative_to(self.work)}"

    def send(self, command: str, **arguments: object) -> None:
        self.agent.sendall(json.dumps({"execute": command, "arguments": arguments}).encode() + b"\n")

    def ask(self, command: str, **arguments: object) -> dict[str, Any]:
        try:
            self.send(command, **arguments)
            reply = json.loads(self.replies.readline())
        except (OSError, ValueError) as error:
            self.check_console()
            raise TestError(f"the guest has stopped or does not answer; see {self.console}") from error
        if "error" in reply:
            raise TestError(f"the guest refused {command}: {reply['error']['desc']}")
        return reply["return"]

    def run(self, log: Path, *command: str | Path) -> str:
        """Runs a command as root. Its output is returned, and stays in the file `log`."""
        line = f"exec {shlex.join(map(str, command))} </dev/null >{shlex.quote(self.writable(log))} 2>&1"
        # In a unit of its own, it has the limits and the signal dispositions of any service.
        unit = ["--quiet", "--wait", "--collect", "--property=IgnoreSIGPIPE=no", "--setenv=HOME=/root"]
        pid = self.ask("guest-exec", path="systemd-run", arg=[*unit, "sh", "-c", line])["pid"]
        start = time.monotonic()
        while not (status := self.ask("guest-exec-status", pid=pid))["exited"]:
            waited = time.monotonic() - start
            if waited > COMMAND_DEADLINE:
                raise TestError(f"a command hangs; see {log} and {self.console}")
            time.sleep(min(0.2 + waited / 10, 3))
        self.check_console()
        output = log.read_text(errors="replace")
        if status.get("exitcode") != 0:
            ending = "\n".join(output.splitlines()[-20:])
            raise TestError(f"a command failed; {log} ends with:\n{ending}")
        return output

    def check_console(self) -> None:
        if report := REPORT.search(self.console.read_text(errors="replace")):
            raise TestError(f"the kernel reported a bug; see {self.console}:\n{report[0]}")

    def check_health(self, folder: Path) -> None:
        self.run(folder / f"{self.console.stem}.dmesg", script("unharmed.sh"))

    def power_off(self) -> None:
        # The agent's own guest-shutdown needs logind. The agent may be gone before it replies.
        self.send("guest-exec", path="systemctl", arg=["start", "--no-block", "poweroff.target"])
        try:
            self.qemu.wait(BOOT_DEADLINE)
        except subprocess.TimeoutExpired as error:
            raise TestError(f"the guest does not power off; see {self.console}") from error
        self.check_console()


def processor(*, smap: bool) -> tuple[list[str], str]:
    """QEMU's options for the CPUs, and the kernel parameters that go with them."""
    if has_kvm():
        return ["-accel", "kvm", "-cpu", "host"], ""
    # crates/guest/vm/src/qemu.rs gives the reasons for these.
    model = "max,-erms,-fsrm,-la57" + ("" if smap else ",-smap")
    # QEMU translates a program's code anew for each address at which it runs.
    parameters = "tsc=reliable lpj=4000000 no_timer_check norandmaps"
    return ["-accel", "tcg,thread=single", "-cpu", model], parameters


@contextlib.contextmanager
def boot(work: Path, name: str, parameters: str = "", *, smap: bool = True) -> Iterator[Machine]:
    """Boots the disk in `work/disk`, and fails if its kernel has a bug to report by the end."""
    cpus, for_cpus = processor(smap=smap)
    logs = work / "boots"
    logs.mkdir(exist_ok=True)
    console = logs / f"{name}.console"
    near, far = socket.socketpair()
    with near, far, tempfile.TemporaryFile(dir=work) as scratch, console.open("wb") as output:
        scratch.truncate(SCRATCH_DISK_BYTES)
        command = [
            *("qemu-system-x86_64", "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"),
            *("-machine", "q35,sata=off,smbus=off", *cpus, "-smp", "2", "-m", "2G", "-nic", "none"),
            *("-kernel", "vmlinuz", "-initrd", "initrd.img", "-append", f"{PARAMETERS} {for_cpus} {parameters}"),
            *("-drive", "file=disk.img,format=raw,if=virtio,snapshot=on"),
            *("-drive", f"file=/proc/self/fd/{scratch.fileno()},format=raw,if=virtio,cache=unsafe"),
            *share("host", Path("/"), ",readonly=on"),
            *share("out", work, ""),
            *("-serial", "stdio", "-device", "virtio-serial", "-chardev", f"socket,id=agent,fd={far.fileno()}"),
            *("-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"),
        ]
        qemu = subprocess.Popen(
            # However this process ends, QEMU ends with it.
            ["setpriv", "--pdeathsig", "KILL", *command],
            cwd=work / "disk",
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[far.fileno(), scratch.fileno()],
        )
        try:
            far.close()
            near.settimeout(BOOT_DEADLINE)
            machine = Machine(qemu, near, work, console)
            machine.run(logs / f"{name}.log", script("booted.sh"))
            yield machine
            machine.check_health(logs)
            machine.power_off()
        finally:
            qemu.kill()
            qemu.wait()


class SharedMachines(contextlib.ExitStack):
    """An emulator takes long to boot, so stages share a machine with the features on and one with them off."""

    def __init__(self, work: Path) -> None:
        super().__init__()
        self.work = work
        self.running: dict[str, Machine] = {}

    @contextlib.contextmanager
    def use(self, features: str, out: Path) -> Iterator[Machine]:
        """A machine in which something has failed is not used again."""
        name = f"{out.name}-{features}"
        machine = self.running.pop(features, None) or self.enter_context(boot(self.work, name, FEATURES[features]))
        yield machine
        machine.check_health(out)
        self.running[features] = machine


def in_guest(path: Path) -> str:
    """The guest's name for a file of the host."""
    return f"{HOST}{path.resolve()}"


def script(name: str) -> str:
    return in_guest(Path(__file__).parent / "guest" / name)
