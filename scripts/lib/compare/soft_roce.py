"""Runs the openib rows in one boot of the soft-RoCE guest."""

import re
import sys
from pathlib import Path

import footprint
import harness
import ucx
from contenders import Contenders
from figures import Run
from process import PORT, run, shell_line
from rows import MIB, PERFTEST, UCX, Plan, Row

SEPARATOR = "====="
# The command, the column of its figure, and the factor to our unit. Its megabyte is 2^20 bytes.
PERFTESTS = {
    "latency": ("ib_send_lat -n 8000", 5, 1.0),
    "rate": ("ib_send_bw -n 20000 -N", 4, 1.0),
    "bandwidth": ("ib_write_bw -n 128 -t 64 -N", 3, MIB / 1e6),
}


def _both_ends(command: str, address: str) -> str:
    """A shell line that runs a server on CPU 0 and, once it listens, its client on CPU 1."""
    return (
        f"timeout 120 taskset -c 0 {command} >/dev/null 2>&1 & "
        f'while kill -0 $! 2>/dev/null && [ -z "$(ss -Hltn sport = {PORT})" ]; '
        "do sleep 0.05; done; "
        f"timeout 120 taskset -c 1 {command} {address}; wait"
    )


def _line(contenders: Contenders, row: Row, side: str) -> str:
    if side == PERFTEST:
        command = f"{PERFTESTS[row.test][0]} -s {row.size} -d rxe0 -x 1 -F -p {PORT}"
        return _both_ends(command, "10.77.0.1")
    if side == UCX:
        command = shell_line(contenders.ucx.command("-t ucp_am_lat -n 6000 -w 500"))
        return f"export UCX_TLS=rc_verbs,ud_verbs,self; {_both_ends(command, '127.0.0.1')}"
    if row.test == "load":
        return shell_line([sys.executable, "-B", footprint.__file__, contenders.btl.path])
    return shell_line(contenders.harness(side).command(row, side, seconds=1))


def _read_figure(row: Row, side: str, output: str) -> float:
    if side == PERFTEST:
        _, column, factor = PERFTESTS[row.test]
        fields = re.findall(rf"^\s*{row.size}\s+\d.*$", output, re.MULTILINE)[-1].split()
        return float(fields[column]) * factor
    if side == UCX:
        return ucx.read_figure(row, output)
    if row.test == "load":
        return float(output.split()[-1])
    return harness.read_figure(row, output)


def all_rounds(contenders: Contenders, plan: Plan, rounds: int, guest: Path) -> list[Run]:
    # The rows of `scale` run once only: 65 ranks take a minute to start under emulation.
    order = [row for row in plan if row.part != "scale"] * rounds
    order += [row for row in plan if row.part == "scale"]
    steps = [(row, side, _line(contenders, row, side)) for row in order for side in plan[row]]
    script = "\n".join(f"({line}); echo {SEPARATOR}" for _, _, line in steps)
    limit = 600 + 60 * len(steps)
    outputs = run([guest, script], timeout=limit + 600, RXE_TIMEOUT=str(limit)).split(SEPARATOR)
    runs = []
    for (row, side, line), output in zip(steps, outputs[:-1], strict=True):
        try:
            runs.append(Run(row, side, _read_figure(row, side, output), None))
        except (IndexError, ValueError):
            sys.exit(f"compare: no figure from {line}:\n{output}")
    return runs
