"""Runs one build of btl-harness: btl itself, or the baseline."""

import json
from dataclasses import dataclass
from pathlib import Path

from process import run, version_in
from rows import ALL_OPEN, EIGHT_RANKS, IDLE_PEERS, MANY_RANKS, Row

FLAGS = {
    "touched": ["--touch"],
    "no-batch": ["--no-batch"],
    "put": ["--op", "put"],
    "registered": ["--buffers", "registered"],
    "registered-touched": ["--buffers", "registered", "--touch"],
}
COMMANDS = {
    "latency": ["pingpong"],
    "bandwidth": ["stream"],
    "rate": ["stream"],
    "both": ["all-to-all", "-n", "2"],
    "all-to-all": ["all-to-all", "-n", str(MANY_RANKS)],
    "gather": ["gather", "--own-buffers", "-n", str(MANY_RANKS)],
}


def read_figure(row: Row, output: str) -> float:
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    if row.variant == "stress":
        return float(lines[-1]["rate"])
    test = "all-to-all" if row.test == "both" else row.test
    line = [line for line in lines if line["test"] == test][-1]
    if row.variant == "no-batch" and line.get("batch") is not False:
        raise ValueError(f'the harness did not report "batch":false in {line}')
    return float(line["value"])


@dataclass(frozen=True)
class Harness:
    path: Path

    def version(self) -> str:
        return version_in(run([self.path, "--version"]))

    def can_run(self, row: Row) -> bool:
        """An older harness may lack the row's command, or one of its options."""
        command, *options = [*COMMANDS[row.test], *FLAGS.get(row.variant, [])]
        if command not in run([self.path, "--help"]):
            return False
        usage = run([self.path, command, "--help"])
        return all(option in usage for option in options if option.startswith("--"))

    def command(self, row: Row, side: str, seconds: float) -> list[object]:
        transports = [] if side == ALL_OPEN else ["--btl", row.transport]
        common = [*transports, "--json", "--seconds", seconds]
        if row.variant == "stress":
            ranks = 8 if side == EIGHT_RANKS else 2
            return [self.path, "stress", *common, "-n", ranks, "--mix", "small"]
        flags = ["--idle-peers", "63"] if side == IDLE_PEERS else FLAGS.get(row.variant, [])
        return [self.path, *COMMANDS[row.test], *common, "--sizes", row.size, *flags]

    def measure(self, row: Row, side: str) -> float:
        return read_figure(row, run(self.command(row, side, row.seconds)))
