"""Checks an example while signals keep stopping it, and prints its counts.

usage: check.py backup|echo PROGRAM
"""

import contextlib
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

MAX_STOPS = 100
rng = random.Random(1)


@contextlib.contextmanager
def interrupted(process: "subprocess.Popen[str]") -> Iterator[None]:
    """Stops and continues a process as Ctrl-Z and fg would, and at last ends it.

    Its routine must be loaded by now, as the verifier gives up at a signal.
    """
    handle, done = os.pidfd_open(process.pid), threading.Event()

    def interrupt() -> None:
        with contextlib.suppress(ProcessLookupError):
            for _ in range(MAX_STOPS):
                signal.pidfd_send_signal(handle, signal.SIGSTOP)
                signal.pidfd_send_signal(handle, signal.SIGCONT)
                if done.wait(0.005):
                    break

    thread = threading.Thread(target=interrupt)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        process.kill()


def listing(tree: Path) -> list[str]:
    what = ["-type", "l", "-printf", r"%p %l\n", "-o", "-printf", r"%p %y %m %T@\n"]
    return sorted(subprocess.check_output(["find", ".", *what], cwd=tree, text=True).splitlines())


def backup(program: str, work: Path) -> None:
    source, copy = work / "source", work / "copy"
    (source / "a folder" / "empty").mkdir(parents=True)
    sizes = [0, 1 << 16, 200_001] + [rng.randrange(3000) for _ in range(300)]
    for number, size in enumerate(sizes):
        file = source / ("a folder" if number % 10 else "") / str(number)
        file.write_bytes(rng.randbytes(size))
        file.chmod(rng.choice([0o400, 0o644, 0o751]))
        os.utime(file, ns=(0, rng.randrange(1 << 60)))
    (source / ("n" * 255)).touch()
    (source / "link").symlink_to("nowhere")

    process = subprocess.Popen([program, source, copy], stdout=subprocess.PIPE, text=True)
    ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
    while not any(map(Path.is_file, copy.rglob("*"))) and not os.waitid(os.P_PID, process.pid, ended):
        time.sleep(0.005)
    with interrupted(process):
        print(process.communicate()[0], end="")
        assert process.returncode == 0
    subprocess.run(["diff", "-r", "--no-dereference", source, copy], check=True)
    assert listing(source) == listing(copy)

    def complaints(to: Path) -> list[str]:
        command = [program, source, to]
        run = subprocess.run(command, capture_output=True, text=True, restore_signals=False, check=False)
        assert run.returncode == 1
        return sorted(line.split(": ", 1)[1] for line in run.stderr.splitlines())

    assert complaints(copy) == [f"{copy}: File exists"]
    # Python ignores SIGXFSZ, and so does the child, whose write then fails.
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    os.mkfifo(source / "fifo")
    assert complaints(source / "inside") == ["2: File too large", "fifo: Operation not supported"]
    assert len(listing(source / "inside")) == len(listing(copy)) - 1


def fill(client: socket.socket, data: bytes) -> bytes:
    """Sends without reading until the server stops reading too, and returns what went out."""
    sent = 0
    client.settimeout(0.3)
    with contextlib.suppress(TimeoutError):
        while sent < len(data):
            sent += client.send(data[sent : sent + (1 << 16)])
    client.settimeout(None)
    return data[:sent]


def connect(port: int) -> socket.socket:
    client = socket.socket()
    # Small windows and segments keep the server's send buffer small, so that it fills soon.
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
    client.connect(("127.0.0.1", port))
    return client


def echo(program: str) -> None:
    server = subprocess.Popen([program, "0"], stdout=subprocess.PIPE, text=True)
    assert server.stdout
    port = int(server.stdout.readline().split()[1])
    with interrupted(server):
        deaf, rude, data = connect(port), connect(port), rng.randbytes(16 << 20)
        unread = fill(deaf, data)
        assert len(unread) < len(data)
        # Closing with unread data resets the connection.
        fill(rude, data)
        rude.close()

        clients = [connect(port) for _ in range(70)]
        for _ in range(5):
            messages = [rng.randbytes(rng.randrange(1, 5000)) for _ in clients]
            for client, message in zip(clients, messages):
                client.sendall(message)
            for client, message in zip(clients, messages):
                assert client.recv(len(message), socket.MSG_WAITALL) == message
            clients.pop(0).close()
            clients.append(connect(port))

        deaf.shutdown(socket.SHUT_WR)
        assert deaf.makefile("rb").read() == unread
        server.terminate()
        print(server.stdout.read(), end="")
        assert server.wait() == 0


if sys.argv[1] == "echo":
    echo(sys.argv[2])
else:
    with tempfile.TemporaryDirectory() as folder:
        backup(sys.argv[2], Path(folder))
