"""Runs interleaved rounds on the host, with a probe before and after each run."""

import random
from collections.abc import Iterator
from contextlib import ExitStack

from contenders import Contenders
from figures import Run
from open_mpi import Job
from placement import Reading
from process import run
from rows import BARE_C, MPI_JOBS, RAW_UCX, Plan, Row


def one_round(contenders: Contenders, plan: Plan, generator: random.Random) -> Iterator[Run]:
    """Runs each side of each row once. The sides of a row run back to back, in a random order."""
    jobs: dict[tuple[str, str, int], Job] = {}

    def probe() -> Reading:
        return Reading(*map(float, run([contenders.programs / "probe", *contenders.cpus]).split()))

    def measure(row: Row, side: str) -> float:
        if side in MPI_JOBS:
            return jobs[side, row.transport, row.ranks].measure(row)
        if side == BARE_C:
            return float(run([contenders.programs / "floor", row.transport, *contenders.cpus]))
        return contenders.harness(side).measure(row, side)

    with ExitStack() as running:
        # New jobs in each round, so that one lucky layout in memory does not last.
        for key in sorted({(side, row.transport, row.ranks) for row in plan for side in plan[row]}):
            if key[0] in MPI_JOBS:
                jobs[key] = running.enter_context(contenders.open_mpi.job(*key))
        before = probe()
        for row, sides in plan.items():
            for side in generator.sample(sides, len(sides)):
                if side == RAW_UCX:
                    with contenders.ucx.raw_server(row, contenders.cpus) as client:
                        before = probe()
                        value = client()
                else:
                    value = measure(row, side)
                after = probe()
                yield Run(row, side, value, (before, after))
                before = after
