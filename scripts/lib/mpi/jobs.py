"""Starts MPI jobs for the tests: on this host, between two namespaces, or between two guests."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
VERSION = os.environ["MPI_TEST_VERSION"]
MPIRUN = os.environ["MPI_TEST_MPIRUN"]
COMPONENT = Path(os.environ["MPI_TEST_COMPONENT"])
# The folder with `cases`, `NPopenmpi`, `hpcc`, `python` and mpi4py's `test`.
PROGRAMS = Path(os.environ["MPI_TEST_PROGRAMS"])
IS_QUICK = bool(os.environ.get("MPI_TEST_QUICK"))
IS_IN_GUEST = "RXE_HOST" in os.environ
# How long a job may go without output.
PATIENCE = 600 if IS_IN_GUEST else 90

Words = Sequence[object]


def mca(name: str, value: object) -> list[str]:
    return ["--mca", name, str(value)]


def over(transport: str) -> list[str]:
    return mca("btl_rs_transports", transport if transport == "sm" else f"loopback,{transport}")


def stock(transport: str) -> list[str]:
    """Shared memory needs tcp beside it, since it does not reach a job that is spawned."""
    shared = "vader" if VERSION.startswith("4.") else "sm"
    names = f"self,{shared},tcp" if transport == "sm" else "self,tcp"
    return [*mca("btl", names), *([] if IS_IN_GUEST else mca("btl_tcp_if_include", "lo"))]


@dataclass(frozen=True)
class Ended:
    # None if it was stopped for making no progress.
    status: int | None
    output: str


def launch(arguments: Words, folder: Path, **variables: str) -> Ended:
    """Runs mpirun in `folder`, for as long as the files there grow."""
    with (folder / "output").open("w") as output:
        launcher = subprocess.Popen(
            [MPIRUN, "--oversubscribe", *map(str, arguments)],
            cwd=folder,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    status, written, deadline = None, -1, 0.0
    while status is None:
        now = sum(file.stat().st_size for file in folder.iterdir())
        if now != written:
            written, deadline = now, time.monotonic() + PATIENCE
        elif time.monotonic() > deadline:
            stop(launcher)
            break
        try:
            status = launcher.wait(1)
        except subprocess.TimeoutExpired:
            continue
    return Ended(status, (folder / "output").read_text(errors="replace"))


def stop(launcher: subprocess.Popen[bytes]) -> None:
    launcher.terminate()
    try:
        launcher.wait(10)
    except subprocess.TimeoutExpired:
        launcher.kill()
        launcher.wait()


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder that every rank sees."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("RXE_OUT")) as name:
        yield Path(name)


def run(arguments: Words, **variables: str) -> Ended:
    with scratch() as folder:
        return launch(arguments, folder, **variables)


def hosts(names: str, agent: Path) -> list[str]:
    name = "plm_rsh_agent" if VERSION.startswith("4.") else "plm_ssh_agent"
    option = "--mca" if VERSION.startswith("4.") else "--prtemca"
    # Each host would bind its first rank to the same core, and poll there without yielding.
    shared_cores = ["--bind-to", "none", *mca("mpi_yield_when_idle", 1)]
    return ["--host", names, option, name, str(agent), *shared_cores]


def between_guests() -> list[str]:
    return [*hosts("guest1,guest2", HERE / "guest-agent"), *over("openib")]


@contextmanager
def second_host() -> Iterator[list[str]]:
    """A namespace at the other end of a veth. Gives the options for two slots on each host."""
    script = "hostname second && echo && read -r _"
    with subprocess.Popen(
        ["unshare", "--net", "--uts", "sh", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        assert holder.stdout and holder.stdout.readline()
        inside = f"nsenter --target {holder.pid} --net --uts"
        commands = f"""
            ip link add near type veth peer name far netns {holder.pid}
            ip addr add 10.78.0.1/24 dev near && ip link set near up
            {inside} sh -c 'ip addr add 10.78.0.2/24 dev far && ip link set far up'
            {inside} ip link set lo up"""
        subprocess.run(["sh", "-ec", commands], check=True)
        try:
            with scratch() as folder:
                agent = folder / "agent"
                agent.write_text(f'#!/bin/sh\nshift\nexec {inside} sh -c "$*"\n')
                agent.chmod(0o755)
                yield hosts("10.78.0.1:2,10.78.0.2:2", agent)
        finally:
            subprocess.run(["ip", "link", "delete", "near"], check=True)


def say(line: str) -> None:
    print(f"Open MPI {VERSION}: {line}", file=sys.stderr, flush=True)
