"""Tests that medians, ratios, tables and plots stay within one placement."""

import io
import random
import unittest
from contextlib import redirect_stdout

from curves import curves
from figures import Figures, Ratio, Run, ratio
from placement import Dropped, Placement
from report import Report
from rows import BASELINE, BTL, MPIS, OPEN_MPI, OPEN_MPI_ON_UCX, Row
from test_placement import SEPARATE, SHARED

ROW = Row("sm", "sm", "latency", 8)
NEAR, FAR = (SHARED, SHARED), (SEPARATE, SEPARATE)


def tables(runs: list[Run]) -> str:
    with redirect_stdout(io.StringIO()) as output:
        Report({ROW: [BTL, BASELINE]}, Figures(runs)).print_tables({})
    return output.getvalue()


class Ratios(unittest.TestCase):
    def test_are_right_when_one_side_is_luckier_with_the_cores(self) -> None:
        generator = random.Random(2)
        runs = []
        for side, cost, luck in [(BTL, 1.2, 0.8), (BASELINE, 1.0, 0.2)] * 200:
            bracket, distance = (NEAR, 1) if generator.random() < luck else (FAR, 4)
            runs.append(Run(ROW, side, cost * distance * generator.uniform(0.95, 1.05), bracket))
        figures = Figures(runs + [Run(ROW, BTL, 99, (SHARED, SEPARATE))] * 500)
        self.assertEqual(figures.verdicts[Dropped.MOVED], 500)
        for placement in (Placement.SHARED, Placement.SEPARATE):
            found = figures.ratio(placement, ROW, BTL, BASELINE)
            assert found is not None
            self.assertAlmostEqual(found.value, 1.2, delta=0.04)

    def test_need_both_sides_in_the_placement(self) -> None:
        figures = Figures([Run(ROW, BTL, 1, NEAR), Run(ROW, BASELINE, 4, FAR)])
        for placement in Placement:
            self.assertIsNone(figures.ratio(placement, ROW, BTL, BASELINE))

    def test_have_no_interval_from_few_runs(self) -> None:
        self.assertEqual(ratio([1, 2, 9], [4] * 10), Ratio(0.5, None))

    def test_have_an_interval_that_usually_holds_the_truth(self) -> None:
        generator, held = random.Random(3), 0
        for _ in range(30):
            ours, theirs = ([generator.gauss(mean, 1) for _ in range(15)] for mean in (20, 10))
            found = ratio(ours, theirs)
            assert found is not None and found.interval is not None
            low, high = found.interval
            self.assertLess(high - low, 0.7)
            held += low <= 2 <= high
        self.assertGreaterEqual(held, 26)

    def test_the_best_peer_depends_on_the_test_and_needs_every_peer(self) -> None:
        rate = Row("sm", "sm", "rate", 8)
        runs = [Run(row, MPIS[i], i + 1, NEAR) for row in (ROW, rate) for i in range(2)]
        figures = Figures([*runs, Run(ROW, OPEN_MPI, 1, FAR)])
        self.assertEqual(figures.best(Placement.SHARED, ROW, MPIS), OPEN_MPI)
        self.assertEqual(figures.best(Placement.SHARED, rate, MPIS), OPEN_MPI_ON_UCX)
        self.assertIsNone(figures.best(Placement.SEPARATE, ROW, MPIS))


class Output(unittest.TestCase):
    def test_gives_the_counts_and_names_a_placement_not_seen(self) -> None:
        text = tables([Run(ROW, BTL, 1, FAR)] * 2 + [Run(ROW, BASELINE, 4, FAR)] * 3)
        self.assertIn("| shared cache | **not seen** |", text)
        self.assertIn("| separate caches | 1.00 (n=2) | 4.00 (n=3) | 0.25 |", text)

    def test_names_a_side_not_seen(self) -> None:
        text = tables([Run(ROW, BTL, 1, NEAR), Run(ROW, BASELINE, 4, FAR)])
        self.assertIn("| shared cache | 1.00 (n=1) | not seen | not seen |", text)

    def test_a_curve_has_a_gap_for_the_other_placement(self) -> None:
        small, large = (Row("sm-plots", "sm", "latency", size) for size in (1, 2))
        figures = Figures([Run(small, BTL, 1, NEAR), Run(large, BTL, 4, FAR)])
        found = curves(figures, Placement.SHARED, {small: [BTL], large: [BTL]})
        self.assertEqual(found, {BTL: [(1, 1), (2, None)]})
