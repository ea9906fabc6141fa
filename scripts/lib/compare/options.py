"""The command line of scripts/compare. Run alone, it prints what the script must prepare."""

import argparse
import shlex
from dataclasses import dataclass
from pathlib import Path

import rows

ROOT = Path(__file__).resolve().parents[3]


@dataclass(frozen=True)
class Options:
    plan: rows.Plan
    rounds: int
    plot_rounds: int
    guest_rounds: int
    plots: Path
    harness: str
    baseline: str
    system_mpi: bool
    only_list: bool


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse() -> Options:
    parser = argparse.ArgumentParser(
        prog="scripts/compare", usage="see scripts/compare --help", add_help=False
    )
    parser.add_argument("--rounds", type=count, default=15)
    parser.add_argument("--plot-rounds", type=count, default=7)
    parser.add_argument("--guest-rounds", type=count, default=5)
    parser.add_argument("--plots", type=Path, default=ROOT / "docs/plots")
    parser.add_argument("--harness", default="")
    parser.add_argument("--baseline", default="")
    parser.add_argument("--contenders")
    parser.add_argument("--system-mpi", action="store_true")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("rows", nargs="*")
    given = parser.parse_intermixed_args()

    for pattern in given.rows:
        if not rows.matching(pattern):
            parser.error(f"no part or row matches {pattern!r}; --list names them")
    contenders = [name for name in rows.CONTENDERS if given.baseline or name != "baseline"]
    if given.contenders is not None:
        contenders = given.contenders.split(",")
    for name in contenders:
        if name not in rows.CONTENDERS:
            parser.error(f"no contender {name!r}; there are: {' '.join(rows.CONTENDERS)}")
    if ("baseline" in contenders) != bool(given.baseline):
        parser.error("--baseline and the contender `baseline` need each other")
    plan = rows.plan(given.rows or rows.PARTS, contenders)
    if not plan:
        parser.error("none of these contenders runs in these rows")
    rounds = given.rounds, given.plot_rounds, given.guest_rounds
    return Options(
        plan, *rounds, given.plots, given.harness, given.baseline, given.system_mpi, given.list
    )


def shell_variables(options: Options) -> str:
    sides = {side for sides in options.plan.values() for side in sides}
    variables = {
        "harness": options.harness,
        "baseline": options.baseline,
        "listing": "\n".join(row.name for row in options.plan) if options.only_list else "",
        "needs_peers": "yes" if sides & {*rows.MPI_JOBS, rows.RAW_UCX, rows.UCX} else "",
        "needs_harness": "yes" if any(row.part != "mpi" for row in options.plan) else "",
        "needs_component": "yes" if rows.OPEN_MPI_ON_BTL in sides else "",
        "system_mpi": "yes" if options.system_mpi else "",
        "needs_perftest": "yes" if rows.PERFTEST in sides else "",
        "needs_guest": "yes" if any(row.transport == "openib" for row in options.plan) else "",
    }
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


if __name__ == "__main__":
    print(shell_variables(parse()))
