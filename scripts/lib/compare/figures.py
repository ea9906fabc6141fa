"""Sorts the runs by placement, and takes medians and ratios within one."""

import random
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from placement import Bracket, Dropped, Placement, place, usual_hand_offs
from rows import Row

# Resampling fewer runs than this would give an interval that is far too narrow.
LEAST_RUNS_FOR_INTERVAL = 5
RESAMPLES = 2000


class Run(NamedTuple):
    row: Row
    side: str
    value: float
    # None for a run in the emulated guest.
    bracket: Bracket | None


class Ratio(NamedTuple):
    """One median over another, with its 95% bootstrap interval if both have enough runs."""

    value: float
    interval: tuple[float, float] | None


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> Ratio | None:
    if not ours or not theirs:
        return None
    value = statistics.median(ours) / statistics.median(theirs)
    if min(len(ours), len(theirs)) < LEAST_RUNS_FOR_INTERVAL:
        return Ratio(value, None)
    generator = random.Random(0)

    def resampled(values: Sequence[float]) -> float:
        return statistics.median(generator.choices(values, k=len(values)))

    cuts = statistics.quantiles(
        (resampled(ours) / resampled(theirs) for _ in range(RESAMPLES)), n=40
    )
    return Ratio(value, (cuts[0], cuts[-1]))


class Figures:
    """The values of the runs that were kept. They can only be read one placement at a time."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.hand_offs = usual_hand_offs([run.bracket for run in runs if run.bracket])
        self.verdicts: Counter[Placement | Dropped] = Counter()
        self._values: dict[tuple[Placement, Row, str], list[float]] = {}
        for run in runs:
            verdict = place(run.bracket, self.hand_offs) if run.bracket else Placement.EMULATED
            self.verdicts[verdict] += 1
            if isinstance(verdict, Placement):
                self._values.setdefault((verdict, run.row, run.side), []).append(run.value)

    def values(self, placement: Placement, row: Row, side: str) -> list[float]:
        return self._values.get((placement, row, side), [])

    def median(self, placement: Placement, row: Row, side: str) -> float | None:
        values = self.values(placement, row, side)
        return statistics.median(values) if values else None

    def ratio(self, placement: Placement, row: Row, ours: str, theirs: str) -> Ratio | None:
        return self.between(placement, (row, ours), (row, theirs))

    def between(
        self, placement: Placement, ours: tuple[Row, str], theirs: tuple[Row, str]
    ) -> Ratio | None:
        return ratio(self.values(placement, *ours), self.values(placement, *theirs))

    def best(self, placement: Placement, row: Row, sides: Iterable[str]) -> str | None:
        """None unless all were seen, since the one that is missing might be the best."""
        medians: dict[str, float] = {}
        for side in sides:
            median = self.median(placement, row, side)
            if median is None:
                return None
            medians[side] = median
        choose = min if row.test == "latency" else max
        return choose(medians, key=medians.__getitem__, default=None)
