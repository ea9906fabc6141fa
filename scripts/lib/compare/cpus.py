"""Chooses the two CPUs that the probe and every contender run on."""

import os
import sys
from pathlib import Path


def confine_to_two_cores() -> tuple[int, int]:
    """Confines this process and its children to one CPU on each of the first two allowed cores."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if len(cores) < 2:
        sys.exit("compare: two cores are needed, and this process may use only one")
    first, second, *_ = cores.values()
    os.sched_setaffinity(0, {first, second})
    return first, second
