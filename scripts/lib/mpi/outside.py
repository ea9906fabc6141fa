"""Runs NetPIPE and hpcc, and reads their verdicts."""

import re
from pathlib import Path

from jobs import PROGRAMS, Words, launch, run, scratch

HPCC_INPUT = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")


def netpipe(options: Words, longest: int) -> int:
    """Returns how many sizes have passed the integrity check, which must be all."""
    ended = run([*options, "-n", 2, PROGRAMS / "NPopenmpi", "-i", "-n", 5, "-u", longest])
    sizes = [int(it) for it in re.findall(r"(\d+) bytes .* check passed", ended.output)]
    assert ended.status == 0 and "failed" not in ended.output, ended
    assert sizes and sizes[-1] > longest // 2, ended
    return len(sizes)


def hpcc(options: Words, ranks: int) -> dict[str, str]:
    """Returns the summary, once every check in the report has passed."""
    with scratch() as folder:
        grid = re.sub(r"(?m)^\d+(?= +Ps)", "1", HPCC_INPUT.read_text())
        (folder / "hpccinf.txt").write_text(re.sub(r"(?m)^\d+(?= +Qs)", str(ranks), grid))
        ended = launch([*options, "-n", ranks, PROGRAMS / "hpcc"], folder)
        assert ended.status == 0, ended
        report = (folder / "hpccoutf.txt").read_text()
    summary = dict(re.findall(r"(?m)^(\w+)=(\S+)$", report))
    assert summary["Success"] == "1" and "PASSED" in report and "FAILED" not in report, report
    assert re.findall(r"(\d+) tests completed and failed", report) == ["0", "0"], report
    assert summary["MPIRandomAccess_Errors"] == summary["MPIRandomAccess_LCG_Errors"] == "0", report
    assert float(summary["MPIFFT_maxErr"]) < 1e-10, report
    return summary
