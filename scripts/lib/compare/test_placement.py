"""Tests of how probes sort the runs."""

import random
import unittest

from placement import Dropped, Placement, Reading, classify, place, usual_hand_offs

SHARED = Reading(own=20, other=22, memory=150, hand_off=70)
SEPARATE = Reading(own=20, other=140, memory=150, hand_off=280)
USUAL = {Placement.SHARED: 70.0, Placement.SEPARATE: 280.0}


class Classify(unittest.TestCase):
    def test_holds_on_noisy_machines_of_any_speed(self) -> None:
        generator = random.Random(1)
        for _ in range(1000):
            hit = generator.uniform(5, 200)
            miss = hit * generator.uniform(3, 12)
            remote = miss * generator.uniform(1, 3)
            for other, expected in ((hit, Placement.SHARED), (remote, Placement.SEPARATE)):
                times = (time * generator.uniform(0.9, 1.1) for time in (hit, other, miss, other))
                self.assertEqual(classify(Reading(*times)), expected)

    def test_between_a_hit_and_a_miss_is_unclear(self) -> None:
        self.assertIsNone(classify(SHARED._replace(other=85)))

    def test_a_cache_as_slow_as_memory_is_unclear(self) -> None:
        self.assertIsNone(classify(Reading(own=140, other=140, memory=150, hand_off=70)))
        self.assertIsNone(classify(Reading(own=150, other=150, memory=150, hand_off=70)))


class Place(unittest.TestCase):
    def test_keeps_a_run_whose_probes_agree(self) -> None:
        self.assertEqual(place((SHARED, SHARED), USUAL), Placement.SHARED)
        self.assertEqual(place((SEPARATE, SEPARATE), USUAL), Placement.SEPARATE)

    def test_drops_a_run_when_the_cores_moved(self) -> None:
        self.assertEqual(place((SHARED, SEPARATE), USUAL), Dropped.MOVED)
        self.assertEqual(place((SEPARATE, SHARED), USUAL), Dropped.MOVED)

    def test_drops_a_run_with_an_unclear_probe(self) -> None:
        unclear = SHARED._replace(other=85)
        for bracket in ((SHARED, unclear), (unclear, SHARED), (unclear, unclear)):
            self.assertEqual(place(bracket, USUAL), Dropped.UNCLEAR)

    def test_drops_a_third_placement(self) -> None:
        one_core, two_sockets = SHARED._replace(hand_off=40), SEPARATE._replace(hand_off=700)
        self.assertEqual(place((one_core, one_core), USUAL), Dropped.UNUSUAL)
        self.assertEqual(place((SEPARATE, two_sockets), USUAL), Dropped.UNUSUAL)

    def test_one_placement_alone_is_not_split_in_two(self) -> None:
        brackets = [(SEPARATE, SEPARATE._replace(hand_off=time)) for time in (200, 280, 400)]
        self.assertEqual(usual_hand_offs(brackets), {Placement.SEPARATE: 280})
