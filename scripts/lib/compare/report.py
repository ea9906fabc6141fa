"""Prints the tables as Markdown. Each line of a table holds one placement."""

from collections.abc import Iterable, Iterator, Sequence

from figures import Figures, Ratio
from placement import PROBED, Dropped, Placement
from rows import (
    BARE_C,
    BASELINE,
    BTL,
    OPEN_MPI,
    OPEN_MPI_ON_BTL,
    PEERS,
    TARGETS,
    UNITS,
    Plan,
    Row,
    size_name,
)
from steps import find_steps

NOT_SEEN = "not seen"
HEADER = ["Transport", "Test", "Placement"]
RATIO = "Ratio (95% interval)"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def ratio_cell(ratio: Ratio | None) -> str:
    if ratio is None:
        return NOT_SEEN
    interval = f" ({ratio.interval[0]:.2f} to {ratio.interval[1]:.2f})" if ratio.interval else ""
    return f"{ratio.value:.2f}{interval}"


def verdict(value: float | None, bound: float, at_most: bool) -> list[str]:
    target = f"{'≤' if at_most else '≥'} {bound:g}"
    if value is None:
        return [target, ""]
    return [target, "met" if (value <= bound if at_most else value >= bound) else "**missed**"]


def judge(row: Row, ratio: Ratio | None) -> list[str]:
    """The row's target and whether it is met, if it has one."""
    if row.name not in TARGETS:
        return ["", ""]
    return verdict(ratio.value if ratio else None, TARGETS[row.name], row.test == "latency")


def table(title: str, header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    if lines:
        print(f"\n## {title}\n")
        for line in [header, ["---"] * len(header), *lines]:
            print("| " + " | ".join(line) + " |")


class Report:
    def __init__(self, plan: Plan, figures: Figures) -> None:
        self.plan, self.figures = plan, figures
        self.raced = [row for row in plan if row.part in ("sm", "tcp", "openib")]

    def _placed(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Placement]]:
        """Each row in each placement, seen or not."""
        for row in rows:
            for placement in [Placement.EMULATED] if row.transport == "openib" else PROBED:
                yield row, placement

    def _cell(self, placement: Placement, row: Row, side: str) -> str:
        if side not in self.plan[row]:
            return ""
        median = self.figures.median(placement, row, side)
        count = len(self.figures.values(placement, row, side))
        return NOT_SEEN if median is None else f"{figure(median)} (n={count})"

    def _peers(self, row: Row) -> list[str]:
        return [side for side in self.plan[row] if side in PEERS]

    def print_placements(self) -> None:
        verdicts, hand_offs = self.figures.verdicts, self.figures.hand_offs
        lines = []
        for placement in PROBED:
            hand_off = figure(hand_offs[placement] / 1000) if placement in hand_offs else ""
            lines.append([placement.value, str(verdicts[placement] or f"**{NOT_SEEN}**"), hand_off])
        lines += [[f"dropped: {why.value}", str(verdicts[why]), ""] for why in Dropped]
        if any(verdicts[kind] for kind in (*PROBED, *Dropped)):
            table("Placements", ["Placement", "Runs", "Cache-line hand-off, µs"], lines)

    def print_baseline(self) -> None:
        rows = (row for row in self.raced if {BTL, BASELINE} <= set(self.plan[row]))
        lines = [
            [row.transport, row.title, placement.value]
            + [self._cell(placement, row, side) for side in (BTL, BASELINE)]
            + [ratio_cell(self.figures.ratio(placement, row, BTL, BASELINE))]
            for row, placement in self._placed(rows)
        ]
        table("Against the baseline", [*HEADER, BTL, BASELINE, RATIO], lines)

    def print_peers(self) -> None:
        lines = []
        rows = [row for row in self.raced if BTL in self.plan[row] and self._peers(row)]
        for row, placement in self._placed(rows):
            peer = self.figures.best(placement, row, self._peers(row))
            ratio = self.figures.ratio(placement, row, BTL, peer) if peer else None
            theirs = f"{self._cell(placement, row, peer)}, {peer}" if peer else NOT_SEEN
            lines.append(
                [row.transport, row.title, placement.value, self._cell(placement, row, BTL)]
                + [theirs, ratio_cell(ratio), *judge(row, ratio)]
            )
        table("Against the best peer", [*HEADER, BTL, "Peer", RATIO, "Target", ""], lines)

    def print_mpi(self) -> None:
        lines, sides = [], (OPEN_MPI_ON_BTL, OPEN_MPI)
        for row, placement in self._placed(row for row in self.plan if row.part == "mpi"):
            ratio = self.figures.ratio(placement, row, *sides)
            judged = judge(row, ratio)
            cells = [self._cell(placement, row, side) for side in sides]
            lines.append(
                [row.transport, row.title, placement.value, *cells, ratio_cell(ratio), *judged]
            )
        table("Under Open MPI", [*HEADER, "rs", "Stock BTL", RATIO, "Target", ""], lines)

    def print_scale(self, footprints: dict[Row, float]) -> None:
        lines = []
        rows = (row for row in self.plan if row.part == "scale" and row.test in UNITS)
        for row, placement in self._placed(rows):
            plain, loaded = row.sides
            ratio = self.figures.ratio(placement, row, loaded, plain)
            test, bound = (
                ("`stress` on 2 cores", 0.25) if row.variant == "stress" else ("8 B latency", 1.2)
            )
            title = f"{test} with {loaded}, against {plain}, {UNITS[row.test]}"
            cells = " / ".join(self._cell(placement, row, side) for side in (loaded, plain))
            judged = verdict(ratio.value if ratio else None, bound, row.test == "latency")
            lines.append([row.transport, title, placement.value, cells, ratio_cell(ratio), *judged])
        for row, value in footprints.items():
            title, limit = {
                "memory": ("shared memory mapped per rank, 64 ranks all-to-all, MiB", 16),
                "load": ("a node idle in `wait`, % of a core", 1),
            }[row.test]
            judged = verdict(value, limit, at_most=True)
            lines.append([row.transport, title, "", f"{value:.2f}", "", *judged])
        table("At scale and at rest", [*HEADER, BTL, RATIO, "Target", ""], lines)

    def print_each_peer(self) -> None:
        rows = [row for row in self.raced if self._peers(row)]
        peers = [peer for peer in PEERS if any(peer in self.plan[row] for row in rows)]
        lines = [
            [row.transport, row.title, placement.value]
            + [self._cell(placement, row, peer) for peer in peers]
            for row, placement in self._placed(rows)
        ]
        table("Each peer", [*HEADER, *peers], lines)

    def print_steps(self) -> None:
        lines = [
            [step.row.transport, step.row.title, placement.value, size_name(step.other.size)]
            + [ratio_cell(step.ratio)]
            for placement in PROBED
            for step in find_steps(self.figures, placement, self.plan)
        ]
        table("Sizes that do worse than they should", [*HEADER, "Against", RATIO], lines)

    def print_machine(self) -> None:
        lines = [
            [f"{row.transport}, {row.title}", placement.value, self._cell(placement, row, BARE_C)]
            for row, placement in self._placed(row for row in self.plan if row.part == "machine")
        ]
        table("The machine", ["Bare C, two pinned processes", "Placement", "Median"], lines)

    def print_tables(self, footprints: dict[Row, float]) -> None:
        self.print_placements()
        self.print_baseline()
        self.print_peers()
        self.print_mpi()
        self.print_scale(footprints)
        self.print_steps()
        self.print_each_peer()
        self.print_machine()
