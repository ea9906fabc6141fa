"""Finds the sizes at which btl's curves go the wrong way."""

from collections.abc import Iterator
from typing import NamedTuple

from figures import Figures, Ratio
from placement import Placement
from rows import BTL, Plan, Row

# A smaller difference is within what separate runs of one size show.
TOLERANCE = 1.1


class Step(NamedTuple):
    """A size that is slower than a larger one, or has less bandwidth than half its size."""

    row: Row
    other: Row
    ratio: Ratio


def _is_worse(test: str, ratio: Ratio) -> bool:
    """With enough runs for an interval, all of that must be beyond the tolerance."""
    low, high = ratio.interval or (ratio.value, ratio.value)
    return low > TOLERANCE if test == "latency" else high < 1 / TOLERANCE


def find_steps(figures: Figures, placement: Placement, plan: Plan) -> Iterator[Step]:
    medians = {row: figures.median(placement, row, BTL) for row in plan if row.is_plotted}
    seen = {row: median for row, median in medians.items() if median is not None}
    for row in seen:
        curve = [it for it in seen if (it.transport, it.test) == (row.transport, row.test)]
        if row.test == "latency":
            others = [it for it in curve if it.size > row.size]
        else:
            others = [it for it in curve if 2 * it.size == row.size]
        if other := min(others, key=seen.__getitem__, default=None):
            ratio = figures.between(placement, (row, BTL), (other, BTL))
            if ratio and _is_worse(row.test, ratio):
                yield Step(row, other, ratio)
