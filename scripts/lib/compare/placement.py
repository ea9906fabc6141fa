"""Decides from the readings of probe.c where the two cores were during each run."""

import statistics
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

# Memory must be this much slower than the cache for a reading to tell them apart.
LEAST_CONTRAST = 1.5
# A hand-off this many times faster or slower than is usual for its placement shows a third one,
# such as two threads of one core or two sockets.
HAND_OFF_TOLERANCE = 1.5


class Placement(Enum):
    SHARED = "shared cache"
    SEPARATE = "separate caches"
    # The emulator's threads are not bound, so no probe of the host describes a guest.
    EMULATED = "emulated"


PROBED = (Placement.SHARED, Placement.SEPARATE)


class Dropped(Enum):
    MOVED = "the cores moved"
    UNCLEAR = "a probe was unclear"
    UNUSUAL = "the hand-off was unusual for the placement"


class Reading(NamedTuple):
    """One probe's times in nanoseconds, which probe.c describes."""

    own: float
    other: float
    memory: float
    hand_off: float


Bracket = tuple[Reading, Reading]


def classify(reading: Reading) -> Placement | None:
    """A line in the other core's cache costs a cache hit if that is shared, and a miss if not.

    Both costs are in the reading, so one probe decides, with no figure from another machine.
    The middle third of the way from a hit to a miss counts as neither.
    """
    if reading.memory < LEAST_CONTRAST * reading.own:
        return None
    towards_miss = (reading.other - reading.own) / (reading.memory - reading.own)
    if towards_miss < 1 / 3:
        return Placement.SHARED
    return Placement.SEPARATE if towards_miss > 2 / 3 else None


def usual_hand_offs(brackets: Sequence[Bracket]) -> dict[Placement, float]:
    """The median hand-off of each placement that a probe saw."""
    seen: dict[Placement, list[float]] = {}
    for bracket in brackets:
        for reading in bracket:
            if placement := classify(reading):
                seen.setdefault(placement, []).append(reading.hand_off)
    return {placement: statistics.median(times) for placement, times in seen.items()}


def place(bracket: Bracket, usual: dict[Placement, float]) -> Placement | Dropped:
    before, after = map(classify, bracket)
    if before is None or after is None:
        return Dropped.UNCLEAR
    if before != after:
        return Dropped.MOVED
    factors = [reading.hand_off / usual[before] for reading in bracket]
    if max(*factors, 1 / min(factors)) > HAND_OFF_TOLERANCE:
        return Dropped.UNUSUAL
    return before
