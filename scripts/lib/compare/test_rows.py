"""Tests of choosing rows, and of what the harness is asked for them."""

import unittest
from pathlib import Path

from harness import Harness, read_figure
from rows import BASELINE, BTL, TARGETS, all_rows, matching, plan


class Rows(unittest.TestCase):
    def test_names_are_unique_and_every_target_has_a_row(self) -> None:
        names = [row.name for row in all_rows()]
        self.assertEqual(len(names), len(set(names)))
        self.assertLessEqual(set(TARGETS), set(names))

    def test_a_plan_holds_only_what_was_chosen(self) -> None:
        chosen = {
            row.name: sides for row, sides in plan(["sm/[lr]*/8"], ["btl", "baseline"]).items()
        }
        self.assertEqual(chosen, {"sm/latency/8": [BTL, BASELINE], "sm/rate/8": [BTL, BASELINE]})

    def test_no_batch_is_asked_for_and_confirmed(self) -> None:
        (row,) = matching("tcp/rate/8/no-batch")
        self.assertIn("--no-batch", Harness(Path("harness")).command(row, BTL, 1))
        self.assertEqual(read_figure(row, '{"test":"rate","value":2,"batch":false}'), 2)
        with self.assertRaises(ValueError):
            read_figure(row, '{"test":"rate","value":2,"batch":true}')
