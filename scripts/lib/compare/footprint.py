"""Measures what a rank holds and uses, which does not depend on where the cores are."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from process import ENVIRONMENT, Command, shell_line, words
from rows import MIB


@contextmanager
def _launched(command: Command, ranks: int, ready: Callable[[int], bool]) -> Iterator[list[int]]:
    """Starts the harness, and gives its ranks' process ids once `ready` holds for each."""
    launcher = subprocess.Popen(
        words(command), env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        started: list[int] = []
        while len(started) < ranks:
            time.sleep(0.2)
            if launcher.poll() is not None:
                sys.exit(f"compare: {shell_line(command)} ended too early")
            lists = Path(f"/proc/{launcher.pid}/task").glob("*/children")
            children = [int(pid) for children in lists for pid in children.read_text().split()]
            started = [pid for pid in children if ready(pid)]
        yield started
    finally:
        launcher.terminate()
        launcher.wait()


def shared_memory(harness: Path, ranks: int) -> float:
    """The most MiB of shared memory that a rank maps, its peers' rings included."""

    def rings(pid: int) -> list[int]:
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        spans = (line.split()[0].split("-") for line in lines if "btl-sm" in line)
        return [int(end, 16) - int(start, 16) for start, end in spans]

    command = [harness, *f"stress --btl sm -n {ranks} --seconds 60 --mix small,large".split()]
    with _launched(command, ranks, lambda pid: len(rings(pid)) >= 3 * (ranks - 1)) as pids:
        return max(sum(rings(pid)) for pid in pids) / MIB


def idle_load(harness: Path, transport: str, start_up: float = 0.1) -> float:
    """The percentage of a core that a rank uses in `wait` while its partner is paused."""

    def cpu_seconds(pid: int) -> float:
        tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

    command = [harness, "pingpong", "--btl", transport, "--seconds", 60, "--sizes", 8]
    with _launched(command, 2, lambda pid: cpu_seconds(pid) > start_up) as (waiting, paused):
        os.kill(paused, signal.SIGSTOP)
        try:
            before, seconds = cpu_seconds(waiting), 2
            time.sleep(seconds)
            return 100 * (cpu_seconds(waiting) - before) / seconds
        finally:
            os.kill(paused, signal.SIGCONT)


if __name__ == "__main__":
    # How soft_roce.py measures a node at rest inside its guest.
    print(idle_load(Path(sys.argv[1]), "openib", start_up=3))
