"""Runs ucx_perftest."""

import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from process import ENVIRONMENT, PORT, run, version_in, words
from rows import Row

# ucx_perftest runs for a count, not a time. These last about as long as the others' runs.
RAW_OPTIONS = {
    ("sm", "latency"): "-t am_lat -x posix -d memory -n 200000",
    ("sm", "rate"): "-t am_bw -x posix -d memory -n 1000000",
    ("tcp", "latency"): "-t am_lat -x tcp -d lo -n 4000 -w 400",
    ("tcp", "rate"): "-t am_bw -x tcp -d lo -n 8000 -w 800",
}


def read_figure(row: Row, output: str) -> float:
    """In the last row of -v, the overall latency is the fourth field and the rate the last."""
    lines = [line for line in output.splitlines() if re.fullmatch(r"[\d.\s]+,[\d.,\s]+", line)]
    fields = lines[-1].split(",")
    return float(fields[3]) if row.test == "latency" else float(fields[-1]) / 1e6


@dataclass(frozen=True)
class Ucx:
    folder: Path

    def version(self) -> str:
        return version_in(run([self.folder / "ucx_info", "-v"]))

    def command(self, options: str) -> list[object]:
        """The server's command. The client's is the same, followed by the server's address."""
        return [self.folder / "ucx_perftest", *f"-p {PORT} -s 8 -f -v {options}".split()]

    @contextmanager
    def raw_server(self, row: Row, cpus: tuple[int, int]) -> Iterator[Callable[[], float]]:
        """Starts a server on UCX's transport layer, and gives the function that runs its client.

        The server starts slowly and then sleeps, so the run's first probe can come after that.
        """
        command = self.command(RAW_OPTIONS[row.transport, row.test])
        client = ["taskset", "-c", cpus[1], *command, "127.0.0.1"]
        with subprocess.Popen(
            words(["taskset", "-c", cpus[0], *command]),
            env=ENVIRONMENT,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as server:
            try:
                while server.poll() is None and not run(["ss", "-Hltn", f"sport = {PORT}"]):
                    time.sleep(0.02)
                yield lambda: read_figure(row, run(client))
                server.wait(60)
            finally:
                server.kill()
