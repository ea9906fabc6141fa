"""Runs a comparison, once scripts/compare has built and installed what it needs."""

import os
import platform
import random
import re
import sys
from pathlib import Path

import footprint
import soft_roce
from contenders import Contenders
from cpus import confine_to_two_cores
from curves import draw_plots
from figures import Figures, Run
from harness import Harness
from open_mpi import OpenMpi
from options import ROOT, Options, parse
from placement import Placement
from process import say
from report import Report
from rounds import one_round
from rows import BTL, UNITS, Plan, Row
from ucx import Ucx


def find_contenders() -> Contenders:
    def path(name: str) -> Path:
        return Path(os.environ[f"COMPARE_{name}"])

    cpus = confine_to_two_cores()
    return Contenders(
        btl=Harness(path("HARNESS")),
        baseline=Harness(path("BASELINE")),
        open_mpi=OpenMpi(path("MPIRUN"), path("PROGRAMS") / "mpi-bench", cpus),
        ucx=Ucx(path("UCX")),
        programs=path("PROGRAMS"),
        cpus=cpus,
    )


def describe(contenders: Contenders, plan: Plan, options: Options) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    baseline = f" The baseline is {options.baseline}." if options.baseline else ""
    return (
        f"{', '.join(contenders.versions(plan))}; {model[1] if model else platform.machine()}."
        f"{baseline} Each figure is the median of n runs."
    )


def run_on_host(contenders: Contenders, plan: Plan, options: Options) -> list[Run]:
    timed = [row for row in plan if row.transport != "openib" and row.test in UNITS]
    generator = random.Random(0)
    runs: list[Run] = []
    for name, is_plotted, rounds in (
        ("tables", False, options.rounds),
        ("plots", True, options.plot_rounds),
    ):
        part = {row: plan[row] for row in timed if row.is_plotted == is_plotted}
        for number in range(rounds if part else 0):
            say(f"round {number + 1} of {rounds} for the {name}")
            runs += one_round(contenders, part, generator)
    return runs


def footprints(contenders: Contenders, plan: Plan, figures: Figures) -> dict[Row, float]:
    values = {}
    for row in plan:
        if row.test == "memory":
            values[row] = footprint.shared_memory(contenders.btl.path, 64)
        elif row.test == "load" and row.transport == "openib":
            values[row] = figures.values(Placement.EMULATED, row, BTL)[0]
        elif row.test == "load":
            values[row] = footprint.idle_load(contenders.btl.path, row.transport)
    return values


def main() -> None:
    options, contenders = parse(), find_contenders()
    plan = contenders.runnable(options.plan)
    if not plan:
        sys.exit("compare: no row is left to run")
    print(describe(contenders, plan, options), flush=True)
    runs: list[Run] = []
    # The guest goes first, so that a failure to boot does not waste the rounds on the host.
    if in_guest := {row: plan[row] for row in plan if row.transport == "openib"}:
        say("all rounds on soft-RoCE, which is emulated")
        guest = ROOT / "scripts/rxe-guest"
        runs += soft_roce.all_rounds(contenders, in_guest, options.guest_rounds, guest)
    runs += run_on_host(contenders, plan, options)
    figures = Figures(runs)
    Report(plan, figures).print_tables(footprints(contenders, plan, figures))
    draw_plots(figures, plan, options.plots)


if __name__ == "__main__":
    main()
