"""The programs that one comparison runs."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness import Harness
from open_mpi import OpenMpi
from process import say, version_in
from rows import BASELINE, MPI_JOBS, OPEN_MPI_ON_UCX, PERFTEST, RAW_UCX, UCX, Plan
from ucx import Ucx


@dataclass(frozen=True)
class Contenders:
    btl: Harness
    baseline: Harness
    open_mpi: OpenMpi
    ucx: Ucx
    # The folder with the builds of probe.c and floor.c.
    programs: Path
    cpus: tuple[int, int]

    def harness(self, side: str) -> Harness:
        return self.baseline if side == BASELINE else self.btl

    def versions(self, plan: Plan) -> list[str]:
        sides = {side for sides in plan.values() for side in sides}
        versions = [f"btl {self.btl.version()}"] if self.btl.path.exists() else []
        if sides.intersection(MPI_JOBS):
            versions.append(f"Open MPI {self.open_mpi.version()}")
        if sides & {OPEN_MPI_ON_UCX, RAW_UCX, UCX}:
            versions.append(f"UCX {self.ucx.version()}")
        if PERFTEST in sides:
            # It prints its version and exits with a failure.
            done = subprocess.run(["ib_send_lat", "--version"], capture_output=True, check=False)
            versions.append(f"perftest {version_in(done.stdout.decode())}")
        return versions

    def runnable(self, plan: Plan) -> Plan:
        """Leaves the baseline out of the rows that it cannot run."""
        runnable: Plan = {}
        for row, sides in plan.items():
            if BASELINE in sides and not self.baseline.can_run(row):
                say(f"the baseline cannot run {row.name}")
                sides = [side for side in sides if side != BASELINE]
            if sides:
                runnable[row] = sides
        return runnable
