"""Keeps a job of mpi-bench.c asleep between runs, so that no run includes MPI's slow start."""

import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from process import ENVIRONMENT, run, version_in, words
from rows import OPEN_MPI, OPEN_MPI_ON_BTL, Row

TIMEOUT = 30


@dataclass(frozen=True)
class Job:
    requests: list[int]
    answers: int
    launcher: subprocess.Popen[bytes]
    log: Path

    def answer(self, to: str) -> str:
        for _ in range(TIMEOUT):
            if select.select([self.answers], [], [], 1)[0]:
                return os.read(self.answers, select.PIPE_BUF).decode()
            if self.launcher.poll() is not None:
                break
        sys.exit(f"compare: Open MPI gave no answer to {to}:\n{self.log.read_text()}")

    def measure(self, row: Row) -> float:
        request = f"{row.test} {row.size} {row.seconds} {int(row.is_touched)}\n"
        for pipe in self.requests:
            os.write(pipe, request.encode())
        return float(self.answer(row.name))


@dataclass(frozen=True)
class OpenMpi:
    mpirun: Path
    program: Path
    cpus: tuple[int, int]

    def version(self) -> str:
        return version_in(run([self.mpirun, "--version"]))

    def _options(self, side: str, transport: str) -> str:
        if side == OPEN_MPI:
            shared = "vader" if self.version().startswith("4.") else "sm"
            choice = {"sm": shared, "tcp": "tcp --mca btl_tcp_if_include lo"}[transport]
            return f"--mca pml ob1 --mca btl self,{choice}"
        if side == OPEN_MPI_ON_BTL:
            return f"--mca pml ob1 --mca btl self,rs --mca btl_rs_transports {transport}"
        choice = {"sm": "sm,self", "tcp": "tcp,self -x UCX_NET_DEVICES=lo"}[transport]
        ucx = "--mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any"
        return f"{ucx} -x UCX_TLS={choice}"

    @contextmanager
    def job(self, side: str, transport: str, ranks: int) -> Iterator[Job]:
        with tempfile.TemporaryDirectory() as name, ExitStack() as open_pipes:
            folder, pipes = Path(name), []
            for pipe in (*map(str, range(ranks)), "answers"):
                os.mkfifo(folder / pipe)
                # Opening both ends never blocks, even if the job fails to start.
                pipes.append(os.open(folder / pipe, os.O_RDWR))
                open_pipes.callback(os.close, pipes[-1])
            options = f"-n {ranks} --bind-to none {self._options(side, transport)}".split()
            if ranks > len(self.cpus):
                # Open MPI yields by itself only if it counts more ranks than the host has cores.
                options += ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
            with (folder / "log").open("w") as log:
                launcher = subprocess.Popen(
                    words([self.mpirun, *options, self.program, folder, *self.cpus]),
                    env=ENVIRONMENT,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            try:
                job = Job(pipes[:-1], pipes[-1], launcher, folder / "log")
                job.answer("its start")
                yield job
                # The ranks finalize when their pipes close.
                open_pipes.close()
                launcher.wait(TIMEOUT)
            finally:
                launcher.terminate()
                launcher.wait()
