"""Tests of finding the sizes at which a curve goes the wrong way."""

import unittest

from figures import Figures, Run
from placement import Placement
from rows import BTL, Row
from steps import find_steps


def steps(test: str, curve: dict[int, float]) -> list[tuple[int, int]]:
    runs = [Run(Row("sm-plots", "sm", test, size), BTL, curve[size], None) for size in curve]
    found = find_steps(Figures(runs), Placement.EMULATED, {run.row: [BTL] for run in runs})
    return [(step.row.size, step.other.size) for step in found]


class Steps(unittest.TestCase):
    def test_a_size_that_is_slower_than_any_larger_one_is_named(self) -> None:
        self.assertEqual(
            steps("latency", {8: 1, 16: 3, 24: 4, 32: 2.1, 64: 2}), [(16, 64), (24, 64)]
        )

    def test_bandwidth_is_held_against_half_the_size(self) -> None:
        self.assertEqual(steps("bandwidth", {8: 10, 12: 5, 16: 7, 24: 6, 32: 6.9}), [(16, 8)])
