"""The programs that one comparison runs."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness import Harness
from open_mpi import OpenMpi
from process import say, version_in
from rows import BASELINE, BTL, MPI_JOBS, OPEN_MPI_ON_UCX, PERFTEST, RAW_UCX, UCX, Plan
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
        """Leaves a harness that lacks --no-batch out of the rows that need it."""
        unbatched = {side for row in plan if row.variant == "no-batch" for side in plan[row]}
        lacking = [
            side
            for side in (BTL, BASELINE)
            if side in unbatched and not self.harness(side).has_no_batch()
        ]
        for side in lacking:
            say(f"the harness of {side} has no `stream --no-batch`, so it is not in those rows")
        runnable: Plan = {}
        for row, sides in plan.items():
            left = [side for side in sides if row.variant != "no-batch" or side not in lacking]
            # The peers have no such mode, and are in these rows only for btl's sake.
            if left == sides or BTL in left or BASELINE in left:
                runnable[row] = left
        return runnable
