"""Looks at a child and at itself through psutil."""

import os
import subprocess

import psutil

with subprocess.Popen(["sleep", "100"], env={"A": "b"}) as started:
    try:
        me = psutil.Process()
        (child,) = me.children()
        assert (child.pid, child.name(), child.cmdline()) == (started.pid, "sleep", ["sleep", "100"])
        assert child.environ() == {"A": "b"} and child.exe().endswith("/sleep")
        assert child.cwd() == os.getcwd() and child.num_fds() == 3
        assert child.memory_info().rss > 0 and child.num_threads() == 1
        assert {me.pid, child.pid} <= set(psutil.pids()) and 1 not in psutil.pids()
        with open(__file__, encoding="utf-8") as source:
            assert source.fileno() in [file.fd for file in me.open_files()]
        assert me.cwd() == os.getcwd() and [thread.id for thread in me.threads()] == [me.pid]
        assert list(psutil.net_if_addrs()) == list(psutil.net_io_counters(pernic=True)) == ["lo"]
    finally:
        started.kill()
